"""Finds writes to a buffer that an asynchronous op may still be reading. Resolving the writes would hide them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from ircli.analysis.aliasing import buffer_owners
from ircli.comm.backends import B1
from ircli.comm.faults import comm_fault
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Op, Program, Value
from ircli.ir.rewriting.calls import inline_calls
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.collectives import completes, is_asynchronous, wait
from ircli.support.errors import RankFault


def find_early_writes(ranks: Iterable[Program]) -> Iterator[RankFault]:
    """The first such write of each rank."""
    for program in ranks:
        if program.first_write() and any(map(is_asynchronous, program.walk())):
            program = inline_calls(unpack_vectors(program))
            yield from islice(_races(program.ops, [], buffer_owners(program), rank_of(program)), 1)


def _races(ops: Sequence[Op], in_progress: list[Op], owner: Mapping[Value, Value], rank: int) -> Iterator[RankFault]:
    """Ops finish where `comm.async_ops` has them finish."""
    for op in ops:
        if op.kind is wait:
            in_progress = [started for started in in_progress if not completes(op, started)]
        elif is_asynchronous(op):
            in_progress = [*in_progress, op]
        elif op.regions:
            in_progress = [] if op.communicates else in_progress
            for region in op.regions:
                yield from _races(region.ops, in_progress, owner, rank)
        elif op.kind.writes is not None:
            for user in in_progress:
                is_in_place_form = op.operands[0] in user.results
                if not is_in_place_form and owner[op.results[0]] in [owner.get(x, x) for x in user.operands]:
                    yield _fault(op.operands[op.kind.writes], op, PostedOp(rank, user))


def _fault(target: Value, write: Op, user: PostedOp) -> RankFault:
    name, hint = target.name, f"put wait({(user.op.results or user.op.operands)[0].name}) before it"
    if user.op.attrs["backend"]:
        name, hint = "a tensor", "wait for the call first"
    message = f"on rank {user.rank}, {name} is overwritten while {user} may still be reading it"
    rule = B1 if user.op.attrs["backend"] else None
    return comm_fault("write-before-wait", message, [user], [user.rank], hint, rule, write.origin)
