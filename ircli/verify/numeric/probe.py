"""An interpreter in f64 that tells what a run has exercised, and that can round or steer it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ircli.analysis.intervals import Analysed, Path
from ircli.comm.matching import Run
from ircli.ir import Op, TensorType, Value, dtypes
from ircli.ops import elementwise as ew
from ircli.ops.reduction import cumsum, max_, sum_
from ircli.runtime.arrays import MASK_FILL, Array, convert_array
from ircli.runtime.interpreter import Interpreter, Scope
from ircli.verify.numeric.decisions import Decision, Limits, key_of

MAX_ITERATIONS = 10_000
_ELEMENTS_PER_OP = 2000  # that take as long as the interpreter's own work on one op
_MAY_OVERFLOW = (ew.exp, ew.expm1, ew.power, ew.square, ew.multiply)


class Steering(NamedTuple):
    """How a run departs from plain f64.

    `digits` rounds each result to so many binary digits. Each of `negated` yields the opposite of what it should:
    everywhere, or where its first operand has the value given.
    """

    digits: int | None = None
    negated: Mapping[Decision, float | None] = {}
    keeps_operands: bool = False


class Record:
    """What one run of both sides has met."""

    def __init__(self) -> None:
        self.sides: dict[Decision, list[Array]] = {}  # one entry each time that it ran
        self.operands: dict[Decision, list[Sequence[Array]]] = {}
        self.work = 0  # in ops
        self.left_f64 = False  # a finite number overflowed or underflowed even there
        self.reached_mask = False  # a softmax saw nothing above the numbers that masks are filled with


def _integers_in_floats(ops: Sequence[Analysed]) -> set[Value]:
    """The floats that are cast from integers, and their sums."""
    found: set[Value] = set()
    for op in (at.op for at in ops if at.op.operands):
        is_sum = op.kind in (ew.add, sum_, cumsum) or op.kind.communicates
        if (op.kind is ew.cast and dtypes.is_integer(op.operands[0].dtype)) or (
            is_sum and found.issuperset(op.operands)
        ):
            found.update(op.results)
    return found


class Probe(Interpreter):
    """Runs one program many times. Values that pass the `limits` overflow, or lose digits, as they really would."""

    def __init__(
        self,
        rank: int | None,
        ops: Sequence[Analysed] = (),
        decisions: Sequence[Decision] = (),
        limits: Limits | None = None,
    ) -> None:
        super().__init__(widen=True, max_iterations=MAX_ITERATIONS)
        self.steering, self.record = Steering(), Record()
        self._rank, self._limits = rank, limits or Limits()
        self._decisions = {key_of(each.at.path, each.op): each for each in decisions}
        self._constants = {at.op.results[0] for at in ops if not at.path and at.results and not at.results[0].inputs}
        self._integers = _integers_in_floats(ops) if self._limits.integers_as_floats else set()
        self._may_mask = any(at.op.kind is ew.exp and at.operands[0].inputs for at in ops)
        self._is_plain = not ops
        self._path: Path = ()

    def run_op(self, op: Op, operands: list[Any], scope: Scope) -> Run[Any]:
        if self._is_plain and self.steering.digits is None:
            return super().run_op(op, operands, scope)
        return self._run_probed(op, operands, scope)

    def _run_probed(self, op: Op, operands: list[Any], scope: Scope) -> Run[Any]:
        outer, decision = self._path, self._decisions.get(key_of(self._path, op))
        if op.kind.expansion and op.results:
            self._path = (*outer, op.results[0])
        try:
            results = yield from super().run_op(op, list(operands), scope)
        finally:
            self._path = outer
        self.record.work += 1
        if len(results) == len(op.results):
            results = [self._convert_held(op, value, x) for value, x in zip(op.results, results)]
        self._note_extremes(op, operands, results)
        return self._decide(decision, operands, results) if decision else results

    def _convert_held(self, op: Op, value: Value, x: Any) -> Any:
        if not isinstance(value.type, TensorType):
            return x
        self.record.work += x.size // _ELEMENTS_PER_OP
        dtype = value.dtype
        if not dtypes.is_float(dtype):
            return x
        if value in self._constants and x.size and (x == (number := float(x.flat[0]))).all():
            if op.kind is ew.cast or not dtypes.in_normal_range(number, dtype):
                x = np.broadcast_to(np.float64(dtypes.constant_value(number, dtype)), x.shape)
        elif dtype in self._limits.narrow:
            x = np.where(np.abs(x) > dtypes.FLOAT_FORMATS[dtype].largest * (1 + 2**-11), x * np.inf, x)
        if value in self._integers:
            x = convert_array(convert_array(x, dtype), "f64")
        if digits := self.steering.digits:
            fraction, exponent = np.frexp(x)
            x = np.asarray(np.ldexp(np.rint(np.ldexp(fraction, digits)), exponent - digits))
        return x

    def _note_extremes(self, op: Op, operands: Sequence[Array], results: Sequence[Array]) -> None:
        if op.kind in _MAY_OVERFLOW:
            lost = np.isinf(results[0]) | (results[0] == 0) if op.kind is ew.exp else np.isinf(results[0])
            if lost.any() and all((np.isfinite(x) & lost).any() for x in operands):
                self.record.left_f64 = True
        elif op.kind is max_ and self._may_mask and self._rank is None:
            self.record.reached_mask |= bool(((results[0] <= -MASK_FILL / 2) & np.isfinite(results[0])).any())

    def _decide(self, decision: Decision, operands: list[Array], results: list[Array]) -> list[Array]:
        self.record.sides.setdefault(decision, []).append(np.ravel(decision.classify(operands, results)))
        if self.steering.keeps_operands:
            self.record.operands.setdefault(decision, []).append(operands)
        if decision not in self.steering.negated:
            return results
        value = self.steering.negated[decision]
        return [np.asarray(results[0] ^ (value is None or np.isclose(operands[0], value, rtol=1e-9, atol=0)))]
