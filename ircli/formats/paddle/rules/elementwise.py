"""Arithmetic, comparisons and copies. The ops that ircli has under another name are in specs/paddle_ops.json."""

from __future__ import annotations

import json
import math
from functools import reduce
from importlib.resources import files

from ircli.formats.paddle.folding import Constant, as_dtype, within_limits
from ircli.formats.paddle.registry import DType, Seed, lowers, require
from ircli.ir import Number, OpDef, Operand, Sym, dtypes, lookup
from ircli.ops import elementwise as ew
from ircli.ops import nn


def beside(x: Sym, other: Sym) -> Operand:
    """x as a literal, if that leaves the type of an elementwise op on x and `other` as it is."""
    if isinstance(x, Constant) and len(x.numbers) == 1 and x.ndim <= other.ndim and x.dtype == other.dtype:
        return x.numbers[0]
    return x


def times(x: Sym, factor: Operand) -> Sym:
    return x if factor == 1 else -x if factor == -1 else x * factor


def plus(x: Sym, term: Operand | None) -> Sym:
    return x if term is None or term == 0 else x + term


def like(number: Operand, x: Sym) -> Operand:
    """A scalar in the dtype of x, to which Paddle's kernels convert it. Beside halves they compute in f32."""
    if isinstance(number, Sym):
        return number.astype(x.dtype)
    return float(number) if dtypes.is_float(x.dtype) else as_dtype(number, x.dtype)


def _declare(name: str, kind: OpDef, grad: str | None) -> None:
    def unary(x: Sym) -> Sym:
        return kind(x)

    def binary(x: Sym, y: Sym, *, axis: int = -1) -> Sym:
        require(axis == -1, f"axis {axis}")
        second = beside(y, x)
        return kind(beside(x, y) if second is y else x, second)

    lowers(name, grad)(unary if len(kind.operands) == 1 else binary)


for _name, _entry in json.loads(files("ircli.specs").joinpath("paddle_ops.json").read_bytes()).items():
    _declare(_name, lookup(_entry["op"]), _entry.get("grad"))


@lowers("equal")
def _equal(x: Sym, y: Sym) -> Sym:
    """Paddle takes floats for equal that are less than 1e-15 apart."""
    other = beside(y, x)
    same = ew.equal(x, other)
    return ew.logical_or(same, ew.abs_(x - other) < 1e-15) if x.dtype in ("f32", "f64") else same


@lowers("not_equal")
def _not_equal(x: Sym, y: Sym) -> Sym:
    return ew.logical_not(_equal(x, y)) if x.dtype in ("f32", "f64") else ew.not_equal(x, beside(y, x))


@lowers("assign share_data memcpy_d2h memcpy_h2d", "g", ignores="dst_place_type")
def _assign(x: Sym) -> Sym:
    return x


@lowers(
    "coalesce_tensor",
    ignores="align_size concated_ranks concated_shapes constant dtype persist_output size_of_dtype use_align",
)
def _coalesce(xs: list[Sym], *, copy_data: bool, set_constant: bool) -> tuple[list[Sym], None]:
    """Recurrent layers move their weights into one buffer, which nothing reads as a whole."""
    require(copy_data and not set_constant, "new contents")
    return xs, None


@lowers("assign_out_", writes={0: 1})
def _assign_out(x: Sym, output: Sym) -> Sym:
    return x


@lowers("assign_out__grad")
def _assign_out_grad(g: Sym) -> Sym:
    return g


@lowers("cast")
def _cast(x: Sym, *, dtype: DType) -> Sym:
    return x.astype(dtype or x.dtype)


@lowers("cast_grad")
def _cast_grad(x: Sym, g: Sym) -> Sym:
    return g.astype(x.dtype)


@lowers("scale", "g, scale")
def _scale(x: Sym, scale: Operand, *, bias: Number = 0, bias_after_scale: bool = True) -> Sym:
    scale, shift = like(scale, x), like(bias, x)
    return plus(times(x, scale), shift) if bias_after_scale else times(plus(x, shift), scale)


@lowers("increment")
def _increment(x: Sym, *, value: Number = 1) -> Sym:
    return plus(x, like(value, x))


@lowers("add_n")
def _add_n(xs: list[Sym]) -> Sym:
    require(xs, "an empty vector")
    return reduce(ew.add, xs)


@lowers("pow", "x, g")
def _pow(x: Sym, *, y: Number = 1) -> Sym:
    require(like(y, x) == y, "a fractional power of integers")
    return ew.square(x) if y == 2 else x ** like(y, x)


@lowers("reciprocal")
def _reciprocal(x: Sym) -> Sym:
    return 1.0 / x


@lowers("reciprocal_grad")
def _reciprocal_grad(out: Sym, g: Sym) -> Sym:
    return g * -(out * out)


@lowers("round", "g")
def _round(x: Sym, *, decimals: int = 0) -> Sym:
    return ew.round_(x * 10.0**decimals) / 10.0**decimals if decimals else ew.round_(x)


@lowers("trunc")
def _trunc(x: Sym) -> Sym:
    return ew.sign(x) * ew.floor(ew.abs_(x))


@lowers("trunc_grad")
def _trunc_grad(g: Sym) -> Sym:
    return g.full_like(0)


@lowers("log2", "x, g")
def _log2(x: Sym) -> Sym:
    return ew.log(x) / math.log(2)


@lowers("log10", "x, g")
def _log10(x: Sym) -> Sym:
    return ew.log(x) / math.log(10)


@lowers("tan", "x, g")
def _tan(x: Sym) -> Sym:
    return ew.sin(x) / ew.cos(x)


@lowers("sinh", "x, g")
def _sinh(x: Sym) -> Sym:
    half = x * 0.5  # exp(x) would overflow a little before sinh(x) does
    return (ew.expm1(half) - ew.expm1(-half)) * _cosh(half)


@lowers("cosh", "x, g")
def _cosh(x: Sym) -> Sym:
    return ew.square(ew.exp(x * 0.5) * 0.5) * 2.0 + ew.square(ew.exp(x * -0.5) * 0.5) * 2.0


@lowers("atan", "x, g")
def _atan(x: Sym) -> Sym:
    return ew.arctan2(x, 1.0)


@lowers("asin")
def _asin(x: Sym) -> Sym:
    return ew.arctan2(x, ew.sqrt((1.0 - x) * (1.0 + x)))


@lowers("acos")
def _acos(x: Sym) -> Sym:
    return ew.arctan2(ew.sqrt((1.0 - x) * (1.0 + x)), x)


@lowers("asin_grad")
def _asin_grad(x: Sym, g: Sym) -> Sym:
    return g * ew.rsqrt((1.0 - x) * (1.0 + x))


@lowers("acos_grad")
def _acos_grad(x: Sym, g: Sym) -> Sym:
    return -_asin_grad(x, g)


@lowers("isnan")
def _isnan(x: Sym) -> Sym:
    return ew.not_equal(x, x)


@lowers("isinf")
def _isinf(x: Sym) -> Sym:
    return ew.equal(ew.abs_(x), math.inf)


@lowers("isfinite")
def _isfinite(x: Sym) -> Sym:
    return ew.abs_(x) < math.inf


@lowers("clip", "x, g, low, high")
def _clip(x: Sym, low: Operand, high: Operand) -> Sym:
    # An absent bound is the dtype's limit, rounded to a float.
    low, high = (like(b, x) if isinstance(b, Sym) else within_limits(b, x.dtype) for b in (low, high))
    return ew.where(x > high, high, ew.where(x < low, low, x))


@lowers("where", "condition, x, y, g -> x, y")
@lowers("where_", writes={0: 1})
def _where(condition: Sym, x: Sym, y: Sym) -> Sym:
    return ew.where(condition, x, beside(y, x))


@lowers("masked_fill", "x, mask, value, g -> x, value")
def _masked_fill(x: Sym, mask: Sym, value: Sym) -> Sym:
    return ew.where(mask, beside(value, x), x)


@lowers("lerp", "x, y, weight, _, g")
def _lerp(x: Sym, y: Sym, weight: Sym) -> Sym:
    return x + (y - x) * beside(weight, x)


def _kept_scale(p: float, mode: str, is_test: bool) -> float:
    """What dropout multiplies the elements that it keeps by."""
    require(mode in ("upscale_in_train", "downgrade_in_infer"), f"mode {mode!r}")
    if mode == "downgrade_in_infer":
        return 1 - p if is_test else 1
    return 1 if is_test or p == 1 else 1 / (1 - p)


@lowers("dropout")
def _dropout(
    x: Sym, seed_tensor: int | None, p: float, *, is_test: bool, mode: str, seed: int, fix_seed: bool, own: Seed
) -> tuple[Sym, Sym]:
    scale = _kept_scale(p, mode, is_test)
    if is_test:
        return times(x, scale), x.full_like(1).astype("u8")
    chosen = abs(seed_tensor if seed_tensor is not None else seed if fix_seed else own)
    mask = (nn.dropout(x.full_like(1), rate=p, seed=chosen) > 0).astype("u8")
    return nn.dropout(x, rate=p, seed=chosen) if mode == "upscale_in_train" else x * mask, mask


@lowers("dropout_grad")
def _dropout_grad(mask: Sym, g: Sym, p: float, *, is_test: bool, mode: str) -> Sym:
    return times(g if is_test else g * mask, _kept_scale(p, mode, is_test))
