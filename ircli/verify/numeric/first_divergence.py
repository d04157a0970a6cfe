"""Tells which values of the whole program the ranks compute too, from one run of each.

On general inputs a number is its own fingerprint. So a value counts as seen if each of its elements turns up in some
value of some rank, whatever its name, layout or order. That is a clue, and never shows a program right or wrong.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ircli.ir import Op, Output, Program, TensorType, Value, dtypes
from ircli.ir.ports import Result, holders_of
from ircli.ops.elementwise import maximum, minimum
from ircli.runtime.arrays import Array, scale_of
from ircli.runtime.inputs.bindings import bind_inputs
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import make_job
from ircli.runtime.simulator import run_ranks
from ircli.support.errors import IrcliError
from ircli.verify.numeric.probe import MAX_ITERATIONS
from ircli.verify.numeric.trial import Inputs, Sides
from ircli.verify.verdict import Finding

_MAX_NUMBERS = 10_000_000  # all are held at once
_CLOSE = 1e-10


def _is_float(value: Value) -> bool:
    return isinstance(value.type, TensorType) and dtypes.is_float(value.dtype)


def _expose_floats(program: Program) -> Program:
    """The program with all its floats outside regions as its outputs."""
    values = (*(entry.value for entry in program.inputs), *(value for op in program.ops for value in op.results))
    return program.replace(outputs=tuple(Output(value.name, value) for value in values if _is_float(value)))


def _count_regions(program: Program) -> int:
    return sum(len(op.regions) for op in program.ops)


def _is_limit(op: Op) -> bool:
    return op.kind in (maximum, minimum) and op.results[0].tensor.size == 1


def add_first_divergence(finding: Finding, sides: Sides, inputs: Inputs, result: Result) -> Finding:
    """The finding, with the first value that differs on the way to the result."""
    divergence = _run_both(sides.reference, sides.ranks, sides.by_any_name(inputs))
    (_, output), *_ = holders_of([sides.reference])[sides.counterparts[result]]
    first = divergence and divergence.first_unseen(output.value)
    if not first:
        return finding
    value, op = first
    place = f" at {op.location.with_instance}" if op.location else ""
    clue = f"the first value that no rank gets right is `{value.name}`, of the {op.kind.name}{place}"
    return finding._replace(message=f"{finding.message}; {clue}")


def _run_both(reference: Program, ranks: Sequence[Program], inputs: Inputs) -> _Divergence | None:
    """None if there are too many numbers, or if ranks compute in regions what the whole program does outside them."""
    exposed, parts = _expose_floats(reference), list(map(_expose_floats, ranks))
    count = sum(output.value.tensor.size for program in (exposed, *parts) for output in program.outputs)
    if count > _MAX_NUMBERS or max(map(_count_regions, ranks)) > _count_regions(reference):
        return None
    interpreter = Interpreter(widen=True, max_iterations=MAX_ITERATIONS)
    try:
        results = interpreter.evaluate(exposed, bind_inputs([exposed], inputs, widen=True))
        yielded = run_ranks(make_job(parts, inputs, widen=True), [interpreter] * len(parts), widen=True)
    except IrcliError:
        return None
    numbers = np.concatenate([[-np.inf, 0, np.inf], *(np.ravel(x) for outputs in yielded for x in outputs)])
    tensors = dict(zip((output.value for output in exposed.outputs), results.values()))
    return _Divergence(reference, tensors, np.sort(numbers[~np.isnan(numbers)]))


class _Divergence:
    def __init__(self, reference: Program, tensors: Mapping[Value, Array], numbers: Array) -> None:
        self._ops, self._tensors, self._numbers = reference.ops, tensors, numbers
        self._varying = {entry.value for entry in reference.inputs}
        for op in reference.ops:
            if not self._varying.isdisjoint(op.reads()):
                self._varying.update(op.results)

    def _is_seen(self, value: Value) -> bool:
        x = np.ravel(self._tensors[value])
        x = x[np.isfinite(x)]
        above = np.searchsorted(self._numbers, x)
        distance = np.minimum(self._numbers[above] - x, x - self._numbers[above - 1])
        return bool((distance <= _CLOSE * np.maximum(np.abs(x), scale_of(x))).all())

    def first_unseen(self, result: Value) -> tuple[Value, Op] | None:
        """The earliest value on the way to `result` that is not seen, and that leads to nothing which is.

        A partial sum is not seen either, but what follows from it vouches for it.
        """
        vouched: set[Value] = set()
        upstream, first = {result}, None
        for op in reversed(self._ops):
            floats = [value for value in op.results if value in self._tensors]
            unseen = [value for value in floats if value not in vouched and not self._is_seen(value)]
            if not unseen and not _is_limit(op) and any(self._tensors[value].any() for value in floats):
                vouched.update(op.reads())
            for value in upstream.intersection(op.results) & self._varying:
                if value in unseen or value not in floats:
                    upstream.update(op.reads())
            first = next(((value, op) for value in unseen if value in upstream and value in self._varying), first)
        return first
