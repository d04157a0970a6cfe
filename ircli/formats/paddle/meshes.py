"""Paddle's dist attributes, as layouts. The axes of a mesh are d0, d1, ...: dumps lose the names."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import IllFormed, Layout, Mesh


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
