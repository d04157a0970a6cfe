"""What a program asks of its inputs, found by following each use back to them.

This guides the choice of sample inputs and nothing else, so a miss costs a sample and never a verdict.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from ircli.ir import Attrs, Literal, Op, OpDef, Program, Type, Value, dtypes, trace
from ircli.ir.infer import types_of
from ircli.ir.ports import tied_names
from ircli.ir.rewriting.vectors import unpack_vectors


class Demand(NamedTuple):
    below: int | None = None  # it indexes a dimension of this size
    unguarded: bool = False  # and does so without passing a `where`
    markers: frozenset[int] = frozenset()  # it is compared with these, as labels are with `ignore_index`
    positive: bool = False

    def joined(self, other: Demand) -> Demand:
        below = min((bound for bound in (self.below, other.below) if bound is not None), default=None)
        unguarded, positive = self.unguarded or other.unguarded, self.positive or other.positive
        return Demand(below, unguarded, self.markers | other.markers, positive)


_NONE, _POSITIVE = Demand(), Demand(positive=True)
_REARRANGE = {
    *("identity", "stop_gradient", "cast", "reshape", "transpose", "broadcast_to", "concat", "split", "slice"),
    *("pad", "flip", "roll", "assign_out_", "maximum", "minimum"),
}
_KEEP_SIGN = {"add", "multiply", "divide", "sum", "max", "min", "prod", "cumsum"}
_NEED_POSITIVE = {"sqrt", "rsqrt", "log", "log1p"}

Demands = defaultdict[Value, Demand]


def demands_of(program: Program) -> dict[str, Demand]:
    """The demand on each input, under the first of its tied names."""
    found = _follow(unpack_vectors(program).ops, defaultdict(Demand))
    tied = tied_names([program])
    demands: dict[str, Demand] = {}
    for entry in program.inputs:
        name = tied[entry.name][0]
        demands[name] = demands.get(name, _NONE).joined(found[entry.value])
    return demands


def _follow(ops: Sequence[Op], demands: Demands) -> Demands:
    for op in reversed(ops):
        asked = tuple(demands[value] for value in op.results)
        for region in op.regions:
            _add(demands, zip(reversed(region.yields), reversed(asked)))
            _follow(region.ops, demands)
            _add(demands, zip(reversed(op.operands), [demands[arg] for arg in reversed(region.args)]))
        if op.kind.expansion:
            _add(demands, zip(op.operands, _through(op.kind, types_of(op.operands), op.attrs, asked)))
        else:
            _add(demands, _of_primitive(op, asked))
    return demands


def _add(demands: Demands, more: Iterable[tuple[Value, Demand]]) -> None:
    for value, demand in more:
        if demand != _NONE:
            demands[value] = demands[value].joined(demand)


@cache
def _through(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, asked: tuple[Demand, ...]) -> list[Demand]:
    block = trace(kind, operands, attrs)
    demands = _follow(block.ops, defaultdict(Demand, zip(block.yields, asked)))
    return [demands[arg] for arg in block.args]


def _of_primitive(op: Op, asked: Sequence[Demand]) -> Iterator[tuple[Value, Demand]]:
    name, operands, attrs = op.kind.name, op.operands, op.attrs
    number = next((value.number for value in operands if isinstance(value, Literal)), None)
    if name in ("embedding", "take_along_axis", "segment_sum", "sum_along_axis"):
        size = attrs["size"] if "size" in attrs else operands[0].shape[attrs.get("axis", 0)]
        yield operands[1], Demand(size + (attrs["offset"] or 0), unguarded=attrs["offset"] is None)
    elif name in ("equal", "not_equal") and type(number) is int:
        yield from ((value, Demand(markers=frozenset([number]))) for value in operands)
    elif name in _NEED_POSITIVE or (name == "power" and not _is_whole(operands[1])):
        yield operands[0], _POSITIVE
    elif name in ("divide", "floor_divide", "remainder") and dtypes.is_integer(operands[1].dtype):
        yield operands[1], _POSITIVE
    for demand in asked:
        if name in _REARRANGE or op.kind.is_reshard:
            yield from ((value, demand) for value in operands)
        elif name == "where":
            yield from ((value, demand._replace(unguarded=False)) for value in operands[1:])
        elif name in ("embedding", "take_along_axis"):
            yield operands[0], demand
        elif name == "add" and demand.below is not None and type(number) is int and 0 <= number < demand.below:
            yield from ((value, Demand(demand.below - number, demand.unguarded)) for value in operands)
        elif demand.positive and _passes_sign(name, operands, number is not None):
            yield from ((value, _POSITIVE) for value in operands)


def _is_whole(exponent: Value) -> bool:
    return float(exponent.number).is_integer() if isinstance(exponent, Literal) else not dtypes.is_float(exponent.dtype)


def _passes_sign(name: str, operands: Sequence[Value], with_number: bool) -> bool:
    """Whether operands between 0 and 1 help to make the result positive. A square needs no help."""
    if name == "multiply" and operands[0] is operands[1]:
        return False
    return name in _KEEP_SIGN or (name == "subtract" and with_number)
