"""Follows a class of ranks as one.

All classes have the same axes. Along each axis, an op either talks only to ranks at its own coordinate, or to the
ranks at every coordinate. Then the members of a class move in step, and the world hangs exactly if the small
world of the classes does. That holds with a root too, since a collective waits for all its members alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import combinations, product
from math import prod
from typing import Any, NamedTuple

from ircli.comm.backends import backend_of
from ircli.comm.mismatches import names_group
from ircli.comm.world import rank_of
from ircli.ir import Attrs, Box, Op, Program, Transfer
from ircli.ir.boxes import extent, full_box
from ircli.ir.rank_classes import class_member, coordinates, ranks_of
from ircli.ops import collectives as ops
from ircli.ops.routing import global_gather, global_scatter
from ircli.ops.shape import slice_
from ircli.verify.symmetry.affine import NotUniform, coordinate, may_equal, names_in, substitute

_POSITIONS = ("start", "stop", "offset")  # all that may differ between the members in an op that computes
_PARTNERS = ("group", "peer", "sends", "recvs", "comm", "root")  # and in one that communicates
_ROOTED = (ops.broadcast, ops.scatter, ops.reduce_, ops.gather)
PATTERN = "pattern"  # the attribute in which an op of the quotient keeps whom it really talks to

Where = tuple[tuple[str, int], ...]  # coordinates along the axes that an op spans


class Peer(NamedTuple):
    """A rank, as seen from any member of a class: the first rank of its class, and its place there."""

    first: int
    where: Where


class Pattern(NamedTuple):
    """For a collective, its `members` and each class's `places` among them. For transfers, the boxes by class.

    `recvs` has every box that arrives. `sends` has one per class: the box for the receiver, whose coordinates are
    the symbols that end in a prime. `root` is the member that is the root, if the collective has one.
    """

    members: tuple[Peer, ...] = ()
    places: tuple[tuple[int, Any], ...] = ()
    sends: tuple[tuple[int, Box], ...] = ()
    recvs: tuple[tuple[Peer, Box], ...] = ()
    root: Peer | None = None


class Quotient:
    """`programs` has one per class, with symbols for what differs within it. Raises NotUniform if there are none."""

    def __init__(self, classes: Sequence[Program]) -> None:
        self.axes = classes[0].stands_for
        outline = [axis[:3] for axis in self.axes]
        if any([axis[:3] for axis in each.stands_for] != outline for each in classes):
            raise NotUniform
        names = [axis.name for axis in self.axes]
        if len(set(filter(str.isidentifier, names))) < len(names):  # other names are kept for other symbols
            raise NotUniform
        self._places = {
            rank: (rank_of(each), steps)
            for each in classes
            for rank, steps in zip(ranks_of(each), coordinates(self.axes))
        }
        self._symbols = [coordinate(axis.name, axis.size) for axis in self.axes]
        self._links: dict[tuple[Any, Hashable], int] = {}  # by `comm`, and by what else must agree
        self._queues: defaultdict[Hashable, dict[int, Any]] = defaultdict(dict)  # links off the stream, with `comm`
        self._overtakes = False  # whether a rank may have several ops under way at once
        self._named_groups: dict[Hashable, Hashable] = {}
        self._made: dict[Hashable, Attrs] = {}
        self._group = cache(self._find_group)
        self.programs = [self._to_quotient(class_member(each, self._symbols)) for each in classes]
        if self._overtakes:
            self._require_separate_queues()

    def _to_quotient(self, program: Program) -> Program:
        def convert(op: Op) -> Op:
            if op.kind is ops.wait:
                return op
            if op.kind.communicates:
                shapes = None if op.kind.is_collective else tuple([value.shape for value in op.operands + op.results])
                key = (op.kind, op.attrs, shapes, program.rank)
                if key not in self._made:
                    self._made[key] = self._attrs(op, rank_of(program))
                return Op(op.kind, op.operands, op.results, self._made[key], op.origin, op.regions, op.needs)
            if op.attrs:
                _require_fixed(op.attrs, but=_POSITIONS)
            if op.kind is slice_:
                _require_within(op)
            if op.regions and op.operands and op.communicates:
                raise NotUniform
            if not op.regions:
                return op
            return op.replace(regions=[region._replace(ops=tuple(map(convert, region.ops))) for region in op.regions])

        if any(output.shard is None or output.shard.pending for output in program.outputs):
            raise NotUniform
        shards = (*(entry.shard for entry in program.inputs), *(output.shard for output in program.outputs))
        if any(names_in((shard.shape, *(term.of for term in shard.pending))) for shard in set(shards) if shard):
            raise NotUniform
        converted = tuple(map(convert, program.ops))
        return program.replace(ops=tuple(self._with_waits_for_links(converted)))

    def _with_waits_for_links(self, block: Sequence[Op]) -> Iterator[Op]:
        """A wait for a `comm` becomes one for each link that was made of it."""
        for op in block:
            if op.kind is ops.wait and (comm := op.attrs["comm"]) is not None:
                if op.operands:
                    yield op.replace(attrs={"comm": None})
                for (other, _), link in self._links.items():
                    if other == comm:
                        yield op.replace(operands=(), attrs={"comm": link})
                    elif may_equal(other, comm):  # some members would wait for it, and others not
                        raise NotUniform
            elif op.regions and op.communicates:
                regions = (region._replace(ops=tuple(self._with_waits_for_links(region.ops))) for region in op.regions)
                yield op.replace(regions=tuple(regions))
            else:
                yield op

    def _require_separate_queues(self) -> None:
        """Ops on two links may overtake each other, so no member may have them on one communicator."""
        for comms in self._queues.values():
            if any(may_equal(*pair) for pair in combinations(comms.values(), 2)):
                raise NotUniform

    def _require_own_name(self, op: Op, members: Sequence[Peer]) -> None:
        """The op stands for a group at each coordinate that it does not span. No two groups may have one name."""
        spanned = dict(members[0].where)
        others, group = [axis for axis in self.axes if axis.name not in spanned], frozenset(members)
        for steps in product(*(range(axis.size) for axis in others)):
            comm = substitute(op.attrs["comm"], {axis.name: count for axis, count in zip(others, steps)})
            if self._named_groups.setdefault((comm, op.attrs["backend"]), (group, steps)) != (group, steps):
                raise NotUniform

    def _attrs(self, op: Op, rank: int) -> Attrs:
        if op.attrs.get("sizes"):
            raise NotUniform
        _require_fixed(op.attrs, but=_PARTNERS)
        if op.kind in (*_ROOTED, global_scatter, global_gather) or (
            op.kind.movement and op.kind.movement.senders is None
        ):
            return Attrs(op.attrs | self._collective(op, rank))
        if op.kind in (ops.send, ops.recv, ops.exchange):
            return Attrs(op.attrs | self._transfer(op))
        raise NotUniform

    def _collective(self, op: Op, rank: int) -> dict[str, Any]:
        """The attributes that make it a collective among the classes of its members."""
        members, places = self._group(op.attrs["group"])
        if rank not in (firsts := tuple(first for first, _ in places)):
            raise NotUniform
        changes = {"group": firsts, "comm": self._link(op, members, members), PATTERN: Pattern(members, places)}
        if names_group(op):
            self._require_own_name(op, members)
        if op.kind not in _ROOTED:
            _require_fixed(op.attrs, but=("group", "comm"))
            return changes
        if (root := op.attrs["root"]) not in op.attrs["group"]:
            raise NotUniform
        # `root` is that of the first rank's group, so that classes which disagree on it are told so.
        pattern = Pattern(members, places, root=members[op.attrs["group"].index(root)])
        return changes | {"root": substitute(root, {axis.name: 0 for axis in self.axes}), PATTERN: pattern}

    def _find_group(self, group: tuple[Any, ...]) -> tuple[tuple[Peer, ...], tuple[tuple[int, Any], ...]]:
        """Its members, and each class's place among them."""
        members = self._peers(group)
        return members, tuple(
            (first, _fit_affine({peer.where: index for index, peer in enumerate(members) if peer.first == first}))
            for first in dict.fromkeys(peer.first for peer in members)
        )

    def _transfer(self, op: Op) -> dict[str, Any]:
        """The attributes that make it one message to, and one from, each class among its peers."""
        if (direct := self._direct(op)) is not None:
            return direct
        sent, received = (list(zip(self._peers([t.peer for t in side]), side)) for side in ops.transfers(op))
        peers = [peer for peer, _ in (*sent, *received)]
        spans = {tuple(name for name, _ in peer.where) for peer in peers}
        if len(spans) > 1 or len(op.operands) > 1 or len(op.results) > 1:
            raise NotUniform
        if names_in(tuple(transfer.box for _, transfer in received)):  # they might fill the result of some only
            raise NotUniform
        sends, recvs = _by_class(sent), _by_class(received)
        pattern = Pattern(
            sends=tuple((first, _fit_affine(boxes, "'")) for first, boxes in sends.items()),
            recvs=tuple((peer, transfer.box) for peer, transfer in received),
        )
        changes: dict[str, Any] = {"comm": self._link(op, peers, *spans), PATTERN: pattern}
        if op.kind is not ops.exchange:
            return changes | {"peer": next(iter(sends or recvs))}
        for name, side in (("sends", sends), ("recvs", recvs)):
            changes[name] = tuple(Transfer(first, _one_shape(boxes)) for first, boxes in side.items())
        return changes

    def _direct(self, op: Op) -> dict[str, Any] | None:
        """Where members talk only to ranks at their own coordinates, each peer's class simply takes its place."""
        sends, recvs = ops.transfers(op)
        if not all(len(names_in(transfer.peer)) == len(self.axes) for transfer in (*sends, *recvs)):
            return None
        if names_in((*((extent(t.box), t.tensor) for t in sends), *((t.box, t.tensor) for t in recvs))):
            raise NotUniform
        sends, recvs = (tuple(t._replace(peer=self._peers([t.peer])[0].first) for t in side) for side in (sends, recvs))
        peers = {"sends": sends, "recvs": recvs} if op.kind is ops.exchange else {"peer": (sends or recvs)[0].peer}
        return {"comm": self._link(op, (), ()), **peers}

    def _link(self, op: Op, peers: Sequence[Peer], *identity: Hashable) -> int:
        """Ops meet only if they agree on `identity`, and on a communicator that is the same for all their peers."""
        comm = op.attrs["comm"]
        if peers and not names_in(comm).isdisjoint(dict(peers[0].where)):
            raise NotUniform
        link = self._links.setdefault((comm, identity), len(self._links))
        if not backend_of(op).has_stream:
            self._queues[op.attrs["backend"], frozenset(peers if op.kind.is_collective else ())][link] = comm
            self._overtakes |= ops.is_asynchronous(op)
        return link

    def _peers(self, ranks: Sequence[Any]) -> tuple[Peer, ...]:
        """The ranks of each class that is named must be all those along the axes that are spanned, once each."""
        if not ranks:
            return ()
        spanned = [i for i, axis in enumerate(self.axes) if axis.name not in names_in(ranks[0])]
        own = sum(
            axis.step * symbol for i, (axis, symbol) in enumerate(zip(self.axes, self._symbols)) if i not in spanned
        )
        peers = []
        for rank in ranks:
            first, steps = self._places.get(rank - own) or (None, ())
            if first is None or any(count for i, count in enumerate(steps) if i not in spanned):
                raise NotUniform
            peers.append(Peer(first, tuple((self.axes[i].name, steps[i]) for i in spanned)))
        each = prod(self.axes[i].size for i in spanned)
        if len(set(peers)) != len(peers) or len(peers) != each * len({peer.first for peer in peers}):
            raise NotUniform
        return tuple(peers)


@cache
def _require_fixed(attrs: Attrs, but: tuple[str, ...]) -> None:
    if any(names_in(value) for name, value in attrs.items() if name not in but):
        raise NotUniform


def _require_within(op: Op) -> None:
    """Only the members at the ends are checked one by one. Between them, no bound may wrap round or be clamped."""
    bounds, size = (op.attrs["start"], op.attrs["stop"]), op.operands[0].shape[op.attrs["axis"]]
    if not all(0 <= bound <= size for bound in bounds if names_in(bound)):
        raise NotUniform


def _by_class(side: Sequence[tuple[Peer, Transfer]]) -> dict[int, dict[Where, Box]]:
    boxes: dict[int, dict[Where, Box]] = {}
    for peer, transfer in side:
        boxes.setdefault(peer.first, {})[peer.where] = transfer.box
    return boxes


def _one_shape(boxes: dict[Where, Box]) -> Box:
    shapes = set(map(extent, boxes.values()))
    if len(shapes) > 1 or names_in(shape := shapes.pop()):
        raise NotUniform
    return full_box(shape)


def _fit_affine(values: dict[Where, Any], mark: str = "") -> Any:
    """The one expression in the coordinates that gives all these numbers, or nested tuples of numbers."""
    origin = min(values)
    if isinstance(values[origin], tuple):
        parts = range(len(values[origin]))
        return tuple(_fit_affine({where: value[part] for where, value in values.items()}, mark) for part in parts)
    fit = values[origin]
    for index, (name, last) in enumerate(max(values)):
        if last:
            slope = values[(*origin[:index], (name, 1), *origin[index + 1 :])] - values[origin]
            fit = fit + coordinate(name + mark, last + 1) * slope
    for where, value in values.items():
        if substitute(fit, {name + mark: count for name, count in where}) != value:
            raise NotUniform
    return fit
