"""Measures the high-water mark of a rank's live tensors, by watching when the interpreter lets go of each array."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from ircli.analysis.aliasing import nbytes, viewed_operands, written_in_place
from ircli.comm.async_ops import Finish, Start
from ircli.comm.matching import Run
from ircli.ir import Op, Program, Value
from ircli.runtime.arrays import Array
from ircli.runtime.interpreter import Interpreter, Scope


class Meter(Interpreter):
    """Runs one program on numpy arrays. `peak` is in bytes at the declared dtypes, inputs included.

    Only the interpreter sees the watched arrays. Kernels and the network get others over the same memory, so what
    they hold inside does not count.
    """

    peak = 0

    def start(self, program: Program, inputs: Sequence[Array]) -> Run[Array]:
        self._live = self.peak = nbytes(*(entry.value for entry in program.inputs))
        self._in_place = written_in_place(program)
        self._in_kernel = False
        self._flying: dict[Op, tuple[list[Any], list[Array]]] = {}
        return super().start(program, inputs)

    def run_op(self, op: Op, operands: list[Any], scope: Scope) -> Run[Any]:
        if self._in_kernel or op.regions or op.kind.accepts_stacks:
            return (yield from super().run_op(op, operands, scope))
        self._in_kernel = True
        results = yield from super().run_op(op, [np.asarray(x).view() for x in operands], scope)
        self._in_kernel = False
        if isinstance(op, Start):
            self._flying[op.whole] = operands, [self._new(np.empty(0), value) for value in op.whole.results]
            return results
        if isinstance(op, Finish):
            return [self._watched(x, 0, room) for x, room in zip(results, self._flying.pop(op.whole)[1])]
        if shared := viewed_operands(op):
            bases = [x for value, x in zip(_elements(op.operands), operands) if value in shared]
            return [self._watched(x, 0, bases) for x in results]
        return [
            self._new(x, value) if isinstance(x, np.ndarray) else x for x, value in zip(results, _elements(op.results))
        ]

    def _new(self, array: Array, value: Value) -> Array:
        size = 0 if value in self._in_place else nbytes(value) // len(value.type.tensors)
        return self._watched(array, size)

    def _watched(self, array: Array, size: int, base: object = None) -> Array:
        """`size` bytes count, and `base` stays alive, for as long as the result does."""
        watched = array.view()
        weakref.finalize(watched, self._free, size, base)
        self._live += size
        self.peak = max(self.peak, self._live)
        return watched

    def _free(self, size: int, base: object) -> None:
        self._live -= size


def _elements(values: Sequence[Value]) -> list[Value]:
    """A vector once for each of its elements, as the interpreter passes it."""
    return [value for value in values for _ in value.type.tensors]
