"""Tells why some of the one-rank run's initial weights were found on no rank."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ircli.check.locating import narrow
from ircli.check.model import Entry, Holder, Model
from ircli.check.runs import Rank, Runs
from ircli.runtime.arrays import Array
from ircli.support.text import name_ranks
from ircli.verify.verdict import Finding

_MOST_CONSTANTS = 4


def lacks_only_constants(model: Model, holders: Sequence[Holder], missing: Array) -> bool:
    """Whether the ranks have those values, such as zeros and ones, and it is only unknown which is which.

    That is so after a slip, since the first steps then tell nothing. The other parameters can still show it.
    """

    def list_values(among: Sequence[Holder]) -> Array:
        return np.unique(narrow(np.concatenate([[], *(model.arrays.load(each.first).ravel() for each in among)])))

    lost = list_values([each for each in holders if each.indices is None])
    lacking = np.unique(narrow(model.initial[missing]))
    return bool(
        len(np.union1d(lost, lacking)) <= _MOST_CONSTANTS
        and np.isin(lost[lost != 0], narrow(model.initial)).all()
        and np.isin(lacking, list_values([each for each in holders if each.is_unsure])).all()
    )


def find_wrong_shard(runs: Runs, holders: Sequence[Holder], holes: Sequence[Entry], is_held: Array) -> Finding | None:
    """Ranks that have all drawn or loaded a whole parameter, and then all left out a part of it."""
    reference = runs.reference
    for entry in holes:
        sources = reference.find_ancestors([entry.first.value]) & reference.observed.leaves.keys()
        digests = {reference.observed.leaves[name].snapshot.digest for name in sources}
        shards = [each for each in holders if _ends_in(each, entry)]
        ranks = [runs.ranks[each.rank] for each in shards]
        if ranks and digests and all(digests <= _list_digests(rank) for rank in ranks):
            missing, members = int((~is_held[entry.span]).sum()), sorted({rank.number for rank in ranks})
            message = f"no rank holds {missing} of the {len(is_held[entry.span])} elements of {entry.name}: "
            message += f"the shards of {name_ranks(members)} overlap, or leave a gap"
            location = ranks[-1].producers[shards[-1].first.value].origin.location
            return Finding("wrong-shard", message, tuple(members), location, step=1, tensor=entry.name)
    return None


def _ends_in(holder: Holder, entry: Entry) -> bool:
    return holder.indices is not None and entry.start <= holder.indices.max(initial=-1) < entry.span.stop


def _list_digests(rank: Rank) -> set[str]:
    return {leaf.snapshot.digest for leaf in rank.observed.leaves.values()}
