"""Attention, its gradient, and rotary positions.

Each stays one op where the layout allows, so the scores and the angles are no value of a rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from ircli.ir import Attrs, Factors, IllFormed, IndexMap, Op, OpDef, Site, Sym, TensorType, dtypes
from ircli.ir.attrs import BOOL, COUNT, FLOAT, INT, POSITIVE, as_tuple
from ircli.ir.factors import Dim, Label, broadcast_dims, every_dim
from ircli.ir.rewriting.gradients import is_differentiable, pull_back_inside
from ircli.ir.rewriting.rewriter import live_ops
from ircli.ops.contraction import einsum
from ircli.ops.creation import arange
from ircli.ops.elementwise import cos, equal, floating, floor_divide, identity, power, remainder, sin, where
from ircli.ops.lib.reductions import logsumexp
from ircli.ops.nn import softmax, upcast_half
from ircli.ops.reduction import max_
from ircli.ops.shape import concat, split

_UNEQUAL_SIZES = "q, k and v need equal batch sizes, and k and v equal heads and positions"

attention = OpDef(
    "attention",
    "q, k, v, mask?",
    "softmax(q k' * scale + mask) v on [..., heads, positions, features]. Neighbouring heads of q may share "
    "one of k and v. A mask of truth values says which scores count; a row with none gives zeros. If "
    "`causal`, query i is at the position of key `offset` + i, and sees the keys up to there, or the last `window` of "
    "them. With `stripes` = n the keys, and the queries with them, are in the order 0, n, 2n, ..., 1, n + 1, ...",
    {"scale": FLOAT(None), "causal": BOOL(False), "window": POSITIVE(None), "offset": COUNT(0), "stripes": POSITIVE(1)},
)


def _group_heads(x: Sym, shared: int) -> Sym:
    """The heads of x, grouped by the one of `shared` keys that they use."""
    *batch, heads, rows, last = x.shape
    group = heads // shared if shared else 1
    if group * shared != heads:
        raise IllFormed(f"{heads} heads of q cannot share {shared} of k and v")
    return x.reshape((*batch, shared, group, rows, last))


def compute_scores(
    q: Sym,
    k: Sym,
    masks: Sequence[Sym],
    *,
    scale: float | None,
    causal: bool,
    window: int | None = None,
    offset: int = 0,
    stripes: int = 1,
) -> Sym:
    """q k' * scale + mask, in f32 at least."""
    if not 3 <= q.ndim == k.ndim or k.shape[:-3] != q.shape[:-3]:
        raise IllFormed(_UNEQUAL_SIZES)
    (rows, features), columns = q.shape[-2:], k.shape[-2]
    if not causal and (window or offset or stripes > 1):
        raise IllFormed("window, offset and stripes need causal=true")
    if stripes > 1 and (columns % stripes or offset + rows > columns):
        raise IllFormed(f"{stripes} stripes must divide the {columns} keys, and the queries must lie among those")
    scores = einsum(_group_heads(q, k.shape[-3]), k, equation="...hgqd,...hkd->...hgqk")
    scores = upcast_half(scores.reshape((*q.shape[:-1], columns)))
    scores = scores * (max(features, 1) ** -0.5 if scale is None else scale)
    if causal:
        row, column = q.builder.call(arange, size=rows, offset=offset), q.builder.call(arange, size=columns)
        if stripes > 1 and (length := columns // stripes):
            row, column = (remainder(x, length) * stripes + floor_divide(x, length) for x in (row, column))
        row = row.reshape((rows, 1))
        scores = where(row >= column, scores, -math.inf)
        if window:
            scores = where(row - window < column, scores, -math.inf)
    for mask in masks:
        scores = where(mask, scores, -math.inf) if mask.dtype == "bool" else scores + mask
    return scores


@attention.decomposition
def _(q: Sym, k: Sym, v: Sym, *masks: Sym, **attrs: Any) -> Sym:
    if k.shape[:-1] != v.shape[:-1]:
        raise IllFormed(_UNEQUAL_SIZES)
    scores = compute_scores(q, k, masks, **attrs)
    if masks or attrs["window"]:
        unseeing = equal(max_(scores, axis=-1, keepdims=True), -math.inf)
        weights = where(unseeing, 0.0, softmax(where(unseeing, 0.0, scores)))
    else:
        weights = softmax(scores)
    if weights.shape != (*q.shape[:-1], k.shape[-2]):
        raise IllFormed("the mask must broadcast to the scores")
    weights = _group_heads(weights.astype(floating(v.dtype)), k.shape[-3])
    return einsum(weights, v, equation="...hgqk,...hkd->...hgqd").reshape((*q.shape[:-1], v.shape[-1]))


@attention.factors
def _attention_factors(
    y: TensorType, q: TensorType, k: TensorType, v: TensorType, *masks: TensorType, **attrs: Any
) -> Factors:
    batch = every_dim(q.ndim - 3)
    group = q.shape[-3] // k.shape[-3] if k.shape[-3] else 1
    shared = None if k.shape[-3] == 1 < group else "head"
    heads: Dim = ("head", "group") if group > 1 else "head"
    if shared is None:
        heads = "group"
    elif not group:  # no queries to go with the keys
        heads = shared = None
    queries: list[Dim] = [*batch, heads, "row", None]
    keys: list[Dim] = [*batch, shared, None, None]
    scores = (*q.shape[:-1], k.shape[-2])
    sizes: dict[Label, int] = {"group": group}
    operands = [queries, keys, keys, *(broadcast_dims(mask.shape, scores, queries) for mask in masks)]
    return Factors(operands, [queries], sizes=sizes)


@attention.local
def _local_offset(site: Site, causal: bool, offset: int, **attrs: Any) -> dict[str, Any]:
    return {"offset": offset + site.operands[0][-2][0]} if causal else {}


@attention.flops
def _(y: TensorType, q: TensorType, k: TensorType, *others: TensorType, **attrs: Any) -> int:
    return 2 * (q.size + y.size) * k.shape[-2]


@attention.gradient
def _(g: Sym, y: Sym, q: Sym, k: Sym, v: Sym, *masks: Sym, **attrs: Any) -> list[Sym | None]:
    learned = [_gradients(g, [q, k, v, mask], attrs)[3] if is_differentiable(mask.value) else None for mask in masks]
    return [*attention_grad.call([g, q, k, v, *masks], **attrs), *learned]


def _gradients(g: Sym, operands: list[Sym], attrs: dict[str, Any]) -> list[Sym | None]:
    """Each operand gets its own gradient, even if it is given twice."""
    apart = [
        identity(x).value if any(x.value is y.value for y in operands[:i]) else x.value for i, x in enumerate(operands)
    ]
    return pull_back_inside(g.builder, attention, apart, Attrs(attrs), [g])


attention_grad = OpDef(
    "attention_grad",
    "g, q, k, v, mask?",
    "The gradients of q, k and v, given the gradient g of their attention. It computes the scores again.",
    attention.attrs,
)
attention_grad.local(_local_offset)
attention_grad.flops(lambda ys, g, q, k, *others, **attrs: 2 * (3 * q.size + 2 * g.size) * k.shape[-2])


@attention_grad.decomposition
def _(g: Sym, q: Sym, k: Sym, v: Sym, *masks: Sym, **attrs: Any) -> list[Sym]:
    if g.shape != (*q.shape[:-1], *v.shape[-1:]) or not all(is_differentiable(x.value) for x in (g, q, k, v)):
        raise IllFormed("takes floats, and a g in the shape of the attention's result")
    ops, first = g.builder.ops, len(g.builder.ops)
    gradients = [each for each in _gradients(g, [q, k, v, *masks], attrs)[:3] if each is not None]
    ops[first:] = live_ops(ops[first:], {each.value for each in gradients})
    return gradients


@attention_grad.factors
def _(ys: list[TensorType], g: TensorType, *operands: TensorType, **attrs: Any) -> Factors:
    """The gradients of k and v are sums over the rows, and over the heads that share them."""
    forward = _attention_factors(g, *operands, **attrs)
    used = {label for dim in forward.operands[0] for label in as_tuple(dim)}
    summed = [label for label in ("row", "group") if label in used]
    return Factors(
        [*forward.results, *forward.operands], forward.operands[:3], [[0]], sizes=forward.sizes, partial=summed
    )


attention_logsumexp = OpDef(
    "attention_logsumexp",
    "q, k, mask?",
    "The log-sum-exp of each row of attention's scores, in f32 at least, and 0 for a row that is masked out. A flash "
    "kernel yields it beside the attention, so it counts no flops.",
    attention.attrs,
    gives_way=True,
)
attention_logsumexp.local(_local_offset)


@attention_logsumexp.decomposition
def _(q: Sym, k: Sym, *masks: Sym, **attrs: Any) -> Sym:
    scores = compute_scores(q, k, masks, **attrs)
    if not masks and not attrs["window"]:
        return logsumexp(scores, (q.ndim - 1,), keepdims=False)
    unseeing = equal(max_(scores, axis=-1, keepdims=True), -math.inf)
    total = logsumexp(where(unseeing, 0.0, scores), (q.ndim - 1,), keepdims=True)
    return where(unseeing, 0.0, total).reshape(q.shape[:-1])


@attention_logsumexp.factors
def _(y: TensorType, q: TensorType, k: TensorType, *masks: TensorType, **attrs: Any) -> Factors:
    whole = _attention_factors(q, q, k, k, *masks, **attrs)
    queries, keys, _, *others = whole.operands
    return Factors([queries, keys, *others], [queries[:-1]], sizes=whole.sizes)


def _queries_and_keys(op: Op) -> tuple[TensorType, TensorType]:
    q, k = op.operands[op.kind is attention_grad :][:2]
    return q.tensor, k.tensor


def has_large_scores(op: Op) -> bool:
    """Whether the op is an attention that must stay one op. A few queries on a cache of keys may hold their scores."""
    if op.kind not in (attention, attention_grad, attention_logsumexp):
        return False
    q, k = _queries_and_keys(op)
    return q.shape[-2] >= k.shape[-2] or math.prod(q.shape[:-1]) * k.shape[-2] > k.size


def is_causal_self_attention(op: Op) -> bool:
    """Whether query i and key i are both at position i, in an attention or its gradient."""
    q, k = _queries_and_keys(op)
    return op.attrs["causal"] and not op.attrs["offset"] and op.attrs["stripes"] == 1 and q.shape[-2] == k.shape[-2]


def key_dims(op: Op) -> list[int | None]:
    """The dimension that counts the keys, in each operand and then each result of an attention or its gradient."""
    q, k = _queries_and_keys(op)
    dims, before = [None, q.ndim - 2, q.ndim - 2], [None] * (op.kind is attention_grad)
    masks = [len(x.shape) - 1 if x.shape[-1:] == k.shape[-2:-1] else None for x in op.operands[len(before) + 3 :]]
    return [*before, *dims, *masks, *dims[: len(op.results)]]


def stripe_positions(first: int, count: int, keys: int, stripes: int) -> IndexMap | None:
    """The positions of `count` queries or keys from `first` on, if they lie in one stripe or fill several."""
    length = keys // stripes
    stripe, within = first // length, first % length
    if within + count <= length:
        return IndexMap.of(stripe + within * stripes, [(count, stripes)])
    return None if within != 0 or count % length else IndexMap.of(stripe, [(count // length, 1), (length, stripes)])


def causal_share(op: Op) -> float:
    """The share of an attention's scores, and so of its flops, that `causal` and `window` leave to be computed."""
    q, k = _queries_and_keys(op)
    return _causal_share(q.shape[-2], k.shape[-2], op.attrs)


@cache
def _causal_share(rows: int, keys: int, attrs: Attrs) -> float:
    if not attrs["causal"] or not rows * keys:
        return 1.0
    positions: Iterable[int] = range(attrs["offset"], attrs["offset"] + rows)
    if (stripes := attrs["stripes"]) > 1:
        positions = (i % (keys // stripes) * stripes + i // (keys // stripes) for i in positions)
    window = attrs["window"] or math.inf
    return sum(max(min(at + 1, keys) - max(at + 1 - window, 0), 0) for at in positions) / (rows * keys)


rotary: OpDef = OpDef(
    "rotary",
    "x, positions?",
    "x of [..., positions, features] with pair i of its features turned by the angle position * base^(-2i / features), "
    "in f32 at least; `inverse` turns back. A pair is feature i of each half, as in Llama, or two neighbours if "
    "`interleaved`, as in GPT-J. Positions count from 0, or from an integer scalar, or are listed as [positions] or "
    "[batch, positions]. `offset` is added to them.",
    {"base": FLOAT(10000.0), "interleaved": BOOL(False), "inverse": BOOL(False), "offset": INT(0)},
    gives_way=True,
)


def _list_positions(x: Sym, given: Sym | None, offset: int) -> Sym:
    """In a shape that broadcasts against x, with one feature."""
    length = x.shape[-2]
    if given and not dtypes.is_integer(given.dtype):
        raise IllFormed("positions must be integers")
    if not given or not given.ndim:
        counted = x.builder.call(arange, size=length, offset=offset)
        return (counted + given if given else counted).reshape((length, 1))
    *batch, listed = given.shape
    if given.ndim >= x.ndim or listed != length or any(size not in (1, own) for size, own in zip(batch, x.shape)):
        raise IllFormed(f"positions must be a scalar, or have the shape [{length}] after the first sizes of x")
    heads = (1,) * (x.ndim - 1 - given.ndim) if batch else ()
    return (given.astype("i64") + offset if offset else given).reshape((*batch, *heads, length, 1))


@rotary.decomposition
def _(x: Sym, positions: Sym | None = None, *, base: float, interleaved: bool, inverse: bool, offset: int) -> Sym:
    if x.ndim < 2 or not dtypes.is_float(x.dtype) or not x.shape[-1] or x.shape[-1] % 2:
        raise IllFormed("takes floats of [..., positions, features], with an even number of features")
    if not 0 < base < math.inf:
        raise IllFormed("base must be positive and finite")
    wide, pairs = upcast_half(x), x.shape[-1] // 2
    frequencies = 1.0 / power(base, x.builder.call(arange, size=pairs, dtype=wide.dtype) / pairs)
    angles = _list_positions(x, positions, offset).astype(wide.dtype) * frequencies
    if interleaved:
        wide, angles = wide.reshape((*x.shape[:-1], pairs, 2)), angles.reshape((*angles.shape, 1))
    cosines, sines = cos(angles), -sin(angles) if inverse else sin(angles)
    first, second = split.call([wide], sections=2, axis=-1)
    turned = concat(first * cosines - second * sines, second * cosines + first * sines, axis=-1)
    return turned.reshape(x.shape).astype(x.dtype)


@rotary.factors
def _(y: TensorType, x: TensorType, *positions: TensorType, **attrs: Any) -> Factors:
    dims = every_dim(x.ndim, but=[x.ndim - 1])
    operands = [dims]
    for each in positions:
        batch = each.shape[:-1]
        operands.append([*broadcast_dims(batch, x.shape[: len(batch)]), dims[-2]] if each.ndim else [])
    return Factors(operands, [dims], [[0]])


@rotary.local
def _(site: Site, offset: int, **attrs: Any) -> dict[str, Any]:
    is_listed = any(site.shapes[1:])
    return {} if is_listed else {"offset": offset + site.results[0][-2][0]}


@rotary.gradient
def _(g: Sym, y: Sym, x: Sym, *positions: Sym, inverse: bool, **attrs: Any) -> list[Sym | None]:
    return [rotary(g, *positions, inverse=not inverse, **attrs), *(None for _ in positions)]
