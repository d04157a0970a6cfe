"""What a program asks of its inputs, found by following each use back to them.

This guides the choice of sample inputs and nothing else, so a miss costs a sample and never a verdict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ircli.ir import Attrs, Literal, Number, Op, OpDef, Program, Type, Value, dtypes, trace
from ircli.ir.op_rules import types_of
from ircli.ir.ports import tied_names
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops import elementwise as ew
from ircli.ops import reduction
from ircli.ops.control import assign_out_
from ircli.ops.shape import pad


class Demand(NamedTuple):
    below: int | None = None  # it indexes a dimension of this size
    unguarded: bool = False  # and does so without passing a `where`
    markers: frozenset[int] = frozenset()  # it is compared with these, as labels are with `ignore_index`
    positive: bool = False

    def merge(self, other: Demand) -> Demand:
        below = min((bound for bound in (self.below, other.below) if bound is not None), default=None)
        unguarded, positive = self.unguarded or other.unguarded, self.positive or other.positive
        return Demand(below, unguarded, self.markers | other.markers, positive)


_NONE, _POSITIVE = Demand(), Demand(positive=True)
_KEEP_VALUES = {ew.cast, ew.maximum, ew.minimum, pad, assign_out_}  # beside the ops that only rearrange
_KEEP_SIGN = {ew.add, ew.multiply, ew.divide}
_KEEP_SIGN |= {reduction.sum_, reduction.max_, reduction.min_, reduction.prod_, reduction.cumsum}
_NEED_POSITIVE = {ew.sqrt, ew.rsqrt, ew.log, ew.log1p}

Demands = defaultdict[Value, Demand]


def demands_of(program: Program) -> dict[str, Demand]:
    """The demand on each input, under the first of its tied names."""
    found = _follow(unpack_vectors(program).ops, defaultdict(Demand))
    tied = tied_names([program])
    demands: dict[str, Demand] = {}
    for entry in program.inputs:
        name = tied[entry.name][0]
        demands[name] = demands.get(name, _NONE).merge(found[entry.value])
    return demands


def _follow(ops: Sequence[Op], demands: Demands) -> Demands:
    for op in reversed(ops):
        asked = tuple(demands[value] for value in op.results)
        for region in op.regions:
            _add(demands, zip(reversed(region.yields), reversed(asked)))
            _follow(region.ops, demands)
            _add(demands, zip(reversed(op.operands), [demands[arg] for arg in reversed(region.args)]))
        if op.kind.expansion:
            _add(demands, zip(op.operands, _follow_composite(op.kind, types_of(op.operands), op.attrs, asked)))
        else:
            _add(demands, _own_demands(op))
            for demand in asked:
                _add(demands, _pass_on(op, demand))
    return demands


def _add(demands: Demands, more: Iterable[tuple[Value, Demand]]) -> None:
    for value, demand in more:
        if demand != _NONE:
            demands[value] = demands[value].merge(demand)


@cache
def _follow_composite(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, asked: tuple[Demand, ...]) -> list[Demand]:
    block = trace(kind, operands, attrs)
    demands = _follow(block.ops, defaultdict(Demand, zip(block.yields, asked)))
    return [demands[arg] for arg in block.args]


def _literal_number(op: Op) -> Number | None:
    return next((value.number for value in op.operands if isinstance(value, Literal)), None)


def _own_demands(op: Op) -> list[tuple[Value, Demand]]:
    """What a primitive asks of its operands, whatever is asked of its results."""
    kind, operands, attrs = op.kind, op.operands, op.attrs
    if kind.takes_indices:
        size = attrs["size"] if "size" in attrs else operands[0].shape[attrs.get("axis", 0)]
        offset = attrs.get("offset")
        return [(operands[1], Demand(size + (offset or 0), unguarded=offset is None))]
    if kind in (ew.equal, ew.not_equal) and type(number := _literal_number(op)) is int:
        return [(value, Demand(markers=frozenset([number]))) for value in operands]
    if kind in _NEED_POSITIVE or (kind is ew.power and not _is_integer(operands[1])):
        return [(operands[0], _POSITIVE)]
    if kind in (ew.divide, ew.floor_divide, ew.remainder) and dtypes.is_integer(operands[1].dtype):
        return [(operands[1], _POSITIVE)]
    return []


def _pass_on(op: Op, demand: Demand) -> list[tuple[Value, Demand]]:
    """What a demand on a primitive's result asks of its operands."""
    kind, operands, number = op.kind, op.operands, _literal_number(op)
    if kind.rearranges or kind.is_reshard or kind in _KEEP_VALUES:
        return [(value, demand) for value in operands]
    if kind is ew.where:
        return [(value, demand._replace(unguarded=False)) for value in operands[1:]]
    if kind.looks_up:
        return [(operands[0], demand)]
    if kind is ew.add and demand.below is not None and type(number) is int and 0 <= number < demand.below:
        return [(value, Demand(demand.below - number, demand.unguarded)) for value in operands]
    if demand.positive and _passes_sign(op):
        return [(value, _POSITIVE) for value in operands]
    return []


def _is_integer(exponent: Value) -> bool:
    return float(exponent.number).is_integer() if isinstance(exponent, Literal) else not dtypes.is_float(exponent.dtype)


def _passes_sign(op: Op) -> bool:
    """Whether operands between 0 and 1 help to make the result positive. A square needs no help."""
    if op.kind is ew.multiply and op.operands[0] is op.operands[1]:
        return False
    return op.kind in _KEEP_SIGN or (op.kind is ew.subtract and _literal_number(op) is not None)
