"""Paddle's process meshes and dist attributes, as meshes and layouts."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import IllFormed, Layout, Mesh


class Meshes:
    """The distinct meshes of one dump, named m0, m1, ... Their axes are d0, d1, ...: dumps lose the names."""

    def __init__(self) -> None:
        self._meshes: dict[tuple[tuple[int, ...], tuple[int, ...]], Mesh] = {}

    def mesh(self, shape: Sequence[int], ranks: Sequence[int]) -> Mesh | None:
        """None for the empty mesh that marks an absent operand."""
        if not ranks:
            return None
        key = tuple(shape), tuple(ranks)
        if key not in self._meshes:
            sizes = {f"d{index}": size for index, size in enumerate(shape)}
            self._meshes[key] = Mesh.of(sizes, ranks, name=f"m{len(self._meshes)}")
        return self._meshes[key]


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
