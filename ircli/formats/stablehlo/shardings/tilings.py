"""Parses GSPMD's shardings, such as `{devices=[2,1,2]<=[2,2]T(1,0) last_tile_dim_replicate}`."""

import re
from math import prod
from typing import NamedTuple

from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Shape
from ircli.support.limits import MAX_RANKS

_LIST = r"\d{1,9}(?:,\d{1,9})*"
_SHARDING = re.compile(
    rf"\{{(?:(?P<word>replicated|unreduced|unknown|manual)|maximaldevice=(?P<device>\d{{1,9}})"
    rf"|devices=\[(?P<tiles>{_LIST})\](?:(?P<listed>{_LIST})|<=\[(?P<iota>{_LIST})\](?:T\((?P<order>{_LIST})\))?)"
    r"(?:(?P<replicate>last_tile_dim_replicate)|last_tile_dims=\{(?P<groups>[a-z,]*)\})?)"
    r"(?:shard_(?:as|like)\d+)?\}"
)


class Tiling(NamedTuple):
    """`devices` fill an array of the shape `tiles`, in row-major order.

    Its last dimensions, one for each of `groups`, are `replicated` or `unreduced`. The others are the tensor's.
    """

    tiles: Shape
    groups: tuple[str, ...]
    devices: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.tiles) - len(self.groups)

    def coordinates(self) -> list[dict[int, int]]:
        """Each device's index along each of the tensor's dimensions, and then along the unreduced ones."""
        dims = [*range(self.ndim), *(dim for dim, kind in enumerate(self.groups, self.ndim) if kind == "unreduced")]
        steps = [(prod(self.tiles[dim + 1 :]), self.tiles[dim]) for dim in dims]
        return [{device: at // stride % size for at, device in enumerate(self.devices)} for stride, size in steps]


def parse_sharding(text: str) -> Tiling | int | str:
    """A tiling, the device of a maximal sharding, or `replicated`, `unreduced` or `unknown`."""
    if not text:  # the serialized form of `{replicated}`
        return "replicated"
    found = _SHARDING.fullmatch("".join(text.split()))
    if found is None:
        raise Unsupported(f"of the form {text[:60]}" if text.isprintable() else "as a serialized protobuf")
    groups = ("replicated",) if found["replicate"] else tuple(re.findall(r"\w+", found["groups"] or ""))
    if "manual" in (found["word"], *groups):
        raise Unsupported("that is manual")
    if others := set(groups) - {"replicated", "unreduced"}:
        raise Unsupported(f"with a last tile dimension that is {min(others)}")
    if not found["tiles"]:
        return found["word"] or int(found["device"])
    tiles, listed, iota, order = (
        tuple(map(int, re.findall(r"\d+", found[part] or ""))) for part in ("tiles", "listed", "iota", "order")
    )
    count, order = prod(tiles), order or tuple(range(len(iota)))
    if max((count, *(device + 1 for device in listed))) > MAX_RANKS:
        raise IllFormed(f"the sharding {text[:60]} has more devices than the limit of {MAX_RANKS}")
    if not count or count != (prod(iota) if iota else len(listed)) or len(set(listed)) != len(listed):
        raise IllFormed(f"the sharding {text[:60]} needs a different device for each of its tiles")
    if sorted(order) != list(range(len(iota))) or len(groups) > len(tiles):
        raise IllFormed(f"the dimensions of the sharding {text[:60]} do not fit together")
    return Tiling(tiles, groups, listed or _transpose_iota(iota, order))


def _transpose_iota(shape: Shape, order: Shape) -> tuple[int, ...]:
    devices = [0]
    for dim in order:
        stride = prod(shape[dim + 1 :])
        devices = [device + step * stride for device in devices for step in range(shape[dim])]
    return tuple(devices)
