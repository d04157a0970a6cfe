"""A builder that knows which values have a gradient, and the questions that lowerings ask of it."""

from __future__ import annotations

from itertools import count

from ircli.ir import Op, OpDef, Sym, Value, dtypes
from ircli.ir.rewriting.folding import RecordingBuilder
from ircli.ops.elementwise import stop_gradient
from ircli.ops.opaque import lost_gradient


class Recorder(RecordingBuilder):
    """`tracked` holds the values that a gradient can flow into, as `requires_grad` says in PyTorch."""

    def __init__(self, rank: int | None = None) -> None:
        super().__init__(rank)
        self.tracked: set[Value] = set()
        self.seeds = count()

    def append(self, op: Op) -> None:
        super().append(op)
        if op.kind is not stop_gradient and not self.tracked.isdisjoint(op.reads()):
            self.tracked.update([value for value in op.results if dtypes.is_float(value.dtype)])


def recorder(x: Sym) -> Recorder:
    assert isinstance(x.builder, Recorder)
    return x.builder


def find_producer(x: Sym, kind: OpDef) -> Op | None:
    return recorder(x).find_producer(x.value, kind)


def look_through(x: Sym, kind: OpDef) -> Sym:
    value = recorder(x).look_through(x.value, kind)
    return x if value is x.value else x.builder.sym(value)


def is_tracked(x: Sym) -> bool:
    return x.value in recorder(x).tracked


def without_known_gradient(x: Sym, cause: str) -> Sym:
    return lost_gradient(x, cause=cause) if is_tracked(x) else x


def detach_if_tracked(x: Sym) -> Sym:
    return stop_gradient(x) if is_tracked(x) else x
