"""Sorting, and the largest elements."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arranging import slice_checked
from ircli.formats.stablehlo.rules.bits import total_order
from ircli.formats.stablehlo.rules.formulas import formulas
from ircli.formats.stablehlo.syntax import Region
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym, dtypes
from ircli.ops import indexing
from ircli.ops.indexing import argsort, take_along_axis

# JAX makes all zeros and all NaNs alike before it compares in the total order. That is `argsort`'s order.
_CANONICAL = "select(NE({0},{0}),nan,select(EQ({0},0.0),0.0,{0}))"


def _keys(op: Use, comparator: Region, xs: Sequence[Sym]) -> list[tuple[Sym, bool]]:
    """What a comparator orders by, major first, each with whether it descends."""
    (rest,) = formulas(op, comparator)
    keys = []
    for index, x in enumerate(xs):
        for direction, total, key in product(("LT", "GT"), ("", "_TOTAL"), ("{0}", _CANONICAL)):
            sides = f"{total}({key.format(f'${2 * index}')},{key.format(f'${2 * index + 1}')})"
            before = direction + sides
            or_tied = f"or({before},and(EQ{sides},"
            if rest == before or rest.startswith(or_tied):
                by_bits = total and key != _CANONICAL and dtypes.is_float(x.dtype)
                keys.append((total_order(x) if by_bits else x, direction == "GT"))
                if rest == before:
                    return keys
                rest = rest.removeprefix(or_tied).removesuffix("))")
                break
    raise Unsupported("with a comparator that does not simply order by keys")


def _order(keys: Sequence[tuple[Sym, bool]], axis: int) -> Sym:
    """Sorting is stable, so the major key is sorted by last."""
    *majors, (minor, descending) = keys
    order = argsort(minor, axis=axis, descending=descending)
    for key, descending in reversed(majors):
        within = argsort(take_along_axis(key, order, axis=axis), axis=axis, descending=descending)
        order = take_along_axis(order, within, axis=axis)
    return order


def _take_in_order(op: Use, xs: Sequence[Sym], order: Sym, axis: int) -> list[Sym]:
    return [order.astype(x.dtype) if op.builder.is_iota(x, axis) else take_along_axis(x, order, axis=axis) for x in xs]


@lowering("stablehlo.sort")
def _(op: Use, *xs: Sym) -> list[Sym]:
    axis = range(xs[0].ndim)[op.attrs.get("dimension", -1)]
    return _take_in_order(op, xs, _order(_keys(op, op.regions[0], xs), axis), axis)


def top_k(x: Sym, k: int) -> list[Sym]:
    """Floats rank by their bits: 0 is above -0, and a negative NaN below everything."""
    by_bits = dtypes.is_float(x.dtype)
    keys, order = indexing.top_k.call([total_order(x) if by_bits else x], k=k)
    return [take_along_axis(x, order) if by_bits else keys, order.astype("i32")]


lowering("chlo.top_k")(lambda op, x: top_k(x, op.attr("k")))


@lowering("mhlo.topk", "@mhlo.topk")
def _(op: Use, x: Sym) -> list[Sym]:
    op = op.with_attrs(op.attrs.get("mhlo.attributes", {}))
    if not op.attrs.get("largest", True):
        raise Unsupported("of the smallest elements")
    return top_k(x, op.attr("k"))


@lowering("@ApproxTopK")
def _(op: Use, *operands: Sym) -> list[Sym]:
    """The exact answer meets any target for the recall."""
    xs, config = operands[: len(operands) // 2], op.attr("mhlo.backend_config")
    axis, comparator = config["reduction_dim"], op.converter.function(op.attr("called_computations")[0]).body
    return _take_in_order(op, xs, slice_checked(_order(_keys(op, comparator, xs), axis), axis, 0, op.shape[axis]), axis)
