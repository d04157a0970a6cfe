"""Interval analysis: the range that each value of a program stays in, and the inputs on which it depends."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ircli.ir import Block, Literal, Op, OpDef, Program, Value, dtypes, trace
from ircli.ir.op_rules import types_of
from ircli.ops import creation, indexing, reduction
from ircli.ops import elementwise as ew

Bounds = tuple[float, float]
Path = tuple[Value, ...]  # the first results of the composites within whose decompositions an op stands


class Range(NamedTuple):
    """A value with no `inputs` is a constant. The bounds may be wider than the truth, and never narrower."""

    low: float
    high: float
    inputs: frozenset[str] = frozenset()


class Analysed(NamedTuple):
    """A primitive op. `shown` is the op that the user sees: itself, or the composite that it is part of."""

    path: Path
    op: Op
    shown: Op
    operands: list[Range]
    results: list[Range]


def analyse(program: Program, all_inputs: frozenset[str]) -> list[Analysed]:
    """Every primitive that an output may depend on. What comes from other ranks may depend on `all_inputs`."""
    found: list[Analysed] = []
    args = [_any_value(entry.value, frozenset([entry.name])) for entry in program.inputs]
    _Analysis(all_inputs, found).block(program.body(), args, {}, (), None)
    return found


def _any_value(value: Value, inputs: frozenset[str]) -> Range:
    tensors = value.type.tensors
    return Range(*dtypes.limits(tensors[0].dtype if len(tensors) == 1 else "f64"), inputs)


def _live_ops(block: Block) -> Iterator[Op]:
    live, ops = set(block.yields), []
    for op in reversed(block.ops):
        if op.has_effects or op.kind.may_trap or op.loops or not live.isdisjoint(op.results):
            live.update(op.reads())
            ops.append(op)
    return reversed(ops)


class _Analysis(NamedTuple):
    all_inputs: frozenset[str]
    found: list[Analysed]

    def block(
        self, block: Block, args: Sequence[Range], scope: dict[Value, Range], path: Path, shown: Op | None
    ) -> list[Range]:
        scope.update(zip(block.args, args))
        for op in _live_ops(block):
            scope.update(zip(op.results, self.op(op, scope, path, shown or op)))
        return [_read(value, scope) for value in block.yields]

    def op(self, op: Op, scope: dict[Value, Range], path: Path, shown: Op) -> list[Range]:
        operands = [_read(value, scope) for value in op.operands]
        if op.kind.expansion and op.results and not op.kind.selects:
            inside = trace(op.kind, types_of(op.operands), op.attrs)
            return self.block(inside, operands, {}, (*path, op.results[0]), shown)
        inputs = frozenset[str]().union(*(_read(value, scope).inputs for value in op.reads()))
        if op.communicates:
            inputs = self.all_inputs
        for region in op.regions:
            args = [_any_value(arg, inputs) for arg in region.args]
            if op.loops:
                args = self._mark_counters(op, args, scope)
            self.block(region, args, scope, path, None)
        results = [_result(op, value, operands, inputs) for value in op.results]
        self.found.append(Analysed(path, op, shown, operands, results))
        return results

    def _mark_counters(self, loop: Op, args: list[Range], scope: Mapping[Value, Range]) -> list[Range]:
        """In a loop of a fixed length, a carried value that only constants and its like feed depends on no input."""
        body = loop.regions[0]
        varying = {arg for arg, start in zip(body.args, loop.operands[1:]) if _read(start, scope).inputs}
        varying |= {value for value in body.captures() if scope[value].inputs}
        size = -1
        while size < len(varying):
            size = len(varying)
            for op in body.ops:
                if op.communicates or not varying.isdisjoint(op.reads()):
                    varying.update(op.results)
            varying |= {arg for arg, following in zip(body.args, body.yields[1:]) if following in varying}
        if _read(loop.operands[0], scope).inputs or body.yields[0] in varying:
            return args
        return [each if arg in varying else each._replace(inputs=frozenset()) for arg, each in zip(body.args, args)]


def _read(value: Value, scope: Mapping[Value, Range]) -> Range:
    return Range(value.number, value.number) if isinstance(value, Literal) else scope[value]


def _result(op: Op, value: Value, operands: Sequence[Range], inputs: frozenset[str]) -> Range:
    widest = _any_value(value, inputs)
    if op.kind.rearranges:
        low, high = _hull(*operands)
    elif op.kind.looks_up:  # with an offset, an index outside the table gives 0
        low, high = _hull(operands[0], Range(0, 0))
    elif op.kind in _RULES:
        low, high = _RULES[op.kind](op, *operands)
    else:
        return widest
    # A bound that is NaN says nothing, and an integer that may leave its dtype wraps round.
    return Range(low, high, inputs) if widest.low <= low <= high <= widest.high else widest


def _hull(*ranges: Range) -> Bounds:
    return min(each.low for each in ranges), max(each.high for each in ranges)


def _product(x: Range, y: Range) -> Bounds:
    corners = [a * b if a and b else 0 for a in x[:2] for b in y[:2]]
    return min(corners), max(corners)


def _magnitude(x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), max(-x.low, x.high))


def _multiply(op: Op, x: Range, y: Range) -> Bounds:
    return _product(_magnitude(x), _magnitude(x)) if op.operands[0] is op.operands[1] else _product(x, y)


def _divide(op: Op, x: Range, y: Range) -> Bounds:
    if y.low > 0 or y.high < 0:
        return _product(x, Range(1 / y.high, 1 / y.low))
    return (0 if min(x.low, y.low) >= 0 else -math.inf), math.inf


def _sum(op: Op, x: Range) -> Bounds:
    count = op.operands[0].tensor.size // max(op.results[0].tensor.size, 1)
    return _product(x, Range(count, count))


def _cast(op: Op, x: Range) -> Bounds:
    if op.attrs["dtype"] == "bool":
        return 0, 1
    is_exact = dtypes.is_float(op.attrs["dtype"]) or not dtypes.is_float(op.operands[0].dtype)
    return x[:2] if is_exact else (min(x.low, 0), max(x.high, 0))


def _extreme(op: Op, x: Range) -> Bounds:
    return x[:2] if op.operands[0].tensor.size else (-math.inf, math.inf)


def _exp(number: float) -> float:
    return math.exp(number) if number < 700 else math.inf


def _ordering_rule(true_if_below: bool, strict: bool) -> Callable[[Op, Range, Range], Bounds]:
    def rule(op: Op, x: Range, y: Range) -> Bounds:
        x, y = (x, y) if true_if_below else (y, x)
        if dtypes.is_float(dtypes.promote(*(value.dtype for value in op.operands))) and math.inf in (x.high, -y.low):
            return False, (x.low < y.high if strict else x.low <= y.high)  # NaN makes it false
        return (x.high < y.low, x.low < y.high) if strict else (x.high <= y.low, x.low <= y.high)

    return rule


def _overlap(x: Range, y: Range) -> bool:
    return x.low <= y.high and y.low <= x.high


def _truth(x: Range) -> Bounds:
    return x.low > 0 or x.high < 0, x[:2] != (0, 0)


_RULES: dict[OpDef, Callable[..., Bounds]] = {
    creation.full: lambda op: (op.attrs["value"], op.attrs["value"]),
    creation.arange: lambda op: (op.attrs["offset"], op.attrs["offset"] + op.attrs["size"] - 1),
    creation.constant: lambda op: (min(op.attrs["values"], default=0), max(op.attrs["values"], default=0)),
    ew.add: lambda op, x, y: (x.low + y.low, x.high + y.high),
    ew.subtract: lambda op, x, y: (x.low - y.high, x.high - y.low),
    ew.negative: lambda op, x: (-x.high, -x.low),
    ew.multiply: _multiply,
    ew.divide: _divide,
    ew.remainder: lambda op, x, y: (0, y.high) if y.low > 0 else (-math.inf, math.inf),
    ew.square: lambda op, x: _product(_magnitude(x), _magnitude(x)),
    ew.abs_: lambda op, x: _magnitude(x)[:2],
    ew.sqrt: lambda op, x: (math.sqrt(max(x.low, 0)), math.sqrt(max(x.high, 0))),
    ew.rsqrt: lambda op, x: (0, math.inf),
    ew.exp: lambda op, x: (_exp(min(x.low, 699)), _exp(x.high)),
    ew.sigmoid: lambda op, x: (0, 1),
    ew.maximum: lambda op, x, y: (max(x.low, y.low), max(x.high, y.high)),
    ew.minimum: lambda op, x, y: (min(x.low, y.low), min(x.high, y.high)),
    ew.where: lambda op, condition, x, y: _hull(*(x if taken else y for taken in _truth(condition))),
    ew.cast: _cast,
    ew.less: _ordering_rule(true_if_below=True, strict=True),
    ew.less_equal: _ordering_rule(true_if_below=True, strict=False),
    ew.greater: _ordering_rule(true_if_below=False, strict=True),
    ew.greater_equal: _ordering_rule(true_if_below=False, strict=False),
    ew.equal: lambda op, x, y: (0, _overlap(x, y)),
    ew.not_equal: lambda op, x, y: (not _overlap(x, y), 1),
    ew.logical_and: lambda op, x, y: (_truth(x)[0] and _truth(y)[0], _truth(x)[1] and _truth(y)[1]),
    ew.logical_or: lambda op, x, y: (_truth(x)[0] or _truth(y)[0], _truth(x)[1] or _truth(y)[1]),
    ew.logical_not: lambda op, x: (not _truth(x)[1], not _truth(x)[0]),
    reduction.sum_: _sum,
    reduction.cumsum: lambda op, x: _product(x, Range(1, op.operands[0].tensor.size)),
    reduction.max_: _extreme,
    reduction.min_: _extreme,
    **dict.fromkeys((ew.tanh, ew.sin, ew.cos, ew.erf, ew.sign), lambda op, x: (-1, 1)),
    **dict.fromkeys(
        (reduction.argmax, reduction.argmin, indexing.argsort), lambda op, x: (0, op.operands[0].tensor.size - 1)
    ),
}
