"""The flops of matrix products and convolutions."""

from __future__ import annotations

from functools import cache

from ircli.ir import Attrs, Op, OpDef, Type, dtypes, matmul_flops, trace, walk
from ircli.ir.op_rules import types_of
from ircli.ir.signatures import once_per_signature
from ircli.ops.attention import attention, attention_grad, attention_logsumexp


def flops_of(op: Op) -> int:
    """A composite without a flop rule counts what it decomposes into."""
    return _flops_of(op) if op.kind.flop_rule or op.kind.expansion else 0


@once_per_signature
def _flops_of(op: Op) -> int:
    if op.kind is attention_logsumexp:  # the attention's kernel yields it
        return 0
    if op.kind.flop_rule:
        return matmul_flops(op)
    return _decomposed_flops(op.kind, types_of(op.operands), op.attrs)


def model_flops_of(op: Op) -> int:
    """Without what is computed for a second time: by `recompute`, and the scores in the gradient of attention."""
    if op.origin.phase == "recompute":
        return 0
    if op.kind is attention_grad:
        _, queries, keys, *_ = op.operands
        return flops_of(op) - 2 * queries.tensor.size * keys.shape[-2]
    return flops_of(op)


def is_attention(op: Op) -> bool:
    return op.kind is attention or op.kind is attention_grad


@once_per_signature
def product_dtype(op: Op) -> str:
    """The dtype that the op multiplies in."""
    return dtypes.promote(*(tensor.dtype for value in op.operands[:2] for tensor in value.type.tensors))


@cache
def _decomposed_flops(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs) -> int:
    return sum(map(flops_of, walk(trace(kind, operands, attrs).ops)))
