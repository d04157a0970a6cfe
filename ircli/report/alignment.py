"""Lines up two sequences in linear time, and writes the result as a unified diff."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_RUNS = (8, 3, 1)  # long runs of equal items are trusted first, since layers repeat short ones
_CONTEXT = 3

Keys = Sequence[Hashable]
Pair = tuple[int, int]


def align(old: Keys, new: Keys, runs: Sequence[int] = _RUNS) -> list[Pair]:
    """Rising pairs of indices of equal items. Equal sequences pair up in full; otherwise the match is greedy."""
    pairs: list[Pair] = []
    i = j = 0
    while runs and i < len(old) and j < len(new):
        if old[i] == new[j]:
            pairs.append((i, j))
            i, j = i + 1, j + 1
        else:
            next_i, next_j = _next_run(old, new, i, j, runs[0])
            pairs += [(i + a, j + b) for a, b in align(old[i:next_i], new[j:next_j], runs[1:])]
            i, j = next_i, next_j
    return pairs


def _next_run(old: Keys, new: Keys, i: int, j: int, length: int) -> Pair:
    """The nearest place from which both sides agree for `length` items or to their ends. It costs its distance."""
    in_old: dict[Hashable, int] = {}
    in_new: dict[Hashable, int] = {}
    for distance in range(max(len(old) - i, len(new) - j)):
        a, b = i + distance, j + distance
        old_run, new_run = tuple(old[a : a + length]), tuple(new[b : b + length])
        in_old.setdefault(old_run, a)
        in_new.setdefault(new_run, b)
        if old_run in in_new:
            return a, in_new[old_run]
        if new_run in in_old:
            return in_old[new_run], b
    return len(old), len(new)


def gaps(pairs: Sequence[Pair], old_length: int, new_length: int) -> Iterator[tuple[range, range]]:
    """The stretches of both sides that lie between the pairs."""
    i = j = 0
    for next_i, next_j in (*pairs, (old_length, new_length)):
        if (i, j) != (next_i, next_j):
            yield range(i, next_i), range(j, next_j)
        i, j = next_i + 1, next_j + 1


class Hunk(NamedTuple):
    """Each of `lines` starts with `-`, `+` or a space."""

    heading: str
    lines: list[str]


def hunks(old: Sequence[str], new: Sequence[str]) -> list[Hunk]:
    """The differences, each with a few lines around it. There are none only if the two are equal."""
    clusters: list[list[tuple[range, range]]] = []
    for removed, added in gaps(align(old, new), len(old), len(new)):
        if not clusters or removed.start - clusters[-1][-1][0].stop > 2 * _CONTEXT:
            clusters.append([])
        clusters[-1].append((removed, added))
    return [_hunk(cluster, old, new) for cluster in clusters]


def _hunk(cluster: Sequence[tuple[range, range]], old: Sequence[str], new: Sequence[str]) -> Hunk:
    lead = min(_CONTEXT, cluster[0][0].start)
    old_start, new_start = (side.start - lead for side in cluster[0])
    lines, done = [], old_start
    for removed, added in cluster:
        lines += [f" {line}" for line in old[done : removed.start]]
        lines += [f"-{old[i]}" for i in removed] + [f"+{new[j]}" for j in added]
        done = removed.stop
    tail = [f" {line}" for line in old[done : done + _CONTEXT]]
    old_stop, new_stop = (side.stop + len(tail) for side in cluster[-1])
    return Hunk(f"-{_span(old_start, old_stop)} +{_span(new_start, new_stop)}", lines + tail)


def _span(start: int, stop: int) -> str:
    return f"{start + 1 if stop > start else start},{stop - start}"


def unified(old_name: str, new_name: str, found: Sequence[Hunk]) -> list[str]:
    body = [line for hunk in found for line in (f"@@ {hunk.heading} @@", *hunk.lines)]
    return [f"--- {old_name}", f"+++ {new_name}", *body] if body else []
