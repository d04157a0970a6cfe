"""The key `stands_for` of a rank program, as plain data: `{dp: {size: 64, step: 8, shifts: {...}}}`."""

from __future__ import annotations

from math import prod
from typing import Any

from ircli.ir import ClassAxis, Program
from ircli.ir.attrs import freeze
from ircli.support.documents.located import Table, as_count, as_name, as_table, mismatch
from ircli.support.documents.scalars import parse_count
from ircli.support.errors import InputError, Location


def axes_as_data(program: Program) -> dict[str, Any]:
    return {name: {"size": size, "step": step, "shifts": shifts} for name, size, step, shifts in program.stands_for}


def read_axes(header: Table, rank: int | None, world: int) -> tuple[ClassAxis, ...]:
    example = "{dp: {size: 4, step: 2}}"
    table = header.table("stands_for", example)
    axes = []
    for name in table:
        where, axis = table.where(name), table.table(name, example)
        axis.allow(("size", "step", "shifts"), "`stands_for`")
        size, step = (
            as_count(axis.require(key, "an axis", "2"), f"`{key}`", where, least=1) for key in ("size", "step")
        )
        shifts = {
            str(key): {
                field: _shift(shift, where) for field, shift in as_table(fields, "a shift", where, "{peer: 8}").items()
            }
            for key, fields in axis.table("shifts", "{y: {offset: 16}}").items()
        }
        axes.append(ClassAxis(as_name(name, "an axis", where), size, step, shifts))
    last = (rank or 0) + sum(axis.step * (axis.size - 1) for axis in axes)
    if axes and (rank is None or last >= world or prod(axis.size for axis in axes) > world):
        message = f"`stands_for` reaches beyond the {world} ranks of the world"
        raise InputError(message, table.location, "it belongs in a rank program, as `partition --distinct` writes it")
    return tuple(axes)


def _shift(value: Any, where: Location | None) -> Any:
    if isinstance(value, list):
        return tuple(_shift(part, where) for part in value)
    if type(shift := parse_count(value)) is not int:
        raise mismatch("a shift", "an integer or a list of shifts", freeze(value), where)
    return shift
