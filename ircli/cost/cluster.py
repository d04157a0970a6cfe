"""Cluster files: how fast devices compute, how fast their links carry bytes, and how much of that a step gets."""

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ircli.ir import dtypes
from ircli.support.documents.located import Table, as_count, as_name, mismatch
from ircli.support.documents.scalars import parse_count, parse_number
from ircli.support.documents.yaml import load_settings
from ircli.support.errors import InputError, IrcliError, Location, suggest
from ircli.support.units import parse_size

DEFAULT = "h100"
_LARGEST = 1e30  # keeps every estimate finite
_LEAST_SHARE = 1e-6
_LINK = ("efficiency", "latency", "step_latency")


class Link(NamedTuple):
    """`bandwidth` is the bytes per second into one device, of which an op reaches the share `efficiency`.

    Any op takes `latency` seconds besides, and `step_latency` for each step that its data takes round a ring.
    """

    bandwidth: float
    efficiency: float
    latency: float
    step_latency: float


class Efficiency(NamedTuple):
    """The shares of the peak rates that large products, attention and other kernels reach."""

    products: float
    attention: float
    memory: float


class Measured(NamedTuple):
    """The mean errors of the estimate over so many published `runs` on the `cluster`, as shares."""

    cluster: str
    runs: int
    time_error: float
    memory_error: float | None


class Cluster(NamedTuple):
    """Equal nodes of equal devices. Ranks fill the nodes in order. docs/estimates.md has the meaning of each field."""

    name: str
    description: str
    source: str
    memory: int
    headroom: float
    memory_bandwidth: float
    flops: Mapping[str, float]
    efficiency: Efficiency
    ramp: float
    launch: float
    devices_per_node: int
    peer_bandwidth: float
    adapters: float
    cross_rail: float
    inside: Link
    between: Link
    measured: Measured | None

    def flops_in(self, dtype: str) -> float:
        """A dtype that the file does not list runs at the lowest rate that it does."""
        return self.flops.get(dtype) or min(self.flops.values())

    @property
    def usable_memory(self) -> int:
        """The highest peak of live tensors that leaves the allocator its headroom."""
        return int(self.memory / (1 + self.headroom))


def cluster_files() -> dict[str, Path]:
    folder = Path(import_module("ircli.specs").__path__[0]) / "clusters"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_cluster(name: str | os.PathLike[str] | None = None) -> Cluster:
    """A built-in cluster, or the one in a YAML file."""
    file = _find_file(str(name or DEFAULT), "", None)
    document = _read_document(file, ())
    device = _read_section(
        document,
        "device",
        *("headroom", "efficiency", "ramp", "launch"),
        memory="80GiB",
        memory_bandwidth="3.35e12",
        flops="{bf16: 989e12}",
    )
    node = _read_section(document, "node", *_LINK, "peer_bandwidth", devices="8", bandwidth="450e9")
    network = _read_section(document, "network", *_LINK, "adapters", "cross_rail", bandwidth="50e9")
    shares = device.table("efficiency", "{products: 0.7}")
    shares.allow(Efficiency._fields, "`efficiency`")
    return Cluster(
        name=Path(file).stem,
        description=str(document.get("description") or ""),
        source=str(document.get("source") or ""),
        memory=_read_size(device, "memory"),
        headroom=_read_number(device, "headroom", least=0, most=1),
        memory_bandwidth=_read_number(device, "memory_bandwidth"),
        flops=_read_flops(device),
        efficiency=Efficiency(*(_read_share(shares, key) for key in Efficiency._fields)),
        ramp=_read_number(device, "ramp", least=0),
        launch=_read_number(device, "launch", least=0),
        devices_per_node=as_count(node["devices"], "`devices`", node.where("devices"), least=1),
        peer_bandwidth=_read_number(node, "peer_bandwidth", absent=_LARGEST),
        adapters=_read_number(network, "adapters", absent=_LARGEST),
        cross_rail=_read_share(network, "cross_rail"),
        inside=_read_link(node),
        between=_read_link(network),
        measured=_read_measured(document),
    )


def _find_file(name: str, folder: str, location: Location | None) -> str:
    files = cluster_files()
    file = str(files.get(name) or os.path.join(folder, name))
    if not os.path.exists(file):
        hint = f"{suggest(name, files)} (see `ircli list clusters`)"
        raise InputError(f"{name!r} is neither a cluster nor a file", location, hint)
    return file


def _read_document(file: str, within: tuple[str, ...]) -> Table:
    """With the keys of its `base` beneath its own. A base's path starts from the folder of the file that names it."""
    document = load_settings(file, "cluster", "base: h100")
    document.allow(("base", "description", "source", "device", "node", "network", "measured"), "a cluster")
    if document.get("base") is None:
        return document
    where = document.where("base")
    base = _find_file(as_name(document["base"], "`base`", where), os.path.dirname(file), where)
    if os.path.realpath(base) in (within := (*within, os.path.realpath(file))):
        raise InputError("a cluster cannot be its own base", where)
    return _overlay(_read_document(base, within), document)


def _overlay(base: Table, own: Table) -> Table:
    merged = Table(own.location)
    for key in {**base, **own}:
        source = own if key in own else base
        both = isinstance(base.get(key), Table) and isinstance(own.get(key), Table)
        merged.put(key, _overlay(base[key], own[key]) if both else source[key], source.where(key))
    return merged


def _read_section(document: Table, name: str, *optional: str, **examples: str) -> Table:
    example = "{" + ", ".join(f"{key}: {value}" for key, value in examples.items()) + "}"
    document.require(name, "a cluster", example)
    section = document.table(name, example)
    section.allow([*examples, *optional], f"`{name}`")
    for key, value in examples.items():
        section.require(key, f"`{name}`", value)
    return section


def _read_number(table: Table, key: str, least: float = 1, most: float = _LARGEST, absent: float = 0) -> float:
    number = absent if table.get(key) is None else parse_number(table[key])
    if type(number) not in (int, float) or not least <= number <= most:
        raise mismatch(f"`{key}`", f"a number from {least} to {most:g}", table.get(key), table.where(key))
    return float(number)


def _read_share(table: Table, key: str) -> float:
    return _read_number(table, key, _LEAST_SHARE, most=1, absent=1)


def _read_size(table: Table, key: str) -> int:
    with suppress(ValueError):
        if 0 < (size := parse_size(str(parse_count(table[key])))) <= _LARGEST:
            return size
    raise mismatch(f"`{key}`", "a size", table[key], table.where(key), "write it as 80GiB")


def _read_flops(device: Table) -> dict[str, float]:
    table, rates = device.table("flops", "{bf16: 989e12}"), Table()
    if not table:
        raise InputError("`flops` lists no dtype", device.where("flops"), "write it as {bf16: 989e12}")
    for name in table:
        try:
            rates.add(dtypes.parse(name), _read_number(table, name), table.where(name))
        except IrcliError as error:
            raise error.at(table.where(name)) from None
    return rates


def _read_link(table: Table) -> Link:
    latencies = (_read_number(table, key, least=0) for key in ("latency", "step_latency"))
    return Link(_read_number(table, "bandwidth"), _read_share(table, "efficiency"), *latencies)


def _read_measured(document: Table) -> Measured | None:
    if document.get("measured") is None:
        return None
    table = _read_section(document, "measured", "memory_error", runs="12", time_error="0.08")
    memory = None if table.get("memory_error") is None else _read_number(table, "memory_error", least=0)
    name = Path(where.file).stem if (where := table.where("runs")) else ""
    runs = as_count(table["runs"], "`runs`", where, least=1)
    return Measured(name, runs, _read_number(table, "time_error", least=0), memory)
