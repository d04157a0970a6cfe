"""The dtype in which PyTorch's CPU kernels compute, and what that makes of their operands."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from ircli.ir import Number, Operand, Sym, TensorType, dtypes
from ircli.ir.dtypes import HALVES, round_to_f32

_OF_NUMBERS = {bool: "bool", int: "i64", float: "f32"}


def convert_number(number: Number, dtype: str) -> Number:
    """The number as an element of this dtype: an integer is truncated and wraps round, and a half is rounded."""
    if not dtypes.is_float(dtype):
        return dtypes.convert(number, dtype)
    rounded = dtypes.convert(round_to_f32(number), dtype) if dtype in HALVES else number
    return number if rounded == number else rounded


def _category(dtype: str) -> int:
    """Truth values, then integers, then floats."""
    if dtype == "bool":
        return 0
    return 2 if dtypes.is_float(dtype) else 1


def common_dtype(*xs: Operand, floats: bool = False) -> str:
    """A tensor of no dimensions does not widen others of its kind, and a number widens no tensor of its kind."""
    return _common_dtype(floats, *[x.type if isinstance(x, Sym) else _OF_NUMBERS[type(x)] for x in xs])


@cache
def _common_dtype(floats: bool, *types: TensorType | str) -> str:
    """A number has only its dtype."""
    tensors = [type_ for type_ in types if isinstance(type_, TensorType)]
    dtype = dtypes.promote(*(tensor.dtype for tensor in tensors if tensor.ndim))
    numbers = [type_ for type_ in types if isinstance(type_, str)]
    for weaker in (dtypes.promote(*(x.dtype for x in tensors if not x.ndim)), dtypes.promote(*numbers)):
        dtype = weaker if _category(weaker) > _category(dtype) else dtype
    return "f32" if floats and not dtypes.is_float(dtype) else dtype


def promote_operands(*xs: Operand, floats: bool = False) -> list[Operand]:
    """The operands as their common dtype holds them. `floats` is for an operator that makes floats of integers."""
    dtype = common_dtype(*xs, floats=floats)

    def convert(x: Operand) -> Operand:
        if not isinstance(x, Sym):
            return convert_number(x, dtype)
        rounds = dtype in HALVES and dtypes.is_integer(x.dtype)
        return x.astype(dtype) if rounds or dtypes.promote(x.dtype, dtype) != dtype else x

    return [convert(x) for x in xs]


def apply_scaling(op: Callable[[Operand, Operand], Sym], x: Operand, by: Operand, floats: bool = False) -> Sym:
    """A product or a quotient. Beside halves, a second operand of one element keeps the precision of f32."""
    dtype = common_dtype(x, by, floats=floats)
    if dtype not in HALVES or (isinstance(by, Sym) and (by.dtype == dtype or by.type.size != 1)):
        return op(*promote_operands(x, by, floats=floats))
    x = x.astype(dtype) if isinstance(x, Sym) else convert_number(x, dtype)
    return op(x, by.astype("f32") if isinstance(by, Sym) else by).astype(dtype)
