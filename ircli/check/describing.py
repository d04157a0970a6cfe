"""Says in a few lines how the ranks hold the parameters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ircli.check.model import Entry, Holder, Model
from ircli.runtime.arrays import Array
from ircli.support.text import name_ranks

_NAMED = 2


def list_some(names: Sequence[str]) -> str:
    """`a, b and 7 more`."""
    if len(names) > _NAMED + 1:
        names = [*names[:_NAMED], f"{len(names) - _NAMED} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def describe_relation(model: Model, holders: Sequence[Holder], world: int) -> Iterator[str]:
    parts: defaultdict[tuple[Entry, bool], list[tuple[Holder, Array]]] = defaultdict(list)
    for holder in holders:
        for entry, positions in model.split(holder.indices) if holder.indices is not None else ():
            assert holder.indices is not None
            parts[entry, holder.is_updated].append((holder, holder.indices[positions] - entry.start))
    names: defaultdict[str, list[str]] = defaultdict(list)
    for entry in model.entries:
        read, updated = (_describe_parts(entry, parts[entry, role], world) for role in (False, True))
        if read or updated:
            both = read and updated and read != updated
            names[f"{read} in the forward pass, and {updated} in the optimizer" if both else read or updated].append(
                entry.name
            )
    for how, listed in names.items():
        yield f"{list_some(listed)}: {how}"


def _describe_parts(entry: Entry, parts: Sequence[tuple[Holder, Array]], world: int) -> str:
    ranks = sorted({holder.rank for holder, _ in parts})
    if not ranks:
        return ""
    where = "" if len(ranks) == world else f" on {name_ranks(ranks)}"
    if any(
        len(holder.first.shape) == 1 and holder.name not in entry.names and len(own) < holder.first.shape[0]
        for holder, own in parts
    ):
        return "in a flat buffer"
    size = entry.span.stop - entry.start
    shards = {own.tobytes(): own for _, own in parts if len(own) < size}
    if not shards:
        return ("replicated" if len(ranks) > 1 else "whole") + where
    along = np.unravel_index(next(iter(shards.values())), entry.shape)
    axes = [str(axis) for axis, taken in enumerate(along) if len(np.unique(taken)) < entry.shape[axis]]
    return f"in {len(shards)} shards along dim {' and '.join(axes)}{where}"
