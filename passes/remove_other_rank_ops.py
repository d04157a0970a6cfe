"""Drops the ops, inputs and outputs whose mesh lacks the rank, also inside regions.

Needs a program whose reshards are lowered. An exchange stays if the rank is on either side of it; an operand that
only other ranks hold becomes a `remote`. Ops that have no mesh, such as `combine`, go only if nothing reads them.

Before:
    program p mesh(pp=2) {
      input x : f32[4] whole at(pp=1)
      h = exp(x) : f32[4] whole at(pp=1)
      y = mesh.exchange(h) : f32[4] whole at(pp=0)
      output y
    }
After:
    program p rank(0) world(2) mesh(pp=2) {
      h.1 = remote() : f32[4] whole at(pp=1)
      y = mesh.exchange(h.1) : f32[4] whole at(pp=0)
      output y
    }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from itertools import chain
from typing import Generic, TypeVar

from ircli.ir import Block, Builder, Input, Mesh, Names, Op, Output, Program, Type, Value
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops.scheduling import call, function
from ircli.ops.structure import remote, reshard
from ircli.pipeline import RankPass
from ircli.support.errors import InputError

T = TypeVar("T")
_Meshes = frozenset[Mesh | None]


class RemoveOtherRankOps(RankPass):
    name = "remove-other-rank-ops"

    _last: _Shared | None = None

    def run_for(self, program: Program, rank: int) -> Program:
        """Ranks that lie in the same meshes keep the same ops, so those are found once."""
        if self._last is None or self._last.program is not program:
            self._last = _Shared(program)
        shared = self._last
        key = tuple(rank in mesh for mesh in shared.meshes)
        if key not in shared.pruned:
            shared.pruned[key] = program if all(key) and not shared.has_helpers else self.prune(shared, rank)
        return shared.pruned[key].replace(rank=rank, world=shared.world)

    def prune(self, shared: _Shared, rank: int) -> Program:
        pruner, (inputs, ops, outputs) = _Pruner(shared.names, rank), shared.by_mesh
        pruned = shared.program.replace(
            inputs=tuple(inputs.find(rank)), ops=pruner.prune(ops.find(rank)), outputs=tuple(outputs.find(rank))
        )
        if pruner.saw_leftovers:
            pruned = remove_dead_ops(pruned, lambda op: op.kind.meshless or op.kind in (reshard, remote))
            for op in pruned.walk():
                if op.kind is reshard:
                    message = f"the reshard {op.results[0].name} is still in use on rank {rank}"
                    raise InputError(message, op.location, "run `lower-reshards` first")
        return pruned


class _Shared:
    """What all ranks need to know of one program."""

    def __init__(self, program: Program) -> None:
        self.program, self.world = program, program.count_ranks()
        self.meshes = [*{layout.mesh for layout in program.layouts()}]
        self.pruned: dict[tuple[bool, ...], Program] = {}
        self.has_helpers = any(kind.meshless or kind is reshard for kind in program.kinds())

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset([value.name for value in self.program.values()])

    @cached_property
    def by_mesh(self) -> tuple[_ByMesh[Input], _ByMesh[Op], _ByMesh[Output]]:
        return (
            _ByMesh(self.program.inputs, lambda entry: _meshes_of(entry.value.type)),
            _ByMesh(self.program.ops, _meshes_that_may_need),
            _ByMesh(self.program.outputs, lambda output: _meshes_of(output.value.type)),
        )


class _ByMesh(Generic[T]):
    """Ops or ports, sorted by mesh so that no stage reads them all. The mesh None has every rank."""

    def __init__(self, items: Sequence[T], meshes_of: Callable[[T], _Meshes]) -> None:
        self.items = items
        self.indices: defaultdict[_Meshes, list[int]] = defaultdict(list)
        for index, item in enumerate(items):
            self.indices[meshes_of(item)].append(index)

    def find(self, rank: int) -> list[T]:
        found = [indices for meshes, indices in self.indices.items() if _is_in_any(rank, meshes)]
        return [self.items[index] for index in sorted(chain(*found))]


def _is_in_any(rank: int, meshes: _Meshes) -> bool:
    return any(mesh is None or rank in mesh for mesh in meshes)


@cache
def _meshes_of(*types: Type) -> _Meshes:
    return frozenset(each.layout.mesh if each.layout else None for type_ in types for each in type_.tensors)


def _meshes_that_may_need(op: Op) -> _Meshes:
    if op.kind is function:
        (body,) = op.regions
        values = [*body.args, *[value for inner in body.ops for value in inner.results]]
        return _meshes_of(*{value.type for value in values})
    if op.regions or op.kind.meshless or op.kind in (call, reshard) or not op.results:
        return frozenset([None])
    if op.kind.is_reshard:
        return _meshes_of(*[value.type for value in op.operands + op.results])
    return _meshes_of(op.results[0].type)


class _Pruner:
    def __init__(self, names: frozenset[str], rank: int) -> None:
        self.builder = Builder(Names(names))
        self.rank = rank
        self.held: dict[Type, bool] = {}
        self.saw_leftovers = False
        self.functions: set[str] = set()

    def holds(self, value: Value) -> bool:
        """A value without a layout is on every rank."""
        type_ = value.type
        if type_ not in self.held:
            self.held[type_] = _is_in_any(self.rank, _meshes_of(type_))
        return self.held[type_]

    def prune(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        kept: list[Op] = []
        for op in ops:
            helper = op.kind.meshless or op.kind is reshard
            self.saw_leftovers |= helper
            if op.kind is function:
                self.prune_function(op, kept)
            elif op.kind is call:
                if op.attrs["function"] in self.functions:
                    kept.append(op)
            elif op.regions:
                if self.holds(op.operands[0]):
                    kept.append(self.prune_regions(op))
            elif not (op.kind.is_reshard or helper):
                if not op.results or self.holds(op.results[0]):
                    self.require_operands(op)
                    kept.append(op)
            elif op.kind.meshless or any(map(self.holds, op.operands + op.results)):
                operands = tuple([self.placeholder(value, op, kept) for value in op.operands])
                kept.append(op if operands == op.operands else op.with_operands(operands))
        return tuple(kept)

    def placeholder(self, value: Value, user: Op, kept: list[Op]) -> Value:
        if self.holds(value):
            return value
        absent = self.builder.value(value.type, value.name)
        kept.append(Op(remote, (), (absent,), remote.bind({}, 0), user.origin))
        return absent

    def require_operands(self, op: Op) -> None:
        for value in op.operands:
            if not self.holds(value):
                message = f"{op.kind.name} runs on rank {self.rank}, which does not hold {value.name}"
                raise InputError(message, op.location, "run `partition` and `lower-reshards` first")

    def prune_function(self, op: Op, kept: list[Op]) -> None:
        """A function runs on one mesh, which all that it takes and makes is on."""
        (body,) = op.regions
        if any(map(self.holds, (*body.args, *(value for inner in body.ops for value in inner.results)))):
            self.functions.add(op.attrs["name"])
            kept.append(op)

    def prune_regions(self, op: Op) -> Op:
        def keep_held(values: tuple[Value, ...]) -> tuple[Value, ...]:
            return tuple(filter(self.holds, values))

        regions = tuple(Block(self.prune(r.ops), keep_held(r.yields), keep_held(r.args)) for r in op.regions)
        return op.replace(operands=keep_held(op.operands), results=keep_held(op.results), regions=regions)
