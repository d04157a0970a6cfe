"""What must hold before rank programs can be run together. Nothing here looks at data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ircli.comm.posted import PostedOp
from ircli.ir import Program
from ircli.ir.rank_classes import ranks_of
from ircli.ops.collectives import partners
from ircli.ops.structure import remote
from ircli.support.errors import Location, RankFault
from ircli.support.text import format_group, name_ranks


def file_of(program: Program) -> Location | None:
    return Location(program.source) if program.source else None


def rank_of(program: Program) -> int:
    assert program.rank is not None, "world_faults lets only rank programs through"
    return program.rank


def world_faults(programs: Sequence[Program]) -> Iterator[RankFault]:
    """Every rank is there once, names only ranks that exist, and holds nothing that is still distributed."""
    if not programs:
        yield RankFault("missing-rank", "there are no rank programs", [], None)
    elif unranked := [program for program in programs if program.rank is None]:
        message = f"{unranked[0].name} is a whole program, where a rank program is needed"
        yield RankFault("not-a-rank", message, [], file_of(unranked[0]), "give it `rank` and `world`, or partition it")
    else:
        yield from _missing_or_duplicate_ranks(programs)
        groups: dict[int, Sequence[int]] = {}
        for program in programs:
            yield from unknown_rank_faults(program, groups)
            yield from _distributed_leftovers(program)


def _missing_or_duplicate_ranks(programs: Sequence[Program]) -> Iterator[RankFault]:
    first, world = programs[0], programs[0].world
    if other := next((program for program in programs if program.world != world), None):
        message = f"rank {first.rank} is one of {world} ranks, but rank {other.rank} is one of {other.world}"
        yield RankFault("world-mismatch", message, [rank_of(first), rank_of(other)], file_of(other))
        return
    counts = Counter(rank for program in programs for rank in ranks_of(program))
    for rank, program in {rank: each for each in programs for rank in ranks_of(each)}.items():
        if counts[rank] > 1:
            yield RankFault("duplicate-rank", f"rank {rank} has {counts[rank]} programs", [rank], file_of(program))
        if not 0 <= rank < world:
            yield RankFault("unknown-rank", f"a world of {world} has no rank {rank}", [rank], file_of(program))
    if missing := [rank for rank in range(world) if rank not in counts]:
        message = f"the world has {world} ranks, but there is no program for {name_ranks(missing)}"
        yield RankFault("missing-rank", message, missing, file_of(first), "`partition --all-ranks` writes them all")


def unknown_rank_faults(program: Program, checked: dict[int, Sequence[int]]) -> Iterator[RankFault]:
    """`checked` has the groups that are known to be right, by identity: a large one is shared by all its members."""
    rank, world = rank_of(program), program.world

    def is_in_world(ranks: Sequence[int]) -> bool:
        if id(ranks) not in checked and ranks and not 0 <= min(ranks) <= max(ranks) < world:
            return False
        checked[id(ranks)] = ranks
        return True

    for op in program.walk():
        if op.kind.communicates and not is_in_world(partners(op)):
            message = f"{PostedOp(rank, op)} names rank {max(partners(op))}, which a world of {world} does not have"
            yield RankFault("unknown-rank", message, [rank], op.location)
            return
    for name, group in program.groups.items():
        if not is_in_world(group):
            message = f"group {name!r} is {format_group(group)}, but the world has {world} ranks"
            yield RankFault("unknown-rank", message, [rank], file_of(program))


def _distributed_leftovers(program: Program) -> Iterator[RankFault]:
    rank, hint = rank_of(program), "a rank program has local shapes and explicit communication"
    for op in program.walk():
        if op.kind.is_reshard or op.kind is remote:
            yield RankFault("not-local", f"rank {rank} still holds a {op.kind.name}", [rank], op.location, hint)
            return
    if layouts := program.layouts():
        message = f"rank {rank} still holds a value with the layout {layouts[0]}"
        yield RankFault("not-local", message, [rank], file_of(program), hint)
