"""Turns the device numbers that a collective lists into mesh axes, and indices along those."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.formats.unsupported import Unsupported
from ircli.ir import Axis, IllFormed, Mesh

Rows = Sequence[tuple[int, ...]]


def groups_along(mesh: Mesh, manual: Sequence[str], rows: Rows) -> tuple[list[Axis], Rows | None]:
    """The axes along which the devices of a group differ, and the groups, unless each is all of those in order."""
    if sorted(device for row in rows for device in row) != sorted(mesh.ranks):
        raise IllFormed(f"replica_groups must name each of the {len(mesh.ranks)} devices once")
    first = rows[0]

    def first_change(axis: Axis) -> int:
        return next((i for i, device in enumerate(first) if axis.coordinate(device) != axis.coordinate(first[0])), 0)

    axes = sorted(_differing_axes(mesh, manual, rows), key=first_change, reverse=True)
    if all(row == mesh.group(axes, row[0]) for row in rows):
        return axes, None
    return _indices_along(mesh, manual, rows)


def pairs_along(mesh: Mesh, manual: Sequence[str], rows: Rows) -> tuple[list[Axis], Rows]:
    if any(len(row) != 2 or not all(device in mesh for device in row) for row in rows):
        raise IllFormed(f"source_target_pairs must list pairs of the {len(mesh.ranks)} devices")
    return _indices_along(mesh, manual, rows)


def _differing_axes(mesh: Mesh, manual: Sequence[str], rows: Rows) -> list[Axis]:
    axes = [axis for axis in mesh.axes if any(len(set(map(axis.coordinate, row))) > 1 for row in rows)]
    if automatic := [axis for axis in axes if axis.name not in manual]:
        raise Unsupported(f"over {automatic[0]}, which no shard_map has made manual")
    return axes


def _indices_along(mesh: Mesh, manual: Sequence[str], rows: Rows) -> tuple[list[Axis], Rows]:
    """Along axes that serve only if the rows are the same at every position of the other axes."""
    for axes in (_differing_axes(mesh, manual, rows), [axis for axis in mesh.axes if axis.name in manual]):
        indices = sorted({tuple(mesh.index(axes, device) for device in row) for row in rows})
        if len(indices) * len(mesh.ranks) == len(set(rows)) * len(mesh.group(axes, 0)):
            return axes, indices
    raise Unsupported("whose devices differ along an automatic axis")
