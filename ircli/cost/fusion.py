"""The bytes that ops move through a device's memory, if each run of elementwise ops is one kernel.

Such a kernel reads what comes from before it once, and writes only what is needed after it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from ircli.analysis.aliasing import nbytes, viewed_operands
from ircli.analysis.functions import Functions
from ircli.cost.flops import flops_of
from ircli.ir import Literal, Op, Value
from ircli.ops.indexing import update_slice
from ircli.ops.scheduling import call


class Fused(NamedTuple):
    """One op's part in a kernel. The last op that moves anything `launches` it."""

    nbytes: int
    launches: bool


def can_fuse(op: Op) -> bool:
    kind = op.kind
    is_apart = op.regions or kind is call or kind.effects or kind.takes_indices or kind is update_slice
    return not (is_apart or kind.accepts_stacks or flops_of(op))


def fuse(ops: Sequence[Op], yields: Iterable[Value], functions: Functions) -> dict[Op, Fused]:
    """For each of a block's ops that can fuse."""
    viewed: dict[Value, Value] = {}
    last_read: dict[Value, int] = {}
    for index, op in enumerate(ops):
        for value in functions.reads(op):
            last_read[viewed.get(value, value)] = index
        if len(shared := viewed_operands(op)) == 1:
            viewed |= dict.fromkeys(op.results, viewed.get(shared[0], shared[0]))
    last_read |= dict.fromkeys((viewed.get(value, value) for value in yields), len(ops))
    found: dict[Op, Fused] = {}
    for fuses, run in groupby(range(len(ops)), lambda index: can_fuse(ops[index])):
        indices = list(run)
        unread: dict[Value, int] = {}  # the bytes of each tensor that the kernel has not got yet
        moved = {}
        for op in (ops[index] for index in indices if fuses):
            moved[op] = 0
            if viewed_operands(op):
                continue
            for value in op.operands:
                if not isinstance(value, Literal):
                    owner = viewed.get(value, value)
                    size = min(nbytes(value), unread.setdefault(owner, nbytes(owner)))
                    moved[op] += size
                    unread[owner] -= size
            unread |= dict.fromkeys(op.results, 0)
            moved[op] += nbytes(*(value for value in op.results if last_read.get(value, len(ops)) > indices[-1]))
        last = next((op for op in reversed(moved) if moved[op]), None)
        found |= {op: Fused(size, op is last) for op, size in moved.items()}
    return found
