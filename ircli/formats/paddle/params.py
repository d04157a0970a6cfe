"""Reads `.pdiparams`: a model's parameters one after another, sorted by names that only the model file holds."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.formats.paddle import parse
from ircli.formats.paddle.parsing.dump import Declared, input_name, is_parameter, is_scratch
from ircli.ir import Shape, dtypes
from ircli.support.archives import require_memory
from ircli.support.errors import InputError, Location
from ircli.support.files import os_errors, read_text
from ircli.support.limits import MAX_DIMENSIONS

_DTYPES = {0: "bool", 1: "i16", 2: "i32", 3: "i64", 4: "f16", 5: "f32", 6: "f64", 20: "u8", 21: "i8", 22: "bf16"}


def read_params(path: str | os.PathLike[str], data: bytes | None = None) -> Mapping[str, NDArray[Any]]:
    """The tensors of a `.pdiparams` file, or of its unpacked `data`, under the names that the model file gives them."""
    file = Path(path)
    place = Location(str(file))
    with os_errors("read", file):
        require_memory(file.stat().st_size, "this file", str(file))
        data = file.read_bytes() if data is None else data
        model = _model_beside(file)
    records = parse(read_text(model), str(model))
    declared = {str(input_name(r)): r.types for r in records if is_parameter(r) and not is_scratch(r)}
    try:
        tensors = list(_tensors(_Cursor(data)))
    except ValueError as error:
        raise InputError(f"this is not a complete .pdiparams file: {error}", place, "save the model again") from None
    hint = "use the two files that one call of paddle.jit.save wrote"
    if len(tensors) != len(declared):
        raise InputError(f"holds {len(tensors)} tensors, but {model.name} has {len(declared)} parameters", place, hint)
    named = {}
    for name, (dtype, tensor) in zip(sorted(declared), tensors):
        if not any(isinstance(t, Declared) and t.fits(tensor.shape) and t.dtype == dtype for t in declared[name]):
            raise InputError(f"holds a {Declared(tensor.shape, dtype)} where {model.name} has {name!r}", place, hint)
        named[name] = tensor
    return named


def _model_beside(file: Path) -> Path:
    plain = file.with_suffix("") if file.suffix == ".gz" else file
    namesakes = [plain.with_suffix(suffix) for suffix in (".json", ".pir", ".json.gz", ".pir.gz")]
    dumps = list(file.parent.glob("*.pir"))
    for model in namesakes + (dumps if len(dumps) == 1 else []):
        if model.is_file():
            return model
    message = "a .pdiparams file holds no names, and there is no model file beside it to give them"
    raise InputError(message, Location(str(file)), f"put {namesakes[0].name} or {namesakes[1].name} in the same folder")


class _Cursor:
    def __init__(self, data: bytes | memoryview) -> None:
        self.rest = memoryview(data)

    def take(self, count: int) -> memoryview:
        if count > len(self.rest):
            raise ValueError("it ends in the middle of a tensor")
        taken, self.rest = self.rest[:count], self.rest[count:]
        return taken

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            byte = self.number(1)
            number |= (byte & 127) << shift
            if byte < 128:
                return number
        raise ValueError("a number in it has no end")


def _tensors(cursor: _Cursor) -> Iterator[tuple[str, NDArray[Any]]]:
    while cursor.rest:
        version = cursor.number(4)
        for _ in range(cursor.number(8)):  # levels of detail, which parameters do not use
            cursor.take(cursor.number(8))
        if version or cursor.number(4):
            raise ValueError("its tensors are not of version 0")
        dtype, shape = _description(_Cursor(cursor.take(cursor.number(4))))
        data = cursor.take(math.prod(shape) * dtypes.WIDTH[dtype])
        yield dtype, np.frombuffer(data, numpy_dtype(dtype)).reshape(shape)


def _description(cursor: _Cursor) -> tuple[str, Shape]:
    """A protobuf message whose field 1 is the dtype, and whose field 2 repeats for each size."""
    fields: dict[int, list[int]] = {1 << 3: [], 2 << 3: []}
    while cursor.rest:
        key = cursor.varint()
        if key not in fields:
            raise ValueError("a tensor's description is damaged")
        fields[key].append(cursor.varint())
    codes, shape = fields.values()
    if len(codes) != 1 or codes[0] not in _DTYPES:
        raise ValueError("a tensor has a dtype that ircli lacks")
    if len(shape) > MAX_DIMENSIONS:
        raise ValueError(f"a tensor has more than {MAX_DIMENSIONS} dimensions")
    return _DTYPES[codes[0]], tuple(shape)
