"""Follows all micro-batches of a schedule as one, with a symbol for their number.

A micro-batch's ops are its calls, with the slices and transfers that they read and feed. The calls' `micro_batch`
is only a suggestion. That micro-batches are alike, that they meet only their like on other ranks, and that they
share nothing but sums, is checked here.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ircli.comm.async_ops import waits_between_calls
from ircli.comm.matching import Message, Network, Run
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Attrs, Block, Op, Program, Value, walk
from ircli.ops.collectives import all_reduce, exchange, is_asynchronous, meets_nobody, recv, send, wait
from ircli.ops.creation import full
from ircli.ops.elementwise import add
from ircli.ops.scheduling import call, function
from ircli.ops.shape import slice_
from ircli.verify.symmetry.affine import NotUniform, coordinate
from ircli.verify.symmetry.quotient import PATTERN, Pattern, Peer

MICRO_BATCH = "micro-batch"
_VARYING = ("micro_batch", "start", "stop")


class Part(NamedTuple):
    """An op's place in the schedule. Ops of different micro-batches have one `role` if they do the same."""

    batch: int | None
    role: Hashable


def merge_micro_batches(programs: Sequence[Program]) -> list[Program]:
    """The programs with one micro-batch for all. Raises NotUniform unless that means the same."""
    numbers = {op.attrs["micro_batch"] for program in programs for op in program.ops if op.kind is call}
    if len(numbers) < 2 or numbers != set(range(len(numbers))):
        raise NotUniform
    regions = (op for program in programs for op in program.walk() if op.regions and op.kind is not function)
    if any(op.communicates for op in regions) or not all(waits_between_calls(each.ops) for each in programs):
        raise NotUniform
    schedules = [_Schedule(program, len(numbers)) for program in programs]
    _Meetings(len(numbers)).check(schedules)
    return [each.merge() for each in schedules]


class _Schedule:
    def __init__(self, program: Program, count: int) -> None:
        self.program, self.count = program, count
        self.bodies: dict[str, Block] = {op.attrs["name"]: op.regions[0] for op in program.ops if op.kind is function}
        self.producers = {value: (op, index) for op in program.ops for index, value in enumerate(op.results)}
        self.reads_of = {op: op.reads() for op in program.ops}
        self.reads = Counter(chain.from_iterable(self.reads_of.values()))
        self.reads.update(output.value for output in program.outputs)
        self._accumulators = {name: _find_accumulators(body) for name, body in self.bodies.items()}
        self._sum_places = {name: set(places.values()) for name, places in self._accumulators.items()}
        self.batch_of = self._label_ops()
        self.parts: dict[Op, Part] = {}
        self.roles: defaultdict[Hashable, list[Op]] = defaultdict(list)  # each by micro-batch
        self.sums: dict[Value, Value] = {}  # the last micro-batch's result, by the first's
        self._numbers: dict[Hashable, int] = {}
        for op in program.ops:
            if op in self.batch_of:
                self._assign_role(op)
        if any(len(ops) != count for ops in self.roles.values()):
            raise NotUniform
        self._check_what_leaves()

    def _label_ops(self) -> dict[Op, int]:
        batch_of = {op: op.attrs["micro_batch"] for op in self.program.ops if op.kind is call}
        ops = [op for op in self.program.ops if op.kind in (slice_, recv, exchange, send)]
        made = {value for op in ops for value in op.results}
        read_by: defaultdict[Value, set[int]] = defaultdict(set)
        for op, number in batch_of.items():
            for value in made.intersection(op.operands):
                read_by[value].add(number)
        for op in ops:
            fed = {number for value in op.results for number in read_by[value]}
            producer = self.producers.get(op.operands[0], (op,))[0] if op.operands else op
            if len(fed) == 1:
                batch_of[op] = fed.pop()
            elif producer in batch_of and not (producer.kind is call and self._is_sum(op.operands[0])):
                batch_of[op] = batch_of[producer]
        return batch_of

    def _is_sum(self, value: Value) -> bool:
        op, index = self.producers[value]
        return index in self._sum_places[op.attrs["function"]]

    def _assign_role(self, op: Op) -> None:
        """Gives the op its role: what it does, to which values. Micro-batches must take each role in their order."""
        number = self.batch_of[op]
        sums = self._accumulators[op.attrs["function"]] if op.kind is call else {}
        operands = tuple(["sum" if i in sums else self._source(x, number) for i, x in enumerate(op.operands)])
        attrs = tuple((key, repr(value)) for key, value in op.attrs.items() if key not in _VARYING)
        role = self._next_role((op.kind, attrs, operands, tuple([value.type for value in op.results])), number)
        earlier = self.roles[role]
        for index, place in sums.items():
            if not self._carries_on(op.operands[index], earlier[-1].results[place] if earlier else None):
                raise NotUniform
            if number == self.count - 1:
                self.sums[earlier[0].results[place]] = op.results[place]
        earlier.append(op)
        self.parts[op] = Part(number, role)

    def _source(self, value: Value, number: int) -> Hashable:
        """What all micro-batches know an operand by: itself if they share it, or else the role that made it."""
        producer, place = self.producers.get(value, (None, 0))
        if producer not in self.batch_of:
            return value
        if self.batch_of[producer] != number or (producer.kind is call and self._is_sum(value)):
            raise NotUniform
        return self.parts[producer].role, place

    def _next_role(self, what: Hashable, number: int) -> int:
        """A micro-batch may do one thing several times. All earlier ones must have had the role that it takes."""
        repeat = 0
        while len(self.roles[role := self._numbers.setdefault((what, repeat), len(self._numbers))]) > number:
            repeat += 1
        if len(self.roles[role]) != number:
            raise NotUniform
        return role

    def _carries_on(self, total: Value, previous: Value | None) -> bool:
        """Whether a sum starts at zero in the first micro-batch, and goes straight from each to the next."""
        if previous is not None:
            return total is previous and self.reads[total] == 1
        producer, _ = self.producers.get(total, (None, 0))
        return producer is not None and producer.kind is full and producer.attrs["value"] == 0

    def _check_what_leaves(self) -> None:
        outside = [reads for op, reads in self.reads_of.items() if op not in self.batch_of]
        leaving = {output.value for output in self.program.outputs}.union(*outside).difference(self.sums.values())
        if not all(leaving.isdisjoint(op.results) for op in self.batch_of):
            raise NotUniform

    def communication(self) -> Iterator[tuple[Op, Part]]:
        """Without what a class does among its own members, who are all at the same op."""
        inside = {name: [op for op in walk(body.ops) if _leaves_class(op)] for name, body in self.bodies.items()}
        for op in self.program.ops:
            batch, role = self.parts.get(op, (None, op))
            if op.kind is not call and not _leaves_class(op):
                continue
            for each in inside[op.attrs["function"]] if op.kind is call else [op]:
                if is_asynchronous(each):
                    raise NotUniform
                yield each, Part(batch, (role, each if op.kind is call else None))

    def merge(self) -> Program:
        rank, ops = rank_of(self.program), []
        members = tuple(Peer(rank, ((MICRO_BATCH, number),)) for number in range(self.count))
        over_batches = Attrs(all_reduce.bind({"group": (rank,)}, 0) | {PATTERN: Pattern(members, ((rank, 0),))})
        for op in self.program.ops:
            if not self.batch_of.get(op):
                ops.append(self._with_symbol(op) if op in self.batch_of and op.kind is slice_ else op)
                if terms := tuple(value for value in op.results if value in self.sums):
                    ops.append(Op(all_reduce, terms, tuple(map(self.sums.__getitem__, terms)), over_batches, op.origin))
        return self.program.replace(ops=tuple(ops))

    def _with_symbol(self, first: Op) -> Op:
        alike, attrs = self.roles[self.parts[first].role], dict(first.attrs)
        for key in ("start", "stop"):
            bounds = [op.attrs[key] for op in alike]
            if len(set(bounds)) > 1:
                if None in bounds or any(b != bounds[0] + (bounds[1] - bounds[0]) * i for i, b in enumerate(bounds)):
                    raise NotUniform
                attrs[key] = bounds[0] + coordinate(MICRO_BATCH, self.count) * (bounds[1] - bounds[0])
        return first.replace(attrs=Attrs(attrs))


def _find_accumulators(body: Block) -> dict[int, int]:
    """The arguments to which a function only adds a term, each with the result that is that sum."""
    reads = Counter([*[value for op in body.ops for value in op.reads()], *body.yields])
    args, yields = ({value: i for i, value in enumerate(values)} for values in (body.args, body.yields))
    return {
        args[total]: yields[result]
        for op in body.ops
        if op.kind is add
        for total, result in [(op.operands[0], op.results[0])]
        if total in args and result in yields and reads[total] == reads[result] == 1
        if total.type is result.type and total.dtype != "bool"
    }


def _leaves_class(op: Op) -> bool:
    return op.kind.communicates and op.kind is not wait and not meets_nobody(op)


class _Meetings:
    """Carries each op's part through the network, to see that every micro-batch meets the same roles as the first."""

    def __init__(self, count: int) -> None:
        self.met: list[set[Hashable]] = [set() for _ in range(count)]
        self.current: dict[int, Part] = {}

    def check(self, schedules: Sequence[_Schedule]) -> None:
        def run(each: _Schedule) -> Run[Part]:
            for op, part in each.communication():
                self.current[rank_of(each.program)] = part
                yield op, [part] * len(op.operands)
            return []

        network = Network({rank_of(each.program): run(each) for each in schedules}, self, same_shapes=True)
        network.advance()
        if network.waiting or any(met != self.met[0] for met in self.met):
            raise NotUniform

    def note(self, parts: Sequence[tuple[int, Part]]) -> None:
        batch = parts[0][1].batch
        if any(part.batch != batch for _, part in parts):
            raise NotUniform
        if batch is not None:
            self.met[batch].add(tuple((rank, part.role) for rank, part in parts))

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Part]]) -> list[list[Part]]:
        self.note([(post.rank, self.current[post.rank]) for post in posts])
        return [[]] * len(posts)

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Part]]) -> Part:
        for message in messages:
            self.note([(post.rank, self.current[post.rank]), (message.sender, message.tensor)])
        return self.current[post.rank]
