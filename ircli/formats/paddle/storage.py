"""`save_combine` and `load_combine`. Paddle's files go by position, so the tensors are named 0, 1, ..."""

from __future__ import annotations

from typing import Any

from ircli.formats.paddle.parsing.dump import DeclaredVector, Record
from ircli.formats.paddle.registry import parse_dtype, refuse_attributes, require
from ircli.formats.paddle.template import Slot, tensors
from ircli.formats.paddle.values import Values, only_operand
from ircli.ir import Builder, IllFormed, TensorType
from ircli.ops.storage import load_combine, save_combine

_UNREAD_FLAGS = ("save_as_fp16", "save_to_memory", "load_as_fp16", "model_from_memory")


def save(builder: Builder, values: Values, record: Record) -> list[Slot]:
    saved = list(tensors([values.vector(only_operand(record))]))
    builder.emit(save_combine, saved, _attrs(record, len(saved)), types=[])
    return [None] * len(record.results)


def load(builder: Builder, record: Record) -> list[Slot]:
    vector = record.types[0] if len(record.types) == 1 else None
    if not isinstance(vector, DeclaredVector) or None in vector.elements:
        raise IllFormed("yields one vector of tensors")
    declared = list(filter(None, vector.elements))
    require(not any(each.dynamic for each in declared), "sizes that only the file knows")
    types = [TensorType(each.shape, parse_dtype(each.dtype), each.layout) for each in declared]
    return [builder.emit(load_combine, [], _attrs(record, len(types)), types=types)]


def _attrs(record: Record, count: int) -> dict[str, Any]:
    attrs = record.traits.attrs
    refuse_attributes(attrs.keys() - {"file_path", "overwrite", *_UNREAD_FLAGS})
    for flag in _UNREAD_FLAGS:
        require(not attrs.get(flag), flag)
    return {"path": attrs.get("file_path"), "names": tuple(map(str, range(count)))}
