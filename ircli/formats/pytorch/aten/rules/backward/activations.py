"""The backward operators of activation functions. Halves are worked out in f32, as in PyTorch's kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ircli.formats.pytorch.aten.parts import axis_of
from ircli.formats.pytorch.aten.registry import LOWERINGS, lowering
from ircli.formats.pytorch.aten.rules.backward.autodiff import differentiate
from ircli.ir import Number, OpDef, Sym
from ircli.ops import elementwise as ops
from ircli.ops import nn
from ircli.ops.elementwise import logical_or, where
from ircli.ops.lib.elementwise import scale_by
from ircli.ops.nn import upcast_half


def _from_operand(name: str, g: Sym, x: Sym, *settings: Any) -> Sym:
    forward = LOWERINGS[f"aten::{name}"].function
    return differentiate(upcast_half(g), lambda x: forward(x, *settings), upcast_half(x)).astype(x.dtype)


def _from_result(op: OpDef, g: Sym, y: Sym, **attrs: Any) -> Sym:
    """For an op whose gradient rule does not read its operand."""
    assert op.gradient_rule is not None
    gradient: Sym = op.gradient_rule(upcast_half(g), upcast_half(y), None, **attrs)
    return gradient


def _without_settings(name: str) -> Callable[[Sym, Sym], Sym]:
    return lambda grad_output, self: _from_operand(name, grad_output, self)


def _of_softmax(op: OpDef) -> Callable[[Sym, Sym, int, str], Sym]:
    def backward(grad_output: Sym, output: Sym, dim: int, input_dtype: str) -> Sym:
        g, y = (x.reshape(x.shape or (1,)) for x in (grad_output, output))
        return _from_result(op, g, y, axis=axis_of(y, dim)).reshape(output.shape).astype(input_dtype)

    return backward


for _name in ("silu", "mish", "hardswish", "hardsigmoid"):
    lowering(f"{_name}_backward")(_without_settings(_name))
lowering("_softmax_backward_data")(_of_softmax(nn.softmax))
lowering("_log_softmax_backward_data")(_of_softmax(nn.log_softmax))
lowering("tanh_backward")(lambda grad_output, output: _from_result(ops.tanh, grad_output, output).astype(output.dtype))
lowering("sigmoid_backward")(
    lambda grad_output, output: _from_result(ops.sigmoid, grad_output, output).astype(output.dtype)
)
lowering("gelu_backward")(
    lambda grad_output, self, approximate="none": _from_operand("gelu", grad_output, self, approximate)
)
lowering("glu_backward")(lambda grad_output, self, dim: _from_operand("glu", grad_output, self, dim))
lowering("softplus_backward")(
    lambda grad_output, self, beta, threshold: _from_operand("softplus", grad_output, self, beta, threshold)
)
lowering("log_sigmoid_backward")(lambda grad_output, self, buffer: grad_output * ops.sigmoid(-self))
lowering("threshold_backward")(
    lambda grad_output, self, threshold: where((upcast_half(self) if threshold else self) <= threshold, 0, grad_output)
)
lowering("leaky_relu_backward")(
    lambda grad_output, self, negative_slope, self_is_result: where(self > 0, grad_output, grad_output * negative_slope)
)
lowering("hardshrink_backward")(lambda grad_out, self, lambd: where(ops.abs_(self) <= lambd, 0.0, grad_out))
lowering("softshrink_backward")(lambda grad_output, self, lambd: where(ops.abs_(self) <= lambd, 0.0, grad_output))
lowering("native_dropout_backward")(lambda grad_output, mask, scale: grad_output * mask * scale)


@lowering("hardtanh_backward")
def hardtanh_backward(grad_output: Sym, self: Sym, min_val: Number, max_val: Number) -> Sym:
    x = upcast_half(self)
    return where(logical_or(x <= min_val, x >= max_val), 0.0, grad_output)


@lowering("elu_backward")
def elu_backward(
    grad_output: Sym, alpha: Number, scale: Number, input_scale: Number, is_result: bool, self_or_result: Sym
) -> Sym:
    if not is_result:
        return _from_operand("elu", grad_output, self_or_result, alpha, scale, input_scale)
    g, y = upcast_half(grad_output), upcast_half(self_or_result)
    return where(y <= 0, scale_by(g, input_scale) * (y + alpha * scale), scale_by(g, scale)).astype(grad_output.dtype)


@lowering("_prelu_kernel_backward")
def prelu_backward(grad_output: Sym, self: Sym, weight: Sym) -> list[Sym]:
    """Autograd then sums the weight's gradient to its shape."""
    positive = self > 0
    return [where(positive, grad_output, grad_output * weight), where(positive, 0.0, grad_output * self)]
