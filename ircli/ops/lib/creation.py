"""Tensors and masks that follow from their elements' positions."""

from __future__ import annotations

from ircli.ir import Builder, Number, Shape, Sym
from ircli.ops.creation import arange
from ircli.ops.elementwise import equal, where
from ircli.ops.shape import resize_dim


def iota(builder: Builder, shape: Shape, axis: int = 0) -> Sym:
    """Each element's index along `axis`, in a shape that broadcasts to `shape`."""
    return builder.call(arange, size=shape[axis]).reshape(resize_dim((1,) * len(shape), axis, shape[axis]))


def linspace(builder: Builder, start: Number, end: Number, count: int, dtype: str) -> Sym:
    """Each half counts from its own end, which decides where integers are truncated."""
    index, step = builder.call(arange, size=count, dtype="f64"), (end - start) / max(count - 1, 1)
    return where(index < max(count // 2, 1), index * step + start, end - (count - 1 - index) * step).astype(dtype)


def eye(builder: Builder, shape: Shape, dtype: str) -> Sym:
    return equal(iota(builder, shape, 0), iota(builder, shape, 1)).astype(dtype)


def one_hot(ids: Sym, classes: int, dtype: str) -> Sym:
    return equal(ids.reshape((*ids.shape, 1)), iota(ids.builder, (classes,))).astype(dtype)


def diagonal_numbers(x: Sym) -> Sym:
    """Column minus row, for the matrices in the last two dimensions."""
    return iota(x.builder, x.shape[-2:], 1) - iota(x.builder, x.shape[-2:], 0)


def tril(x: Sym, *, diagonal: int = 0) -> Sym:
    return where(diagonal_numbers(x) <= diagonal, x, False)


def triu(x: Sym, *, diagonal: int = 0) -> Sym:
    return where(diagonal_numbers(x) >= diagonal, x, False)
