"""Arithmetic, comparisons and copies. The ops that ircli has under another name are in specs/paddle_ops.json."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import reduce
from pkgutil import get_data

from ircli.formats.paddle.folding import Constant, as_dtype, within_limits
from ircli.formats.paddle.registry import DType, Seed, lowers, require
from ircli.ir import Number, OpDef, Operand, Sym, dtypes, lookup
from ircli.ops import elementwise as ew
from ircli.ops import nn
from ircli.ops.lib import elementwise as lib


def _prefer_literal(x: Sym, other: Sym) -> Operand:
    """x as a literal, if that leaves the type of an elementwise op on x and `other` as it is."""
    if isinstance(x, Constant) and len(x.numbers) == 1 and x.ndim <= other.ndim and x.dtype == other.dtype:
        return x.numbers[0]
    return x


def add_term(x: Sym, term: Operand | None) -> Sym:
    return x if term is None or term == 0 else x + term


def _convert_scalar(number: Operand, x: Sym) -> Operand:
    """A scalar in the dtype of x, to which Paddle's kernels convert it. Beside halves they compute in f32."""
    if isinstance(number, Sym):
        return number.astype(x.dtype)
    return float(number) if dtypes.is_float(x.dtype) else as_dtype(number, x.dtype)


def _declare_unary(name: str, function: Callable[[Sym], Sym], grad: str | None = None) -> None:
    @lowers(name, grad)
    def _(x: Sym) -> Sym:
        return function(x)


def _declare_binary(name: str, kind: OpDef, grad: str | None) -> None:
    @lowers(name, grad)
    def _(x: Sym, y: Sym, *, axis: int = -1) -> Sym:
        require(axis == -1, f"axis {axis}")
        second = _prefer_literal(y, x)
        return kind(_prefer_literal(x, y) if second is y else x, second)


for _name, _entry in json.loads(get_data("ircli.specs", "paddle_ops.json") or b"").items():
    _kind = lookup(_entry["op"])
    (_declare_unary if len(_kind.operands) == 1 else _declare_binary)(_name, _kind, _entry.get("grad"))
for _name, _formula in lib.FORMULAS.items():
    _declare_unary(_name, _formula, "x, g")  # a `*_grad` op that is declared below goes before the derived one
for _name, _predicate in lib.PREDICATES.items():
    _declare_unary(_name, _predicate)
lowers("trunc", "g")(lib.trunc)


@lowers("equal")
def _equal(x: Sym, y: Sym) -> Sym:
    """Paddle takes floats for equal that are less than 1e-15 apart."""
    other = _prefer_literal(y, x)
    same = ew.equal(x, other)
    return ew.logical_or(same, ew.abs_(x - other) < 1e-15) if x.dtype in ("f32", "f64") else same


@lowers("not_equal")
def _not_equal(x: Sym, y: Sym) -> Sym:
    return ew.logical_not(_equal(x, y)) if x.dtype in ("f32", "f64") else ew.not_equal(x, _prefer_literal(y, x))


@lowers("assign_out__grad")
@lowers("assign share_data memcpy memcpy_d2h memcpy_h2d", "g", ignores="dst_place_type")
def _assign(x: Sym) -> Sym:
    return x


@lowers(
    "coalesce_tensor",
    ignores="align_size concated_ranks concated_shapes constant dtype persist_output size_of_dtype use_align",
)
def _coalesce(xs: list[Sym], *, copy_data: bool, set_constant: bool) -> tuple[list[Sym], None]:
    """Recurrent layers move their weights into one buffer, which nothing reads as one tensor."""
    require(copy_data and not set_constant, "new contents")
    return xs, None


@lowers("assign_out_", writes={0: 1})
def _assign_out(x: Sym, output: Sym) -> Sym:
    return x


@lowers("cast")
def _cast(x: Sym, *, dtype: DType) -> Sym:
    return x.astype(dtype or x.dtype)


@lowers("cast_grad")
def _cast_grad(x: Sym, g: Sym) -> Sym:
    return g.astype(x.dtype)


@lowers("scale", "g, scale")
def _scale(x: Sym, scale: Operand, *, bias: Number = 0, bias_after_scale: bool = True) -> Sym:
    scale, shift = _convert_scalar(scale, x), _convert_scalar(bias, x)
    return add_term(lib.scale_by(x, scale), shift) if bias_after_scale else lib.scale_by(add_term(x, shift), scale)


@lowers("increment")
def _increment(x: Sym, *, value: Number = 1) -> Sym:
    return add_term(x, _convert_scalar(value, x))


@lowers("add_n")
def _add_n(xs: list[Sym]) -> Sym:
    require(xs, "an empty vector")
    return reduce(ew.add, xs)


@lowers("pow", "x, g")
def _pow(x: Sym, *, y: Number = 1) -> Sym:
    require(_convert_scalar(y, x) == y, "a fractional power of integers")
    return ew.square(x) if y == 2 else x ** _convert_scalar(y, x)


@lowers("reciprocal_grad")
def _reciprocal_grad(out: Sym, g: Sym) -> Sym:
    return g * -(out * out)


@lowers("round", "g")
def _round(x: Sym, *, decimals: int = 0) -> Sym:
    return ew.round_(x * 10.0**decimals) / 10.0**decimals if decimals else ew.round_(x)


@lowers("asin_grad")
def _asin_grad(x: Sym, g: Sym) -> Sym:
    return g * ew.rsqrt((1.0 - x) * (1.0 + x))


@lowers("acos_grad")
def _acos_grad(x: Sym, g: Sym) -> Sym:
    return -_asin_grad(x, g)


@lowers("clip", "x, g, low, high")
def _clip(x: Sym, low: Operand, high: Operand) -> Sym:
    # An absent bound is the dtype's limit, rounded to a float.
    low, high = (_convert_scalar(b, x) if isinstance(b, Sym) else within_limits(b, x.dtype) for b in (low, high))
    return ew.where(x > high, high, ew.where(x < low, low, x))


@lowers("where", "condition, x, y, g -> x, y")
@lowers("where_", writes={0: 1})
def _where(condition: Sym, x: Sym, y: Sym) -> Sym:
    return ew.where(condition, x, _prefer_literal(y, x))


@lowers("masked_fill", "x, mask, value, g -> x, value")
def _masked_fill(x: Sym, mask: Sym, value: Sym) -> Sym:
    return ew.where(mask, _prefer_literal(value, x), x)


@lowers("lerp", "x, y, weight, _, g")
def _lerp(x: Sym, y: Sym, weight: Sym) -> Sym:
    return x + (y - x) * _prefer_literal(weight, x)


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
        return lib.scale_by(x, scale), x.full_like(1).astype("u8")
    seed = seed if fix_seed else own
    chosen = abs(seed if seed_tensor is None else seed_tensor)
    mask = (nn.dropout(x.full_like(1), rate=p, seed=chosen) > 0).astype("u8")
    return nn.dropout(x, rate=p, seed=chosen) if mode == "upscale_in_train" else x * mask, mask


@lowers("dropout_grad")
def _dropout_grad(mask: Sym, g: Sym, p: float, *, is_test: bool, mode: str) -> Sym:
    return lib.scale_by(g if is_test else g * mask, _kept_scale(p, mode, is_test))
