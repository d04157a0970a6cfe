"""Lemmas that hold only under a condition, which the user must grant."""

from __future__ import annotations

from fractions import Fraction
from math import prod
from typing import TYPE_CHECKING

from ircli.ir.boxes import volume
from ircli.ops.elementwise import divide
from ircli.verify.proof.facts import Step
from ircli.verify.proof.lemmas.algebra import divide_scaled, is_count
from ircli.verify.proof.lemmas.table import Results, lemma
from ircli.verify.proof.partial_sums import Partial, Share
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
    results = divide_scaled(step, deriver, _in_proportion)
    if results and results[0].is_known:
        deriver.assumed.setdefault(EQUAL_COUNTS, step.shown.origin.location)
    return results


def _in_proportion(share: Share) -> Share:
    if not isinstance(share, Partial) or not is_count(share):
        return share
    return share.scale * Fraction(sum(volume(box) for box, _ in share.cells), prod(share.reduction.extents))
