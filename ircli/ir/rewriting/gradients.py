"""Applies one op's gradient rule. The `backward` pass and the readers of `*_grad` ops both build on this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ircli.ir import dtypes
from ircli.ir.attrs import Attrs
from ircli.ir.builder import Builder
from ircli.ir.graph import Literal, Op, Value
from ircli.ir.opdef import OpDef
from ircli.ir.sym import Sym
from ircli.ir.types import TensorType
from ircli.support.errors import InputError
from ircli.support.plugin_faults import wrong_result

Gradients = dict[Value, Sym]  # an absent value has a gradient of zero


def is_differentiable(value: Value) -> bool:
    return isinstance(value.type, TensorType) and dtypes.is_float(value.dtype) and not isinstance(value, Literal)


def accumulate(gradients: Gradients, value: Value, gradient: Sym | None) -> None:
    if gradient is not None:
        gradients[value] = gradients[value] + gradient if value in gradients else gradient


def pull_back(
    builder: Builder,
    kind: OpDef,
    operands: Sequence[Value],
    results: Sequence[Value],
    attrs: Attrs,
    given: Sequence[Sym | None],
) -> list[Sym | None]:
    """Emits the gradient of each operand, in its shape and dtype, from those `given` for the results.

    None stands for zero. Ops are emitted for all operands, so the caller drops those that nothing reads.
    A composite without a rule of its own is recomputed from its decomposition.
    """
    if all(g is None for g in given) or not any(map(is_differentiable, operands)):
        return [None] * len(operands)
    if kind.gradient_rule is None:
        return pull_back_inside(builder, kind, operands, attrs, given)
    ys = [builder.sym(value) for value in results]
    gs = [y.full_like(0) if g is None else g for g, y in zip(given, ys)]
    heads = (gs, ys) if kind.variadic_results or len(ys) > 1 else (gs[0], ys[0])
    built = kind.gradient_rule(*heads, *map(builder.sym, operands), **attrs)
    gradients = built if isinstance(built, list | tuple) else [built]
    if len(gradients) != len(operands) or not all(isinstance(g, Sym | None) for g in gradients):
        message = f"the gradient rule of {kind} must give a tensor or None for each of {len(operands)} operands"
        raise wrong_result(kind.gradient_rule, message)
    return [
        _fit_gradient(kind, g, value) if g is not None and is_differentiable(value) else None
        for g, value in zip(gradients, operands)
    ]


def _fit_gradient(kind: OpDef, gradient: Sym, value: Value) -> Sym:
    sizes = zip(reversed(value.shape), reversed(gradient.shape))
    if gradient.ndim < len(value.shape) or any(size not in (1, given) for size, given in sizes):
        message = f"the gradient rule of {kind} gave a {gradient.type.bare} for an operand {value.type.bare}"
        raise wrong_result(kind.gradient_rule, message, "give it the operand's shape, as with `broadcast_to`")
    return gradient.sum_to(value.shape).astype(value.dtype)


def pull_back_ops(builder: Builder, ops: Sequence[Op], gradients: Gradients, kept: Mapping[Value, Value]) -> None:
    """Adds to `gradients` those of all that `ops` read. A rule reads a `kept` value in place of its op's result."""
    for op in reversed(ops):
        results = [kept.get(value, value) for value in op.results]
        pulled = pull_back(builder, op.kind, op.operands, results, op.attrs, [*map(gradients.get, op.results)])
        for value, gradient in zip(op.operands, pulled):
            accumulate(gradients, value, gradient)


def pull_back_inside(
    builder: Builder, kind: OpDef, operands: Sequence[Value], attrs: Attrs, given: Sequence[Sym | None]
) -> list[Sym | None]:
    """As `pull_back`, by the op's decomposition, which is emitted again."""
    if kind.expansion is None:
        hint = "put stop_gradient on its operands, or give the op a gradient rule"
        raise InputError(f"{kind.name} has no gradient", builder.origin.place, hint)
    first = len(builder.ops)
    gradients: Gradients = {}
    built = builder.expand(kind, operands, attrs)
    inner = builder.ops[first:]
    for value, g in zip(built, given):
        accumulate(gradients, value, g)
    pull_back_ops(builder, inner, gradients, {})
    return [gradients.pop(value, None) for value in operands]  # an operand given twice counts once
