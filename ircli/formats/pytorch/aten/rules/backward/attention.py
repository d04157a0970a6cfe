"""The backward operator of the CPU's flash attention."""

from __future__ import annotations

from ircli.formats.pytorch.aten.history import find_producer, look_through
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Op, Sym
from ircli.ops.attention import attention, attention_grad, attention_logsumexp, compute_scores
from ircli.ops.contraction import einsum
from ircli.ops.elementwise import cast, exp
from ircli.ops.lib.shapes import insert_axis, repeat_elements, split_axis
from ircli.ops.nn import upcast_half


def _was_given(op: Op | None, operands: list[Sym], scale: float | None, causal: bool) -> bool:
    """The forward lowering widens f16."""
    if op is None or (op.attrs["scale"], op.attrs["causal"], len(op.operands)) != (scale, causal, len(operands)):
        return False
    return all(
        value is x.value or (x.dtype == "f16" and look_through(x.builder.sym(value), cast).value is x.value)
        for value, x in zip(op.operands, operands)
    )


@lowering("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_attention_backward(
    grad_out: Sym,
    query: Sym,
    key: Sym,
    value: Sym,
    out: Sym,
    logsumexp: Sym,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Sym | None = None,
    scale: float | None = None,
) -> list[Sym]:
    """Ring attention passes the `out` and `logsumexp` of all keys with one block of them. That is no attention_grad."""
    if dropout_p:
        raise Unsupported("with dropout")
    masks, is_f16 = [attn_mask] if attn_mask else [], query.dtype == "f16"
    forward = find_producer(look_through(out, cast) if is_f16 else out, attention)
    if _was_given(forward, [query, key, value, *masks], scale, is_causal) and _was_given(
        find_producer(logsumexp, attention_logsumexp), [query, key, *masks], scale, is_causal
    ):
        assert forward is not None
        operands = [upcast_half(grad_out) if is_f16 else grad_out, *map(query.builder.sym, forward.operands)]
        return [x.astype(query.dtype) for x in attention_grad.call(operands, **forward.attrs)]
    g, q, k, v, y = map(upcast_half, (grad_out, query, key, value, out))
    weights = exp(compute_scores(q, k, masks, scale=scale, causal=is_causal) - insert_axis(logsumexp, 3))
    group = q.shape[1] // k.shape[1]
    k, v = (repeat_elements(x, group, 1) for x in (k, v))
    of_scores = weights * (einsum(g, v, equation="bhqd,bhkd->bhqk") - (g * y).sum([3], keepdims=True))
    of_scores = of_scores * (q.shape[3] ** -0.5 if scale is None else scale)
    shared = [einsum(a, b, equation="bhqk,bhqd->bhkd") for a, b in ((of_scores, q), (weights, g))]
    shared = [split_axis(x, 1, (-1, group)).sum([2]) if group > 1 else x for x in shared]
    return [x.astype(query.dtype) for x in (einsum(of_scores, k, equation="bhqk,bhkd->bhqd"), *shared)]
