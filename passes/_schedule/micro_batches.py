"""Which rows of the batch make up each micro-batch."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import lcm
from typing import NamedTuple

from ircli.analysis.batch_rows import BatchRows, sharding_axes
from ircli.ir import Builder, Layout, TensorType, Value, rule_of
from ircli.ir.mesh import count_shards
from ircli.ir.signatures import signature_of
from ircli.ops.scheduling import count_rows, mesh_join_rows, mesh_rows
from ircli.ops.shape import concat, resize_dim, slice_
from ircli.ops.structure import mesh_exchange, mesh_slice
from ircli.sharding.reshard.halo import can_exchange_halo
from ircli.support.errors import InputError, Location
from ircli.support.text import format_count


class Rows(NamedTuple):
    """A micro-batch: the rows from `start` to `stop` in each of the `blocks` shards of the `batch`.

    With one block they are a range of the whole batch, however that is sharded.
    """

    start: int
    stop: int
    blocks: int
    batch: int

    @property
    def size(self) -> int:
        return count_rows(self.batch, self.start, self.stop, self.blocks)

    def of_type(self, tensor: TensorType, dim: int | None) -> TensorType:
        if dim is None:
            return tensor
        size = tensor.shape[dim] * self.size // self.batch
        return TensorType(resize_dim(tensor.shape, dim, size), tensor.dtype, tensor.layout)

    def take(self, builder: Builder, value: Value, dim: int) -> Value:
        """This micro-batch's part of a value of the whole batch, in the same layout."""
        unit, part = value.shape[dim] // self.batch, self.of_type(value.tensor, dim)
        attrs = {"axis": dim, "start": self.start * unit, "stop": self.stop * unit}
        axes = sharding_axes(value, dim)
        if count_shards(axes) == self.blocks:
            return builder.emit(mesh_rows, [value], attrs | {"blocks": self.blocks}, types=[part])[0]
        (made,) = builder.emit(slice_, [value], attrs, types=[part])
        if can_exchange_halo(rule_of(builder.ops[-1]), axes):
            return made
        gathered = _with_all_rows(value, dim)  # the slice above is left unread
        whole = builder.emit(mesh_exchange, [value], types=[value.tensor.laid_out(gathered)])
        sliced = builder.emit(slice_, whole, attrs, types=[part.laid_out(gathered)])
        return builder.emit(mesh_slice, sliced, types=[part])[0]


def join_rows(builder: Builder, parts: Sequence[Value], whole: Value, dim: int, blocks: int) -> Value:
    """The value of the whole batch from each micro-batch's part, in the same layout."""
    axes = sharding_axes(whole, dim)
    if count_shards(axes) == blocks:
        return builder.emit(mesh_join_rows, parts, {"axis": dim, "blocks": blocks}, types=[whole.type])[0]
    (made,) = builder.emit(concat, parts, {"axis": dim}, types=[whole.type])
    if can_exchange_halo(rule_of(builder.ops[-1]), axes) and all(part.shape[dim] > 1 for part in parts):
        return made
    gathered = _with_all_rows(whole, dim)  # the concatenation above is left unread
    parts = [builder.emit(mesh_exchange, [part], types=[part.tensor.laid_out(gathered)])[0] for part in parts]
    joined = builder.emit(concat, parts, {"axis": dim}, types=[whole.tensor.laid_out(gathered)])
    return builder.emit(mesh_slice, joined, types=[whole.type])[0]


def _with_all_rows(value: Value, dim: int) -> Layout:
    assert value.layout
    dims = tuple(() if index == dim else own for index, own in enumerate(value.layout.dim_axes))
    return Layout(value.layout.mesh, dims, value.layout.partial)


def split_rows(rows: BatchRows, count: int, where: Location) -> list[Rows]:
    """Each rank splits its own rows, if they stay on it. Where they do not divide, some micro-batches have one more.

    Rows that change their layout on the way are split into ranges of the whole batch instead. Each range but the last
    divides evenly in every such layout, and the last leaves the remainder that the batch does. So what the partition
    chose for the batch holds for each.
    """
    batch = rows.batch
    alike = {(op.signature or signature_of(op), dims): op for op, dims in rows.body.items()}.values()
    places = [(x, dim) for op in alike for x, dim in zip(op.operands + op.results, rows.body[op]) if dim is not None]
    axes, *others = {sharding_axes(value, dim) for value, dim in places}
    shards = lcm(*map(count_shards, (axes, *others)))
    most = -(-batch // shards)
    if count > most:
        message = f"a rank has {format_count(most, 'row')} of the batch, too few for {count} micro-batches"
        raise InputError(message, where, "use fewer micro-batches, or a larger batch")
    size, extra = divmod(most, count)
    sizes = [size + 1] * extra + [size] * (count - extra)
    spans = pairwise(
        accumulate(sizes[::-1] if batch % shards else sizes, initial=0)
    )  # the last ranks lack the last rows
    whole_rows = batch % shards == 0 or (len(axes) == 1 and all(value.shape[dim] == batch for value, dim in places))
    if whole_rows and not others:
        return [Rows(start, stop, shards, batch) for start, stop in spans]
    return [Rows(start * shards, min(stop * shards, batch), 1, batch) for start, stop in spans]
