"""A step must leave what the next one starts from: each rank gets the new value of all the state that it reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ircli.comm.world import rank_of
from ircli.ir import Box, Input, Program, Shard
from ircli.ir.boxes import extent, format_box, overlap, relative_box, volume
from ircli.ir.index_maps import find_gap
from ircli.ir.ports import find_hole, shard_of, tied_names
from ircli.ir.rank_classes import class_member, coordinates
from ircli.verify.boxes_read import boxes_read
from ircli.verify.verdict import Finding

_Names = Mapping[str, tuple[str, ...]]


def find_stale_state(
    reference: Program | None, ranks: Sequence[Program], symbolic: Sequence[Program]
) -> Iterator[Finding]:
    """A finding for each tensor that some rank updates, and of which a rank keeps old elements that it reads.

    `symbolic` has each class with symbols for its coordinates. Shards that are equal there are so in each member.
    """
    tied = tied_names([reference, *ranks] if reference else ranks)
    updated = {tied.get(output.name) for program in ranks for output in program.outputs if output.update}
    for program, member in zip(ranks, symbolic):
        for steps in coordinates(program.stands_for) if _not_written_back(member, tied, updated) else ():
            each = class_member(program, steps) if steps else program
            for entry in _not_written_back(each, tied, updated):
                # Without the whole program, an input that names no shard may be the rank's own.
                if (reference or entry.shard) and (finding := _check_reads(each, entry, tied)):
                    updated.discard(tied[entry.name])
                    yield finding


def _not_written_back(program: Program, tied: _Names, updated: set[tuple[str, ...] | None]) -> list[Input]:
    """The inputs that are updated somewhere, and for which this rank has no update of the very same shard."""
    written = {(tied.get(output.name), shard_of(output)) for output in program.outputs if output.update}
    return [
        entry
        for entry in program.inputs
        if tied[entry.name] in updated and (tied[entry.name], shard_of(entry)) not in written
    ]


def _check_reads(program: Program, entry: Input, tied: _Names) -> Finding | None:
    own = shard_of(entry)
    updates = [output for output in program.outputs if output.update and output.name in tied[entry.name]]
    shards = [shard for shard in map(shard_of, updates) if sorted(shard.pending) == sorted(own.pending)]
    for local in sorted(filter(volume, boxes_read(program)[entry.value])):
        if (stale := _find_stale(own, local, shards)) is not None:
            message = f"rank {program.rank} reads {entry.name!r}{stale} and never gets its new value"
            hint = "update it on this rank too, or send the new value there: sharded updates need an all-gather"
            if len(shards) < len(updates):
                hint = "the update and the input must be the same term of a reduction, or neither must be one"
            location = updates[0].location if updates else entry.location
            return Finding("stale-state", f"{message}, so its next step is wrong", (rank_of(program),), location, hint)
    return None


def _find_stale(own: Shard, local: Box, updated: Sequence[Shard]) -> str | None:
    """Names elements that are read and not updated. Of a shard that is no box, all are taken to be read."""
    read = own.box if own.elements else _shift_box(local, own.box)
    if any(shard.elements for shard in (own, *updated)):
        gap = find_gap(own._replace(box=read).index_map.runs(), [run for s in updated for run in s.index_map.runs()])
        return gap and f" at the elements {gap[0]}:{gap[1]}"
    covered = [relative_box(box, read) for shard in updated if (box := overlap(shard.box, read)) is not None]
    hole = find_hole(extent(read), covered)
    return None if hole is None else format_box(_shift_box(hole, read)) if hole else ""


def _shift_box(box: Box, outer: Box) -> Box:
    return tuple((start + base, stop + base) for (start, stop), (base, _) in zip(box, outer))
