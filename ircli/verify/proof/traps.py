"""Ops that may stop a rank, as an index out of range does. A rank may run one only where the whole program does."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cache

from ircli.ir import Attrs, Op, OpDef, Type, trace
from ircli.ir.op_rules import types_of
from ircli.verify.symmetry.affine import names_in, substitute

# The sides of branches, and the loops, of the whole program that something stands in.
Guards = frozenset[Hashable]


def may_trap(op: Op) -> bool:
    """Whether some values of its operands make the op refuse them. One that selects makes its own indices."""
    if op.kind.expansion and not op.kind.selects:
        return _traps_inside(op.kind, types_of(op.operands), op.attrs)
    return op.kind.may_trap and op.attrs.get("offset") is None


@cache
def _traps_inside(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs) -> bool:
    """The first rank of a class answers for all: they differ only in position."""
    first = Attrs({key: substitute(value, dict.fromkeys(names_in(value), 0)) for key, value in attrs.items()})
    return any(map(may_trap, trace(kind, operands, first).ops))


def runs_too(theirs: Iterable[Guards], ours: Guards) -> bool:
    """Whether what the whole program does under one of `theirs` is done whenever a rank is under `ours`."""
    return any(guards <= ours for guards in theirs)
