"""Turns global shapes and layouts into one rank's own shapes, offsets, groups and peers.

Needs a partitioned, lowered program that holds only this rank's ops. The result stands alone: no layout is left,
and each input and output says which shard of the global tensor it is. An op whose layouts its factor rule does
not allow is an error, never a guess. One whose seam is sharded becomes an exchange and a concatenation. The ops
of a manual region become this rank's collectives and index, and a branch on that index is decided.

Before:
    program p mesh(tp=2) {
      input x : f32[5@tp]
      y = mesh.all_gather(x, over=tp, axis=0) : f32[5] whole
      output y
    }
After:
    program p rank(0) world(2) {
      group tp = [0, 1]
      input x : f32[3] piece[0:3 of 5]
      y = all_gather(x, group=tp, axis=0, sizes=[3, 2]) : f32[5]
      output y piece[0:5 of 5]
    }
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ircli.ir import (
    ONE_RANK,
    Attrs,
    Block,
    Layout,
    Literal,
    Op,
    OpDef,
    Output,
    Program,
    Rewriter,
    Site,
    StackType,
    TensorType,
    Type,
    Value,
    rule_of,
)
from ircli.ir.attrs import freeze
from ircli.ir.boxes import extent
from ircli.ir.program import NO_PLAN
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ir.signatures import once_per_signature, signature_of
from ircli.ops.creation import full
from ircli.ops.elementwise import identity
from ircli.ops.expert_parallel import PLAIN, TRAVEL
from ircli.ops.manual import MANUAL, axis_index
from ircli.ops.nn import dropout
from ircli.ops.scheduling import call, function, mesh_dropout, mesh_join_rows, mesh_rows
from ircli.ops.shape import concat, slice_
from ircli.ops.structure import remote, reshard
from ircli.pipeline import RankPass
from ircli.sharding.axes import canonicalize_axes
from ircli.sharding.local_shards import local_shard, port_shard
from ircli.sharding.propagation.strategies import linear_groups, settle
from ircli.sharding.reshard.halo import halo_axes
from ircli.support.errors import InputError, Location

from ._lib.localize import COLLECTIVES, LocalSteps, find_single_op
from ._lib.manual import IndexFolder, lower_manual
from ._lib.preconditions import closed_layout, no_effect_error
from ._lib.routing import LocalRouting

_OF_ROWS = (mesh_rows, mesh_join_rows, mesh_dropout)


class ToLocal(RankPass):
    name = "to-local"

    _last: _Localizer | None = None

    def run_for(self, program: Program, rank: int) -> Program:
        if program.rank is not None and not _has_layouts(program):
            return program
        _require_plan_carried_out(program)
        world = program.count_ranks() if program.rank is None else program.world
        if not self._last or self._last.program.ops is not program.ops:
            program, self._last = unpack_vectors(program), None
        self._last = _Localizer(program.replace(rank=rank, world=world), rank, self._last)
        return self._last.run()


def _has_layouts(program: Program) -> bool:
    return any(entry.value.layout for entry in program.inputs) or any(type_.layout for type_ in program.types())


def _require_plan_carried_out(program: Program) -> None:
    """A pass removes the keys that it has carried out."""
    plan, train = program.plan, program.plan.train
    for key, is_left, name in (
        ("parallel", "parallel" in plan.given, "place"),
        ("activations", plan.activations, "place"),
        ("stages", plan.stages, "place"),
        ("train.precision", train.precision, "precision"),
        ("serve.precision", plan.serve.precision, "precision"),
        ("train.loss", train.loss, "backward"),
        ("train.recompute", train.recompute, "recompute"),
        ("train.regather", train.regather, "partition"),
        ("train.optimizer", train.optimizer, "optimizer"),
        ("train.micro_batches", train.micro_batches > 1, "schedule"),
        ("train.overlap", train.overlap, "overlap"),
    ):
        if is_left:
            raise no_effect_error(program, key, "no pass has carried it out", f"run `{name}` first")


class _Local(NamedTuple):
    """The one op that an op becomes on a rank's shards. It reads so many `operands`, and then the `numbers`.

    It `is_uniform` if it is the same on all ranks whose shards have the same shapes.
    """

    kind: OpDef
    attrs: Attrs
    operands: int
    numbers: tuple[Value, ...]
    types: Sequence[Type]
    is_uniform: bool = False


class _Localizer(Rewriter):
    """Ranks that keep the same ops, on shards of the same shapes, share the values and the ops that are equal."""

    def __init__(self, program: Program, rank: int, other: _Localizer | None) -> None:
        super().__init__(program)
        self.rank = rank
        self.steps = LocalSteps(self.builder, rank)
        self.routing = LocalRouting(self.steps)
        self.on_own_shards: dict[int, _Local | None] = {}  # by signature, which is negated within a function
        self.indices: set[Value] = set()
        self.in_function = False
        self.types: dict[Type, Type] = {}
        self.local_ops: dict[Op, Op] = {}
        self.unshared: set[Value] = set()  # results for which some rank has made its own values
        if other and other.has_shapes_of(rank):
            self.types, self.local_ops = other.types, other.local_ops
            self.replaced, self.unshared = other.replaced, other.unshared
            self.on_own_shards = {key: each for key, each in other.on_own_shards.items() if each and each.is_uniform}

    def has_shapes_of(self, rank: int) -> bool:
        meshes = {tensor.layout.mesh for type_ in self.types for tensor in type_.tensors if tensor.layout}
        is_held = all(rank in mesh for mesh in meshes)
        return is_held and all(_local_type(type_, rank) is local for type_, local in self.types.items())

    def run(self) -> Program:
        program, rank = self.program, self.rank
        inputs = tuple(
            entry.with_shard(self.localize(entry.value, entry.location), port_shard(entry, rank))
            for entry in program.inputs
        )
        self.visit_all(program.ops)
        for output in program.outputs:
            wanted = output.layout and canonicalize_axes(output.layout, output.value.shape)
            if wanted and wanted is not _canonical_layout(output.value):
                message = f"output {output.name} is not in the layout that it is wanted in"
                raise InputError(message, output.location, "run `partition` first")
        outputs = tuple(
            Output(each.name, self.current(each.value), None, each.update, port_shard(each, rank), each.location)
            for each in program.outputs
        )
        changes = {"mesh": ONE_RANK, "plan": NO_PLAN, "groups": self.steps.groups}
        local = program.replace(inputs=inputs, ops=tuple(self.builder.ops), outputs=outputs, **changes)
        return IndexFolder(local, self.indices).run() if self.indices else local

    def type_of(self, value: Value, location: Location | None) -> Type:
        if value.type not in self.types:
            if self.rank not in closed_layout(value, location).mesh:
                message = f"rank {self.rank} does not hold {value.name}"
                raise InputError(message, location, "run `remove-other-rank-ops` first")
            self.types[value.type] = _local_type(value.type, self.rank)
        return self.types[value.type]

    def localize(self, value: Value, location: Location | None) -> Value:
        return self.replaced.get(value) or self.retype(value, self.type_of(value, location))

    def localize_all(self, values: Sequence[Value], location: Location | None) -> tuple[Value, ...]:
        replaced, types = self.replaced, self.types
        for value in values:
            if value not in replaced:
                replaced[value] = Value(value.name, types.get(value.type) or self.type_of(value, location))
        return tuple(map(replaced.__getitem__, values))

    def visit_block(self, block: Block) -> Block:
        self.localize_all(block.args, None)
        return super().visit_block(block)

    def visit_all(self, ops: Iterable[Op]) -> None:
        """Unlike in other passes, an op is looked at with its old operands, which have the layouts."""
        replaced, local_ops, on_own_shards, unshared = self.replaced, self.local_ops, self.on_own_shards, self.unshared
        sign = -1 if self.in_function else 1
        for op in ops:
            local = None
            if op.kind is not call and not op.regions:  # no two of these have one signature
                if (key := sign * (op.signature or signature_of(op))) not in on_own_shards:
                    on_own_shards[key] = self.find_local(op)
                local = on_own_shards[key]
            if local is None:
                self.lower(op)
                continue
            kind, attrs, count, numbers, types, _ = local
            made = local_ops.get(op)
            is_shared = made and made.attrs is attrs and made.kind is kind and not numbers
            if not made or not is_shared or (unshared and not unshared.isdisjoint(op.operands)):
                operands = tuple(map(replaced.get, op.operands[:count], op.operands)) + numbers
                results = made.results if made else tuple(map(self.retype, op.results, types))
                made = local_ops[op] = Op(kind, operands, results, attrs, op.origin)
            self.builder.ops.append(made)

    def find_local(self, op: Op) -> _Local | None:
        """None unless the op becomes one op, whose results have the same names."""
        if op.kind in COLLECTIVES:
            kind, attrs = self.steps.find_collective(op)
            made: Op | None = Op(kind, op.operands, op.results, attrs, op.origin)
        elif op.kind.is_reshard and op.kind is not reshard:
            made = find_single_op(op, self.rank)
        elif op.kind is remote or halo_axes(op) or op.kind in (*MANUAL, *PLAIN, *TRAVEL):
            made = None
        else:
            made = self.on_shards(op, op.operands)
        if made is None:
            return None
        types = [self.type_of(value, op.location) for value in op.results] if made.results else []
        is_uniform = not (op.kind.is_reshard or op.kind.local_rule or op.kind in _OF_ROWS)
        count = min(len(made.operands), len(op.operands))
        return _Local(made.kind, made.attrs, count, made.operands[count:], types, is_uniform)

    def lower(self, op: Op) -> None:
        if op.kind is function:
            self.in_function = True
            self.keep(op)
            self.in_function = False
        elif op.kind is call:
            if op not in self.local_ops or not self.unshared.isdisjoint(op.operands):
                results = self.localize_all(op.results, op.location)
                self.local_ops[op] = Op(call, self.operands_of(op), results, op.attrs, op.origin)
            self.keep(self.local_ops[op])
        elif op.regions:
            self.keep(self.on_shards(op, self.operands_of(op)))
        elif op.kind is not remote:
            self.replace(op.results, self.lower_to_several(op, self.operands_of(op)))
            self.local_ops.pop(op, None)
            self.unshared.update(op.results)
            self.indices.update(map(self.current, op.results) if op.kind is axis_index else ())

    def operands_of(self, op: Op) -> tuple[Value, ...]:
        return tuple(map(self.replaced.get, op.operands, op.operands))

    def lower_to_several(self, op: Op, operands: tuple[Value, ...]) -> Sequence[Value]:
        self.stand_at(op)
        if op.kind.is_reshard:
            return self.steps.lower(op, operands)
        if halo_axes(op):
            self.check_layouts(op)
            return self.steps.exchange_halo(op, operands)
        if op.kind in MANUAL:
            self.check_layouts(op)
            self.stand_at(op, op.origin.reason or "the manual region has it")
            return lower_manual(self.steps, op, operands)
        return [self.routing.lower(op, operands)]

    def on_shards(self, op: Op, operands: tuple[Value, ...]) -> Op:
        """This rank's part of an op that moves nothing."""
        if op.kind is reshard and not isinstance(op.operands[0], Literal):
            message = f"the reshard {op.results[0].name} is not lowered"
            raise InputError(message, op.location, "run `lower-reshards` first")
        results = self.localize_all(op.results, op.location)
        if op.kind in _OF_ROWS:
            return _for_one_block(op, results, self.rank).replace(operands=operands)
        attrs = op.attrs
        if not op.regions:
            types = tuple([value.type for value in op.operands + op.results])
            self.check_layouts(op)
            attrs = _local_attrs(op.kind, attrs, types, len(operands), self.rank) if op.kind.local_rule else attrs
        return Op(identity if op.kind is reshard else op.kind, operands, results, attrs, op.origin, op.regions)

    def check_layouts(self, op: Op) -> None:
        if (index := _find_misplaced(op)) is not None:
            if self.in_function and any(map(_shards_one_row, op.operands + op.results)):
                return  # factor rules pass over a dimension of size 1; the layouts were chosen for the full batch
            value = (op.operands + op.results)[index]
            message = f"{op.kind.name} cannot run on shards with {value.name} as {value.type}"
            raise InputError(message, op.location, "run `partition` and `lower-reshards` first")


@once_per_signature
def _find_misplaced(op: Op) -> int | None:
    """The first of the operands and results whose layout the factor rule does not allow."""
    if op.kind is full and op.attrs["value"] == 0:  # zeros suit any partial sum
        return None
    rule = rule_of(op)
    needs = tuple(map(_canonical_layout, op.operands))
    yields = tuple(filter(None, map(_canonical_layout, op.results)))
    strategy = settle(rule, yields[0].mesh, linear_groups(op), needs, yields)
    for index, (value, layout) in enumerate(zip(op.operands + op.results, strategy.needs + strategy.yields)):
        if value.layout and _canonical_layout(value) is not canonicalize_axes(layout, value.type.tensors[0].shape):
            return index
    return None


def _for_one_block(op: Op, results: tuple[Value, ...], rank: int) -> Op:
    """The ops of a micro-batch that depend on which rows of the batch the rank holds."""
    attrs, (local,) = dict(op.attrs), results
    if op.kind is not mesh_dropout:
        del attrs["blocks"]
        kind = slice_ if op.kind is mesh_rows else concat
        return op.replace(kind=kind, results=results, attrs=kind.bind(attrs, len(local.shape)))
    box = local_shard(TensorType(attrs["within"], local.dtype, op.results[0].layout), rank).box
    attrs["offset"] = tuple(offset + start for offset, (start, _) in zip(attrs["offset"], box))
    return op.replace(kind=dropout, results=results, attrs=dropout.bind(attrs, len(local.shape)))


def _shards_one_row(value: Value) -> bool:
    dims = value.layout.dim_axes if value.layout else ()
    return any(axes and size == 1 for axes, size in zip(dims, value.type.tensors[0].shape))


def _canonical_layout(value: Value) -> Layout | None:
    return value.layout and canonicalize_axes(value.layout, value.type.tensors[0].shape)


@cache
def _local_type(type_: Type, rank: int) -> Type:
    (tensor,) = type_.tensors
    local = tensor.reshaped(extent(local_shard(tensor, rank).box))
    return StackType(local) if isinstance(type_, StackType) else local


@cache
def _local_attrs(kind: OpDef, attrs: Attrs, types: tuple[TensorType, ...], operands: int, rank: int) -> Attrs:
    assert kind.local_rule is not None
    boxes = tuple(local_shard(tensor, rank).box for tensor in types)
    site = Site(tuple(tensor.shape for tensor in types[:operands]), boxes[:operands], boxes[operands:])
    return kind.bind(freeze(attrs | kind.local_rule(site, **attrs)), types[0].ndim)
