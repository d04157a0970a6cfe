"""What one rank holds of a tensor that has a layout."""

from __future__ import annotations

from functools import cache

from ircli.ir import Axis, Input, Output, Shard, TensorType, Term
from ircli.ir.boxes import full_box
from ircli.ir.mesh import count_shards


@cache
def local_shard(tensor: TensorType, rank: int) -> Shard:
    """A tensor without a layout, which is what a literal is, is replicated."""
    layout = tensor.layout
    if layout is None:
        return Shard(tensor.shape, full_box(tensor.shape))
    terms = []
    for kind in sorted({kind for _, kind in layout.partial}):
        axes = [axis for axis, its_kind in layout.partial if its_kind == kind]
        terms.append(Term(kind, layout.mesh.index(axes, rank), count_shards(axes)))
    return Shard(tensor.shape, layout.box(tensor.shape, rank), tuple(terms))


def port_shard(port: Input | Output, rank: int) -> Shard:
    """In a whole program, a port may be a box of its tensor already, as each part of a fused weight is."""
    own = local_shard(port.value.tensor, rank)
    if port.shard is None:
        return own
    box = tuple((base + start, base + stop) for (base, _), (start, stop) in zip(port.shard.box, own.box))
    return own._replace(shape=port.shard.shape, box=box)


def splits_evenly(dtype: str, axis: Axis) -> bool:
    """Whether a value is exactly the sum of equal terms, one per rank of the axis. f16 would underflow too soon."""
    return dtype in ("bf16", "f32", "f64") and axis.size.bit_count() == 1


def uneven_axes(tensor: TensorType) -> list[Axis]:
    """The axes of each dimension whose shards differ in length."""
    dims = tensor.layout.dim_axes if tensor.layout else ()
    return [axis for axes, size in zip(dims, tensor.shape) if size % count_shards(axes) for axis in axes]


def unequal_term_axes(source: TensorType, target: TensorType) -> list[Axis]:
    """As a value is made partial, the axes along which the first rank keeps it and the others fill in."""
    before, after = (dict(tensor.layout.partial if tensor.layout else ()) for tensor in (source, target))
    new = ((axis, kind) for axis, kind in after.items() if axis not in before)
    return [axis for axis, kind in new if kind == "prod" or (kind == "sum" and not splits_evenly(target.dtype, axis))]
