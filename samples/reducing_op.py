"""A custom op with an attribute and a reduced dimension, and the PyTorch operator that becomes it.

ircli verify samples/reducing_op.ir --load samples/reducing_op.py --set train.loss=loss
"""

from __future__ import annotations

import numpy as np

from ircli.formats.pytorch import lowering
from ircli.ir import Factors, OpDef, Sym, TensorType
from ircli.ir.attrs import AXIS
from ircli.ir.factors import every_dim
from ircli.runtime import kernel

sumsq = OpDef("sumsq", "x", "The sum of the squares along `axis`.", {"axis": AXIS(-1)})


@sumsq.types
def _(x: TensorType, axis: int) -> TensorType:
    return TensorType(x.shape[:axis] + x.shape[axis + 1 :], x.dtype)


@sumsq.factors
def _(y: TensorType, x: TensorType, axis: int) -> Factors:
    """The result lacks the label of `axis`, so sharding that dimension gives a partial sum."""
    labels = every_dim(x.ndim)
    return Factors([labels], [labels[:axis] + labels[axis + 1 :]], reduction="sum")


@sumsq.gradient
def _(g: Sym, y: Sym, x: Sym, axis: int) -> Sym:
    return 2.0 * x * g.reshape((*x.shape[:axis], 1, *x.shape[axis + 1 :]))


@kernel(sumsq)
def _(x: np.ndarray, axis: int) -> np.ndarray:
    return np.sum(x * x, axis)


@lowering("mylib::sumsq")
def _(x: Sym, dim: int = -1) -> Sym:
    return sumsq(x, axis=dim)
