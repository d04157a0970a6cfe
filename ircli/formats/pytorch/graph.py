"""Walks the nodes of an exported graph: decodes their arguments, and hands each call to the translator."""

from __future__ import annotations

import marshal
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any, NamedTuple

from ircli.formats.pytorch.archive import DTYPES, STRIDED, Json
from ircli.formats.pytorch.aten import Meta, Tensor, Translator, find
from ircli.formats.pytorch.higher_order import HIGHER_ORDER
from ircli.formats.pytorch.layers import Layers
from ircli.formats.pytorch.nodes import LISTS, SYMBOLIC, gradient_of, list_values, origin_of, stem_of
from ircli.formats.pytorch.sizes import NotKnown, Sizes
from ircli.formats.pytorch.templates import Templates
from ircli.formats.unsupported import Unsupported, UnsupportedOps
from ircli.ir import Origin, TensorType
from ircli.support.errors import InputError, Location

_PLAIN = {
    "as_int",
    "as_ints",
    "as_bool",
    "as_bools",
    "as_string",
    "as_strings",
    "as_device",
    "as_layout",
    "as_memory_format",
}

# These only work out numbers, which the graph also states as expressions in the inputs' sizes.
_ON_NUMBERS = (
    "_operator.",
    "math.",
    "builtins.",
    "torch.sym_",
    "torch._sym_",
    "aten::sym_",
    "aten::item",
    "aten::_local_scalar_dense",
)
_ASSERTIONS = ("aten::_assert", "aten::sym_constrain_range")
_ONLY_FOR_BACKWARD = "where a result that only its backward pass needs is used"


class Missing(NamedTuple):
    """Stands for a value that cannot be had. The op that is to blame is refused if something reads it."""

    target: str
    reason: str
    origin: Origin
    node: int = 0


class _Needs(Exception):
    def __init__(self, missing: Missing) -> None:
        self.missing = missing


@cache
def _spell_target(target: str) -> str:
    """`torch.ops.aten.add.Tensor` as `aten::add.Tensor`."""
    return target.removeprefix("torch.ops.").replace(".", "::", 1) if target.startswith("torch.ops.") else target


def is_folded(target: str) -> bool:
    return target.startswith(_ON_NUMBERS)


class Reader:
    """Goes on past an op that it cannot read, so that one error can list them all."""

    def __init__(self, file: str, sizes: Sizes) -> None:
        self.file, self.sizes = file, sizes
        self.translator = Translator()
        self._numbers = count(1)
        self._metas: dict[bytes, Meta] = {}  # by a key that is quick to make of nested lists and tables
        self.unsupported = UnsupportedOps()

    def refuse(self, missing: Missing) -> None:
        self.unsupported.add(missing.target, missing.reason, missing.node, missing.origin)

    def meta(self, stated: Json) -> Meta:
        if (key := marshal.dumps(stated)) not in self._metas:
            self._metas[key] = self._read_meta(stated)
        return self._metas[key]

    def _read_meta(self, stated: Json) -> Meta:
        if stated["dtype"] not in DTYPES or stated["layout"] != STRIDED:
            raise Unsupported("on complex, 8-bit float, wide unsigned or sparse tensors")
        try:
            type_ = TensorType(self.sizes.shape(stated["sizes"]), DTYPES[stated["dtype"]])
        except NotKnown:
            raise Unsupported("where the size of its result depends on data") from None
        strides = offset = None  # a loop's results may lie anywhere
        with suppress(NotKnown):
            strides = self.sizes.shape(stated["strides"])
            offset = self.sizes.of(stated["storage_offset"])
        return Meta(type_, strides, offset, f"{stated['device']['type']}:{stated['device']['index']}")

    def run(self, graph: Json, operands: Sequence[Any]) -> list[Any]:
        """The graph's outputs: each a `Tensor`, a number, None or `Missing`."""
        scope = _Scope(self, graph)
        for argument, operand in zip(graph["inputs"], operands, strict=True):
            for _, name in list_values([argument]):
                scope.values[name] = operand
        layers = Layers(graph)
        templates = Templates(self.translator.builder, scope.values, layers)
        for layer in layers.layers:
            templates.lower(layer, partial(self._visit, scope), lambda node: self._locate(node)[0])
        return [scope.output(argument) for argument in graph["outputs"]]

    def _locate(self, node: Json) -> tuple[Origin, int]:
        number = next(self._numbers)
        return origin_of(node["metadata"], Location(self.file, number)), number

    def _visit(self, scope: _Scope, node: Json) -> bool:
        scope.visit(node, *self._locate(node))
        return not self.unsupported


class _Scope:
    def __init__(self, reader: Reader, graph: Json) -> None:
        self.reader, self.graph = reader, graph
        self.values: dict[str | None, Any] = {}

    def output(self, argument: Json) -> Any:
        try:
            return self.decode(argument)
        except _Needs as needs:
            self.reader.refuse(needs.missing)
            return needs.missing

    def decode(self, argument: Json) -> Any:
        ((kind, content),) = argument.items()
        if kind == "as_tensor" or (kind in SYMBOLIC and "as_name" in content):
            value = self.values[content["name" if kind == "as_tensor" else "as_name"]]
            if isinstance(value, Missing):
                raise _Needs(value)
            return value
        if kind in _PLAIN:
            return content
        if kind in LISTS:
            return [self.decode({LISTS[kind]: entry}) for entry in content]
        if kind in SYMBOLIC or kind == "as_optional_tensor":
            return self.decode(content)
        if kind == "as_optional_tensors":
            return [self.decode(entry) for entry in content]
        if kind == "as_float":
            return float(content)  # infinities and NaN are strings
        if kind == "as_scalar_type" and content in DTYPES:
            return DTYPES[content]
        if kind in ("as_none", "as_graph"):
            return content["graph"] if kind == "as_graph" else None
        raise Unsupported(f"with an argument of the kind {kind}")

    def visit(self, node: Json, origin: Origin, number: int) -> None:
        target, builder = _spell_target(node["target"]), self.reader.translator.builder
        if target.startswith(_ASSERTIONS):
            return self.check(node, origin)
        builder.origin, builder.stem, outputs = origin, stem_of(node), list_values(node["outputs"])
        if is_folded(target):
            unknown = Missing(target, "where a number that depends on data is used", origin, number)
            return self.values.update((name, self.fold_number(node, kind, name, unknown)) for kind, name in outputs)
        try:
            results = self.lower_node(node, target, outputs)
        except (Unsupported, _Needs) as error:
            missing = error.missing if isinstance(error, _Needs) else Missing(target, str(error), origin, number)
            self.reader.refuse(missing)
            results = [self.make_placeholder(kind, name, missing) for kind, name in outputs]
        for (_, name), result in zip(outputs, results, strict=True):
            self.values[name] = Missing(target, _ONLY_FOR_BACKWARD, origin, number) if result is None else result

    def lower_node(self, node: Json, target: str, outputs: Sequence[tuple[str, str | None]]) -> Sequence[Any]:
        if target in HIGHER_ORDER:
            operands = [self.decode(entry["arg"]) for entry in node["inputs"]]
            results = HIGHER_ORDER[target](self.reader.translator, self.reader.run, *operands)
            for result, meta in zip(results, self.metas(outputs)):
                if isinstance(result, Tensor) and meta and result.meta.type is not meta.type:
                    raise Unsupported(f"where PyTorch yields {meta.type}, but its body {result.meta.type}")
            return results or [None] * len(outputs)
        try:
            find(target)
        except Unsupported:
            self.metas(outputs)  # if no lowering could help, say why
            raise
        translator = self.reader.translator
        arguments = {entry["name"]: self.decode(entry["arg"]) for entry in node["inputs"]}
        if (gradient := gradient_of(node["metadata"])) is None:
            return translator.call(target, arguments, self.metas(outputs))
        with translator.mode(gradient=gradient):
            return translator.call(target, arguments, self.metas(outputs))

    def metas(self, outputs: Sequence[tuple[str, str | None]]) -> list[Meta | None]:
        stated = self.graph["tensor_values"]
        return [self.reader.meta(stated[name]) if kind == "as_tensor" else None for kind, name in outputs]

    def make_placeholder(self, kind: str, name: str | None, missing: Missing) -> Tensor | Missing:
        """A result of a refused op. If its type is known, the ops that read it can still be tried."""
        translator = self.reader.translator
        try:
            (meta,) = self.metas([(kind, name)])
        except Unsupported:
            return missing
        return translator.tensor(translator.builder.value(meta.type), meta) if meta else missing

    def fold_number(self, node: Json, kind: str, name: str | None, unknown: Missing) -> Any:
        try:
            for entry in node["inputs"]:
                self.decode(entry["arg"])
            return self.reader.sizes.of(self.graph[SYMBOLIC[kind]][name]) if name and kind in SYMBOLIC else unknown
        except _Needs as needs:
            return needs.missing
        except NotKnown:
            return unknown

    def check(self, node: Json, origin: Origin) -> None:
        """An assertion changes no result. One about sizes can be decided here."""
        condition, *others = (entry["arg"] for entry in node["inputs"])
        if "as_sym_bool" in condition and self.values.get(condition["as_sym_bool"].get("as_name")) is False:
            claim = next((other["as_string"] for other in others if "as_string" in other), "")
            hint = "choose other sizes, or export the model again with an example of these"
            raise InputError(f"an assertion of the export fails at these sizes: {claim}", origin.location, hint)
