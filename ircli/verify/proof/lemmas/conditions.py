"""Lemmas that hold only under a condition, which the user must grant."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from fractions import Fraction
from itertools import product
from math import prod
from typing import TYPE_CHECKING

from ircli.ir.boxes import volume
from ircli.ops.elementwise import divide
from ircli.verify.proof.facts import Step
from ircli.verify.proof.lemmas.algebra import divide_scaled, is_count
from ircli.verify.proof.lemmas.table import Results, lemma
from ircli.verify.proof.partial_sums import Partial, Reduction, Share, share_at, total_shares
from ircli.verify.proof.reference import ReferenceOp
from ircli.verify.symmetry.affine import Affine
from ircli.verify.symmetry.micro_batches import MICRO_BATCH
from ircli.verify.verdict import EQUAL_COUNTS

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver


@lemma("mean of means", divide)
def _(step: Step, deriver: Deriver) -> Results:
    """Under `equal-counts`, a rank that has a quarter of the labels has a quarter of those that count.

    Its own count is then a multiple of the whole, and so the mean of the ranks' means is the mean.
    """
    if EQUAL_COUNTS not in deriver.granted:
        return None
    counts = []

    def in_proportion(share: Share) -> Share:
        if not isinstance(share, Partial) or not _is_one_count(share):
            return share
        counts.append(share.reduction.partial(share.cells, 1))
        return share.scale * _find_fraction(share)

    results = divide_scaled(step, deriver, in_proportion)
    if results and results[0].is_known:
        deriver.assumed.setdefault(EQUAL_COUNTS, step.shown.origin.location)
        deriver.counts.update(counts)
    return results


def are_the_ranks_counts(by_rank: Iterable[Collection[Partial]]) -> bool:
    """Whether `equal-counts` speaks of these counts: each rank has one of a sum, and they are equal parts of it.

    It says nothing of a rank's micro-batches, and does not make the counts of uneven shards proportional.
    """
    parts: dict[Reduction, set[Share]] = {}
    fractions: dict[Reduction, Fraction] = {}
    for counts in by_rank:
        if len({count.reduction for count in counts}) < len(counts):
            return False
        for count in counts:
            edges: Iterable[object] = (edge for box, _ in count.cells for span in box for edge in span)
            sizes = dict(variable for edge in edges if isinstance(edge, Affine) for variable, _ in edge.slopes)
            fraction = _find_fraction(count)
            if MICRO_BATCH in sizes or fractions.setdefault(count.reduction, fraction) != fraction:
                return False
            members = (dict(zip(sizes, where)) for where in product(*map(range, sizes.values())))
            parts.setdefault(count.reduction, set()).update(share_at(count, where) for where in members)
    return all(total_shares(list(each)) == 1 for each in parts.values())


def _is_one_count(share: Partial) -> bool:
    """Ranks that have as many labels in all need not have as many in each column."""
    source = share.reduction.source
    return is_count(share) and isinstance(source, ReferenceOp) and source.results[0].type.size == 1


def _find_fraction(count: Partial) -> Fraction:
    return Fraction(sum(volume(box) for box, _ in count.cells), prod(count.reduction.extents))
