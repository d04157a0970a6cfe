"""Paddle's dist attributes, as layouts. The axes of a mesh are d0, d1, ... in both forms: printing loses the names."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import IllFormed, Layout, Mesh


class Meshes:
    """The distinct meshes of a dump, named m0, m1, ..."""

    def __init__(self) -> None:
        self._known: dict[tuple[tuple[int, ...], ...], Mesh] = {}

    def intern(self, shape: tuple[int, ...], ranks: tuple[int, ...]) -> Mesh | None:
        """None is for the empty mesh that marks an absent operand."""
        if ranks and (shape, ranks) not in self._known:
            sizes = {f"d{index}": size for index, size in enumerate(shape)}
            self._known[shape, ranks] = Mesh.of(sizes, ranks, name=f"m{len(self._known)}")
        return self._known.get((shape, ranks))


def parse_hint(mesh: Mesh, mapping: Sequence[Sequence[int]], partial: Sequence[tuple[int, str]]) -> Layout:
    """`mapping` has the mesh axes of each dimension. Of an ill-formed sharding hint only the mesh is left."""
    dims = [[f"d{axis}" for axis in axes if axis != -1] for axes in mapping]
    reductions = {f"d{axis}": kind.lower() for axis, kind in partial}
    try:
        return Layout.parse(mesh, dims, reductions)
    except IllFormed:
        return Layout(mesh)


def fit_hint(layout: Layout | None, ndim: int) -> Layout | None:
    """The sharding hint, or just its mesh if it is not for a tensor of `ndim` dimensions."""
    return layout if layout is None or layout.dims is None or len(layout.dims) == ndim else Layout(layout.mesh)
