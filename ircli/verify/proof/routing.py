"""Follows rows that travel to their experts and back, though where each goes depends on the data.

The members of a group that count their ids, and exchange the counts, have a `Route`. What `global_scatter` then
brings a member are `Slots`: each row of each member whose id names one of its experts, once, in a slot that the route
fixes. Nothing is known of the empty slots. An op that works row by row gives a row the same in any slot of any rank,
so it is followed on each member's rows as they were at home, with all experts in place of the rank's own.
If all members have done the same to their slots, `global_gather` gives each what is so known of its rows.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from ircli.analysis.routed_rows import attrs_for_rows, find_row_operands, with_rows
from ircli.ir import Attrs, Literal, Op, Shape, TensorType, Value
from ircli.ir.boxes import full_box, with_span
from ircli.ops import routing as ops
from ircli.ops.collectives import all_reduce, all_to_all
from ircli.ops.experts import gather_matmul, segment_matmul
from ircli.ops.indexing import embedding, segment_sum
from ircli.ops.shape import reshape
from ircli.verify.proof.facts import AbstractValue, Place, Step
from ircli.verify.proof.partial_sums import Partial
from ircli.verify.proof.reference import CONSTANTS, Node
from ircli.verify.proof.traps import may_trap, runs_too
from ircli.verify.proof.views import slice_tensor
from ircli.verify.symmetry.affine import names_in
from ircli.verify.symmetry.quotient import PATTERN

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver

Ids = tuple[Node, Place, Shape]  # a box of a node: two tensors that are it are equal
Collective = Callable[[Op, Sequence[AbstractValue], Sequence[TensorType]], Sequence[AbstractValue]]


class Counts(NamedTuple):
    """How many of the ids name each expert. The whole program stops unless each id names one."""

    ids: Ids
    known: AbstractValue


class Sorted(NamedTuple):
    """The rows of a tensor, in the order of their ids."""

    ids: Ids
    home: AbstractValue


class Rows:
    """A tensor on each member, with a row for each of its ids. Members that did the same to their slots share one."""

    def __init__(self, homes: Sequence[AbstractValue]) -> None:
        self.homes = homes


class Route:
    """`counts` has an entry for each member or, in classes, for each class. `names` are then the coordinates."""

    def __init__(self, op: Op, counts: Sequence[Counts], collective: Collective) -> None:
        self.counts, self.shape, self.experts = counts, counts[0].ids[2], op.results[0].shape[0]
        pattern = op.attrs.get(PATTERN)
        self.members = len(pattern.members if pattern else op.attrs["group"])
        self.places = [place for _, place in pattern.places] if pattern else range(self.members)
        self.names = set(dict(pattern.members[0].where)) if pattern else set()
        self.slots = (*self.shape[:-1], self.shape[-1] * self.members)
        self.ids = Rows([each.known for each in counts])
        self.derived: dict[Hashable, Any] = {}
        summing = Op(
            all_reduce, (), (), Attrs({key: op.attrs[key] for key in ("group", PATTERN) if key in op.attrs}), op.origin
        )
        self._all_reduce = partial(collective, summing)

    def add_up(self, terms: Sequence[AbstractValue]) -> AbstractValue:
        """The sum of a term for each member."""
        return self._all_reduce(terms, [terms[0].type] * len(terms))[0]

    def own_experts(self, member: int) -> tuple[Any, Any]:
        each = self.experts // self.members
        return self.places[member] * each, self.places[member] * each + each


class Arriving(NamedTuple):
    """How many rows each member has for each expert of this `member`."""

    route: Route
    member: int


class Slots(NamedTuple):
    """Of the route's own `ids` a slot holds the index among the member's experts, and an empty one none of them."""

    route: Route
    member: int
    rows: Rows


class Routes:
    """What the collectives make of routed tensors. Equal ids in one group give one route."""

    def __init__(self, collective: Collective) -> None:
        self._collective = collective
        self._routes: dict[Hashable, Route] = {}

    def follow(self, op: Op, operands: Sequence[Sequence[AbstractValue]], results: Sequence[AbstractValue]) -> None:
        """Takes each member's operands, and adds to its result. Where it does, the op cannot stop a rank."""
        found: Sequence[Any] = ()
        if op.kind is all_to_all and (route := self._route(op, [each[0] for each in operands])):
            found = [Arriving(route, member) for member in range(len(results))]
        elif op.kind in (ops.global_scatter, ops.global_gather):
            route = self._route(op, [each[1] for each in operands], known_only=True)
            if route and all(_is(each[2].routed, Arriving(route, i)) for i, each in enumerate(operands)):
                follow = _scatter if op.kind is ops.global_scatter else _gather
                found = follow(route, [each[0] for each in operands], op.attrs["capacity"])
        for result, routed in zip(results, found):
            result.routed, result.lost = routed, None

    def _route(self, op: Op, members: Sequence[AbstractValue], known_only: bool = False) -> Route | None:
        counts = [known.routed for known in members if isinstance(known.routed, Counts)]
        if len(counts) < len(members) or len({each.ids[2] for each in counts}) > 1:
            return None
        group = op.attrs["group"], op.attrs[PATTERN].members if PATTERN in op.attrs else None
        key = (group, members[0].type, *(each.ids for each in counts))
        if key not in self._routes and not known_only:
            self._routes[key] = Route(op, counts, self._collective)
        return self._routes.get(key)


def _is(found: object, wanted: tuple[Any, ...]) -> bool:
    return type(found) is type(wanted) and found == wanted


def _scatter(route: Route, xs: Sequence[AbstractValue], capacity: int) -> list[Slots]:
    """There must be room for all rows on one rank."""
    sent = [x.routed for x, own in zip(xs, route.counts) if isinstance(x.routed, Sorted) and x.routed.ids == own.ids]
    if len(sent) < len(xs) or capacity != prod(route.slots):
        return []
    rows = Rows([each.home for each in sent])
    return [Slots(route, member, rows) for member in range(len(xs))]


def _gather(route: Route, xs: Sequence[AbstractValue], capacity: int) -> list[Sorted]:
    first = xs[0].routed
    if not isinstance(first, Slots) or first.rows is route.ids or capacity != prod(route.shape):
        return []
    if not all(_is(x.routed, Slots(route, member, first.rows)) for member, x in enumerate(xs)):
        return []
    if xs[0].type.shape != (prod(route.slots), *first.rows.homes[0].type.shape[len(route.shape) :]):
        return []
    return [Sorted(own.ids, home) for own, home in zip(route.counts, first.rows.homes)]


def derive_routed(step: Step, deriver: Deriver) -> list[AbstractValue] | None:
    """None for a step that is no part of a route, or a wrong one. Where there are results, it cannot stop its rank."""
    op, operands = step.op, step.operands
    if op.kind is ops.count_rows:
        ids = _find_ids(operands[0])
        is_safe = ids and _is_looked_up(step, deriver, ids[0], op.attrs["size"])
        return _tag(step, [Counts(ids, operands[0])]) if ids and is_safe else None
    if op.kind is ops.sort_rows:
        return _tag(step, [Sorted(ids, operands[0])]) if (ids := _find_ids(operands[1])) else None
    routed = next((known.routed for known in operands if known.routed is not None), None)
    if isinstance(routed, Sorted):
        is_undone = op.kind is ops.unsort_rows and routed is operands[0].routed and routed.ids == _find_ids(operands[1])
        return [routed.home] if is_undone else None
    if isinstance(routed, Arriving) and op.kind is ops.routed_ids:
        route, member = routed
        fits = (op.attrs["members"], op.attrs["shape"]) == (route.members, route.slots)
        return _tag(step, [Slots(route, member, route.ids)]) if fits else None
    return _derive_on_slots(step, deriver, routed) if isinstance(routed, Slots) else None


def _tag(step: Step, found: Sequence[object]) -> list[AbstractValue]:
    results = [AbstractValue.about(value, step.operands) for value in step.op.results]
    for result, routed in zip(results, found):
        result.routed = routed
    return results


def _find_ids(known: AbstractValue) -> Ids | None:
    boxes = ((node, place) for node, facts in known.facts.items() for place, share in facts if share == 1)
    found = ((node, place, known.type.shape) for node, place in boxes if node not in CONSTANTS and None not in place)
    return next(found, None) if known.type.shape and not known.empty else None


def _is_looked_up(step: Step, deriver: Deriver, ids: Node, size: int) -> bool:
    """Whether the whole program stops unless each of the ids is below `size`."""
    return any(
        may_trap(theirs.op) and theirs.operands[0].type.shape[0] == size and runs_too(theirs.guards, step.guards)
        for theirs in deriver.reference.users_by_kind.get((embedding, 1, ids), ())
        if theirs.operands[1].scale == 1
    )


def _derive_on_slots(step: Step, deriver: Deriver, first: Slots) -> list[AbstractValue] | None:
    op, (route, member, _) = step.op, first
    held = [known.routed for known in step.operands]
    if any(each is not None and not (isinstance(each, Slots) and each[:2] == first[:2]) for each in held):
        return None
    rows = [each.rows if isinstance(each, Slots) else None for each in held]
    if op.kind in (gather_matmul, segment_matmul, embedding, segment_sum) and rows[-1] is route.ids:
        return _derive_on_experts(step, deriver, first, rows) if route.ids not in rows[:-1] else None
    if route.ids in rows:
        return None
    rest = first.rows.homes[0].type.shape[len(route.shape) :]
    if op.kind is reshape and op.results[0].shape in ((prod(route.slots), *rest), (*route.slots, *rest)):
        return _tag(step, [first])
    if route.names & names_in(tuple(op.attrs.values())) or may_trap(op) or not _have_slots(step, route, rows):
        return None
    has_rows = find_row_operands(op, next(value for value, each in zip(op.operands, rows) if each), route.slots)
    if has_rows is None or any(each and not has for each, has in zip(rows, has_rows)):
        return None
    operands: list[Rows | AbstractValue | None] = [
        each or _shared(known, route, with_rows(known.type, route.shape) if has else None)
        for each, known, has in zip(rows, step.operands, has_rows)
    ]
    types = [with_rows(value.tensor, route.shape) for value in op.results]
    made = _at_home(step, deriver, route, operands, attrs_for_rows(op, has_rows, route.shape), types)
    return _tag(step, [Slots(route, member, each) for each in made]) if made else None


def _have_slots(step: Step, route: Route, rows: Sequence[Rows | None]) -> bool:
    """A tensor as it arrives, with all its slots along one dimension, must be reshaped first."""
    shapes = ((known.type.shape, each.homes[0].type) for known, each in zip(step.operands, rows) if each)
    return all(shape == with_rows(home, route.slots).shape for shape, home in shapes)


def _derive_on_experts(
    step: Step, deriver: Deriver, first: Slots, rows: Sequence[Rows | None]
) -> list[AbstractValue] | None:
    """A member's slots choose only among its own experts. What they add to those is what all members' rows do."""
    op, (route, member, _) = step.op, first
    own, sums = route.own_experts(member), "size" in op.attrs
    operands: list[Rows | AbstractValue | None] = list(rows)
    experts = op.results[0].tensor if sums else step.operands[-2].type
    if op.attrs["offset"] != 0 or experts.shape[0] * route.members != route.experts:
        return None
    if not _have_slots(step, route, rows):
        return None
    if sums:
        type_ = with_rows(experts, (route.experts,))
        made = _at_home(step, deriver, route, operands, Attrs(size=route.experts, offset=None), [type_])
        if not made:
            return None
        if made[0] not in route.derived:
            route.derived[made[0]] = route.add_up(made[0].homes)
        return [slice_tensor(route.derived[made[0]], with_span(full_box(type_.shape), 0, own))]
    operands[-2] = None if rows[-2] else _all_experts(step.operands[-2], route, own)
    made = _at_home(step, deriver, route, operands, Attrs(offset=None), [with_rows(op.results[0].tensor, route.shape)])
    return _tag(step, [Slots(route, member, made[0])]) if made else None


def _all_experts(known: AbstractValue, route: Route, own: tuple[Any, Any]) -> AbstractValue | None:
    """The tensor of which a member holds its own experts. One fact makes it, since two may agree only on those."""
    for node, facts in known.facts.items():
        for place, share in facts:
            if node not in CONSTANTS and node.shape[0] == route.experts and place[0] == own:
                whole = AbstractValue(with_rows(known.type, (route.experts,)), sources=[known])
                whole.add(node, ((0, route.experts), *place[1:]), share)
                return _shared(whole, route)
    return None


def _shared(known: AbstractValue, route: Route, filled: TensorType | None = None) -> AbstractValue | None:
    """An operand without routed rows, by those facts that tell all its elements, whichever member has them.

    One that has slots must be `filled` with one number.
    """
    shared = AbstractValue(filled or known.type, sources=[known])
    for node, facts in known.facts.items():
        for place, share in facts if node in CONSTANTS or not filled else ():
            if not isinstance(share, Partial) and route.names.isdisjoint(names_in(place)):
                shared.add(node, place, share)
    return shared if shared.facts else None


def _at_home(
    step: Step,
    deriver: Deriver,
    route: Route,
    operands: Sequence[Rows | AbstractValue | None],
    attrs: Attrs,
    types: Sequence[TensorType],
) -> list[Rows] | None:
    """The op on each member's rows as they were at home. It is derived once, for all members that do the same."""
    given = [each for each in operands if each is not None]
    if len(given) < len(operands):
        return None
    facts = (
        each if isinstance(each, Rows) else (each.type, *((node, *listed) for node, listed in each.facts.items()))
        for each in given
    )
    key = (step.op.kind, attrs, *types, *facts)
    if key not in route.derived:
        members = []
        for member in range(len(route.counts)):
            known = [each.homes[member] if isinstance(each, Rows) else each for each in given]
            values = [x if isinstance(x, Literal) else Value(x.name, k.type) for x, k in zip(step.op.operands, known)]
            results = [Value(value.name, type_) for value, type_ in zip(step.op.results, types)]
            op = Op(step.op.kind, tuple(values), tuple(results), attrs, step.op.origin)
            members.append(deriver.derive(step._replace(op=op, operands=known)))
        route.derived[key] = [Rows(homes) for homes in zip(*members)]
    made: list[Rows] = route.derived[key]
    return made
