"""Records the operators that compute: as ircli's ops where the `.pt2` reader has a lowering, and else as opaque."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import torch

from ircli.capture.pytorch.attention import describe_attention, record_attention
from ircli.capture.pytorch.functionalize import Memory, emit_opaque
from ircli.capture.pytorch.operators import Operator, describe_operator
from ircli.capture.pytorch.tensors import DTYPES, Window, has_storage, list_tensors, type_of
from ircli.formats.pytorch.aten import Meta, Tensor, Translator, Unsupported
from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.ir import Sym
from ircli.ops.opaque import opaque_pure

_ATEN = torch.ops.aten
# FSDP2's operators only call these, with their arguments in the same order.
_WRAPPERS = {
    "fsdp::chunk_cat": _ATEN._chunk_cat.out,
    "fsdp::split_with_sizes_copy": _ATEN.split_with_sizes_copy.out,
    "fsdp::copy_": _ATEN.copy_.default,
}


def _meta(tensor: torch.Tensor) -> Meta:
    return Window.of(tensor).meta if has_storage(tensor) else Meta(type_of(tensor), None)


def _convert_argument(argument: Any) -> Any:
    """An argument as the `.pt2` reader would have read it."""
    if isinstance(argument, torch.dtype):
        return DTYPES.get(argument, str(argument))
    return str(argument) if isinstance(argument, torch.device | torch.layout | torch.memory_format) else argument


def _list_operands(arguments: Sequence[Any]) -> list[Tensor]:
    listed = (value if isinstance(value, list) else [value] for value in arguments)
    return [entry for entries in listed for entry in entries if isinstance(entry, Tensor)]


def _place_results(count: int, output_mask: Sequence[bool] | None) -> Iterator[Sequence[int]]:
    """Where `count` tensors may stand among results of which some are None. A kernel may give more than was asked."""
    if output_mask is None:
        yield range(count)
        return
    wanted = {place for place, is_wanted in enumerate(output_mask) if is_wanted}
    yield from filter(wanted.issubset, combinations(range(len(output_mask)), count))


class Compute:
    def __init__(self, translator: Translator, memory: Memory, joins_attention: bool = False) -> None:
        self._joins_attention = joins_attention
        self._translator, self._memory, self._builder = translator, memory, translator.builder

    def record(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Any], results: list[Any]
    ) -> None:
        """Takes note of a call that has been made, with the tensors that it took and gave."""
        if torch.Tag.inplace_view in function.tags or function is _ATEN.record_stream.default:  # no element moves
            return
        self._builder.stem = function._opname.strip("_")
        if self._joins_attention and (attrs := describe_attention(function, args, kwargs)) is not None:
            record_attention(self._builder, self._memory, function, args, kwargs, results, attrs)
            return
        operator = describe_operator(function)
        if operator.target in _WRAPPERS:
            operator = describe_operator(_WRAPPERS[operator.target])
        elif operator.target == "fsdp::all_gather_copy_in":  # it fills its first result, a view of an operand
            operator, args, kwargs = describe_operator(_ATEN.cat.out), args[:1], {"out": results[0]}
        given = dict(zip(operator.defaults, args)) | dict(kwargs)
        readable = all(tensor.dtype in DTYPES and has_storage(tensor) for tensor in (*operands, *results))
        if operator.outs:
            self._record_values(operator, given, list_tensors([given[name] for name in operator.outs]), readable)
            return
        storages = {id(tensor.untyped_storage()) for tensor in operands if has_storage(tensor)}
        fresh = [x for x in results if not has_storage(x) or id(x.untyped_storage()) not in storages]
        is_foreach = operator.target.startswith("aten::_foreach") and not torch.is_tensor(given.get("scalars"))
        if operator.written and is_foreach:
            for index in range(len(given["self"])):  # one at a time, since a list may hold a tensor twice
                part = {name: x[index : index + 1] if isinstance(x, list | tuple) else x for name, x in given.items()}
                self._record_values(operator, part, [], readable)
        elif operator.written or fresh:
            self._record_values(operator, given, fresh, readable)
        elif readable and len(operands) == 1:
            self._record_views(operator, given, operands[0], results)

    def _record_values(self, operator: Operator, given: dict[str, Any], made: list[Any], readable: bool) -> None:
        arguments = {name: self._read(value, operator) for name, value in given.items() if name not in operator.outs}
        names = operator.list_written(given)
        written = list_tensors([given.get(name) for name in names])
        targets = _list_operands([arguments.get(name) for name in names])
        lowers = readable and not operator.draws(given) and not operator.is_uninitialised
        built = self._lower(operator, given, arguments, targets, list(map(_meta, made)), lowers)
        for tensor, contents in zip(written + made, built):
            if contents:
                self._memory.overwrite(tensor, contents)

    def _record_views(self, operator: Operator, given: dict[str, Any], base: Any, views: list[Any]) -> None:
        name = next((name for name, value in given.items() if value is base), None)
        if name is None:
            return
        settings = given | {name: None}  # to hold the base would keep its storage alive
        arguments = {key: self._read(value, operator) for key, value in settings.items()}
        source, metas = _meta(base), list(map(_meta, views))
        made: dict[object, list[Sym | None]] = {}

        def view(index: int, contents: Sym) -> Sym:
            if contents.value not in made:
                made[contents.value] = self._lower(
                    operator, settings, arguments | {name: Tensor(contents, source)}, [], metas
                )
            shown = made[contents.value][index]
            assert shown is not None
            return shown

        for index, tensor in enumerate(views):
            self._memory.note_view(tensor, base, partial(view, index))

    def _read(self, argument: Any, operator: Operator) -> Any:
        if isinstance(argument, list | tuple):
            return [self._read(entry, operator) for entry in argument]
        if not isinstance(argument, torch.Tensor):
            return _convert_argument(argument)
        return Tensor(self._memory.read(argument, operator.type_only), _meta(argument))

    def _lower(
        self,
        operator: Operator,
        given: dict[str, Any],
        arguments: dict[str, Any],
        targets: list[Tensor],
        metas: list[Meta],
        lowers: bool = True,
    ) -> list[Sym | None]:
        """The new contents of the `targets`, and then the results. None is for what stays, or was not asked for."""
        operands = [] if operator.type_only else [x.read() for x in _list_operands(list(arguments.values()))]
        built = self._translate(operator, arguments, targets, metas) if lowers else {}
        types = [meta.type for meta in (*(target.meta for target in targets), *metas)]
        for place, type_ in enumerate(types):
            if place not in built and not type_.size:
                built[place] = fill_tensor(self._builder, type_.shape, 0, type_.dtype)
        if missing := [place for place in range(len(types)) if place not in built]:
            lacking, text = [types[place] for place in missing], operator.describe_arguments(given)
            if text is None:
                rest = emit_opaque(self._builder, operator.target, operands, lacking)
            else:
                attrs = {"target": operator.target, "arguments": f"{text} -> {missing}" if built else text}
                values = self._builder.emit(opaque_pure, [x.value for x in operands], attrs, types=lacking)
                rest = list(map(self._builder.sym, values))
            built.update(zip(missing, rest))
        return [built[place] for place in range(len(types))]

    def _translate(
        self, operator: Operator, arguments: dict[str, Any], targets: list[Tensor], metas: list[Meta]
    ) -> dict[int, Sym | None]:
        """What a lowering yields, by its place among the `targets` and the results."""
        before, mask = len(self._builder.ops), arguments.get("output_mask")
        for places in _place_results(len(metas), mask):
            results = list(map(dict(zip(places, metas)).get, range(len(mask or metas))))
            try:
                tensors = self._translator.call(
                    operator.functional, arguments, results or [x.meta for x in targets], bool(operator.outs)
                )
            except Unsupported:
                tensors = None
            if tensors is not None and (any(x.written for x in targets) if targets else any(tensors)):
                built = {place: x.read() if x.written else None for place, x in enumerate(targets)}
                for index, place in enumerate(places, len(targets)):
                    if tensor := tensors[place]:
                        built[index] = tensor.read()
                    elif mask and not mask[place]:
                        built[index] = None
                return built
            del self._builder.ops[before:]
        return {}
