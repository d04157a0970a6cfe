"""Ops that make tensors from numbers and shapes."""

from __future__ import annotations

import math

from ircli.formats.paddle.folding import Constant, as_dtype, tensor_of, within_limits
from ircli.formats.paddle.registry import DType, Ints, lowers, require
from ircli.formats.paddle.rules.elementwise import add_term
from ircli.ir import Builder, Number, Operand, Sym
from ircli.ir.rewriting.folding import Numbers
from ircli.ops import elementwise as ew
from ircli.ops.creation import arange, full
from ircli.ops.lib import creation as lib
from ircli.ops.lib.elementwise import scale_by


def _convert_number(value: Number, dtype: str) -> Number:
    """The number in `dtype`. Paddle passes it as a float, which rounds the limits of i32 and i64 outwards."""
    return (within_limits if dtype in ("i32", "i64") else as_dtype)(value, dtype)


def _fill_shape(builder: Builder, shape: Ints, value: Operand, dtype: str) -> Sym:
    if isinstance(value, Sym):
        return value.astype(dtype).broadcast_to(shape)
    return builder.call(full, shape=shape, value=_convert_number(value, dtype), dtype=dtype)


@lowers("full")
def _full(builder: Builder, *, shape: Ints, value: Number, dtype: DType) -> Sym:
    return _fill_shape(builder, shape, value, dtype or "f32")


@lowers("full_", writes={0: 0})
def _full_into(output: Sym, *, shape: Ints, value: Number, dtype: DType) -> Sym:
    return _fill_shape(output.builder, shape, value, dtype or output.dtype)


@lowers("full_with_tensor")
def _full_with_tensor(builder: Builder, value: Operand, shape: Ints, *, dtype: DType) -> Sym:
    return _fill_shape(builder, shape, value, dtype or "f32")


@lowers("full_like fill")
def _full_like(x: Sym, value: Operand, *, dtype: DType = None) -> Sym:
    return _fill_shape(x.builder, x.shape, value, dtype or x.dtype)


@lowers("full_batch_size_like")
def _full_batch_size_like(
    x: Sym, *, shape: Ints, dtype: DType, value: Number, input_dim_idx: int, output_dim_idx: int
) -> Sym:
    sizes = list(shape)
    sizes[output_dim_idx] = x.shape[input_dim_idx]
    return _fill_shape(x.builder, tuple(sizes), value, dtype or x.dtype)


@lowers("empty")
def _empty(builder: Builder, shape: Ints, *, dtype: DType) -> Sym:
    return _fill_shape(builder, shape, 0, dtype or "f32")


@lowers("empty_like")
def _empty_like(x: Sym, *, dtype: DType = None) -> Sym:
    return _fill_shape(x.builder, x.shape, 0, dtype or x.dtype)


@lowers("full_int_array")
def _full_int_array(builder: Builder, *, value: Ints, dtype: DType) -> Sym:
    return tensor_of(builder, value, (len(value),), dtype or "i64")


@lowers("assign_value")
def _assign_value(builder: Builder, *, shape: Ints, dtype: DType, values: Numbers) -> Sym:
    return tensor_of(builder, (_convert_number(value, dtype or "f32") for value in values), shape, dtype or "f32")


@lowers("assign_value_", writes={0: 0})
def _assign_value_into(output: Sym, *, shape: Ints, dtype: DType, values: Numbers) -> Sym:
    return _assign_value(output.builder, shape=shape, dtype=dtype, values=values)


@lowers("shape")
def _shape(x: Sym) -> Sym:
    return tensor_of(x.builder, x.shape, (x.ndim,), "i32")


@lowers("shape64")
def _shape64(x: Sym) -> Sym:
    return tensor_of(x.builder, x.shape, (x.ndim,), "i64")


@lowers("numel")
def _numel(x: Sym) -> Sym:
    return tensor_of(x.builder, [x.type.size], (), "i64")


@lowers("shape_broadcast")
def _shape_broadcast(x: Sym, y: Sym) -> Sym:
    require(isinstance(x, Constant) and isinstance(y, Constant), "shapes that are only known at run time")
    shape = ew.broadcast(*(tuple(map(int, z.numbers)) for z in (x, y) if isinstance(z, Constant)))
    return tensor_of(x.builder, shape, (len(shape),), x.dtype)


@lowers("arange")
def _arange(builder: Builder, start: Number, end: Number, step: Number, *, dtype: DType) -> Sym:
    dtype = dtype or "i64"
    steps = builder.call(arange, size=max(math.ceil((end - start) / step), 0), dtype=dtype)
    return add_term(scale_by(steps, as_dtype(step, dtype)), as_dtype(start, dtype))


@lowers("linspace")
def _linspace(builder: Builder, start: float, stop: float, number: int, *, dtype: DType) -> Sym:
    dtype = dtype or "f32"
    return lib.linspace(builder, as_dtype(start, dtype), as_dtype(stop, dtype), number, dtype)


@lowers("eye")
def _eye(builder: Builder, rows: int, columns: int, *, dtype: DType) -> Sym:
    return lib.eye(builder, (rows, rows if columns < 0 else columns), dtype or "f32")


lowers("tril", "g")(lib.tril)
lowers("triu", "g")(lib.triu)


@lowers("one_hot")
def _one_hot(x: Sym, num_classes: int) -> Sym:
    return lib.one_hot(x, num_classes, "f32")


@lowers("sequence_mask")
def _sequence_mask(x: Sym, max_len: int, *, out_dtype: DType) -> Sym:
    require(max_len >= 0, "a length that is only known at run time")
    return (lib.iota(x.builder, (max_len,)) < x.reshape((*x.shape, 1))).astype(out_dtype or "i64")
