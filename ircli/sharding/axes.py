"""Arithmetic on lists of mesh axes and their parts."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from ircli.ir import Axis, Layout, Mesh, Shape
from ircli.ir.boxes import Span, shard_span
from ircli.ir.layout import Axes
from ircli.ir.mesh import count_shards


def is_free(axis: Axis, taken: Iterable[Axis]) -> bool:
    return not any(axis.clashes(other) for other in taken)


def free_prefix(axes: Axes, taken: Iterable[Axis]) -> Axes:
    """As many of the leading axes as are independent of those `taken`."""
    taken = tuple(taken)
    length = next((index for index, axis in enumerate(axes) if not is_free(axis, taken)), len(axes))
    return axes[:length]


def merge_axes(axes: Iterable[Axis]) -> Axes:
    """Neighbouring parts of one axis put together again."""
    result: list[Axis] = []
    for axis in axes:
        if result and (merged := result[-1].merge(axis)):
            result[-1] = merged
        else:
            result.append(axis)
    return tuple(result)


@cache
def shard_spans(length: int, axes: Axes) -> list[Span]:
    spans = [(0, length)]
    for axis in axes:
        spans = [shard_span(span, axis.size, index) for span in spans for index in range(axis.size)]
    return spans


@cache
def canonicalize_axes(layout: Layout, shape: Shape) -> Layout:
    """The plainest closed layout with the same boxes. Open dimensions count as replicated."""
    dims = []
    for axes, size in zip(layout.dim_axes or ((),) * len(shape), shape):
        axes = tuple(axis for axis in axes if axis.size > 1)
        # Sharding axis by axis differs from sharding once, unless the shards are equal.
        dims.append(axes if size % count_shards(axes) else merge_axes(axes))
    partial: list[tuple[Axis, str]] = []
    for kind in dict.fromkeys(kind for _, kind in layout.partial):
        axes = merge_axes(axis for axis, its_kind in layout.partial if its_kind == kind and axis.size > 1)
        partial += [(axis, kind) for axis in axes]
    return Layout(layout.mesh, tuple(dims), tuple(partial))


def refine_axes(layout: Layout, other: Layout, shape: Shape) -> Layout:
    """`layout` with its axes split where `other` uses parts of them, so that the two compare axis by axis."""
    if layout.mesh is not other.mesh or all(axis.size == axis.full_size for axis in other.axes):
        return layout

    def parts(axis: Axis) -> list[Axis]:
        for part in other.axes:
            if part.name != axis.name:
                continue
            for edge in (part.before, part.before * part.size):
                major, inexact = divmod(edge, axis.before)
                if not inexact and 1 < major < axis.size and axis.size % major == 0:
                    return [each for half in axis.split(major) for each in parts(half)]
        return [axis]

    dims = tuple(
        axes if size % count_shards(axes) else tuple(part for axis in axes for part in parts(axis))
        for axes, size in zip(layout.dim_axes, shape)
    )
    return Layout(layout.mesh, dims, tuple((part, kind) for axis, kind in layout.partial for part in parts(axis)))


@cache
def map_to_mesh(layout: Layout, mesh: Mesh) -> Layout:
    """The closest layout on another mesh: axes correspond by name."""
    if layout.mesh is mesh:
        return layout
    by_name = {axis.name: axis for axis in mesh.axes}

    def counterpart(axis: Axis) -> Axis | None:
        named = by_name.get(axis.name)
        if named is None or axis.size == axis.full_size:
            return named
        return mesh.axis(str(axis)) if named.size == axis.full_size else None

    dims = tuple(
        tuple(found for found in map(counterpart, axes) if found and found.size > 1) for axes in layout.dim_axes
    )
    return Layout(mesh, dims)


def covering_mesh(meshes: Iterable[Mesh]) -> Mesh:
    """A small mesh that has all ranks of the given ones."""
    first, *others = dict.fromkeys(meshes)
    if all(mesh.root is first.root for mesh in others):
        return first.root.slice(dict(set(first.at).intersection(*(mesh.at for mesh in others))))
    ranks = sorted({rank for mesh in (first, *others) for rank in mesh.ranks})
    for mesh in (first, *others):
        if len(mesh.ranks) == len(ranks):
            return mesh
    return Mesh.of({"d0": len(ranks)}, ranks, "ranks_" + "_".join(map(str, ranks)))
