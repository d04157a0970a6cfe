"""Matrix products and attention."""

from __future__ import annotations

from ircli.formats.paddle.registry import lowers, require
from ircli.formats.paddle.rules.elementwise import add_term
from ircli.ir import Sym
from ircli.ops.attention import attention
from ircli.ops.contraction import apply_linear, einsum, matmul_equation
from ircli.ops.lib.elementwise import scale_by


@lowers("matmul bmm mv", "x, y, g")
def matmul(x: Sym, y: Sym, *, transpose_x: bool = False, transpose_y: bool = False) -> Sym:
    if not transpose_x and not transpose_y:
        return x @ y
    operands, result = matmul_equation(x.ndim, y.ndim).split("->")
    terms = zip(operands.split(","), (transpose_x, transpose_y))
    swapped = (term[:-2] + term[-2:][::-1] if transposed else term for term, transposed in terms)
    return einsum(x, y, equation=f"{','.join(swapped)}->{result}")


@lowers("linear_v2", "x, weight, bias, g")
def linear(x: Sym, weight: Sym, bias: Sym | None, *, transpose_weight: bool = False) -> Sym:
    if transpose_weight and weight.ndim == 2:
        return apply_linear(x, weight, bias)
    return add_term(matmul(x, weight, transpose_y=transpose_weight), bias)


@lowers("addmm baddbmm", "start, x, y, g")
def _addmm(start: Sym, x: Sym, y: Sym, *, beta: float, alpha: float) -> Sym:
    """As in BLAS, a `beta` of 0 leaves `start` unread, NaN and all."""
    return scale_by(x @ y, alpha) + scale_by(start, beta) if beta else scale_by(x @ y, alpha)


@lowers("dot", "x, y, g")
def _dot(x: Sym, y: Sym) -> Sym:
    return einsum(x, y, equation="...k,...k->...")


@lowers("bilinear")
def _bilinear(x: Sym, y: Sym, weight: Sym, bias: Sym | None) -> Sym:
    return add_term(einsum(x, weight, y, equation="bi,oij,bj->bo"), bias)


@lowers("einsum", "xs, _, g")
def _einsum(xs: list[Sym], *, equation: str) -> tuple[Sym, list[None], list[Sym]]:
    """The third result is where the gradient op looks for the operands."""
    return einsum(*xs, equation=equation), [None] * len(xs), xs


@lowers("flash_attn", "q, k, v, _, _, _, mask, g", ignores="return_softmax rng_name")
def _flash_attn(
    q: Sym, k: Sym, v: Sym, _seed: None, mask: Sym | None, *, dropout: float, causal: bool, is_test: bool = False
) -> tuple[Sym, None, None, None]:
    require(is_test or not dropout, "dropout")
    require(not causal or q.shape[1] == k.shape[1], "a causal mask over unequal lengths")
    q, k, v = (x.transpose((0, 2, 1, 3)) for x in (q, k, v))
    return attention(q, k, v, *([mask] if mask else []), causal=causal).transpose((0, 2, 1, 3)), None, None, None
