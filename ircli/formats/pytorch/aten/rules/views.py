"""Operators whose results share memory with their operand."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ircli.formats.pytorch.aten.history import detach_if_tracked
from ircli.formats.pytorch.aten.parts import Dims, axes_of, axis_of, fill_tensor
from ircli.formats.pytorch.aten.registry import LOWERINGS, Call, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops import shape as ops
from ircli.ops.bitwise import bitcast
from ircli.ops.creation import arange
from ircli.ops.elementwise import broadcast
from ircli.ops.indexing import embedding
from ircli.ops.lib.creation import iota
from ircli.ops.lib.indexing import take_slices
from ircli.ops.lib.shapes import (
    Ints,
    drop_axes,
    infer_sizes,
    insert_axis,
    merge_axes,
    move_axes,
    reshape_once,
    slice_axis,
    split_axis,
)
from ircli.support.limits import check_part_count


def moves_nothing(call: Call) -> bool:
    """Whether an operator that copies only if it must had no need to. The strides of its result tell."""
    old, new = next(iter(call.arguments.values())).meta, call.result
    return (old.type.dtype, old.device, old.runs()) == (new.type.dtype, new.device, new.runs())


lowering("alias", "lift_fresh", "positive", "resolve_conj", "resolve_neg", view=True)(lambda x: x)
lowering("contiguous", view=moves_nothing)(lambda x: x)
lowering("detach", view=True)(detach_if_tracked)


@lowering("view", "_unsafe_view", view=True)
def view(x: Sym, size: Ints) -> Sym:
    return reshape_once(x, infer_sizes(size, x.type.size))


lowering("_reshape_alias", view=True)(lambda x, size, stride: view(x, size))
lowering("view.dtype", view=True)(lambda x, dtype: x if dtype == x.dtype else bitcast(x, source=x.dtype, target=dtype))
lowering("reshape", view=moves_nothing)(lambda x, shape: view(x, shape))
lowering("view_as", "reshape_as", view=moves_nothing)(lambda x, other: reshape_once(x, other.shape))


@lowering("flatten", "ravel", view=moves_nothing)
def flatten(x: Sym, start_dim: int = 0, end_dim: int = -1) -> Sym:
    return merge_axes(x, axis_of(x, start_dim), axis_of(x, end_dim) + 1)


@lowering("unflatten", view=True)
def unflatten(x: Sym, dim: int, sizes: Ints) -> Sym:
    return split_axis(x, axis_of(x, dim), sizes)


@lowering("unsqueeze", view=True)
def unsqueeze(x: Sym, dim: int) -> Sym:
    return insert_axis(x, dim % (x.ndim + 1))


@lowering("squeeze", view=True)
def squeeze(x: Sym, dim: Dims = None) -> Sym:
    named = () if dim == [] else axes_of(x, dim)
    return drop_axes(x, [axis for axis, size in enumerate(x.shape) if size == 1 and axis in named])


@lowering("permute", view=True)
def permute(x: Sym, dims: Ints) -> Sym:
    return x.transpose(axis_of(x, dim) for dim in dims)


@lowering("transpose", "swapdims", view=True)
def transpose(x: Sym, dim0: int, dim1: int) -> Sym:
    a, b = axis_of(x, dim0), axis_of(x, dim1)
    return x.transpose({a: b, b: a}.get(axis, axis) for axis in range(x.ndim))


@lowering("movedim", "moveaxis", view=True)
def movedim(x: Sym, source: int | Ints, destination: int | Ints) -> Sym:
    return move_axes(
        x, *([axis_of(x, dim) for dim in ([d] if isinstance(d, int) else d)] for d in (source, destination))
    )


lowering("swapaxes", view=True)(lambda x, axis0, axis1: transpose(x, axis0, axis1))
lowering("mT", view=True)(lambda x: transpose(x, -2, -1))
lowering("t", "numpy_T", view=True)(lambda x: x.transpose(reversed(range(x.ndim))))


@lowering("expand", "broadcast_to", view=True)
def expand(x: Sym, size: Ints, implicit: bool = False) -> Sym:
    shape = [x.shape[dim] if n == -1 else n for dim, n in enumerate(size, -len(size))]
    return reshape_once(x, shape) if prod(shape) == x.type.size != 0 else x.broadcast_to(shape)


lowering("expand_as", view=True)(lambda x, other: expand(x, other.shape))


@lowering("broadcast_tensors", view=True)
def broadcast_tensors(tensors: Sequence[Sym]) -> list[Sym]:
    return [expand(x, broadcast(*(each.shape for each in tensors))) for x in tensors]


@lowering("meshgrid", view=True)
def meshgrid(tensors: Sequence[Sym], indexing: str = "ij") -> list[Sym]:
    axes = [1, 0, *range(2, len(tensors))] if indexing == "xy" and len(tensors) > 1 else range(len(tensors))
    ones = (1,) * len(tensors)
    return broadcast_tensors(
        [reshape_once(x, ops.resize_dim(ones, axis, x.type.size)) for x, axis in zip(tensors, axes)]
    )


@lowering("slice", view=True)
def slice_(x: Sym, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Sym:
    return slice_axis(x, axis_of(x, dim), start, end, step)


@lowering("narrow.default", view=True)
def narrow(x: Sym, dim: int, start: int, length: int) -> Sym:
    start += x.shape[dim] if start < 0 else 0
    return slice_(x, dim, start, start + length)


@lowering("select", view=True)
def select(x: Sym, dim: int, index: int) -> Sym:
    return drop_axes(narrow(x, dim, index, 1), [axis_of(x, dim)])


@lowering("split_with_sizes", "unsafe_split_with_sizes", view=True)
def split_with_sizes(x: Sym, split_sizes: Ints, dim: int = 0) -> list[Sym]:
    return ops.split_sizes(x, split_sizes, axis_of(x, dim)) if len(split_sizes) > 1 else [x] * len(split_sizes)


@lowering("split", "unsafe_split", view=True)
def split(x: Sym, split_size: int | Ints, dim: int = 0) -> list[Sym]:
    if isinstance(split_size, int):
        size = x.shape[dim]
        starts = range(0, size, split_size) if size else range(1)
        check_part_count(len(starts))
        split_size = [min(split_size, size - start) for start in starts]
    return split_with_sizes(x, split_size, dim)


@lowering("chunk", "unsafe_chunk", view=True)
def chunk(x: Sym, chunks: int, dim: int = 0) -> list[Sym]:
    return split(x, -(-x.shape[dim] // chunks) or [0] * check_part_count(chunks), dim)


@lowering("tensor_split.sections", view=True)
def tensor_split(x: Sym, sections: int, dim: int = 0) -> list[Sym]:
    size, longer = divmod(x.shape[dim], sections)
    return split_with_sizes(x, [size + 1 if part < longer else size for part in range(check_part_count(sections))], dim)


@lowering("tensor_split.indices", view=True)
def tensor_split_at(x: Sym, indices: Ints, dim: int = 0) -> list[Sym]:
    return [slice_(x, dim, start, stop) for start, stop in zip([0, *indices], [*indices, None])]


@lowering("unbind", view=True)
def unbind(x: Sym, dim: int = 0) -> list[Sym]:
    parts = split_with_sizes(x, [1] * check_part_count(x.shape[dim]), dim)
    return [drop_axes(part, [axis_of(x, dim)]) for part in parts]


@lowering("diagonal", view=True)
def diagonal(x: Sym, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Sym:
    x = move_axes(x, [axis_of(x, dim1), axis_of(x, dim2)], [x.ndim - 2, x.ndim - 1])
    *batch, rows, columns = x.shape
    row, column = max(-offset, 0), max(offset, 0)
    start, count = row * columns + column, max(min(rows - row, columns - column), 0)
    return slice_axis(
        reshape_once(x, (*batch, rows * columns)), len(batch), start, start + count * (columns + 1), columns + 1
    )


@lowering("unfold", view=True)
def unfold(x: Sym, dimension: int, size: int, step: int) -> Sym:
    axis = axis_of(x, dimension)
    count = (x.shape[axis] - size) // step + 1
    ids = iota(x.builder, (count, size), 0) * step + x.builder.call(arange, size=size)
    return move_axes(unflatten(take_slices(x, ids, axis), axis, (count, size)), [axis + 1], [x.ndim])


@lowering("as_strided", view=True)
def as_strided(x: Sym, size: Ints, stride: Ints, storage_offset: int | None = None, *, call: Call) -> Sym:
    meta = call.arguments["x"].meta
    if meta.strides is None or meta.offset is None:
        raise Unsupported("where the layout of memory depends on data")
    order = sorted(range(x.ndim), key=lambda dim: -meta.strides[dim])
    memory = x.transpose(order)
    dense = meta._replace(type=memory.type.bare, strides=tuple(meta.strides[dim] for dim in order)).runs()
    first = 0 if storage_offset is None else storage_offset - meta.offset
    last = first + sum((n - 1) * step for n, step in zip(size, stride))
    if dense not in ([], [(x.type.size, 1)]) or first < 0 or last >= x.type.size:
        raise Unsupported("where it may reach memory outside its operand")
    flat = reshape_once(memory, (x.type.size,))
    # From the outermost dimension in. One of stride 0 repeats the others.
    axes = sorted(range(len(size)), key=lambda axis: -stride[axis])
    stored = [axis for axis in axes if size[axis] > 1 and stride[axis]]
    if prod(size) and all(stride[axis] == prod(size[a] for a in stored[i + 1 :]) for i, axis in enumerate(stored)):
        window = reshape_once(slice_axis(flat, 0, first, last + 1), (size[axis] for axis in stored))
        window = window.transpose(map(stored.index, sorted(stored)))
        return reshape_once(window, (n if axis in stored else 1 for axis, n in enumerate(size))).broadcast_to(size)
    ids = fill_tensor(x.builder, (), first, "i64")
    for axis, step in enumerate(stride):
        ids = ids + iota(x.builder, tuple(size), axis) * step
    return embedding(flat, ids)


_COPIED = "as_strided diagonal expand permute select slice split split_with_sizes squeeze t transpose unbind unfold"
for _name in (*_COPIED.split(), "unsqueeze", "view"):
    lowering(f"{_name}_copy")(LOWERINGS[f"aten::{_name}"].function)
lowering("narrow_copy")(narrow)
