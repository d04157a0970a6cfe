"""Records the operators that compute: as ircli's ops where the `.pt2` reader has a lowering, and else as opaque."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ircli.capture.pytorch.functionalize import Memory, emit_opaque
from ircli.capture.pytorch.tensors import DTYPES, Window, has_storage, list_tensors, type_of
from ircli.formats.pytorch.aten import Meta, Tensor, Translator, Unsupported
from ircli.ir import Sym

# These take a tensor's type and not its elements, which may still be on their way.
_TYPE_ONLY = re.compile(r"aten::(\w+_like|new_\w+)")


class _Operator(NamedTuple):
    target: str
    parameters: tuple[str, ...]
    written: tuple[str, ...]
    outs: tuple[str, ...]
    type_only: bool


@cache
def _operator(function: Any) -> _Operator:
    name, arguments = function._schema.name, function._schema.arguments
    return _Operator(
        function.name(),
        tuple(argument.name for argument in arguments),
        tuple(argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write),
        tuple(argument.name for argument in arguments if argument.is_out),
        bool(_TYPE_ONLY.fullmatch(name)),
    )


def _meta(tensor: torch.Tensor) -> Meta:
    return Window.of(tensor).meta if has_storage(tensor) else Meta(type_of(tensor), None)


def _convert_argument(argument: Any) -> Any:
    """An argument as the `.pt2` reader would have read it."""
    if isinstance(argument, torch.dtype):
        return DTYPES.get(argument, str(argument))
    return str(argument) if isinstance(argument, torch.device | torch.layout | torch.memory_format) else argument


class Compute:
    def __init__(self, translator: Translator, memory: Memory) -> None:
        self._translator, self._memory, self._builder = translator, memory, translator.builder

    def record(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], operands: list[Any], results: list[Any]
    ) -> None:
        """Takes note of a call that has been made, with the tensors that it took and gave."""
        if torch.Tag.inplace_view in function.tags:  # it moves a tensor's window, and no element
            return
        operator = _operator(function)
        given = dict(zip(operator.parameters, args)) | dict(kwargs)
        written = list_tensors([given.get(name) for name in operator.written])
        storages = {id(tensor.untyped_storage()) for tensor in operands if has_storage(tensor)}
        fresh = [x for x in results if not has_storage(x) or id(x.untyped_storage()) not in storages]
        readable = all(tensor.dtype in DTYPES and has_storage(tensor) for tensor in (*operands, *results))
        self._builder.stem = function._opname.strip("_")
        if written or fresh:
            self._record_values(operator, given, written + fresh, readable and not (written and fresh))
        elif readable and len(operands) == 1:
            self._record_views(operator, given, operands[0], results)

    def _record_values(self, operator: _Operator, given: dict[str, Any], made: list[Any], readable: bool) -> None:
        arguments = {name: self._read(value, operator) for name, value in given.items() if name not in operator.outs}
        metas = list(map(_meta, made))
        for tensor, contents in zip(made, self._lower(operator.target, arguments, metas, readable)):
            self._memory.overwrite(tensor, contents)

    def _record_views(self, operator: _Operator, given: dict[str, Any], base: Any, views: list[Any]) -> None:
        name = next((name for name, value in given.items() if value is base), None)
        if name is None:
            return
        arguments = {key: None if key == name else self._read(value, operator) for key, value in given.items()}
        source, metas = _meta(base), list(map(_meta, views))
        made: dict[object, list[Sym]] = {}

        def view(index: int, contents: Sym) -> Sym:
            if contents.value not in made:
                viewed = {name: Tensor(contents, source)}
                made[contents.value] = self._lower(operator.target, arguments | viewed, metas)
            return made[contents.value][index]

        for index, tensor in enumerate(views):
            self._memory.note_view(tensor, base, partial(view, index))

    def _read(self, argument: Any, operator: _Operator) -> Any:
        if isinstance(argument, list | tuple):
            return [self._read(entry, operator) for entry in argument]
        if not isinstance(argument, torch.Tensor):
            return _convert_argument(argument)
        return Tensor(self._memory.read(argument, operator.type_only), _meta(argument))

    def _lower(self, target: str, arguments: dict[str, Any], metas: list[Meta], readable: bool = True) -> list[Sym]:
        listed = (value if isinstance(value, list) else [value] for value in arguments.values())
        operands = [entry.read() for entries in listed for entry in entries if isinstance(entry, Tensor)]
        before = len(self._builder.ops)
        try:
            built = self._translator.call(target, arguments, metas) if readable else []
        except Unsupported:
            built = []
        if len(built) != len(metas) or not any(built):
            del self._builder.ops[before:]
            built = [None] * len(metas)
        missing = [meta.type for meta, tensor in zip(metas, built) if tensor is None]
        rest = iter(emit_opaque(self._builder, target, operands, missing) if missing else ())
        return [tensor.read() if tensor else next(rest) for tensor in built]
