"""Layouts: how one tensor is spread over a mesh."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import ClassVar

from ircli.ir.boxes import Box, Shape, shard_span
from ircli.ir.mesh import Axis, Mesh
from ircli.support.errors import IllFormed, suggest

REDUCTIONS = ("sum", "avg", "max", "min", "prod")
OPEN = "?"

Axes = tuple[Axis, ...]
Partials = tuple[tuple[Axis, str], ...]


class Layout:
    """Which axes shard each dimension, and over which axes the tensor is partial.

    The tensor is replicated over all other axes of `mesh`, and absent outside it. A layout may leave the
    choice to the passes: a dimension is open when its entry in `dims` is None, and all are when `dims` is.
    Layouts are interned, so `is` compares them.
    """

    __slots__ = ("axes", "closed", "dim_axes", "dims", "mesh", "partial")
    _interned: ClassVar[dict[object, Layout]] = {}

    mesh: Mesh
    dims: tuple[Axes | None, ...] | None
    partial: Partials
    dim_axes: tuple[Axes, ...]  # `dims`, with open dimensions taken as unsharded
    axes: Axes  # every axis in `dim_axes` and `partial`
    closed: bool

    def __new__(cls, mesh: Mesh, dims: tuple[Axes | None, ...] | None = None, partial: Partials = ()) -> Layout:
        if len(partial) > 1:
            partial = tuple(sorted(partial, key=lambda entry: (-entry[0].stride, entry[0].name)))
        key = (mesh, dims, partial)
        self = cls._interned.get(key)
        if self is None:
            self = super().__new__(cls)
            self.mesh, self.dims, self.partial = key
            self.dim_axes = tuple(axes or () for axes in dims or ())
            self.axes = (*(axis for axes in self.dim_axes for axis in axes), *(axis for axis, _ in partial))
            self.closed = dims is not None and None not in dims
            self._check()
            cls._interned[key] = self
        return self

    def _check(self) -> None:
        for index, axis in enumerate(self.axes):
            if any(axis.clashes(other) for other in self.axes[:index]):
                hint = "an axis shards one dimension, or has a partial reduction, but not both"
                raise IllFormed(f"mesh axis {axis} is used twice in one layout", hint=hint)
        kinds = {kind for _, kind in self.partial}
        if len(kinds) > 1 and kinds != {"sum", "avg"}:
            raise IllFormed(f"partial {' and '.join(sorted(kinds))} cannot be mixed: their order would matter")

    @staticmethod
    def replicated(mesh: Mesh, ndim: int) -> Layout:
        return Layout(mesh, ((),) * ndim)

    @staticmethod
    def parse(mesh: Mesh, shard: Sequence[object] | None = None, partial: Mapping[str, object] | None = None) -> Layout:
        """From the users' notation: per dimension an axis, a list of axes, None, or "?" for open."""

        def axes(entry: object) -> Axes | None:
            if entry == OPEN:
                return None
            if entry is None:
                return ()
            names = entry if isinstance(entry, list | tuple) else (entry,)
            return tuple(mesh.axis(name) for name in names)

        for kind in (partial or {}).values():
            if kind not in REDUCTIONS:
                raise IllFormed(f"unknown reduction {kind!r}", hint=suggest(kind, REDUCTIONS))
        reductions = tuple((mesh.axis(name), str(kind)) for name, kind in (partial or {}).items())
        return Layout(mesh, None if shard is None else tuple(map(axes, shard)), reductions)

    def reduced(self) -> Layout:
        """This layout with nothing partial."""
        return Layout(self.mesh, self.dims) if self.partial else self

    @cache  # noqa: B019, since layouts are interned and live on anyway
    def on(self, mesh: Mesh) -> Layout:
        """The same shards and partial values on another mesh, which has their axes."""
        return Layout(mesh, self.dims, self.partial)

    def box(self, shape: Shape, rank: int) -> Box:
        """The indices that `rank` holds. Several axes on one dimension shard it in turn, major first."""
        position = self.mesh.positions[rank]
        box = []
        for size, axes in zip(shape, self.dim_axes or ((),) * len(shape)):
            span = (0, size)
            for axis in axes:
                span = shard_span(span, axis.size, axis.coordinate(position))
            box.append(span)
        return tuple(box)

    def largest_shard(self, shape: Shape) -> Shape:
        """The shape that the mesh's first rank holds; no rank holds more."""
        sizes = list(shape)
        for dim, axes in enumerate(self.dim_axes):
            for axis in axes:
                sizes[dim] = -(-sizes[dim] // axis.size)
        return tuple(sizes)

    def suffix(self) -> str:
        """What the text form writes after the shape: the partial reductions and the mesh."""
        reductions = ", ".join(f"{axis}={kind}" for axis, kind in self.partial)
        place = f" {self.mesh!r}" if self.mesh.name or self.mesh.at else ""
        return (f" partial({reductions})" if reductions else "") + place

    def __repr__(self) -> str:
        if self.dims is None:
            return "open" + self.suffix()
        return f"[{', '.join(OPEN if axes is None else format_axes(axes) or '-' for axes in self.dims)}]{self.suffix()}"


def format_axes(axes: Iterable[Axis]) -> str:
    """Several axes, major first, as the text form writes them: `dp*tp`."""
    return "*".join(map(str, axes))
