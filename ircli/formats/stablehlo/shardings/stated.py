"""The layout that a module states for a value, in either form. Gives a mesh to a module that declares none."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache
from math import prod

from ircli.formats.stablehlo.shardings.attributes import GSPMD, SHARDY, list_shardings
from ircli.formats.stablehlo.shardings.fitting import derive_mesh, fit_mesh
from ircli.formats.stablehlo.shardings.shardy import Shardings
from ircli.formats.stablehlo.shardings.tilings import Tiling, parse_sharding
from ircli.formats.stablehlo.syntax import Module
from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Layout, Mesh
from ircli.ir.layout import OPEN
from ircli.ir.mesh import check_mesh_ranks
from ircli.support.errors import InputError
from ircli.support.limits import MAX_RANKS


def _format_sizes(sizes: Mapping[str, int]) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.items())


class StatedLayouts:
    """Tilings are fitted to the mesh as the module has it, and keep their axes when that is resized."""

    def __init__(self, module: Module, shardings: Shardings) -> None:
        self.shardings = shardings
        self.parse, self.fit = cache(parse_sharding), cache(self._fit)
        self.tilings: list[Tiling] = []
        self.further: list[Mesh] = []  # for tilings that the program's mesh does not fit
        partitions = module.attrs.get("mhlo.num_partitions")
        devices, listed = partitions if isinstance(partitions, int) else 1, 0
        for form, text in dict.fromkeys(list_shardings(module)):
            with suppress(Unsupported, IllFormed):  # told where the sharding is used
                if form == SHARDY:
                    shardings.declare_inline(text)
                elif isinstance(sharding := self.parse(text), Tiling):
                    self.tilings.append(sharding)
                    devices, listed = max(devices, max(sharding.devices) + 1), listed + len(sharding.devices)
                elif isinstance(sharding, int):
                    devices = max(devices, sharding + 1)
            check_mesh_ranks(listed)
        devices = max([devices, *(device + 1 for device in shardings.single_devices)])
        if shardings.main is None and devices > 1:
            self._declare_mesh(devices)

    def _declare_mesh(self, devices: int) -> None:
        if devices > MAX_RANKS:
            raise IllFormed(f"{devices} devices are beyond the limit of {MAX_RANKS}")
        asked = dict(self.shardings.resized)
        sizes, order = derive_mesh(self.tilings, range(devices))
        if asked and not self.tilings:
            sizes, order = asked, []
        elif asked and not asked.keys() & sizes.keys():
            self._check_names(asked, sizes, order)
            sizes = asked
        self.shardings.declare_main(sizes, order or None)

    def _check_names(self, asked: dict[str, int], sizes: dict[str, int], order: list[int]) -> None:
        """Axes that are all new are the user's names for the module's devices."""
        if prod(asked.values()) == len(order):
            derived, named = Mesh.of(sizes, order), Mesh.of(asked, order)
            if all(fit_mesh(each, named) is not None or fit_mesh(each, derived) is None for each in self.tilings):
                return
        message = (
            f"the mesh {_format_sizes(asked)} does not fit the module's tilings, which need {_format_sizes(sizes)}"
        )
        raise InputError(
            message, hint="give those sizes under your own names, or use those names to resize or add axes"
        )

    def _fit(self, text: str, tiling: Tiling) -> tuple[Mesh, list[list[str]]]:
        written = Mesh.of(*self.shardings.main or ({}, None))
        if (axes := fit_mesh(tiling, written)) is not None:
            return self.shardings.mesh, axes
        if self.shardings.mesh is not written:
            message = f"the mesh cannot be resized, since the sharding {text[:60]} does not fit it"
            raise InputError(message, hint=f"keep {_format_sizes(written.sizes)}")
        for mesh in self.further:
            if (axes := fit_mesh(tiling, mesh)) is not None:
                return mesh, axes
        left = [each for each in self.tilings if all(fit_mesh(each, mesh) is None for mesh in (written, *self.further))]
        self.further.append(Mesh.of(*derive_mesh(left or [tiling], tiling.devices), f"tiling{len(self.further) + 1}"))
        return self._fit(text, tiling)

    def layout(self, sharding: Mapping[str, str], ndim: int, open_dims: Collection[int] = ()) -> Layout | None:
        """For one value's entry of `split_by_value`. `open_dims` are GSPMD's unspecified ones."""
        if SHARDY in sharding:
            return self.shardings.layout(sharding[SHARDY])
        parsed = self.parse(sharding[GSPMD]) if GSPMD in sharding else "unknown"
        if parsed == "unknown" or self.shardings.main is None:  # on one device, a sharding says nothing
            return None
        mesh, dims = self.shardings.mesh, [list[str]()] * ndim
        unreduced = list(mesh.sizes) if parsed == "unreduced" else []
        if isinstance(parsed, int):
            mesh = self.shardings.mesh_of_device(parsed)
        elif isinstance(parsed, Tiling):
            if parsed.ndim != ndim:
                raise IllFormed(f"the sharding {sharding[GSPMD][:60]} is for {parsed.ndim} dimensions, not {ndim}")
            mesh, axes = self.fit(sharding[GSPMD], parsed)
            dims, unreduced = axes[:ndim], [axis for group in axes[ndim:] for axis in group]
        shard = [axes or (OPEN if dim in open_dims else None) for dim, axes in enumerate(dims)]
        if shard and not unreduced and all(entry == OPEN for entry in shard):
            return None
        return Layout.parse(mesh, shard, dict.fromkeys(unreduced, "sum"))


def unspecified_dims(backend_config: object) -> list[int]:
    """The dimensions that a `Sharding` call leaves to propagation."""
    found = re.search(r"unspecified_dims=\[([\d,\s]*)\]", str(backend_config))
    return [int(dim) for dim in re.findall(r"\d{1,9}", found[1])] if found else []
