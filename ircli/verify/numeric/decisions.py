"""The ops that act differently on different values: comparisons, clamps, branches, look-ups and narrowing casts.

Away from these a program is smooth, so two programs that agree on random inputs agree near them too. A test says
nothing of a case that no trial has reached.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ircli.analysis.intervals import Analysed, Path
from ircli.ir import Op, OpDef, Program, Value, dtypes
from ircli.ops import elementwise as ew
from ircli.ops import shape
from ircli.ops.control import if_, while_
from ircli.ops.reduction import max_, min_
from ircli.runtime.arrays import Array

Key = tuple[Path, OpDef, Value | None]
Classifier = Callable[[Sequence[Array], Sequence[Array]], Array]  # from operands and results, a side per element

_TINY, _INFINITE = 1e-6, 1e9
_KEEP_TRUTH = (ew.logical_not, ew.identity, shape.reshape, shape.broadcast_to, shape.transpose)

BELOW, EQUAL, ABOVE, UNORDERED = -1, 0, 1, 2
COMPARISONS = {
    ew.greater: operator.gt,
    ew.greater_equal: operator.ge,
    ew.less: operator.lt,
    ew.less_equal: operator.le,
    ew.equal: operator.eq,
    ew.not_equal: operator.ne,
}


class Limits(NamedTuple):
    """Where numbers stop behaving as they do in the whole program."""

    edges: Mapping[int, list[int]] = {}  # see `shard_edges`
    narrow: Collection[str] = ()  # see `narrower_dtypes`
    integers_as_floats: bool = False  # integers pass through floats, which hold only so many digits


class Case(NamedTuple):
    """It is reached once any element is on one of `sides`. `text` completes "no input ..."."""

    text: str
    sides: frozenset[int]


@dataclass(eq=False)
class Decision:
    """One such op, of the whole program or of a `rank`. `cases` holds those that a trial has yet to reach."""

    rank: int | None
    at: Analysed
    classify: Classifier
    cases: list[Case]
    counterparts: list[Decision] = field(default_factory=list)
    condition: Decision | None = None  # of a `where`: the comparison that it reads

    @property
    def op(self) -> Op:
        return self.at.op

    @property
    def inputs(self) -> frozenset[str]:
        deciding = self.at.operands[:1] if self.op.kind in (ew.where, if_, while_) else self.at.operands
        deciding = deciding[1:] if self.op.kind.takes_indices else deciding
        return frozenset[str]().union(*(operand.inputs for operand in deciding))

    @property
    def bounds(self) -> list[float]:
        """The constants that its operand is held against."""
        if self.op.kind is ew.cast:
            dtype = self.op.attrs["dtype"]
            return [_largest(dtype), *([2 ** dtypes.FLOAT_FORMATS[dtype].digits] if dtypes.is_float(dtype) else [])]
        return [each.low for each in self.at.operands if each.low == each.high and np.isfinite(float(each.low))]

    @property
    def may_check_finiteness(self) -> bool:
        """As `abs(x) < inf` does, or an equality that has always held, such as `x == x`."""
        if self.op.kind in (ew.equal, ew.not_equal) and any(ABOVE in case.sides for case in self.cases):
            return True
        return self.op.kind in COMPARISONS and any(x.low == x.high and abs(x.low) >= 1e38 for x in self.at.operands)

    @property
    def is_idle_guard(self) -> bool:
        """Whether all that is left to reach is a float at zero or below, or either side of minus infinity.

        Such is the guard on the denominator of a softmax, which is at least 1, or on its maximum in a masked block.
        """
        if self.condition:
            return self.condition.is_idle_guard
        if not self.cases or not (self.op.kind in COMPARISONS or self.op.kind is ew.maximum):
            return False
        for place, (low, high, inputs) in enumerate(self.at.operands):
            if low == high and not inputs and dtypes.is_float(self.op.operands[1 - place].dtype):
                positive = ABOVE if place else BELOW
                return low <= -_INFINITE or (0 <= low <= _TINY and all(positive not in c.sides for c in self.cases))
        return False


def key_of(path: Path, op: Op) -> Key:
    """Ops are rebuilt when asynchronous ones are split, and values are not."""
    return path, op.kind, next(iter(op.results or op.operands), None)


def find_decisions(rank: int | None, ops: Sequence[Analysed], limits: Limits) -> list[Decision]:
    """Those that depend on an input."""
    decisions = []
    compared: dict[Value, Decision] = {}
    for at in ops:
        op = at.op
        if op.kind in _KEEP_TRUTH and op.operands[0] in compared:
            compared[op.results[0]] = compared[op.operands[0]]
        if (found := _cases(at, limits)) is None:
            continue
        decision = Decision(rank, at, found[0], list(found[1]))
        if decision.inputs and all(tensor.size for value in op.operands for tensor in value.type.tensors[:1]):
            decisions.append(decision)
            if op.kind in COMPARISONS:
                compared[op.results[0]] = decision
            elif op.kind is ew.where:
                decision.condition = compared.get(op.operands[0])
    return decisions


def _cases(at: Analysed, limits: Limits) -> tuple[Classifier, Iterator[Case]] | None:
    op, kind = at.op, at.op.kind
    if kind in COMPARISONS:
        return _order, _comparison_cases(at)
    if kind in (ew.maximum, ew.minimum, ew.abs_, ew.sign) and op.results[0].dtype != "bool":
        return _order, _clamp_cases(at)
    if kind in (ew.where, if_, while_):
        return lambda operands, results: _truth(operands[0]), _branch_cases(at)
    if kind in (max_, min_) and op.results[0].dtype == "bool":
        return lambda operands, results: _truth(results[0]), iter(())
    if kind is ew.cast and (largest := _largest_kept(op, limits)):
        return _cast_cases(at, largest)
    if kind.takes_indices:
        return _look_up_cases(at, limits.edges)
    return None


def _order(operands: Sequence[Array], results: Sequence[Array]) -> Array:
    x, y = (*operands, np.zeros(()))[:2]
    return np.where(x > y, ABOVE, np.where(x < y, BELOW, np.where(x == y, EQUAL, UNORDERED))).astype(np.int8)


def _truth(x: Array) -> Array:
    return np.where(x, ABOVE, BELOW).astype(np.int8)


def _comparison_cases(at: Analysed) -> Iterator[Case]:
    compare, (result,) = COMPARISONS[at.op.kind], at.results
    true = frozenset(side for side in (BELOW, EQUAL, ABOVE) if compare(side, 0))
    true |= {UNORDERED} if at.op.kind is ew.not_equal else set()
    if result.low != result.high:
        yield Case("makes it true", true)
        yield Case("makes it false", frozenset({BELOW, EQUAL, ABOVE, UNORDERED}) - true)


def _clamp_cases(at: Analysed) -> Iterator[Case]:
    x = at.operands[0]
    low, high = at.operands[1][:2] if len(at.operands) > 1 else (0, 0)
    other = at.op.operands[1].name if len(at.operands) > 1 else "0"
    if x.low < high and x.high > low:
        yield Case(f"brings `{at.op.operands[0].name}` down to {other}", frozenset({BELOW, EQUAL}))
        yield Case(f"brings `{at.op.operands[0].name}` up to {other}", frozenset({ABOVE, EQUAL}))


def _branch_cases(at: Analysed) -> Iterator[Case]:
    condition = at.operands[0]
    if condition.low != condition.high:
        yield Case("makes its condition true", frozenset({ABOVE}))
        if at.op.kind is not while_:
            yield Case("makes its condition false", frozenset({BELOW}))


def _largest(dtype: str) -> float:
    return dtypes.FLOAT_FORMATS[dtype].largest if dtypes.is_float(dtype) else dtypes.limits(dtype)[1]


def _largest_kept(cast: Op, limits: Limits) -> float | None:
    """The largest number that a cast keeps, if a larger one would part the ranks from the whole program."""
    source, target = cast.operands[0].dtype, cast.results[0].dtype
    if dtypes.is_integer(source) and dtypes.is_integer(target):
        return _largest(target) if dtypes.promote(source, target) != target else None
    if dtypes.is_integer(source) and target in ("f16", "bf16", "f32") and limits.integers_as_floats:
        return float(2 ** dtypes.FLOAT_FORMATS[target].digits)
    return _largest(target) if target in limits.narrow and source != target else None


def _cast_cases(at: Analysed, high: float) -> tuple[Classifier, Iterator[Case]]:
    dtype, (x,) = at.op.results[0].dtype, at.operands
    low = -high if dtypes.is_float(dtype) else dtypes.limits(dtype)[0]
    cases = [Case(f"goes beyond what {dtype} holds", frozenset({ABOVE}))] if x.low < low or x.high > high else []
    return lambda operands, results: _truth((operands[0] < low) | (operands[0] > high)), iter(cases)


def indexed_size(op: Op) -> int:
    return int(op.attrs["size"] if "size" in op.attrs else op.operands[0].shape[op.attrs.get("axis", 0)])


def _look_up_cases(at: Analysed, edges: Mapping[int, list[int]]) -> tuple[Classifier, Iterator[Case]] | None:
    """A side is the number of a range of indices, counted from 1."""
    size, offset, ids = indexed_size(at.op), at.op.attrs.get("offset"), at.operands[1]
    starts = edges.get(size) if offset is None else [offset, offset + size]
    if starts is None:
        return None
    cases = (
        Case(f"has an index from {start} to {stop - 1}", frozenset({number}))
        for number, (start, stop) in enumerate(pairwise(starts), 1)
        if start <= ids.high and ids.low < stop and start < stop
    )
    return lambda operands, results: np.searchsorted(starts, operands[1], side="right"), cases


def shard_edges(ranks: Sequence[Program], ops: Sequence[Analysed]) -> dict[int, list[int]]:
    """For each size of a dimension that ranks shard and then index, where its shards begin and end."""
    indexed = {indexed_size(at.op) for at in ops if at.op.kind.takes_indices}
    shards = {entry.shard for program in ranks for entry in program.inputs if entry.shard}
    edges: dict[int, set[int]] = {}
    for shard in shards:
        for size, (start, stop) in zip(shard.shape, shard.box):
            if stop - start < size and stop - start in indexed:
                edges.setdefault(size, {0, size}).update((start, stop))
    return {size: sorted(found) for size, found in edges.items()}


def computed_dtypes(ops: Sequence[Analysed]) -> set[str]:
    values = (value for at in ops for value, each in zip(at.op.results, at.results) if each.inputs)
    return {tensor.dtype for value in values for tensor in value.type.tensors} - {"bool"}


def _casts(ops: Sequence[Analysed]) -> set[tuple[str, str]]:
    casts = (at.op for at in ops if at.op.kind is ew.cast and at.operands[0].inputs)
    return {(op.operands[0].dtype, op.results[0].dtype) for op in casts}


def holds_integers_in_floats(ranks: Sequence[Analysed], global_ops: Sequence[Analysed]) -> bool:
    """Whether ranks turn floats back into integers, or integers into halves, and the whole program does not."""

    def conversions(ops: Sequence[Analysed]) -> set[str]:
        back = {"back" for source, target in _casts(ops) if dtypes.is_float(source) and dtypes.is_integer(target)}
        return back | {
            target for source, target in _casts(ops) if dtypes.is_integer(source) and target in dtypes.HALVES
        }

    return not conversions(ranks) <= conversions(global_ops) | computed_dtypes(global_ops)


def widened_integers(global_ops: Sequence[Analysed]) -> set[str]:
    """The integer dtypes that the whole program takes care to leave, for a wider one."""
    casts = (pair for pair in _casts(global_ops) if all(map(dtypes.is_integer, pair)))
    return {source for source, target in casts if _largest(source) < _largest(target)}


def narrower_dtypes(global_ops: Sequence[Analysed], ranks: Sequence[Analysed]) -> set[str]:
    """The dtypes in which ranks compute, and whose range is less than any that the whole program computes in."""
    theirs = computed_dtypes(global_ops)
    return {
        dtype
        for dtype in computed_dtypes(ranks)
        # The margin keeps bf16 apart, whose range is that of f32 but for rounding.
        if (peers := [other for other in theirs if dtypes.is_float(other) >= dtypes.is_float(dtype)])
        and all(_largest(dtype) * 1.5 < _largest(other) for other in peers)
    }
