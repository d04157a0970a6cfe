"""Cluster files: how fast devices compute, and how fast their links carry bytes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ircli.ir import dtypes
from ircli.support.documents.located import Table, as_count, mismatch
from ircli.support.documents.scalars import parse_count, parse_number
from ircli.support.documents.yaml import load_settings
from ircli.support.errors import InputError, IrcliError, suggest
from ircli.support.units import parse_size

DEFAULT = "h100"
_LARGEST = 1e30  # keeps every estimate finite


class Link(NamedTuple):
    """`bandwidth` is the bytes per second into one device, and `latency` the seconds that any op takes besides."""

    bandwidth: float
    latency: float


class Cluster(NamedTuple):
    """Equal nodes of equal devices. Ranks fill the nodes in order."""

    name: str
    description: str
    source: str
    memory: int
    memory_bandwidth: float
    flops: Mapping[str, float]
    devices_per_node: int
    inside: Link
    between: Link

    def flops_in(self, dtype: str) -> float:
        """A dtype that the file does not list runs at the lowest rate that it does."""
        return self.flops.get(dtype) or min(self.flops.values())


def cluster_files() -> dict[str, Path]:
    folder = Path(import_module("ircli.specs").__path__[0]) / "clusters"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read_cluster(name: str | os.PathLike[str] | None = None) -> Cluster:
    """A built-in cluster, or the one in a YAML file."""
    files = cluster_files()
    file = str(files.get(str(name or DEFAULT), name))
    if not os.path.exists(file):
        hint = f"{suggest(file, files)} (see `ircli list clusters`)"
        raise InputError(f"{file!r} is neither a cluster nor a file", hint=hint)
    document = load_settings(file, "cluster", "device: {memory: 80GiB}")
    document.allow(("description", "source", "device", "node", "network"), "a cluster")
    device = _read_section(document, "device", memory="80GiB", memory_bandwidth="3.35e12", flops="{bf16: 989e12}")
    node = _read_section(document, "node", "latency", devices="8", bandwidth="450e9")
    network = _read_section(document, "network", "latency", bandwidth="50e9")
    return Cluster(
        name=Path(file).stem,
        description=str(document.get("description") or ""),
        source=str(document.get("source") or ""),
        memory=_read_size(device, "memory"),
        memory_bandwidth=_read_number(device, "memory_bandwidth"),
        flops=_read_flops(device),
        devices_per_node=as_count(node["devices"], "`devices`", node.where("devices"), least=1),
        inside=_read_link(node),
        between=_read_link(network),
    )


def _read_section(document: Table, name: str, *optional: str, **examples: str) -> Table:
    example = "{" + ", ".join(f"{key}: {value}" for key, value in examples.items()) + "}"
    document.require(name, "a cluster", example)
    section = document.table(name, example)
    section.allow([*examples, *optional], f"`{name}`")
    for key, value in examples.items():
        section.require(key, f"`{name}`", value)
    return section


def _read_number(table: Table, key: str, least: int = 1) -> float:
    number = 0 if table.get(key) is None else parse_number(table[key])
    if type(number) not in (int, float) or not least <= number <= _LARGEST:
        raise mismatch(f"`{key}`", f"a number from {least} to {_LARGEST:g}", table.get(key), table.where(key))
    return float(number)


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
    return Link(_read_number(table, "bandwidth"), _read_number(table, "latency", least=0))
