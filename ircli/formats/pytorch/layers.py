"""Splits the nodes of a graph into layers, and gives layers that state the same an equal key.

Modules only say where to split. A wrong guess costs time, since it is the keys that say what is alike.
"""

from __future__ import annotations

import marshal
import re
from functools import cache
from itertools import chain, count, groupby
from typing import Any, NamedTuple

from ircli.formats.pytorch.archive import Json
from ircli.formats.pytorch.nodes import gradient_of, list_values, module_of

_LAYER = re.compile(r"(.*?\.)??\d+(?=\.|$)")
_STATED = ("tensor_values", "sym_int_values", "sym_float_values", "sym_bool_values")


class Layer(NamedTuple):
    """Nodes in a row, with the names that they read from before them, and those that they define.

    The `key` has all that they state, but for names, modules and lines. Nodes that hold graphs have none.
    """

    nodes: list[Json]
    key: bytes | None
    reads: list[str]
    defines: list[str]


class Layers:
    """`shared` has the names that are read outside the layer that defines them."""

    def __init__(self, graph: Json) -> None:
        self.stated = {name: each for table in _STATED for name, each in graph.get(table, {}).items()}
        stretches = groupby(graph["nodes"], lambda node: _layer_of(module_of(node["metadata"])))
        self.layers = [self._describe(list(nodes)) for _, nodes in stretches]
        yielded = _Numbers()
        yielded.replace_names(graph["outputs"])
        self.shared = {*chain(yielded.reads, *(layer.reads for layer in self.layers))}

    def _describe(self, nodes: list[Json]) -> Layer:
        numbers, key = _Numbers(), list[Any]()
        for node in nodes:
            key += node["target"], gradient_of(node["metadata"])
            for entry in node["inputs"]:
                argument = entry["arg"]
                tensor = argument.get("as_tensor")
                key += entry["name"], numbers[tensor["name"]] if tensor else numbers.replace_names(argument)
            key.append(numbers.define(node["outputs"]))
        key += map(self.stated.get, numbers.defines)
        # Unlike `==`, marshal tells 1 from 1.0 and 0.0 from -0.0. Its version 2 does not tell objects apart.
        return Layer(nodes, None if numbers.met_graph else marshal.dumps(key, 2), numbers.reads, numbers.defines)


@cache
def _layer_of(module: str) -> str:
    """`model.layers.3` for `model.layers.3.mlp`."""
    return found[0] if (found := _LAYER.match(module)) else ""


class _Numbers(dict[str, int]):
    """Numbers the names of values as they are met."""

    def __init__(self) -> None:
        self.reads: list[str] = []
        self.defines: list[str] = []
        self.met_graph = False
        self._next = count().__next__

    def __missing__(self, name: str) -> int:
        self.reads.append(name)
        return self.setdefault(name, self._next())

    def define(self, outputs: list[Json]) -> list[Any]:
        """The kind of each value."""
        named = list_values(outputs)
        for _, name in named:
            if name is not None:
                self[name] = self._next()
                self.defines.append(name)
        return [(kind, name is None) for kind, name in named]

    def replace_names(self, content: Any, field: str = "") -> Any:
        if field == "as_graph":
            self.met_graph = True
            return None
        if type(content) is dict:
            return {name: self.replace_names(entry, name) for name, entry in content.items()}
        if type(content) is list:
            return list(map(self.replace_names, content))
        return self[content] if field in ("name", "as_name") else content
