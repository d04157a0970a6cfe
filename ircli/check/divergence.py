"""Finds the first value of the one-rank run that the ranks do not compute, by the fingerprints of all values.

It only explains a difference that is known, so a mistake here can misplace a finding but not make one.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import product

import numpy as np

from ircli.capture.observations import Fingerprint, Frames
from ircli.check.runs import Rank, Runs
from ircli.ir import Op
from ircli.ops.shape import slice_, split
from ircli.runtime.arrays import Array

_CLOSE = 2e-7


def _list_sites(rank: Rank, step: int) -> Iterator[tuple[Hashable, int, Op, Fingerprint]]:
    """Ranks that run the same code make a value at the same site, and as the same one of those made there."""
    counts: Counter[Hashable] = Counter()
    for op in rank.program.ops:
        for index, value in enumerate(op.results if op.origin.step == step else ()):
            if fingerprint := rank.observed.fingerprints.get(value.name):
                site = fingerprint.frames, op.origin.phase, op.kind, index
                counts[site] += 1
                yield site, counts[site], op, fingerprint


class Divergence:
    def __init__(self, runs: Runs, step: int) -> None:
        self._runs, self._step = runs, step
        totals: defaultdict[Hashable, Array] = defaultdict(lambda: np.zeros(2))
        for rank in runs.ranks:
            stage = frozenset(each.names for each in rank.observed.parameters)
            for site, count, op, (squares, projection, _) in _list_sites(rank, step):
                for among in ((rank.number, count), count, (stage, count), op.origin.module):
                    totals[site, among] += squares, projection
        self._totals = np.sort(np.abs(np.array([(0, 0), *totals.values()])), axis=0)
        world = len(runs.ranks)
        divisors = [count for count in range(1, world + 1) if world % count == 0]
        self._ratios = np.array(sorted({a * b**k for a, b, k in product(divisors, divisors, (-2, -1, 1, 2))}))

    def _is_computed(self, fingerprint: Fingerprint) -> bool:
        """As shards, replicas or partial sums, and at any scale that the number of ranks explains."""
        for totals, wanted in zip(self._totals.T, (fingerprint.squares, abs(fingerprint.projection))):
            scaled = wanted * self._ratios
            near = np.searchsorted(totals, scaled * (1 - _CLOSE)), np.searchsorted(totals, scaled * (1 + _CLOSE))
            if wanted > 1e-9 * fingerprint.squares**0.5 and (near[0] < near[1]).any():
                return True
        return False

    def find_first(self, result: str) -> tuple[Op, Frames] | None:
        """The first on the way to a result that leads to no value which the ranks do compute."""
        reference = self._runs.reference
        weights = reference.list_weights() - {result}
        ancestors, recovered, first = reference.find_ancestors([result], weights) - weights, set(), None
        for op in reversed(reference.program.ops):
            is_optimizers = op.origin.phase == "optimizer" and not ancestors.intersection(x.name for x in op.results)
            if op.origin.step not in (0, self._step) or is_optimizers:  # a new parameter is much like the old one
                continue
            for value in () if op.kind.communicates else op.results:
                fingerprint = reference.observed.fingerprints.get(value.name)
                if value.name not in recovered and fingerprint and fingerprint.squares:
                    if self._is_computed(fingerprint):
                        recovered.add(value.name)
                    elif value.name in ancestors:
                        first = value.name
            if any(value.name in recovered for value in op.results):
                recovered.update(value.name for value in op.operands)
        if first is None:
            return None
        return self._find_slice(first) or (reference.producers[first], reference.frames_of(first))

    def _find_slice(self, name: str) -> tuple[Op, Frames] | None:
        """One rank takes all of a tensor without an op. If several take a slice there, that is the culprit."""
        reference = self._runs.reference
        for site, count, op, _ in _list_sites(reference, self._step):
            for index in (index for index, value in enumerate(op.operands) if value.name == name):
                for rank in self._runs.ranks:
                    for _, _, theirs, _ in (
                        each for each in _list_sites(rank, self._step) if each[:2] == (site, count)
                    ):
                        maker = (
                            rank.producers.get(theirs.operands[index].name) if index < len(theirs.operands) else None
                        )
                        if maker and maker.kind in (slice_, split) and maker.origin.location:
                            return maker, (maker.origin.location,)
                return None
        return None

    def find_first_partial(self, rank: Rank, result: str, members: Sequence[int]) -> str | None:
        """The gradient of an activation, if there is one from which on a rank has only its term of a result."""
        wanted = {(site, n): (op, own) for site, n, op, own in _list_sites(self._runs.reference, self._step)}
        terms: defaultdict[Hashable, set[float]] = defaultdict(set)
        for member in members:
            for site, count, _, fingerprint in _list_sites(self._runs.ranks[member], self._step):
                terms[site, count].add(fingerprint.projection)
        stop = {name for name, op in rank.producers.items() if op.kind.communicates or op.origin.phase == "forward"}
        path, size = rank.find_ancestors([result], stop) - stop, rank.values[result].tensor.size
        for site, count, op, _ in _list_sites(rank, self._step):
            value, own = op.results[0], terms[site, count]
            if value.name in path and len(own) > 1 and (site, count) in wanted:
                theirs, fingerprint = wanted[site, count]
                if theirs.results[0].shape == value.shape and np.isclose(sum(own), fingerprint.projection, _CLOSE, 0):
                    return value.name if value.tensor.size != size else None
        return None
