"""The facts about an elementwise reduction of several tensors, on one rank or over ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from math import inf

from ircli.ir import Number, dtypes
from ircli.verify.proof.facts import (
    AbstractValue,
    Fact,
    Place,
    is_exact,
    meet,
    scale_tensor,
)
from ircli.verify.proof.partial_sums import Partial, Share, have_a_term_in_common, total_shares
from ircli.verify.proof.reference import CONSTANTS, ONE, Node
from ircli.verify.proof.views import assemble_tiles, find_tiling, reshape_tensor, tile_of

NEUTRAL: dict[str, Number] = {"sum": 0, "avg": 0, "prod": 1, "max": -inf, "min": inf}
_TRIES_PER_MEMBER = 8


def reduce_tensors(members: Sequence[AbstractValue], kind: str) -> AbstractValue:
    """The sum, average, maximum, minimum or product of tensors of one type."""
    if kind == "avg" and not dtypes.is_float(members[0].type.dtype):  # each term may have wrapped round on its own
        return AbstractValue(members[0].type, sources=members)
    if kind == "avg":
        return scale_tensor(reduce_tensors(members, "sum"), Fraction(1, len(members)))
    if tiling := find_tiling(members):
        (frame, boxes), type_ = tiling, members[0].type
        parts = [(box, reduce_tensors([tile_of(member, frame, box) for member in members], kind)) for box in boxes]
        return reshape_tensor(assemble_tiles(type_.reshaped(frame), parts), type_.shape)
    result = AbstractValue(members[0].type, sources=members)
    idle = [member.neutral == kind or member.number == NEUTRAL[kind] for member in members]
    if all(idle):
        result.neutral = kind
    for node in dict.fromkeys(node for member in members for node in member.facts):
        # A neutral member adds nothing, so it need not hold the node.
        holders = [
            member.facts.get(node, []) for member, rests in zip(members, idle) if node in member.facts or not rests
        ]
        _add_reduced_facts(result, node, holders, kind)
    active = [member for member, rests in zip(members, idle) if not rests]
    for node, elements, _ in active[0].maps if active else ():
        shares = [next((share for *same, share in member.maps if same == [node, elements]), None) for member in active]
        if len(known := [share for share in shares if share is not None]) == len(shares):
            result.add_map(node, elements, _total_share(known, kind))
    if kind == "sum":
        terms = [member.rescaled for member in active if member.rescaled and not member.rescaled.is_logarithm]
        if terms and len(terms) == len(active) and all(term.factors == terms[0].factors for term in terms):
            result.set_rescaled(reduce_tensors([term.base for term in terms], kind), terms[0].factors.items())
        keep_addends(result, lambda: members)
    return result


def keep_addends(result: AbstractValue, addends: Callable[[], Sequence[AbstractValue]]) -> None:
    """A sum that is no complete value yet may become one in another order. Truth values do not add up."""
    is_done = any(not isinstance(share, Partial) for facts in result.facts.values() for _, share in facts)
    if not is_done and result.type.dtype != "bool":
        result.addends = addends


def _total_share(shares: Sequence[Share], kind: str) -> Share | None:
    is_one = len(shares) == 1 or (kind in ("max", "min") and len(set(shares)) == 1)
    return shares[0] if is_one else total_shares(shares, kind)


def _add_reduced_facts(result: AbstractValue, node: Node, holders: Sequence[list[Fact]], kind: str) -> None:
    """Tensors that are one box of a node reduce to that box, at the total of their shares."""
    if kind == "prod" and node is ONE:
        holders = [facts for facts in holders if facts != [((), 1)]] or holders[:1]
    for place, shares in _alignments(holders):
        if len(shares) == 1 or (kind in ("max", "min") and len(set(shares)) == 1) or node not in CONSTANTS:
            result.add(node, place, _total_share(shares, kind))
        elif node is ONE and is_exact(result.type.dtype, total := total_shares(shares, kind)):
            result.add(node, place, total)
        if result.flaw and node not in CONSTANTS:
            # Terms that were taken for replicas meet here, so this may be the reduction that the flaw lacked.
            result.unsure |= any(have_a_term_in_common(shares[0], other) for other in shares[1:])


def _alignments(holders: Sequence[list[Fact]]) -> Iterator[tuple[Place, list[Share]]]:
    """A fact of each member, all at one place.

    A member may have several there, as a shard of `concat(x, x)` does. Any choice is sound. The first are tried, the
    last, the first that no earlier member has given, and a choice in which no term counts twice.
    """
    orders: list[Callable[[list[Fact], list[Share]], Iterable[Fact]]] = [lambda facts, taken: facts]
    if any(len(facts) > 1 for facts in holders[1:]):
        orders.append(lambda facts, taken: reversed(facts))
        orders.append(lambda facts, taken: sorted(facts, key=lambda fact: fact[1] in taken))
        surest_first = sorted(holders[1:], key=len)
        for place, first in holders[0]:
            if isinstance(first, Partial) and (apart := _each_term_once(place, first, surest_first)):
                yield apart
    for order in orders:
        for place, first in holders[0]:
            shares = [first]
            for facts in holders[1:]:
                ordered = order(facts, shares)
                met = next(((both, share) for at, share in ordered if (both := meet(place, at)) is not None), None)
                if met is None:
                    break
                place = met[0]
                shares.append(met[1])
            else:
                yield place, shares


def _each_term_once(place: Place, first: Share, others: Sequence[list[Fact]]) -> tuple[Place, list[Share]] | None:
    """A depth-first search, which gives up early: exact cover is hard in general."""
    choices = [(place, [first])]
    for _ in range(_TRIES_PER_MEMBER * len(others)):
        place, shares = choices.pop()
        if len(shares) > len(others):
            return place, shares
        for at, share in reversed(others[len(shares) - 1]):
            both = meet(place, at)
            if both is not None and not any(have_a_term_in_common(share, taken) for taken in shares):
                choices.append((both, [*shares, share]))
        if not choices:
            break
    return None
