"""Lowers the nodes of one layer of each kind, and copies the ops for the other layers.

Of a tensor from outside, a lowering sees its `Meta`, whether it has a gradient, and the kind of op that made it. If it
finds out more, the copies must read that very tensor. A layer that draws random numbers, or shares memory with the rest
in a way that a write could show, is not copied.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ircli.formats.pytorch.archive import Json
from ircli.formats.pytorch.aten import Meta, Tensor
from ircli.formats.pytorch.aten.history import Recorder
from ircli.formats.pytorch.layers import Layer, Layers
from ircli.formats.pytorch.nodes import stem_of
from ircli.ir import Op, Origin, Value
from ircli.ir.signatures import signature_of


class _Template(NamedTuple):
    """`ops` has those of each node. `fixed` has the `args` that lowerings looked behind.

    For each name that the layer defines, `tensors` has what it held at the end, if it owns its memory.
    """

    args: Sequence[Value]
    fixed: set[Value]
    ops: Sequence[Sequence[Op]]
    tensors: Sequence[tuple[Tensor, Value, Meta] | None]


class Templates:
    """Defines the names of a graph in `values`."""

    def __init__(self, builder: Recorder, values: dict[str | None, Any], layers: Layers) -> None:
        self.builder, self.values, self.shared = builder, values, layers.shared
        self.known: dict[Hashable, _Template] = {}

    def lower(self, layer: Layer, visit: Callable[[Json], bool], locate: Callable[[Json], Origin]) -> None:
        """`visit` lowers a node, and says whether it could. A node that is not visited is asked for its origin."""
        key, args = self._describe(layer)
        if (template := self.known.get(key)) and self._fits(template, layer, args):
            self._copy(template, layer, args, locate)
        elif (template := self._record(layer, args, visit)) and key:
            self.known[key] = template

    def _record(self, layer: Layer, args: Sequence[Value], visit: Callable[[Json], bool]) -> _Template | None:
        builder = self.builder
        starts, first_found, is_lowered = [len(builder.ops)], len(builder.found), True
        for node in layer.nodes:
            is_lowered &= visit(node)
            starts.append(len(builder.ops))
        made = builder.ops[starts[0] :]
        if not is_lowered or not self._describe(layer)[0] or any(op.kind.is_random or op.regions for op in made):
            return None
        found = set(builder.found[first_found:]).difference(made)
        fixed = {value for op in found for value in op.operands + op.results}
        ops = [builder.ops[start:stop] for start, stop in pairwise(starts)]
        return _Template(args, fixed, ops, [_describe_owner(self.values.get(name)) for name in layer.defines])

    def _describe(self, layer: Layer) -> tuple[Hashable, list[Value]]:
        """All that the layer's ops depend on, or None, and the tensors that it reads."""
        key: list[Hashable] = [layer.key]
        args: dict[Value, int] = {}
        for given in map(self.values.get, layer.reads):
            if isinstance(given, Tensor) and not given.written:
                value = given.read().value
                op = self.builder.producers.get(value)
                key += given.meta, value in self.builder.tracked, op and op.kind, args.setdefault(value, len(args))
            elif type(given) in (bool, int, float):
                key.append(repr(given))
            else:
                return None, []
        return layer.key and tuple(key), list(args)

    def _fits(self, template: _Template, layer: Layer, args: Sequence[Value]) -> bool:
        has_fixed = all(ours is theirs for ours, theirs in zip(template.args, args) if ours in template.fixed)
        return has_fixed and all(each for name, each in zip(layer.defines, template.tensors) if name in self.shared)

    def _copy(self, template: _Template, layer: Layer, args: Sequence[Value], locate: Callable[[Json], Origin]) -> None:
        builder, fresh, copies = self.builder, self.builder.names.fresh, dict(zip(template.args, args))
        for node, ops in zip(layer.nodes, template.ops):
            origin, stem = locate(node), stem_of(node)
            for op in ops:
                signature_of(op)  # for the copy to take over
                results = tuple([Value(fresh(stem), value.type) for value in op.results])
                builder.append(op.copy(tuple(map(copies.get, op.operands, op.operands)), results, origin))
                copies.update(zip(op.results, results))
        tensors: dict[Tensor, Tensor] = {}
        for name, each in zip(layer.defines, template.tensors):
            if each and name in self.shared:
                tensor, value, meta = each
                self.values[name] = tensors.setdefault(tensor, Tensor(builder.sym(copies.get(value, value)), meta))


def _describe_owner(tensor: Any) -> tuple[Tensor, Value, Meta] | None:
    return (tensor, tensor.read().value, tensor.meta) if isinstance(tensor, Tensor) and tensor.is_owner else None
