"""The layers of neural networks. All but dropout are composites."""

from __future__ import annotations

from typing import Any

from ircli.ir import Factors, IllFormed, OpDef, Shape, Site, Sym, TensorType, dtypes
from ircli.ir.attrs import AXIS, COUNT, FLOAT, INT, POSITIVE, SIZES, one_of
from ircli.ir.factors import Dim, broadcast_dims, every_dim
from ircli.ops.elementwise import (
    exp,
    floating,
    log,
    not_equal,
    pointwise_factors,
    rsqrt,
    square,
    stop_gradient,
    where,
)
from ircli.ops.indexing import take_along_axis
from ircli.ops.reduction import max_, mean, sum_
from ircli.ops.shape import unsharded_factors


def upcast_half(x: Sym) -> Sym:
    """Statistics are taken in f32 at least, as the frameworks' fused kernels do."""
    return x.astype(dtypes.promote(x.dtype, "f32"))


def _subtract_max(x: Sym, axis: int) -> Sym:
    x = upcast_half(x)
    return x - stop_gradient(max_(x, axis=axis, keepdims=True))


softmax = OpDef("softmax", "x", "exp(x), scaled to sum to 1 along `axis`.", {"axis": AXIS(-1)})
softmax.factors(lambda y, x, axis: unsharded_factors(x, [axis], linear=False))
softmax.gradient(lambda g, y, x, axis: y * (g - (g * y).sum([axis], keepdims=True)))


@softmax.decomposition
def _(x: Sym, axis: int) -> Sym:
    weights = exp(_subtract_max(x, axis))
    return (weights / weights.sum([axis], keepdims=True)).astype(floating(x.dtype))


log_softmax = OpDef("log_softmax", "x", "The logarithm of softmax.", {"axis": AXIS(-1)})
log_softmax.factors(lambda y, x, axis: unsharded_factors(x, [axis], linear=False))
log_softmax.gradient(lambda g, y, x, axis: g - exp(y) * g.sum([axis], keepdims=True))


@log_softmax.decomposition
def _(x: Sym, axis: int) -> Sym:
    shifted = _subtract_max(x, axis)
    return (shifted - log(exp(shifted).sum([axis], keepdims=True))).astype(floating(x.dtype))


def _norm(name: str, operands: str, doc: str, centred: bool) -> OpDef:
    op = OpDef(name, operands, doc, {"eps": FLOAT(1e-5), "axis": AXIS(None)})

    def axes(ndim: int, affine: tuple[Sym | TensorType, ...], axis: int | None) -> range:
        count = max(affine[0].ndim if affine else 1, 1)
        return range(ndim - count if axis is None else axis, ndim)

    @op.decomposition
    def _(x: Sym, *affine: Sym, eps: float, axis: int | None) -> Sym:
        over = tuple(axes(x.ndim, affine, axis))
        if not x.ndim or any(x.shape[x.ndim - part.ndim :] != part.shape for part in affine):
            raise IllFormed("gain and bias need the shape of the last dimensions of x")
        y = upcast_half(x)
        if centred:
            y = y - mean(y, axis=over, keepdims=True)
        y = (y * rsqrt(mean(square(y), axis=over, keepdims=True) + eps)).astype(floating(x.dtype))
        y = y * affine[0] if affine else y
        return y + affine[1] if len(affine) > 1 else y

    @op.factors
    def _(y: TensorType, x: TensorType, *affine: TensorType, eps: float, axis: int | None) -> Factors:
        dims = every_dim(x.ndim, but=axes(x.ndim, affine, axis))
        return Factors([dims, *(broadcast_dims(part.shape, x.shape, dims) for part in affine)], [dims])

    return op


_OVER = "over the dimensions from `axis` on: by default those of `gain`, or the last."
layer_norm = _norm("layer_norm", "x, gain?, bias?", f"x with mean 0 and variance 1 {_OVER}", centred=True)
rms_norm = _norm("rms_norm", "x, gain?", f"x with a mean square of 1 {_OVER}", centred=False)

cross_entropy = OpDef(
    "cross_entropy",
    "logits, labels",
    "Minus the log-probability of each label; classes come last. The mean is over the labels not ignored.",
    {"ignore_index": INT(-100), "reduction": one_of("mean", "sum", "none")("mean")},
)


@cross_entropy.decomposition
def _(logits: Sym, labels: Sym, ignore_index: int, reduction: str) -> Sym:
    if not logits.ndim or labels.shape != logits.shape[:-1] or not dtypes.is_integer(labels.dtype):
        raise IllFormed("labels must be integers, in the shape of the logits without their last dimension")
    counted = not_equal(labels, ignore_index)
    shifted = _subtract_max(logits, -1)
    chosen = take_along_axis(shifted, where(counted, labels, 0).reshape((*labels.shape, 1)), axis=-1)
    total = sum_(exp(shifted), axis=-1, keepdims=True)  # as in softmax, so that the two can share it
    loss = where(counted, (log(total) - chosen).reshape(labels.shape), 0.0)
    if reduction != "none":
        loss = sum_(loss) / sum_(counted).astype(loss.dtype) if reduction == "mean" else sum_(loss)
    return loss.astype(floating(logits.dtype))


@cross_entropy.factors
def _(y: TensorType, logits: TensorType, labels: TensorType, ignore_index: int, reduction: str) -> Factors:
    dims: list[Dim] = [None] * labels.ndim if reduction == "mean" else every_dim(labels.ndim)
    return Factors([[*dims, None], dims], [dims if reduction == "none" else []])


dropout = OpDef(
    "dropout",
    "x, step?",
    "x with a fraction `rate` of its elements zeroed and the rest scaled up. The mask depends on `seed`, on the "
    "integer `step`, and on each element's index in the global tensor: x lies at `offset` in one of shape `within`. "
    "In a whole program, one that names no seed gets its own, and one in a loop gets a step for each iteration.",
    {"rate": FLOAT(0.5), "seed": COUNT(0), "offset": SIZES(None), "within": SIZES(None)},
    is_random=True,
)
dropout.factors(lambda y, *operands, **attrs: pointwise_factors(y, operands, [[0]]))
dropout.gradient(lambda g, y, x, *step, **attrs: [dropout(g, *step, **attrs), *(None for _ in step)])


@dropout.types
def _(
    x: TensorType, *step: TensorType, rate: float, seed: int, offset: Shape | None, within: Shape | None
) -> TensorType:
    if not 0 <= rate <= 1 or not dtypes.is_float(x.dtype):
        raise IllFormed("takes floats, and a rate from 0 to 1")
    if any(count.shape or not dtypes.is_integer(count.dtype) for count in step):
        raise IllFormed("step must be an integer scalar")
    if (offset is None) != (within is None) or any(len(s) != x.ndim for s in (offset, within) if s is not None):
        raise IllFormed("offset and within go together, each with one entry per dimension")
    return x


@dropout.local
def _(site: Site, offset: Shape | None, within: Shape | None, **attrs: Any) -> dict[str, Any]:
    box, shape = site.results[0], site.shapes[0]
    if all(span == (0, size) for span, size in zip(box, shape)):
        return {}
    corner = tuple(base + start for base, (start, _) in zip(offset or (0,) * len(box), box))
    return {"offset": corner, "within": within or shape}


_STRIDE = 2**31 - 1  # beyond any count of steps or iterations

iteration_step = OpDef(
    "iteration_step",
    "iteration, step?",
    "The `step` of a dropout in one iteration of a loop: `step`, or 0, moved on by a stride for each `depth` of loops.",
    {"depth": POSITIVE(1)},
)


@iteration_step.decomposition
def _(iteration: Sym, *step: Sym, depth: int) -> Sym:
    if any(count.shape or not dtypes.is_integer(count.dtype) for count in (iteration, *step)):
        raise IllFormed("takes integer scalars")
    moved = iteration.astype("i64") * pow(_STRIDE, depth, 2**63)
    return moved + step[0] if step else moved
