"""Derives a backward operator from the lowering of its forward operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircli.formats.pytorch.aten.history import is_tracked, recorder
from ircli.formats.pytorch.aten.parts import fill_tensor
from ircli.ir import Sym
from ircli.ir.rewriting.gradients import Gradients, pull_back_ops
from ircli.ir.rewriting.rewriter import live_ops
from ircli.ops.lib.shapes import Ints


def differentiate(g: Sym, forward: Callable[[Sym], Sym], x: Sym) -> Sym:
    """The gradient of x, given that of `forward(x)`. Of the forward ops, only those stay that it reads."""
    builder = recorder(g)
    # A stand-in has no producer for the lowering to look through, and differs from any other operand that equals x.
    first, stand_in = len(builder.ops), builder.sym(builder.value(x.type.bare))
    if is_tracked(x):
        builder.tracked.add(stand_in.value)
    gradients: Gradients = {forward(stand_in).value: g}
    pull_back_ops(builder, builder.ops[first:], gradients, kept={})
    gradient = gradients.get(stand_in.value) or x.full_like(0)
    ops = list(live_ops(builder.ops[first:], {gradient.value}))
    for index, op in enumerate(ops):
        if stand_in.value in op.operands:
            ops[index] = op.replace(operands=tuple(x.value if v is stand_in.value else v for v in op.operands))
            builder.producers.update(dict.fromkeys(op.results, ops[index]))
    builder.ops[first:] = ops
    return gradient


def transpose_linear(g: Sym, forward: Callable[[Sym], Sym], shape: Ints) -> Sym:
    """The gradient of a linear function's operand, of which only the shape is known."""
    builder = recorder(g)
    first = len(builder.ops)
    gradient = differentiate(g, forward, fill_tensor(builder, shape, 0, g.dtype))
    builder.ops[first:] = live_ops(builder.ops[first:], {gradient.value})
    return gradient


def keep_wanted(gradients: Sequence[Sym | None], output_mask: Sequence[bool]) -> list[Sym | None]:
    return [gradient if wanted else None for gradient, wanted in zip(gradients, output_mask)]
