"""Measures the high-water mark of a rank's live tensors, by watching when the interpreter lets go of each array."""

import weakref

import numpy as np

from ircli.analysis.aliasing import find_overwriting, nbytes, viewed_operands, written_in_place
from ircli.comm.async_ops import Finish, Start
from ircli.runtime.interpreter import Interpreter
from ircli.runtime.jobs import make_job
from ircli.runtime.simulator import run_ranks


def high_water_marks(programs, inputs):
    """Runs the ranks as `simulate` does, and gives the most bytes that each held in live tensors."""
    meters = [Meter() for _ in programs]
    run_ranks(make_job(programs, inputs), meters, widen=False)
    return tuple(meter.peak for meter in meters)


class Meter(Interpreter):
    """Runs one program on numpy arrays. `peak` is in bytes at the declared dtypes, inputs included.

    Only the interpreter sees the watched arrays. Kernels and the network get others over the same memory, so what
    they hold inside does not count. A pointwise result counts in place of an operand that is let go right after it.
    """

    @property
    def peak(self):
        return max(self._peak, self._last)

    def start(self, program, inputs):
        self._live = self._peak = self._last = nbytes(*(entry.value for entry in program.inputs))
        self._overwritable = {}
        self._overwriting = find_overwriting(program)
        self._in_place = written_in_place(program, self._overwriting)
        self._in_kernel = False
        self._in_flight = {}
        return super().start(program, inputs)

    def run_op(self, op, operands, scope):
        if not self._in_kernel:
            self._overwritable = {}
        if self._in_kernel or op.regions or op.kind.accepts_stacks:
            return (yield from super().run_op(op, operands, scope))
        self._in_kernel = True
        results = yield from super().run_op(op, [np.asarray(x).view() for x in operands], scope)
        self._in_kernel = False
        if isinstance(op, Start):
            self._in_flight[op.op] = operands, [self._new(np.empty(0), value) for value in op.op.results]
            return results
        if isinstance(op, Finish):
            return [self._watch(x, 0, room) for x, room in zip(results, self._in_flight.pop(op.op)[1])]
        if shared := viewed_operands(op, self._overwriting):
            bases = [x for value, x in zip(_elements(op.operands), operands) if value in shared]
            return [self._watch(x, 0, bases) for x in results]
        if op.kind.is_pointwise:
            size = nbytes(*op.results)
            self._overwritable = {_owner(x): size for x, value in zip(operands, op.operands) if nbytes(value) == size}
        return [
            self._new(x, value) if isinstance(x, np.ndarray) else x for x, value in zip(results, _elements(op.results))
        ]

    def _new(self, array, value):
        size = 0 if value in self._in_place else nbytes(value) // len(value.type.tensors)
        return self._watch(array, size)

    def _watch(self, array, size, base=None):
        """`size` bytes count, and `base` stays alive, for as long as the result does."""
        watched = array.view(_Watched)
        watched.owner = _owner(base[0]) if isinstance(base, list) and len(base) == 1 else object()
        weakref.finalize(watched, self._free, size, watched.owner, base)
        self._live += size
        self._peak, self._last = self.peak, self._live
        return watched

    def _free(self, size, owner, base):
        self._live -= size
        if size and self._overwritable.get(owner) == size:
            self._last -= size
            self._overwritable = {}


class _Watched(np.ndarray):
    """Views of one buffer have one `owner`."""


def _owner(array):
    return getattr(array, "owner", None)


def _elements(values):
    """A vector once for each of its elements, as the interpreter passes it."""
    return [value for value in values for _ in value.type.tensors]
