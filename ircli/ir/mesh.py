"""Meshes: ranks arranged along named axes, and slices of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from math import prod
from typing import NamedTuple

from ircli.support.errors import IllFormed, Location, suggest
from ircli.support.limits import MAX_MESH_RANKS, MAX_RANKS

_PART = re.compile(r"(.+):\(([0-9]{1,20})\)([0-9]{1,20})")


class Axis(NamedTuple):
    """A mesh axis, or a part of one: one digit of a rank's position in the mesh.

    The part `tp:(2)4` has size 4 and follows more major parts whose sizes multiply to 2.
    """

    name: str
    size: int
    stride: int
    before: int
    full_size: int

    def __str__(self) -> str:
        return self.name if self.size == self.full_size else f"{self.name}:({self.before}){self.size}"

    def coordinate(self, position: int) -> int:
        return position // self.stride % self.size

    def split(self, major: int) -> tuple[Axis, Axis]:
        """The major part of size `major`, which divides the size, and the rest."""
        minor = self.size // major
        return (
            self._replace(size=major, stride=self.stride * minor),
            self._replace(size=minor, before=self.before * major),
        )

    def merge(self, minor: Axis) -> Axis | None:
        """The inverse of `split`, if `minor` directly follows this part."""
        if self.name == minor.name and self.before * self.size == minor.before:
            return self._replace(size=self.size * minor.size, stride=minor.stride)
        return None

    def clashes(self, other: Axis) -> bool:
        """Whether the two coordinates cannot vary independently."""
        if self.name != other.name:
            return False
        major, minor = (self, other) if self.before <= other.before else (other, self)
        return self == other or minor.before % (major.before * major.size) != 0


def count_shards(axes: Iterable[Axis]) -> int:
    """How many ranks differ only along these axes."""
    return prod([axis.size for axis in axes])


class Mesh:
    """A grid of ranks, or the slice of one in which the axes of `at` are fixed.

    Meshes are interned, so `is` compares them. A slice shares its `Axis` objects with its `root`, and
    positions always count within the root. A program's own mesh has the name "".
    """

    def __init__(
        self, name: str, axes: tuple[Axis, ...], grid: tuple[int, ...], at: tuple[tuple[str, int], ...]
    ) -> None:
        self.name = name
        self.all_axes = axes
        self.grid = grid
        self.at = at
        self.axes = tuple(axis for axis in axes if axis.name not in dict(at))

    @staticmethod
    def of(sizes: Mapping[str, int], ranks: Sequence[int] | None = None, name: str = "") -> Mesh:
        """A mesh over `ranks` (by default 0, 1, ...) in row-major order: the last axis varies fastest."""
        for axis, size in sizes.items():
            if not isinstance(axis, str) or not axis.isidentifier() or axis in ("null", "None"):
                raise IllFormed(f"{axis!r} cannot name a mesh axis", hint="use a plain name such as tp")
            if type(size) is not int or size < 1:
                raise IllFormed(f"mesh axis {axis} needs a size of 1 or more, not {size!r}")
        stride = total = prod(sizes.values())
        if total > MAX_RANKS:
            ranks_asked = f"{total} ranks" if total < 1 << 64 else "that many ranks"
            raise IllFormed(f"a mesh of {ranks_asked} is beyond the limit of {MAX_RANKS}")
        grid = tuple(range(total) if ranks is None else ranks)
        if any(type(rank) is not int or not 0 <= rank < MAX_RANKS for rank in grid):
            raise IllFormed(f"ranks are integers from 0 to {MAX_RANKS - 1}, not {_format_ranks(grid)}")
        if len(set(grid)) != total or len(grid) != total:
            raise IllFormed(f"mesh {dict(sizes)} needs {total} different ranks, not {_format_ranks(grid)}")
        axes = []
        for axis, size in sizes.items():
            stride //= size
            axes.append(Axis(axis, size, stride, 1, size))
        return _intern_mesh(name, tuple(axes), grid, ())

    @cached_property
    def root(self) -> Mesh:
        return _intern_mesh(self.name, self.all_axes, self.grid, ())

    @property
    def sizes(self) -> dict[str, int]:
        """The size of every axis of the root."""
        return {axis.name: axis.size for axis in self.all_axes}

    @cached_property
    def positions(self) -> dict[int, int]:
        """Each rank of this mesh, in order, with its position in the root."""
        first = sum(self.root.axis(name).stride * index for name, index in self.at)
        return {self.grid[position]: position for position in positions_along(first, self.axes)}

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        return tuple(self.positions)

    def __contains__(self, rank: int) -> bool:
        return rank in self.positions

    def slice(self, at: Mapping[str, int]) -> Mesh:
        for name, index in at.items():
            size = self.axis(name).size
            if type(index) is not int or not 0 <= index < size or name not in self.sizes:
                hint = f"{name} runs from 0 to {size - 1}"
                raise IllFormed(f"{name}={index!r} is outside the mesh", hint=hint)
        fixed = dict(self.at) | dict(at)
        order = tuple((axis.name, fixed[axis.name]) for axis in self.all_axes if axis.name in fixed)
        return _intern_mesh(self.name, self.all_axes, self.grid, order)

    def axis(self, text: object) -> Axis:
        """The axis `tp`, or the part `tp:(1)2`."""
        part = _PART.fullmatch(text) if isinstance(text, str) else None
        name = part[1] if part else text
        axis = next((axis for axis in self.axes if axis.name == name), None)
        if axis is None:
            if any(name == fixed for fixed, _ in self.at):
                raise IllFormed(f"axis {name} is fixed by `at`, so nothing can be spread over it")
            hint = suggest(name, self.sizes) if self.all_axes else "give a mesh, for example --mesh dp=2,tp=2"
            if str(name).lower() in ("none", "null", "nil", "-", ""):
                hint = "null, without quotes, leaves a dimension replicated"
            raise IllFormed(f"unknown mesh axis {name!r}", hint=hint)
        if not part:
            return axis
        before, size = int(part[2]), int(part[3])
        if not before * size or axis.size % (before * size):
            raise IllFormed(f"{text} is no part of {name}: {before} x {size} must divide {axis.size}")
        return axis.split(before)[1].split(size)[0]

    def group(self, axes: Sequence[Axis], rank: int) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `axes`, in the order of those axes."""
        position = self.positions[rank]
        first = position - sum(axis.coordinate(position) * axis.stride for axis in axes)
        return _group(self.root, first, tuple(axes))

    def index(self, axes: Iterable[Axis], rank: int) -> int:
        """The place of `rank` in its `group`."""
        position, index = self.positions[rank], 0
        for axis in axes:
            index = index * axis.size + axis.coordinate(position)
        return index

    def __repr__(self) -> str:
        parts = [f"on({self.name})"] if self.name else []
        if self.at:
            parts.append(f"at({', '.join(f'{name}={index}' for name, index in self.at)})")
        return " ".join(parts) or "the whole mesh"


def check_mesh_ranks(ranks: int, location: Location | None = None) -> None:
    """`ranks` counts over all meshes of a file. Each mesh lists its own, so a short file could fill memory."""
    if ranks > MAX_MESH_RANKS:
        raise IllFormed(f"the meshes have more ranks together than the limit of {MAX_MESH_RANKS}", location)


def _format_ranks(ranks: Sequence[int]) -> str:
    return f"[{', '.join(map(repr, ranks[:32]))}{', ...' if len(ranks) > 32 else ''}]"


def positions_along(first: int, axes: Iterable[Axis]) -> list[int]:
    positions = [first]
    for axis in axes:
        positions = [position + step * axis.stride for position in positions for step in range(axis.size)]
    return positions


@cache
def _group(root: Mesh, first: int, axes: tuple[Axis, ...]) -> tuple[int, ...]:
    """All members get one tuple, which is quick to compare."""
    return tuple([root.grid[position] for position in positions_along(first, axes)])


_intern_mesh = cache(Mesh)
ONE_RANK = Mesh.of({})
