"""Shardy's meshes and shardings, as meshes and layouts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from math import prod

from ircli.formats.stablehlo.scanner import STRING, SYMBOL, strip_spaces, unquote
from ircli.ir import IllFormed, Layout, Mesh
from ircli.ir.mesh import check_mesh_ranks
from ircli.support.errors import Location, suggest

_MESH = re.compile(rf"\[((?:{STRING}=\d{{1,9}},?)*)\](?:,device_ids=\[([\d,]*)\])?")
_AXIS = rf"({STRING})(:\(\d{{1,9}}\)\d{{1,9}})?"
_AXES = rf"\{{(?:(?:{STRING}(?::\(\d+\)\d+)?|\?),?)*\}}"
_SHARDING = re.compile(
    rf"(?:(?P<name>{SYMBOL})|mesh<(?P<mesh>[^>]*)>),\[(?P<dims>(?:{_AXES}(?:p\d+)?,?)*)\]"
    rf"(?:,replicated={_AXES})?(?:,unreduced=(?P<reduce>sum|max|min)?(?P<unreduced>{_AXES}))?"
)

_Grid = tuple[dict[str, int], list[int] | None]


class Shardings:
    """The first mesh that has axes is the program's own. `resized` changes and adds to its axes."""

    def __init__(self, meshes: Mapping[str, tuple[str, int]], resized: Mapping[str, int], file: str) -> None:
        self.resized = resized
        self.main: _Grid | None = None
        self.mesh = Mesh.of(resized)
        self.ranks = 0  # of the meshes beside the first
        self.single_devices: list[int] = []  # of the meshes that have a device and no axes
        self.by_text: dict[str, Mesh | int | None] = {}
        self.by_name: dict[str, Mesh | int | None] = {}
        self.layout = cache(self._layout)
        for name, (text, line) in meshes.items():
            try:
                self.by_name[name] = self._mesh(text, name)
            except IllFormed as error:
                raise error.at(Location(file, line)) from None

    def declare_main(self, sizes: dict[str, int], ranks: list[int] | None) -> None:
        self.main, self.mesh = (sizes, ranks), _build_mesh({**sizes, **self.resized}, ranks, "")

    def declare_inline(self, text: str) -> None:
        """Declares the meshes that are written out in a sharding."""
        for mesh in re.findall(r"mesh<([^>]*)>", text):
            self._mesh(mesh, f"inline{len(self.by_text)}")

    def mesh_of_device(self, device: int) -> Mesh:
        """The slice of the program's mesh that has just this rank."""
        if device not in self.mesh:
            raise IllFormed(f"a sharding names device {device}, which the mesh {self.mesh.sizes} lacks")
        return self.mesh.slice({axis.name: axis.coordinate(self.mesh.positions[device]) for axis in self.mesh.axes})

    def _mesh(self, text: str, name: str) -> Mesh | int | None:
        """A mesh without axes stands for its one device. JAX declares one with neither where it has nothing to say."""
        if text not in self.by_text:
            grid = sizes, ranks = _grid(text)
            if sizes and self.main is None:
                self.declare_main(sizes, ranks)
            if not sizes:
                self.by_text[text] = ranks[0] if ranks else None
                self.single_devices += ranks or []
            elif grid == self.main:
                self.by_text[text] = self.mesh
            else:
                sizes = {axis: self.resized.get(axis, size) for axis, size in sizes.items()}
                self.by_text[text] = _build_mesh(sizes, ranks, _to_identifier(name))
                self.ranks += prod(sizes.values())
                check_mesh_ranks(self.ranks)
        return self.by_text[text]

    def _layout(self, text: str) -> Layout | None:
        """The layout that `@mesh, [{"dp"}, {?}]` asks for, or None if it leaves everything open."""
        found = _SHARDING.fullmatch(strip_spaces(text))
        if found is None:
            raise IllFormed(f"<{text[:60]}> is no sharding", hint='one reads <@mesh, [{"dp"}, {}]>')
        name = unquote(found["name"] or "")
        if name and name not in self.by_name:
            raise IllFormed(f"there is no mesh @{name}", hint=suggest(name, self.by_name))
        mesh = self.by_name[name] if name else self._mesh(found["mesh"], f"inline{len(self.by_text)}")
        if isinstance(mesh, int):  # its sharding lists no dimensions
            return Layout(self.mesh_of_device(mesh)) if self.main else None
        # A layout cannot leave a dimension open beyond its first axes, so `{"dp", ?}` is taken as `{"dp"}`.
        dims = [axis_names(dim) or ("?" if "?" in dim else None) for dim in re.findall(_AXES, found["dims"])]
        partial = dict.fromkeys(axis_names(found["unreduced"] or ""), found["reduce"] or "sum")
        if mesh is None or (dims and not partial and all(dim == "?" for dim in dims)):
            return None
        return Layout.parse(mesh, dims, partial)


def _to_identifier(name: str) -> str:
    """JAX allows any name for an axis, and ircli only identifiers."""
    return re.sub(r"\W|^(?=\d)", "_", name)


def axis_names(text: str) -> list[str]:
    return [_to_identifier(unquote(name)) + part for name, part in re.findall(_AXIS, text)]


def _grid(text: str) -> _Grid:
    found = _MESH.fullmatch(strip_spaces(text))
    if found is None:
        raise IllFormed(f"<{text[:60]}> is no mesh", hint='one reads <["dp"=2, "tp"=4]>')
    axes = re.findall(rf"({STRING})=(\d+)", found[1])
    sizes = {_to_identifier(unquote(name)): int(size) for name, size in axes}
    if len(sizes) != len(axes):
        raise IllFormed(f"the axes of mesh <{text}> need different names")
    ranks = [int(rank) for rank in re.findall(r"\d{1,9}", found[2] or "")]
    if sizes and ranks and len(ranks) != prod(sizes.values()):
        raise IllFormed(f"mesh {sizes} needs {prod(sizes.values())} device_ids, not {len(ranks)}")
    return sizes, ranks or None


def _build_mesh(sizes: dict[str, int], ranks: list[int] | None, name: str) -> Mesh:
    """An order of devices holds only for as long as their number does."""
    return Mesh.of(sizes, ranks if ranks and len(ranks) == prod(sizes.values()) else None, name)
