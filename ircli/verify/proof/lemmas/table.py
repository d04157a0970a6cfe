"""How a lemma is declared."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from inspect import cleandoc
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import OpDef
from ircli.verify.proof.facts import AbstractValue, Step

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

Results = Sequence[AbstractValue] | None
Derive = Callable[[Step, "Deriver"], Results]


class Lemma(NamedTuple):
    """`why` says what it derives, and why that holds.

    One that `is_first` is tried on every op that it `applies` to, and the first that gives facts counts. The others
    are tried in order, and only while nothing is known of a result.
    """

    name: str
    why: str
    applies: Callable[[OpDef], bool]
    derive: Derive
    is_first: bool


LEMMAS: list[Lemma] = []


def lemma(
    name: str, *kinds: OpDef, when: Callable[[OpDef], bool] | None = None, is_first: bool = False
) -> Callable[[Derive], Derive]:
    """Registers a function from a step to what is known of its results. Its docstring is the lemma's `why`."""

    def register(derive: Derive) -> Derive:
        LEMMAS.append(Lemma(name, cleandoc(derive.__doc__ or ""), when or kinds.__contains__, derive, is_first))
        lemmas_for.cache_clear()
        return derive

    return register


@cache
def lemmas_for(kind: OpDef) -> tuple[list[Lemma], list[Lemma]]:
    """The first ones, and the later ones."""
    own = [each for each in LEMMAS if each.applies(kind)]
    return [each for each in own if each.is_first], [each for each in own if not each.is_first]


def blank_results(step: Step) -> list[AbstractValue]:
    return [AbstractValue.about(value, step.operands) for value in step.op.results]
