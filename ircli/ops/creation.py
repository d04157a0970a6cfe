"""Ops that make a tensor from their attributes alone."""

from __future__ import annotations

from math import prod
from typing import Any

from ircli.ir import Factors, IllFormed, OpDef, Shape, Site, TensorType
from ircli.ir.attrs import COUNT, DTYPE, INT, NUMBER, NUMBERS, SIZES
from ircli.ir.boxes import extent
from ircli.ir.factors import every_dim


def local_shape(site: Site, **attrs: Any) -> dict[str, Any]:
    """The local rule of an op whose `shape` attribute is its result's."""
    return {"shape": extent(site.results[0])}


full = OpDef("full", "", "A tensor filled with one value.", {"shape": SIZES, "value": NUMBER, "dtype": DTYPE("f32")})
full.types(lambda shape, value, dtype: TensorType(shape, dtype))
full.factors(lambda y, **attrs: Factors([], [every_dim(y.ndim)]))
full.local(local_shape)
full.fold(lambda y, value, **attrs: [value])

arange = OpDef(
    "arange",
    "",
    "The `size` integers from `offset` on.",
    {"size": COUNT, "offset": INT(0), "dtype": DTYPE("i64")},
)
arange.types(lambda size, offset, dtype: TensorType((size,), dtype))
arange.factors(lambda y, **attrs: Factors([], ["i"]))


@arange.local
def _(site: Site, offset: int, **attrs: Any) -> dict[str, Any]:
    ((start, stop),) = site.results[0]
    return {"size": stop - start, "offset": offset + start}


constant = OpDef(
    "constant",
    "",
    "A tensor of the given values, in row-major order.",
    {"values": NUMBERS, "shape": SIZES, "dtype": DTYPE("f32")},
)
constant.fold(lambda y, values, **attrs: values)


@constant.types
def _(values: tuple[float, ...], shape: Shape, dtype: str) -> TensorType:
    if len(values) != prod(shape):
        raise IllFormed(f"shape {list(shape)} takes {prod(shape)} values, not {len(values)}")
    return TensorType(shape, dtype)
