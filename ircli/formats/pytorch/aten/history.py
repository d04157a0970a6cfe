"""A builder that remembers how each value was made, and the questions that lowerings ask of it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count
from typing import Any

from ircli.ir import Builder, Op, OpDef, Sym, Value, dtypes
from ircli.ops.elementwise import stop_gradient
from ircli.ops.opaque import lost_gradient


class Recorder(Builder):
    """`tracked` holds the values that a gradient can flow into, as `requires_grad` says in PyTorch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.makers: dict[Value, Op] = {}
        self.tracked: set[Value] = set()
        self.seeds = count()

    def emit(self, kind: OpDef, operands: Sequence[Value], *args: Any, **kwargs: Any) -> tuple[Value, ...]:
        results = super().emit(kind, operands, *args, **kwargs)
        op = self.ops[-1]
        flows = kind is not stop_gradient and not self.tracked.isdisjoint(op.reads() if op.regions else operands)
        for value in results:
            self.makers[value] = op
            if flows and dtypes.is_float(value.dtype):
                self.tracked.add(value)
        return results


def recorder(x: Sym) -> Recorder:
    assert isinstance(x.builder, Recorder)
    return x.builder


def maker(x: Sym, kind: OpDef) -> Op | None:
    """The op that made x, if it is of this kind."""
    op = recorder(x).makers.get(x.value)
    return op if op is not None and op.kind is kind else None


def before(x: Sym, kind: OpDef) -> Sym:
    """The operand of the op of this kind that made x; x itself if none did."""
    op = maker(x, kind)
    return x if op is None else x.builder.sym(op.operands[0])


def is_tracked(x: Sym) -> bool:
    return x.value in recorder(x).tracked


def without_known_gradient(x: Sym, cause: str) -> Sym:
    return lost_gradient(x, cause=cause) if is_tracked(x) else x


def detached(x: Sym) -> Sym:
    return stop_gradient(x) if is_tracked(x) else x
