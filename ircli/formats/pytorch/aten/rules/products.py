"""Matrix products and attention. Each reads its operands as they were before they were flattened or transposed."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ircli.formats.pytorch.aten.history import detach_if_tracked, find_producer, look_through
from ircli.formats.pytorch.aten.parts import scale_in_dtype
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.activations import dropout, safe_softmax
from ircli.formats.pytorch.aten.sorted_runs import find_sorted_ids
from ircli.formats.unsupported import Unsupported
from ircli.ir import Number, Shape, Sym
from ircli.ops.attention import attention, attention_logsumexp
from ircli.ops.contraction import apply_linear, einsum, matmul, subscripts
from ircli.ops.elementwise import broadcast, minimum, where
from ircli.ops.experts import gather_matmul
from ircli.ops.lib.creation import diagonal_numbers, iota
from ircli.ops.lib.shapes import Ints, insert_axis, repeat_elements, reshape_once
from ircli.ops.nn import upcast_half
from ircli.ops.shape import reshape, transpose


@lowering("linear")
def linear(x: Sym, weight: Sym, bias: Sym | None = None) -> Sym:
    if weight.ndim == 2:
        return apply_linear(x, weight, bias)
    return matmul(x, weight) + bias if bias else matmul(x, weight)


def _merged_sizes(x: Sym) -> Shape:
    """The sizes that a reshape merged into the first dimension of x."""
    source = look_through(x, reshape).shape
    prefixes = (source[:n] for n in range(len(source) - 1, 0, -1))
    return next((prefix for prefix in prefixes if math.prod(prefix) == x.shape[0]), x.shape[:1])


@lowering("mm")
def mm(x: Sym, mat2: Sym) -> Sym:
    return _multiply_rows(x, mat2).reshape((x.shape[0], mat2.shape[1]))


def _multiply_rows(x: Sym, mat2: Sym, bias: Sym | None = None) -> Sym:
    rows = reshape_once(x, (*_merged_sizes(x), x.shape[1]))
    if find_producer(mat2, transpose):
        return linear(rows, look_through(mat2, transpose), bias)
    return matmul(rows, mat2) + bias if bias else matmul(rows, mat2)


@lowering("bmm")
def bmm(x: Sym, mat2: Sym) -> Sym:
    batch = next((sizes for sizes in map(_merged_sizes, (x, mat2)) if len(sizes) > 1), x.shape[:1])
    y = matmul(*(reshape_once(each, (*batch, *each.shape[1:])) for each in (x, mat2)))
    return y.reshape((*x.shape[:2], mat2.shape[2]))


def _add_product(multiply: Callable[[Sym, Sym], Sym], a: Sym, b: Sym, term: Sym, beta: Number, alpha: Number) -> Sym:
    """A part whose factor is 0 is not read, so its NaNs do not show."""
    dtype = a.dtype
    if dtype == "f16" and alpha != 1:  # the factor is there to keep the product in range
        a, b = upcast_half(a), upcast_half(b)
    product = multiply(a, b)
    inner = look_through(product, reshape) if term.ndim <= 1 else product
    y = scale_in_dtype(inner, alpha) if alpha else inner.full_like(0)
    return (y + scale_in_dtype(term, beta) if beta else y).astype(dtype).reshape(product.shape)


@lowering("addmm")
def addmm(x: Sym, mat1: Sym, mat2: Sym, beta: Number = 1, alpha: Number = 1) -> Sym:
    if x.ndim == 1 and beta == alpha == 1 and x.dtype == mat1.dtype:
        return _multiply_rows(mat1, mat2, x).reshape((mat1.shape[0], mat2.shape[1]))
    return _add_product(mm, mat1, mat2, x, beta, alpha)


lowering("baddbmm")(lambda x, batch1, batch2, beta=1, alpha=1: _add_product(bmm, batch1, batch2, x, beta, alpha))
lowering("addmv")(lambda x, mat, vec, beta=1, alpha=1: _add_product(matmul, mat, vec, x, beta, alpha))
lowering("matmul", "linalg_matmul")(lambda x, other: matmul(x, other))
lowering("mv")(lambda x, vec: matmul(x, vec))
lowering("dot")(lambda x, tensor: matmul(x, tensor))
lowering("outer")(lambda x, vec2: insert_axis(x, 1) * vec2)


def _only_rearranges(call: Call) -> bool:
    (first, *others), result = call.arguments["tensors"], call.result.type
    term = call.arguments["equation"].partition("->")[0]
    repeats = sum(term.count(letter) - 1 for letter in set(term) if letter.isalpha())
    return not others and result.ndim == first.meta.type.ndim - repeats


@lowering("einsum", view=_only_rearranges)
def contract(equation: str, tensors: Sequence[Sym], path: Ints | None = None) -> Sym:
    """`path` is an order of work, and changes no result."""
    (term, *others), result = subscripts(equation, tuple(x.ndim for x in tensors))
    if not others and len(term) == len(result):
        return tensors[0].transpose(map(term.index, result))
    return einsum(*tensors, equation=equation)


@lowering("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(x: Sym, mat2: Sym | None = None, offs: Sym | None = None, weight: Sym | None = None) -> Sym:
    """Runs of rows, each times the matrix of its group; `offs` holds where each run ends. Later rows give zeros."""
    matrices = mat2 or weight
    if not matrices or not offs or (x.ndim, matrices.ndim) != (2, 3):
        raise Unsupported("other than on runs of rows and a stack of matrices")
    if offs.shape == matrices.shape[:1] and (ids := find_sorted_ids(offs, x.shape[0])):
        return gather_matmul(x, matrices, ids)
    group = (iota(x.builder, (x.shape[0], 1), 0) >= offs).sum([1])
    y = gather_matmul(x, matrices, minimum(group, offs.shape[0] - 1))
    return where(insert_axis(group < offs.shape[0], 1), y, 0.0)


@lowering("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Sym,
    key: Sym,
    value: Sym,
    attn_mask: Sym | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Sym:
    """`enable_gqa` only permits heads to be shared; the shapes say whether they are."""
    ndim = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (reshape_once(x, (1,) * (max(ndim, 3) - x.ndim) + x.shape) for x in (query, key, value))
    batch = broadcast(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    shared = max(k.shape[-3], v.shape[-3])
    q = q.broadcast_to((*batch, max(q.shape[-3], shared), *q.shape[-2:]))
    k, v = (x.broadcast_to((*batch, shared, *x.shape[-2:])) for x in (k, v))
    if q.dtype == "f16":  # PyTorch keeps the scores in f32, where they do not overflow
        q, k, v = map(upcast_half, (q, k, v))
    if dropout_p:
        y = _attention_with_dropout(q, k, v, attn_mask, dropout_p, is_causal, scale)
    else:
        y = attention(q, k, v, *filter(None, [attn_mask]), scale=scale, causal=is_causal)
    return reshape_once(y, y.shape[-ndim:]).astype(query.dtype)


@lowering("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    query: Sym,
    key: Sym,
    value: Sym,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Sym | None = None,
    scale: float | None = None,
) -> list[Sym]:
    y = scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale)
    q, k = (upcast_half(x) if x.dtype == "f16" else x for x in (query, key))
    totals = attention_logsumexp(q, k, *filter(None, [attn_mask]), scale=scale, causal=is_causal)
    return [y, detach_if_tracked(totals)]


def _attention_with_dropout(
    q: Sym, k: Sym, v: Sym, mask: Sym | None, rate: float, causal: bool, scale: float | None
) -> Sym:
    k, v = (repeat_elements(x, q.shape[-3] // x.shape[-3], x.ndim - 3) for x in (k, v))
    scores = upcast_half(einsum(q, k, equation="...qd,...kd->...qk")) * (
        q.shape[-1] ** -0.5 if scale is None else scale
    )
    if causal:
        scores = where(diagonal_numbers(scores) <= 0, scores, -math.inf)
    if mask:
        scores = where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask
    return matmul(dropout(safe_softmax(scores, -1), rate, train=True).astype(v.dtype), v)
