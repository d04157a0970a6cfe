"""The bytes that ops move through a device's memory, if each run of elementwise ops is one kernel.

Such a kernel reads what comes from before it once, and writes only what is needed after it.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count, groupby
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
    views: set[Op] = set()
    for index, op in enumerate(ops):
        reads = functions.reads(op)
        for value in map(viewed.get, reads, reads):
            last_read[value] = index
        if shared := viewed_operands(op):
            views.add(op)
            viewed |= dict.fromkeys(op.results if len(shared) == 1 else (), viewed.get(shared[0], shared[0]))
    last_read |= dict.fromkeys((viewed.get(value, value) for value in yields), len(ops))

    def fuse_run(run: Sequence[Op], stop: int) -> Iterator[int]:
        unread: dict[Value, int] = {}  # the bytes of each tensor that the kernel has not got yet
        for op in run:
            if op in views:
                yield 0
                continue
            moved = 0
            for value in op.operands:
                if type(value) is not Literal:
                    owner = viewed.get(value, value)
                    left = unread[owner] if owner in unread else nbytes(owner)
                    size = left and min(nbytes(value), left)
                    moved, unread[owner] = moved + size, left - size
            for value in op.results:
                unread[value] = 0
                moved += nbytes(value) if last_read.get(value, stop) >= stop else 0
            yield moved

    found: dict[Op, Fused] = {}
    stop = 0
    for fuses, grouped in groupby(ops, can_fuse):
        run = list(grouped)
        stop += len(run)
        if fuses:
            sizes = list(fuse_run(run, stop))
            last = max(compress(count(), sizes), default=None)
            found.update(zip(run, [Fused(size, index == last) for index, size in enumerate(sizes)]))
    return found
