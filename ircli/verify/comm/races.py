"""Finds writes to a buffer that an asynchronous op may still be reading. Resolving the writes would hide them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from ircli.analysis.aliasing import buffer_owners
from ircli.comm.matching import communicator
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


def _races(ops: Sequence[Op], flying: list[Op], owner: Mapping[Value, Value], rank: int) -> Iterator[RankFault]:
    """Ops finish where `streams` has them finish."""
    for op in ops:
        if op.kind is wait:
            flying = [started for started in flying if not completes(op, started)]
        elif is_asynchronous(op):
            flying = [*flying, op]
        elif op.regions:
            flying = [] if op.communicates else flying
            for region in op.regions:
                yield from _races(region.ops, flying, owner, rank)
        elif op.kind.writes is not None:
            # To write an asynchronous result is its op's in-place form, which follows all before it on its stream.
            streams = [communicator(rank, maker) for maker in flying if op.operands[0] in maker.results]
            for reader in flying:
                read = [owner.get(value, value) for value in reader.operands]
                if owner[op.results[0]] in read and communicator(rank, reader) not in streams:
                    yield _fault(op.operands[op.kind.writes], op, PostedOp(rank, reader))


def _fault(target: Value, write: Op, reader: PostedOp) -> RankFault:
    message = f"on rank {reader.rank}, {target.name} is overwritten while {reader} may still be reading it"
    hint = f"put wait({(reader.op.results or reader.op.operands)[0].name}) before it"
    return RankFault("write-before-wait", message, [reader.rank], write.location or reader.op.location, hint)
