"""New tensors, copies and conversions. A `dtype` left out is whichever PyTorch then chose."""

from __future__ import annotations

from ircli.formats.pytorch.aten.parts import fill_tensor, scale_in_dtype
from ircli.formats.pytorch.aten.promotion import convert_number
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.rules.views import moves_nothing
from ircli.ir import Number, Operand, Sym, dtypes
from ircli.ops import creation
from ircli.ops.lib import creation as lib
from ircli.ops.lib.shapes import Ints


@lowering("full")
def full(size: Ints, fill_value: Number, dtype: str | None = None, *, call: Call) -> Sym:
    return fill_tensor(call.builder, size, fill_value, dtype or call.dtype)


def _register_filled(name: str, value: Number) -> None:
    lowering(name)(lambda size, dtype=None, *, call: full(size, value, dtype, call=call))
    lowering(f"new_{name}")(lambda x, size, dtype=None, *, call: full(size, value, dtype, call=call))
    lowering(f"{name}_like")(lambda x, dtype=None, *, call: full(x.shape, value, dtype, call=call))


_register_filled("zeros", 0)
_register_filled("ones", 1)
_register_filled("empty", 0)  # any contents would do
lowering("empty_strided")(lambda size, stride, dtype=None, *, call: full(size, 0, dtype, call=call))
lowering("_efficientzerotensor")(lambda size, dtype=None, *, call: full(size, 0, dtype, call=call))
lowering("empty_permuted")(lambda size, physical_layout, dtype=None, *, call: full(size, 0, dtype, call=call))
lowering("new_full")(lambda x, size, fill_value, dtype=None, *, call: full(size, fill_value, dtype, call=call))
lowering("full_like")(lambda x, fill_value, dtype=None, *, call: full(x.shape, fill_value, dtype, call=call))
lowering("scalar_tensor")(lambda s, dtype=None, *, call: full((), s, dtype, call=call))
lowering("zero")(lambda x: fill_tensor(x.builder, x.shape, 0, x.dtype))


@lowering("fill")
def fill(x: Sym, value: Operand) -> Sym:
    return copy(x, value) if isinstance(value, Sym) else fill_tensor(x.builder, x.shape, value, x.dtype)


@lowering("arange")
def arange(end: Number, start: Number = 0, step: Number = 1, dtype: str | None = None, *, call: Call) -> Sym:
    size, dtype = max(-int((start - end) // step), 0), dtype or call.dtype
    if isinstance(start, float) or isinstance(step, float) or isinstance(end, float):
        size = call.result.type.size  # whether `end` is reached hangs on PyTorch's rounding
    if dtypes.is_integer(dtype):
        start, step = int(start), int(step)
    if step == 1 and start == int(start):
        return call.builder.call(creation.arange, size=size, offset=int(start), dtype=dtype)
    exact = "f64" if isinstance(start + step, float) else "i64"
    return (scale_in_dtype(call.builder.call(creation.arange, size=size, dtype=exact), step) + start).astype(dtype)


@lowering("linspace.default")
def linspace(start: Number, end: Number, steps: int, dtype: str | None = None, *, call: Call) -> Sym:
    dtype = dtype or call.dtype
    return lib.linspace(call.builder, convert_number(start, dtype), convert_number(end, dtype), steps, dtype)


@lowering("eye")
def eye(n: int, m: int | None = None, dtype: str | None = None, *, call: Call) -> Sym:
    return lib.eye(call.builder, (n, n if m is None else m), dtype or call.dtype)


lowering("tril")(lib.tril)
lowering("triu")(lib.triu)
lowering("one_hot")(lambda x, num_classes=-1: lib.one_hot(x, num_classes, "i64"))


@lowering("copy")
def copy(x: Sym, src: Sym) -> Sym:
    return src.astype(x.dtype).broadcast_to(x.shape)


def _converts_nothing(call: Call) -> bool:
    return not call.arguments.get("copy") and moves_nothing(call)


@lowering("to", "type_as", view=_converts_nothing)
def to(x: Sym, dtype: str | None = None, other: Sym | None = None, copy: bool = False) -> Sym:
    return x.astype(dtype or (other or x).dtype)


lowering("_to_copy")(lambda x, dtype=None: to(x, dtype))
lowering("clone", "lift_fresh_copy", "alias_copy")(lambda x: x)
