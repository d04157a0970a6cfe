"""One rank's part in each step of a lowered reshard, and in an op whose seam is sharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ircli.ir import (
    Attrs,
    Box,
    Builder,
    Layout,
    Literal,
    Op,
    OpDef,
    Strip,
    TensorType,
    Transfer,
    Value,
    lookup,
    rule_of,
)
from ircli.ir.attrs import freeze
from ircli.ir.boxes import extent, full_box, relative_box, with_span
from ircli.ir.layout import format_axes
from ircli.ir.mesh import count_shards
from ircli.ops import collectives, creation, elementwise, shape, structure
from ircli.sharding.axes import canonicalize_axes, refine_axes
from ircli.sharding.local_shards import local_shard, splits_evenly
from ircli.sharding.reshard.halo import Move, halo_axes, moves_of
from ircli.sharding.reshard.transfers import plan_recvs, plan_sends

COLLECTIVES = (
    structure.mesh_all_gather,
    structure.mesh_all_reduce,
    structure.mesh_reduce_scatter,
    structure.mesh_all_to_all,
)
_NEUTRAL = {"sum": 0, "prod": 1}  # for the other reductions, every term may be the value itself


class LocalSteps:
    """Emits through `builder`, and collects a name for each group that it uses."""

    def __init__(self, builder: Builder, rank: int) -> None:
        self.builder = builder
        self.rank = rank
        self.groups: dict[str, tuple[int, ...]] = {}

    def lower(self, op: Op, shards: Sequence[Value]) -> Sequence[Value]:
        """This rank's shards of the results, from its `shards` of the operands, for a step that is no collective."""
        local, source, target = shards[0], op.operands[0].tensor, op.results[0].tensor
        first = len(self.builder.ops)
        if op.kind is structure.mesh_wait:
            return self.wait(shards)
        if op.kind is structure.mesh_slice:
            result = self.slice_box(
                local, relative_box(local_shard(target, self.rank).box, local_shard(source, self.rank).box)
            )
        elif op.kind is structure.mesh_defer:
            result = self.defer(local, source, target)
        else:
            result = self.exchange(local, source, target)
        if len(self.builder.ops) > first and result in self.builder.ops[-1].results:
            result.name = op.results[0].name  # nothing has read the new value yet
        return [result]

    def emit(self, kind: OpDef, *operands: Value, **attrs: Any) -> Value:
        return self.builder.emit(kind, operands, attrs)[0]

    def slice_box(self, local: Value, box: Box) -> Value:
        for axis, (start, stop) in enumerate(box):
            if (start, stop) != (0, local.shape[axis]):
                local = self.emit(shape.slice_, local, axis=axis, start=start, stop=stop)
        return local

    def find_collective(self, op: Op) -> tuple[OpDef, Attrs]:
        attrs, source, target = dict(op.attrs), op.operands[0].tensor, op.results[0].tensor
        over, mesh = attrs.pop("over"), _layout(source).mesh
        group = mesh.group([mesh.axis(name) for name in over.split("*")], self.rank)
        if "axis" in attrs:
            shards = source if op.kind is structure.mesh_all_gather else target
            if shards.shape[attrs["axis"]] % count_shards(_layout(shards).dim_axes[attrs["axis"]]):
                sizes = [extent(local_shard(shards, member).box)[attrs["axis"]] for member in group]
                attrs["sizes"] = sizes if len(set(sizes)) > 1 else None
        self.name_group(over, group)
        kind = lookup(op.kind.name.removeprefix("mesh."))
        return kind, kind.bind(freeze({"group": group, **attrs}), source.ndim)

    def wait(self, results: Sequence[Value]) -> Sequence[Value]:
        """Makes the collective that yields `results` asynchronous, unless nothing has run beside it."""
        ops = self.builder.ops
        index = next((index for index in reversed(range(len(ops))) if results[0] in ops[index].results), None)
        if index is not None and index < len(ops) - 1 and ops[index].kind.is_collective:
            ops[index] = ops[index].replace(attrs=Attrs(ops[index].attrs | {"use_calc_stream": False}))
            self.builder.emit(collectives.wait, results)
        return results

    def name_group(self, over: str, group: tuple[int, ...]) -> None:
        if group not in self.groups.values():
            name = "_".join("".join(c if c.isalnum() else " " for c in over.replace("_", " ")).split())
            self.groups[f"{name}_{len(self.groups)}" if name in self.groups else name] = group

    def defer(self, local: Value, source: TensorType, target: TensorType) -> Value:
        """A sum gets equal terms where dividing is exact, which keeps the ranks alike; else one term and zeros."""
        held, wanted = _layout(source), _layout(target)
        before = dict(refine_axes(held, wanted, source.shape).partial)
        scale = 1.0
        for axis, kind in refine_axes(wanted, held, source.shape).partial:
            if axis in before:
                if before[axis] != kind:
                    scale *= axis.size if kind == "avg" else 1 / axis.size
            elif kind == "sum" and splits_evenly(local.dtype, axis):
                scale /= axis.size
            elif kind in _NEUTRAL and wanted.mesh.index([axis], self.rank):
                return self.emit(creation.full, shape=local.shape, value=_NEUTRAL[kind], dtype=local.dtype)
        return local if scale == 1 else self.emit(elementwise.multiply, local, Literal(scale))

    def exchange(self, local: Value, source: TensorType, target: TensorType) -> Value:
        rank, held, wanted = self.rank, _layout(source), _layout(target)
        sends, recvs = (plan(source.shape, held, wanted, rank) for plan in (plan_sends, plan_recvs))
        result = [target.reshaped(extent(local_shard(target, rank).box))] if rank in wanted.mesh else []
        if len(sends) == 1 and not result and sends[0] == Transfer(sends[0].peer, full_box(local.shape)):
            self.builder.emit(collectives.send, [local], {"peer": sends[0].peer})
            return local
        if len(recvs) == 1 and not sends:
            return self.builder.emit(collectives.recv, [], {"peer": recvs[0].peer}, types=result)[0]
        attrs = {"sends": sends, "recvs": recvs}
        made = self.builder.emit(collectives.exchange, [local] if sends else [], attrs, types=result)
        return made[0] if made else local

    def exchange_halo(self, op: Op, shards: Sequence[Value]) -> list[Value]:
        """One exchange brings the strips that other ranks hold. Then each result is joined, even of one part."""
        seam, axes, mesh = rule_of(op).seam, halo_axes(op), _layout(op.results[0].tensor).mesh
        assert seam is not None
        own, moves = mesh.index(axes, self.rank), moves_of(seam, axes, [value.tensor for value in op.operands])
        reason = f"{op.kind.name} moves elements between the shards of dimension {seam.axis} over {format_axes(axes)}"
        self.builder.origin = op.origin.because(reason)
        arrived = iter(self.fetch(moves, mesh.group(axes, self.rank), shards, seam.axis))
        self.builder.origin = op.origin

        def take_strip(strip: Strip) -> Value:
            box = _box_of(strip, shards, seam.axis)
            if strip.operand is None:
                return self.emit(creation.full, shape=extent(box), value=seam.fill, dtype=shards[0].dtype)
            return self.slice_box(shards[strip.operand], box)

        results: list[Value] = []
        for index, result in enumerate(op.results):
            needed = [move for move in moves if move.receiver == own and move.result == index]
            parts = [take_strip(move.strip) if move.sender == own else next(arrived) for move in needed]
            parts = parts or [take_strip(Strip(None, 0, 0))]
            results += self.builder.emit(shape.concat, parts, {"axis": seam.axis}, names=[result.name])
        return results

    def fetch(self, moves: Sequence[Move], group: Sequence[int], shards: Sequence[Value], axis: int) -> Sequence[Value]:
        own = group.index(self.rank)
        arriving = [move for move in moves if move.receiver == own != move.sender]
        types = [shards[0].tensor.reshaped(extent(_box_of(move.strip, shards, axis))) for move in arriving]
        recvs = [
            Transfer(group[move.sender], full_box(types[index].shape), index) for index, move in enumerate(arriving)
        ]
        sends = [
            Transfer(group[move.receiver], _box_of(move.strip, shards, axis), move.strip.operand or 0)
            for move in moves
            if move.sender == own != move.receiver
        ]
        if not sends and not recvs:
            return []
        attrs = {"sends": sends, "recvs": recvs}
        return self.builder.emit(collectives.exchange, shards if sends else [], attrs, types=types)


def find_single_op(op: Op, rank: int) -> Op | None:
    """What a step that is no collective becomes, if that is one op. That reads the shard first, if anything."""
    if op.kind is structure.mesh_wait:
        return None
    steps, source = LocalSteps(Builder(rank=rank), rank), op.operands[0].tensor
    is_held = source.layout is None or rank in source.layout.mesh
    shard = Value("shard", source.reshaped(extent(local_shard(source, rank).box)) if is_held else source)
    steps.builder.origin = op.origin
    steps.lower(op, [shard])
    ops = steps.builder.ops
    return ops[0] if len(ops) == 1 else None


def _box_of(strip: Strip, shards: Sequence[Value], axis: int) -> Box:
    return with_span(full_box(shards[0].shape), axis, (strip.start, strip.stop))


def _layout(tensor: TensorType) -> Layout:
    assert tensor.layout is not None
    return canonicalize_axes(tensor.layout, tensor.shape)
