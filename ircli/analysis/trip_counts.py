"""Trip counts, where a counter that starts at a constant and is compared with a constant shows them.

The arithmetic is that of integers, so it holds only while the counter is not rounded and does not wrap in its dtype.
"""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from ircli.ir import Literal, Number, Op, OpDef, Program, TensorType, Value, dtypes
from ircli.ir.rewriting.folding import Numbers, fold_op
from ircli.ops import elementwise as ew

# Among integers, each comparison of x with y is `sign * (x - y) < bound`.
_ORDERINGS = {ew.less: (1, 0), ew.less_equal: (1, 1), ew.greater: (-1, 0), ew.greater_equal: (-1, 1)}


class _Sum(NamedTuple):
    """An integer plus, unless `counter` is None, an argument of a loop's body.

    It is exact while the counter, or 0 if there is none, lies from `least` to `most`.
    """

    counter: Value | None
    offset: int
    least: float = -inf
    most: float = inf

    def is_exact_at(self, *counts: int) -> bool:
        return all(self.least <= count <= self.most for count in counts)


class _Test(NamedTuple):
    comparison: OpDef
    left: _Sum
    right: _Sum


class TripCounts:
    """What one forward walk can tell of a program's scalars."""

    def __init__(self, program: Program) -> None:
        self.known: dict[Value, _Sum | _Test] = {}
        self.overwritten = program.overwritten()
        self._learn(program.ops)

    def _learn(self, ops: Iterable[Op]) -> None:
        for op in ops:
            for region in op.regions:
                self.known.update((arg, _Sum(arg, 0)) for arg in region.args)
                self._learn(region.ops)
            if op.loops:
                self._learn_last_counts(op)
            elif len(op.results) == 1 and _is_scalar(op.results[0]) and (fact := self._evaluate(op)):
                self.known[op.results[0]] = fact

    def _learn_last_counts(self, loop: Op) -> None:
        """The backward pass of a loop counts down from where the loop's own counter ended."""
        if (trips := self.of(loop)) is not None:
            for arg, result in zip(loop.regions[0].args, loop.results):
                if counter := self._progression(_Sum(arg, 0), loop, trips):
                    self.known[result] = _Sum(None, counter[0] + trips * counter[1])

    def of(self, loop: Op) -> int | None:
        """How often the body runs, or None if that is not known."""
        (body,) = loop.regions
        enters, again = self._truth(loop.operands[0]), self._fact(body.yields[0])
        if not enters:
            return None if enters is None else 0
        if not isinstance(again, _Test):
            return 1 if self._truth(body.yields[0]) is False else None
        left, right = self._progression(again.left, loop), self._progression(again.right, loop)
        if left is None or right is None:
            return None
        passed = _times_true(again.comparison, left[0] - right[0], left[1] - right[1])
        if passed is None or not all(self._progression(term, loop, passed + 1) for term in (again.left, again.right)):
            return None
        return passed + 1

    def _fact(self, value: Value) -> _Sum | _Test | None:
        if isinstance(value, Literal):
            return _constant(value.number)
        return None if value in self.overwritten else self.known.get(value)

    def _numbers(self, value: Value) -> Numbers | None:
        fact = self._fact(value)
        return (fact.offset,) if isinstance(fact, _Sum) and fact.counter is None else None

    def _evaluate(self, op: Op) -> _Sum | _Test | None:
        kind, dtype = op.kind, op.results[0].dtype
        if folded := fold_op(op, self._numbers):
            return _hold_in(_constant(folded.numbers[0]), dtype)
        facts = [self._fact(value) for value in op.operands]
        if not facts or None in facts or not all(map(_is_scalar, op.operands)):
            return None
        is_truth, meeting = dtype == "bool", dtypes.promote(*(value.dtype for value in op.operands))
        match kind, [_hold_in(fact, meeting) for fact in facts]:
            case _, [fact] if kind.rearranges or (kind is ew.cast and not is_truth and isinstance(fact, _Sum)):
                return _hold_in(fact, dtype)
            case ew.add, [_Sum() as term, _Sum(None, step)] | [_Sum(None, step), _Sum() as term] if not is_truth:
                return _hold_in(term._replace(offset=term.offset + step), dtype)
            case ew.subtract, [_Sum() as term, _Sum(None, step)] if not is_truth:
                return _hold_in(term._replace(offset=term.offset - step), dtype)
            case _, [_Sum() as left, _Sum() as right] if kind in _ORDERINGS or kind is ew.not_equal:
                return _Test(kind, left, right)
        return None

    def _truth(self, condition: Value) -> bool | None:
        numbers = self._numbers(condition)
        return bool(numbers[0]) if numbers else None

    def _progression(self, term: _Sum, loop: Op, trips: int = 0) -> tuple[int, int] | None:
        """The term's value in the first iteration, and its step, if it stays exact for so many trips."""
        (body,) = loop.regions
        if term.counter is None:
            return term.offset, 0
        for arg, first, following in zip(body.args, loop.operands[1:], body.yields[1:]):
            match self._fact(first), self._fact(following):
                case _Sum(None, start), _Sum(counter, step) as stepped if arg is counter is term.counter:
                    ends = (start, start + (trips - 1) * step) if trips else ()
                    if term.is_exact_at(*ends) and stepped.is_exact_at(*ends):
                        return start + term.offset, step
        return None


def _hold_in(fact: _Sum | _Test | None, dtype: str) -> _Sum | _Test | None:
    """What is known once a tensor of that dtype holds it."""
    if not isinstance(fact, _Sum):
        return fact
    least, most = dtypes.exact_integers(dtype)
    held = fact._replace(least=max(fact.least, least - fact.offset), most=min(fact.most, most - fact.offset))
    if held.counter is None:
        return _Sum(None, held.offset) if held.is_exact_at(0) else None
    return held


def _is_scalar(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.size == 1


def _constant(number: Number) -> _Sum | None:
    """Fractions are left alone: how they add up depends on rounding."""
    return _Sum(None, int(number)) if not isinstance(number, float) or number.is_integer() else None


def _times_true(comparison: OpDef, gap: int, step: int) -> int | None:
    """For how many of `gap`, `gap + step`, ... in a row the comparison with 0 holds. None stands for all."""
    if comparison is ew.not_equal:
        if gap == 0:
            return 0
        return -gap // step if gap * step < 0 and gap % step == 0 else None
    sign, bound = _ORDERINGS[comparison]
    gap, step = sign * gap - bound, sign * step
    if gap >= 0:
        return 0
    return -(gap // step) if step > 0 else None
