"""The order of a YAML program's inputs and outputs. That of a mapping's keys has no meaning, and tools change it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ircli.ir import Input, Output, Program, Value


class Standing(NamedTuple):
    """How a port is written: in a list or in a mapping, and perhaps with a `position`."""

    listed: bool
    position: int | None = None


def input_order(program: Program, standings: Sequence[Standing]) -> list[int]:
    """Indices of the inputs: `inputs` before `params`, each by first use."""
    uses = dict.fromkeys(value for op in program.ops for value in op.reads())
    return _order(program.inputs, standings, {value: index for index, value in enumerate(uses)}.get)


def output_order(program: Program, standings: Sequence[Standing]) -> list[int]:
    """Indices of the outputs: `outputs` before `updates`, each in the order in which their values are made."""
    made = (value for op in program.ops for value in op.results)
    return _order(program.outputs, standings, {value: index for index, value in enumerate(made)}.get)


def _order(
    ports: Sequence[Input | Output], standings: Sequence[Standing], turn_of: Callable[[Value], int | None]
) -> list[int]:
    def natural(index: int) -> tuple[bool, float, str]:
        port = ports[index]
        second, key = (port.param, port.value.name) if isinstance(port, Input) else (port.update, port.name)
        turn = index if standings[index].listed else turn_of(port.value)
        return second, float("inf") if turn is None else turn, key

    order = sorted(range(len(ports)), key=natural)
    places = {index: place for place, index in enumerate(order)}
    places |= {index: position for index, (_, position) in enumerate(standings) if position is not None}
    return sorted(order, key=places.__getitem__)
