"""All that bears on a rank's communication, in order: its ops, its waits, and the loops and branches around them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ircli.analysis.aliasing import buffer_owners
from ircli.analysis.trip_counts import TripCounts
from ircli.cost.traffic import Collective, Traffic, traffic_of
from ircli.ir import Mesh, Op, Program, Value, walk
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.calls import inline_calls
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.collectives import completes, is_asynchronous, wait
from ircli.ops.scheduling import function
from ircli.report.diff.conditions import Conditions
from ircli.support.text import format_count


class Post(NamedTuple):
    """A communication op. Asynchronous ones have a `number`, from 1, by which later steps name them."""

    collective: Collective
    number: int = 0


Step = Post | str


class Protocol(NamedTuple):
    traffic: Traffic
    steps: Sequence[Step]

    def behaves_as(self, other: Protocol) -> bool:
        same_bytes = self.traffic.recv_bytes == other.traffic.recv_bytes
        return same_bytes and list(map(_on_the_wire, self.steps)) == list(map(_on_the_wire, other.steps))


def protocol_of(program: Program, meshes: Sequence[Mesh]) -> Protocol:
    """A call stands for its body. The meshes only name axes."""
    controls = (op for op in program.walk() if op.regions and op.kind is not function)
    if not any(map(is_asynchronous, program.walk())) and not any(op.communicates for op in controls):
        traffic = traffic_of(program, meshes, with_connects=True)
        return Protocol(traffic, list(map(Post, traffic.in_order)))
    program = inline_calls(unpack_vectors(program))
    traffic = traffic_of(program, meshes, with_connects=True)
    return Protocol(traffic, _Walk(program, traffic).run())


def _on_the_wire(step: Step) -> Hashable:
    if isinstance(step, str):
        return step
    op = step.collective.op
    attrs = tuple(item for item in op.attrs.items() if item[0] != "use_calc_stream")  # true and absent are the same
    return op.kind, attrs, step.number, tuple(types_of(op.operands)), tuple(types_of(op.results))


class _WorkHandle(NamedTuple):
    """An asynchronous op that has not been waited for. `filling` are its results, and what they are written into."""

    number: int
    op: Op
    filling: set[Value]


class _Walk:
    def __init__(self, program: Program, traffic: Traffic) -> None:
        self.program = program
        self.collectives = {entry.op: entry for entry in traffic.collectives}
        self.owners = buffer_owners(program)
        self.steps: list[Step] = []
        self.in_flight: list[_WorkHandle] = []
        self.completed: list[int] = []  # waits with no step between them are one step
        self.started = 0

    @cached_property
    def conditions(self) -> Conditions:
        return Conditions(self.program)

    @cached_property
    def trip_counts(self) -> TripCounts:
        return TripCounts(self.program)

    def run(self) -> list[Step]:
        self.block(self.program.ops, [output.value for output in self.program.outputs])
        self.add()
        return self.steps

    def add(self, *steps: Step) -> None:
        if self.completed:
            self.steps.append(f"wait for {', '.join(f'#{number}' for number in sorted(self.completed))}")
            self.completed = []
        self.steps += steps

    def block(self, ops: Iterable[Op], yields: Sequence[Value]) -> None:
        for op in ops:
            if op.kind is wait:
                self.wait(op)
            elif op.kind.writes is not None:
                self.write(op)
            else:
                self.read(op.operands)
                if op.regions:
                    self.regions(op)
                elif op.kind.communicates:
                    self.post(op)
        self.read(yields)

    def post(self, op: Op) -> None:
        number = 0
        if is_asynchronous(op):
            self.started = number = self.started + 1
            self.in_flight = [*self.in_flight, _WorkHandle(number, op, set(op.results))]
        self.add(Post(self.collectives[op], number))

    def wait(self, op: Op) -> None:
        done = [each.number for each in self.in_flight if completes(op, each.op) or each.filling & set(op.operands)]
        self.completed += done
        self.in_flight = [each for each in self.in_flight if each.number not in done]

    def read(self, values: Sequence[Value]) -> None:
        for number, _, filling in self.in_flight:
            if not filling.isdisjoint(values):
                self.add(f"read the result of #{number} without a wait")

    def write(self, op: Op) -> None:
        """To write an asynchronous result is its op's in-place form."""
        buffer = self.owners[op.results[0]]
        for number, started, filling in self.in_flight:
            if op.operands[0] in filling:
                filling.update(op.operands, op.results)
            elif any(self.owners.get(value, value) is buffer for value in (*started.operands, *filling)):
                self.add(f"overwrite a tensor of #{number} without a wait")

    def regions(self, op: Op) -> None:
        if not any(inner.kind.communicates and (inner.kind is not wait or self.in_flight) for inner in walk([op])):
            for region in op.regions:
                self.block(region.ops, region.yields)
            return
        trips = self.trip_counts.of(op) if op.loops else None
        self.add(*(self.conditions.of(op) if trips is None else [f"{op.kind.name}, {format_count(trips, 'trip')}"]))
        before = self.in_flight
        left = {each.number: each for each in before if op.loops and not trips}  # such a loop may not run at all
        for name, region in zip(op.kind.regions, op.regions):
            self.in_flight = before
            self.add(f"{name} {{")
            self.block(region.ops, region.yields)
            self.add("}")
            left |= {each.number: each for each in self.in_flight}
        self.in_flight = list(left.values())
