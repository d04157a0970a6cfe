"""The whole program as a graph in which equal computations are one node, whatever they are called."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from functools import cache
from itertools import product
from math import isfinite
from typing import NamedTuple

from ircli.ir import Block, Literal, Number, Op, OpDef, Program, Shape, TensorType, Value, dtypes, rule_of, trace
from ircli.ir.ports import Result
from ircli.ir.rewriting.blocks import trace_blocks
from ircli.ops import elementwise
from ircli.ops.creation import full
from ircli.ops.shape import broadcast_to, reshape
from ircli.verify.proof.partial_sums import Reduction, Scale, to_fraction
from ircli.verify.proof.traps import Guards
from ircli.verify.structure import counterparts


class Node:
    """A global tensor. `name` and `op` are for messages. A `maker` is a primitive op, or one that selects."""

    __slots__ = ("dtype", "maker", "name", "op", "shape")

    def __init__(self, name: str, shape: Shape = (), op: Op | None = None, dtype: str = "") -> None:
        self.name, self.shape, self.op, self.dtype = name, shape, op, dtype
        self.maker: ReferenceOp | None = None


# Tensors of any shape that hold one number everywhere.
ONE = Node("a constant")
_NOT_FINITE = {name: Node(name) for name in ("inf", "-inf", "nan")}
CONSTANTS = frozenset({ONE, *_NOT_FINITE.values()})
_COPIES_IF_TYPE_STAYS = (elementwise.identity, elementwise.stop_gradient, elementwise.cast, reshape, broadcast_to)


class Ref(NamedTuple):
    """A value of the whole program: `scale` times a node. Scaling makes no node, so ranks may scale elsewhere."""

    node: Node
    scale: Scale
    type: TensorType


class ReferenceOp:
    """One op of the whole program. A composite has one of its own, beside those of its decomposition.

    `guards` has an entry for each place where it stands.
    """

    __slots__ = ("guards", "number", "op", "operands", "results", "rule")

    def __init__(self, op: Op, operands: tuple[Ref, ...], results: Sequence[Ref], number: int) -> None:
        self.number = number  # in program order
        self.op, self.operands, self.results, self.rule = op, operands, results, rule_of(op)
        self.guards: list[Guards] = []


class Choice(NamedTuple):
    """One result of a branch."""

    condition: Ref
    sides: tuple[Ref, ...]
    result: Ref


class Loop:
    """`starts` and `nexts` begin with the condition. `args` stand for the carried values of any one iteration."""

    def __init__(
        self, parent: Loop | None, guards: Guards, starts: list[Ref], args: list[Ref], results: list[Ref]
    ) -> None:
        self.parent, self.guards, self.starts, self.args, self.results = parent, guards, starts, args, results
        self.nexts: list[Ref] = []


@cache
def constant(number: Number, dtype: str) -> tuple[Node, Scale]:
    """An integer must be one that its dtype holds."""
    if dtype == "bool":
        return ONE, int(bool(number))
    if not dtypes.is_float(dtype):
        return ONE, int(number)
    number = dtypes.constant_value(number, dtype)
    return (ONE, to_fraction(number)) if isfinite(number) else (_NOT_FINITE[repr(float(number))], 1)


def literal_value(literal: Literal, user: Op | None) -> tuple[Node, Scale]:
    dtype = elementwise.literal_dtype(user) if user and literal.dtype == "float" else literal.dtype
    return constant(literal.number, dtype)


def is_constant(op: Op) -> bool:
    """Whether the op fills a tensor with a number that does not wrap round."""
    if op.kind is not full:
        return False
    number, dtype = op.attrs["value"], op.attrs["dtype"]
    return not dtypes.is_integer(dtype) or dtypes.in_normal_range(number, dtype)


def element_type(value: Value) -> TensorType:
    """A stack is treated as its element is: all that it holds is sharded alike."""
    return value.type.tensors[0].bare


@cache
def may_scale(kind: OpDef) -> bool:
    return kind.is_reshard or kind in (
        *_COPIES_IF_TYPE_STAYS,
        elementwise.negative,
        elementwise.divide,
        elementwise.multiply,
    )


def scaling(op: Op, numbers: Sequence[Scale | None]) -> tuple[int, Scale] | None:
    """The operand and the factor, if all that `op` does is to scale one operand. `numbers` are the constant ones."""
    kind, result = op.kind, op.results[0].type.bare if op.results else None
    same = [index for index, value in enumerate(op.operands) if value.type.bare is result]
    if kind.is_reshard or kind in _COPIES_IF_TYPE_STAYS:
        return (0, 1) if same else None
    if not same or not isinstance(result, TensorType) or not dtypes.is_float(result.dtype):
        return None
    if kind is elementwise.negative:
        return 0, -1
    if kind is elementwise.divide and 0 in same and numbers[1]:
        return 0, 1 / Fraction(numbers[1])
    if kind is elementwise.multiply:
        return next(((index, factor) for index in same if (factor := numbers[1 - index]) is not None), None)
    return None


class Reference:
    def __init__(self, program: Program, world: int = 1) -> None:
        self._counts = [count for count in range(2, world + 1) if world % count == 0]  # of blocks
        self.inputs: dict[str, Ref] = {}
        self.users_by_kind: defaultdict[tuple[OpDef, int, Node | None], list[ReferenceOp]] = defaultdict(list)
        self.uses: defaultdict[Node, list[ReferenceOp]] = defaultdict(list)
        self.seams: defaultdict[tuple[Node, int], list[ReferenceOp]] = defaultdict(list)  # by an operand and the axis
        self.in_blocks: defaultdict[Node, list[ReferenceOp]] = defaultdict(
            list
        )  # by the first operand, until they are added
        self.stands_for: dict[
            Node, list[tuple[Node, Scale]]
        ] = {}  # a result of an op in blocks, as multiples of others
        self.choices: defaultdict[Node, list[Choice]] = defaultdict(list)  # by the condition
        self.loops: list[Loop] = []
        self.factors: set[Scale] = set()  # all that it scales by
        self._open: Loop | None = None
        self._guards: Guards = frozenset()
        self._ops: dict[Hashable, ReferenceOp] = {}
        self._reductions: dict[Hashable, Reduction] = {}
        for entry in program.inputs:
            names = (entry.name, *entry.aliases)
            known = next(filter(None, map(self.inputs.get, names)), None)
            self.inputs |= dict.fromkeys(names, known or input_ref(entry.name, entry.value))
        refs = self.add_block(program.body(), [self.inputs[entry.name] for entry in program.inputs])
        self.outputs = {Result(output.name, output.update): ref for output, ref in zip(program.outputs, refs)}
        self.outputs |= {name: self.outputs[own] for name, own in counterparts(program).items()}

    def add_block(self, block: Block, args: Iterable[Ref]) -> list[Ref]:
        return self._block(block, args, {}, None)

    def reduction(self, source: Hashable, variant: Hashable, kind: str, extents: Shape) -> Reduction:
        """The one reduction that arises at `source`. Terms of different variants do not add up to a value."""
        if (key := (source, variant, extents)) not in self._reductions:
            self._reductions[key] = Reduction(source, kind, extents, variant)
        return self._reductions[key]

    def add_blocks(self, node: Node) -> None:
        """Adds the ops that read the node as they are in blocks, for each number of shards that the world allows."""
        for theirs in self.in_blocks.pop(node):
            kind, types = theirs.op.kind, tuple([ref.type for ref in theirs.operands])
            unsharded = [dim for dim, factors in enumerate(theirs.rule.operands[0]) if not factors]
            for along, count, guards in product(unsharded, self._counts, theirs.guards):
                if count > node.shape[along] or not (
                    inside := trace_blocks(kind, types, theirs.op.attrs, along, count)
                ):
                    continue
                self._guards = guards
                for own, ref in zip(self._block(inside, theirs.operands, {}, theirs.op), theirs.results):
                    if own.scale and own.node not in CONSTANTS:
                        self.stands_for.setdefault(own.node, []).append((ref.node, Fraction(ref.scale) / own.scale))

    def _block(self, block: Block, args: Iterable[Ref], scope: dict[Value, Ref], within: Op | None) -> list[Ref]:
        """`within` is the user's op that the block is a decomposition of."""

        def read(value: Value, user: Op | None = None) -> Ref:
            if isinstance(value, Literal):
                return Ref(*literal_value(value, user), value.tensor)
            return scope[value]

        scope.update(zip(block.args, args))
        for op in block.ops:
            operands = tuple([read(value, op) for value in op.operands])
            results = self._regions(op, operands, scope) if op.regions else self._op(op, operands, within or op)
            scope.update(zip(op.results, results, strict=True))
        return list(map(read, block.yields))

    def _op(self, op: Op, operands: tuple[Ref, ...], shown: Op) -> Sequence[Ref]:
        if op.kind.effects and not op.kind.expansion:  # it gets no ReferenceOp, so no op of a rank is ever taken for it
            return _new_nodes(op.results, shown)
        if (folded := self._fold(op, operands)) is not None:
            return folded
        key = (op.kind, op.attrs, operands, tuple([value.type.bare for value in op.results]))
        reference_op = self._ops.get(key)
        if reference_op is None or self._guards not in reference_op.guards:
            results = self._results(op, operands, shown)  # the parts of a composite learn of a new place too
            reference_op = reference_op or self._add_op(key, op, operands, results)
            reference_op.guards.append(self._guards)
        return reference_op.results

    def _fold(self, op: Op, operands: tuple[Ref, ...]) -> list[Ref] | None:
        """The results, if they are constants or multiples of an operand, which make no node."""
        if is_constant(op):
            return [Ref(*constant(op.attrs["value"], op.attrs["dtype"]), element_type(op.results[0]))]
        if any(0 in ref.type.shape for ref in operands) and (number := _empty_reduction(op)) is not None:
            return [Ref(ONE, number, element_type(value)) for value in op.results]
        scaled = may_scale(op.kind) and scaling(op, [ref.scale if ref.node is ONE else None for ref in operands])
        if not scaled:
            return None
        (node, scale, type_), factor = operands[scaled[0]], scaled[1]
        if factor != 1 and node in CONSTANTS - {ONE}:
            return None
        self.factors.add(factor)
        if factor != 1 and node is ONE and not dtypes.in_normal_range(scale * factor, type_.dtype):
            return None
        return [Ref(node if factor else ONE, scale * factor, type_)]

    def _results(self, op: Op, operands: tuple[Ref, ...], shown: Op) -> list[Ref]:
        if op.kind.expansion is None:
            return _new_nodes(op.results, shown)
        inside = trace(op.kind, tuple([value.type.bare for value in op.operands]), op.attrs)
        return self._block(inside, operands, {}, shown)

    def _add_op(self, key: Hashable, op: Op, operands: tuple[Ref, ...], results: list[Ref]) -> ReferenceOp:
        reference_op = self._ops[key] = ReferenceOp(op, operands, results, len(self._ops))
        self.users_by_kind[op.kind, 0, None].append(reference_op)
        if op.kind.block_rule and not op.kind.declared_at and operands[0].node not in CONSTANTS:  # no plug-in's
            self.in_blocks[operands[0].node].append(reference_op)
        for ref in results if op.kind.selects or not op.kind.expansion else ():
            if ref.scale == 1 and ref.node not in CONSTANTS and not (operands and ref.node is operands[0].node):
                ref.node.maker = reference_op
        for index, ref in enumerate(operands):
            self.users_by_kind[op.kind, index, ref.node].append(reference_op)
            self.uses[ref.node].append(reference_op)
            if reference_op.rule.seam:
                self.seams[ref.node, reference_op.rule.seam.axis].append(reference_op)
        return reference_op

    def _regions(self, op: Op, operands: tuple[Ref, ...], scope: dict[Value, Ref]) -> list[Ref]:
        results, outer, condition = _new_nodes(op.results, op), self._guards, operands[0]

        def inside(region: Block, args: Sequence[Ref], guard: Hashable) -> list[Ref]:
            self._guards = outer | {guard}
            yields = self._block(region, args, scope, None)
            self._guards = outer
            return yields

        if op.loops:
            loop = self._open = Loop(self._open, outer, list(operands), _new_nodes(op.regions[0].args, op), results)
            loop.nexts = inside(op.regions[0], loop.args, loop)
            self._open = loop.parent
            self.loops.append(loop)
        else:
            sides = [inside(region, (), (i, condition.node, condition.scale)) for i, region in enumerate(op.regions)]
            self.choices[condition.node] += [Choice(condition, *pair) for pair in zip(zip(*sides), results)]
        return results


def _empty_reduction(op: Op) -> int | None:
    """What a sum or a product of no terms is. Every rank has all of it, so that shares would count it too often."""
    if op.kind.expansion or op.kind.may_trap or op.kind.accepts_stacks:
        return None
    rule = rule_of(op)
    return {"sum": 0, "prod": 1}.get(rule.reduction) if any(not rule.sizes[f] for f in rule.reduced) else None


def input_ref(name: str, value: Value) -> Ref:
    """A node of which nothing is known."""
    type_ = element_type(value)
    return Ref(Node(name, type_.shape, None, type_.dtype), 1, type_)


def _new_nodes(values: Sequence[Value], shown: Op) -> list[Ref]:
    names = (value.name if value in shown.results else f"a step of {shown.kind.name}" for value in values)
    types = map(element_type, values)
    return [Ref(Node(name, type_.shape, shown, type_.dtype), 1, type_) for name, type_ in zip(names, types)]
