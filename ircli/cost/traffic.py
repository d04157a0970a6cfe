"""What one rank program receives: each communication op with its partners, its mesh axes and its bytes."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ircli.comm.received_bytes import received_bytes
from ircli.cost.op_counts import Amount, Charge, Tally, total_charge
from ircli.ir import Mesh, Op, Program
from ircli.ops import collectives


class Collective(NamedTuple):
    """A communication op. `ranks` is its group or its peers, and `each` the bytes that one run of it brings."""

    op: Op
    ranks: tuple[int, ...]
    axes: tuple[str, ...]
    each: Amount
    times: int
    within: tuple[str, ...]

    @property
    def received(self) -> Amount:
        return self.each * self.times

    @property
    def in_group(self) -> bool:
        return self.op.kind.is_collective

    @property
    def tensors(self) -> str:
        """The types that it yields or, if none, sends."""
        return ", ".join(repr(value.type) for value in self.op.results or self.op.operands)


class Traffic(NamedTuple):
    """`collectives` has each op once. `in_order` repeats those of a function at each call."""

    collectives: list[Collective]
    in_order: list[Collective]
    recv_bytes: int
    unknown_loops: list[Op]


def is_local(program: Program) -> bool:
    """Whether this is a finished rank program, with local shapes and real rank numbers."""
    if program.rank is None:
        return False
    return not any(tensor.layout for type_ in program.types() for tensor in type_.tensors)


def meshes_of(whole: Program) -> list[Mesh]:
    """The meshes that give axes their names."""
    return [whole.mesh, *whole.named_meshes()]


def traffic_of(program: Program, meshes: Sequence[Mesh] = (), with_connects: bool = False) -> Traffic:
    """Axes are those of the first of `meshes` that holds all partners. Without one, a group's name stands in.

    To create a communicator is no traffic, so a `connect` is listed only on request.
    """
    rank = program.rank or 0
    left_out = None if with_connects else collectives.connect
    tally = Tally(program, lambda op: None if op.kind is left_out else received_bytes(op, rank))

    @cache
    def axes(ranks: tuple[int, ...], in_group: bool) -> tuple[str, ...]:
        members = {rank, *ranks}
        for mesh in meshes:
            if members <= mesh.positions.keys():
                places = [mesh.positions[member] for member in members]
                return tuple(axis.name for axis in mesh.all_axes if len(set(map(axis.coordinate, places))) > 1)
        around = [(len(group), name) for name, group in program.groups.items() if members <= set(group)]
        names = [name for length, name in sorted(around) if length == len(members) or not in_group]
        return tuple(names[:1])

    @cache
    def collective(charge: Charge) -> Collective:
        op, ranks = charge.op, _partners(charge.op, rank)
        return Collective(op, ranks, axes(ranks, op.kind.is_collective), charge.each, charge.times, charge.within)

    once, in_order = (list(map(collective, charges)) for charges in (tally.charges, tally.in_order))
    return Traffic(once, in_order, round(total_charge(tally.charges)), tally.unknown_loops)


def _partners(op: Op, rank: int) -> tuple[int, ...]:
    """An exchange names its own rank for what it keeps, which is no partner."""
    named = collectives.partners(op)
    return tuple(sorted(set(named) - {rank}) if op.kind is collectives.exchange else named)


def loop_note(loop: Op) -> str:
    where = f"the loop at {loop.location}" if loop.location else "a loop"
    return f"{where} has no known trip count, and is counted once"
