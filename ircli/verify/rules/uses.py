"""Finds the distinct uses of ops that a plug-in has declared or changed, and what each asks of its rules."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ircli.ir import (
    REGISTRY,
    Attrs,
    Builder,
    Literal,
    Number,
    Op,
    OpDef,
    Program,
    TensorType,
    Value,
    dtypes,
    trace,
    walk,
)
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.elementwise import stop_gradient
from ircli.runtime.kernels import find_kernel
from ircli.support.errors import Location
from ircli.support.plugins import is_built_in


class Use(NamedTuple):
    """An op with its attributes, on tensors of certain types and on numbers."""

    kind: OpDef
    operands: tuple[TensorType | Number, ...]
    attrs: Attrs

    @staticmethod
    def of(op: Op) -> Use:
        operands = (x.number if isinstance(x, Literal) else x.type.tensors[0].bare for x in op.operands)
        return Use(op.kind, tuple(operands), op.attrs)

    def build(self, builder: Builder | None = None) -> Op:
        """The op, on new values. Raises IllFormed if its type rule refuses them."""
        builder = builder or Builder()
        operands = [builder.value(x) if isinstance(x, TensorType) else Literal(x) for x in self.operands]
        builder.emit(self.kind, operands, self.attrs)
        return builder.ops[-1]

    def __str__(self) -> str:
        attrs = (f"{name}={value}" for name, value in self.attrs.items() if value is not None)
        return f"{self.kind}({', '.join([*map(repr, self.operands), *attrs])})"


class Need(NamedTuple):
    """What is trusted of a use: its factor rule if it may be `sharded`, and the gradients of these operands."""

    location: Location | None = None
    sharded: bool = True
    gradients: frozenset[int] = frozenset()


def plugin_uses(programs: Sequence[Program]) -> dict[Use, Need]:
    kinds = set(filter(_has_rules_to_test, REGISTRY.values()))
    if not kinds:
        return {}
    uses: dict[Use, Need] = {}
    patterns: set[object] = set()
    seen: set[Use] = set()
    for program in sorted(map(unpack_vectors, programs), key=lambda program: program.rank is not None):
        for use, location in _uses_in(program.ops, kinds, seen):
            pattern = (use.kind, use.attrs, *((x.ndim, x.dtype) for x in use.operands if isinstance(x, TensorType)))
            if program.rank is None:
                uses[use] = Need(location)
            elif pattern not in patterns and all(x.size for x in use.operands if isinstance(x, TensorType)):
                # A rank's op may hold what the local rule gave, and that rule is never applied twice.
                uses[use] = Need(location, sharded=use.kind.local_rule is None)
            else:
                continue
            patterns.add(pattern)
        if not uses:
            continue
        for use, operands in _find_gradient_uses_of_loss(program):
            if use in uses:
                uses[use] = uses[use]._replace(gradients=uses[use].gradients | operands)
    return uses


def _has_rules_to_test(kind: OpDef) -> bool:
    if kind.communicates or kind.regions:
        return False
    rules = list(filter(None, (kind.type_rule, kind.factor_rule, kind.gradient_rule, kind.local_rule)))
    # Whoever registers a kernel loads the built-in ones first, so until then there is none to look for.
    loaded = "ircli.runtime.numpy_backend" in sys.modules
    kernels = list(filter(None, (find_kernel(kind, dtype) for dtype in dtypes.LONG_NAMES))) if loaded else []
    if kind.declared_at is None:
        return not all(map(is_built_in, filter(None, [*rules, *kernels, kind.expansion])))
    if kind.effects and not (kind.expansion or kind.factor_rule or kind.gradient_rule):
        return False  # the proof takes no op of a rank for it, and calling it acts outside the program
    return bool(rules or kernels)


def _uses_in(
    ops: Iterable[Op], kinds: Collection[OpDef], seen: set[Use], within: Location | None = None
) -> Iterator[tuple[Use, Location | None]]:
    """The uses of the `kinds` that were not `seen`, also inside decompositions."""
    for op in walk(ops):
        if (op.kind in kinds or op.kind.expansion) and (use := Use.of(op)) not in seen:
            seen.add(use)
            if op.kind in kinds:
                yield use, op.location or within
            if op.kind.expansion:
                inside = trace(op.kind, types_of(op.operands), op.attrs)
                yield from _uses_in(inside.ops, kinds, seen, op.location or within)


def _find_gradient_uses_of_loss(program: Program) -> Iterator[tuple[Use, frozenset[int]]]:
    name = program.plan.train.loss
    if name is not None:
        losses = [output.value for output in program.outputs if output.name == name]
        losses = losses or [value for value in program.values() if value.name == name]
        trained = [entry.value for entry in program.inputs if entry.is_trained]
        yield from _find_gradient_uses(program.ops, trained, losses)


def _find_gradient_uses(
    ops: Sequence[Op], wanted: Iterable[Value], results: Iterable[Value]
) -> Iterator[tuple[Use, frozenset[int]]]:
    """The uses whose gradient rule lies between the `wanted` values and the `results`, with the operands it serves."""
    later: defaultdict[Value, list[Value]] = defaultdict(list)
    earlier: defaultdict[Value, list[Value]] = defaultdict(list)
    for op in walk(ops):
        for source, target in _flows(op):
            if is_differentiable(source) and is_differentiable(target):
                later[source].append(target)
                earlier[target].append(source)
    active, needed = _find_reachable(wanted, later), _find_reachable(results, earlier)
    for op in walk(ops):
        operands = frozenset(at for at, value in enumerate(op.operands) if value in active)
        if not operands or needed.isdisjoint(op.results):
            continue
        if op.kind.gradient_rule:
            yield Use.of(op), operands
        elif op.kind.expansion:
            inside = trace(op.kind, types_of(op.operands), op.attrs)
            yields = [inner for inner, value in zip(inside.yields, op.results) if value in needed]
            yield from _find_gradient_uses(inside.ops, [inside.args[at] for at in operands], yields)


def _flows(op: Op) -> Iterator[tuple[Value, Value]]:
    """The pairs of values along which a gradient may flow back."""
    if op.regions:
        for index, (sources, result) in enumerate(zip(op.sources(), op.results)):
            carried = op.regions[0].args[index : index + 1]
            yield from ((source, target) for source in sources for target in (result, *carried))
    elif op.kind is not stop_gradient:
        targets = op.results if op.kind.writes is None else (*op.results, op.operands[op.kind.writes])
        yield from ((source, target) for source in op.operands for target in targets)


def _find_reachable(starts: Iterable[Value], neighbours: Mapping[Value, Sequence[Value]]) -> set[Value]:
    reached = set(starts)
    waiting = list(reached)
    while waiting:
        new = set(neighbours.get(waiting.pop(), ())) - reached
        reached |= new
        waiting += new
    return reached
