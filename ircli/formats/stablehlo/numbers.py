"""Decodes the elements of constants, without numpy."""

from __future__ import annotations

import re
import struct
from functools import lru_cache

from ircli.formats.stablehlo.syntax import Dense
from ircli.ir import IllFormed, Number, dtypes

_SIGN = re.compile(r"-\s+")

_STRUCT_CODES = {"bool": "?", "u8": "B", "i8": "b", "i16": "h", "u32": "I", "i32": "i", "i64": "q"}
_STRUCT_CODES |= {"f16": "e", "f32": "f", "f64": "d"}


@lru_cache(maxsize=256)
def decode_elements(dense: Dense) -> tuple[Number, ...]:
    """The elements in row-major order, or just one if it fills the tensor."""
    type_, text = dense.type.static, dense.text.strip()
    if type_ is None:
        raise IllFormed(f"a constant cannot be a {dense.type}")
    if text.startswith("__elided__"):
        hint = "print the module without large_elements_limit, or pass the tensor as an argument"
        raise IllFormed("this constant's values were left out when the module was printed", hint=hint)
    try:
        if text.startswith('"0x'):
            numbers = _from_bytes(bytes.fromhex(text[3:].removesuffix('"')), type_.dtype, type_.size)
        else:
            numbers = tuple(
                [_from_word(word, type_.dtype) for word in re.findall(r"[^\s,\[\]]+", _SIGN.sub("-", text))]
            )
    except (KeyError, ValueError, OverflowError):
        raise IllFormed(f"{text[:30]!r} does not give the elements of a {dense.type}") from None
    if len(numbers) != type_.size and (len(numbers) != 1 or text.startswith("[")):
        raise IllFormed(f"a {dense.type} has {type_.size} elements, but {len(numbers)} are given")
    return numbers


def _from_word(word: str, dtype: str) -> Number:
    if dtype == "bool":
        return {"true": True, "false": False, "1": True, "0": False}[word]
    if word.startswith("0x"):
        return _from_bytes(int(word, 16).to_bytes(dtypes.WIDTH[dtype], "little"), dtype, 1)[0]
    if dtypes.is_integer(dtype):
        return dtypes.convert(int(word), dtype)
    # A half is printed with too few digits to be exact beside it, where a literal has the precision of f32.
    return dtypes.convert(float(word), dtype) if dtypes.bits(dtype) == 16 else float(word)


def _from_bytes(data: bytes, dtype: str, size: int) -> tuple[Number, ...]:
    count, rest = divmod(len(data), dtypes.WIDTH[dtype])
    if rest:
        raise ValueError
    if dtype == "bool" and 1 < count == -(-size // 8):  # MLIR used to pack truth values into bits
        return tuple(bool(data[index // 8] >> index % 8 & 1) for index in range(size))
    if dtype == "bf16":
        wide = bytearray(4 * count)
        wide[2::4], wide[3::4] = data[::2], data[1::2]
        return struct.unpack(f"<{count}f", wide)
    return struct.unpack(f"<{count}{_STRUCT_CODES[dtype]}", data)
