"""Ops on sliding windows: running sums, pooling, and the gradient of max pooling."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arranging import arrange_dims, pad_edges
from ircli.formats.stablehlo.rules.formulas import formulas
from ircli.formats.stablehlo.rules.reduction import reduce_axes, reduction_of
from ircli.formats.stablehlo.syntax import Region
from ircli.formats.unsupported import Unsupported
from ircli.ir import Number, OpDef, Shape, Sym, dtypes
from ircli.ops.convolution import add_windows, fold, fold_padded, per_dim, take_windows, unfold
from ircli.ops.creation import arange
from ircli.ops.elementwise import equal, logical_and, maximum, not_equal, where
from ircli.ops.indexing import sum_along_axis
from ircli.ops.reduction import cumsum, max_, min_
from ircli.ops.shape import Pairs, flip, pad, padding, resize_dim, transpose


class _Windows:
    """`unfold` can shard two leading dimensions. The first and the last that no window spans take those places."""

    def __init__(self, op: Use, ndim: int) -> None:
        ones = (1,) * ndim
        self.size, self.stride = op.ints("window_dimensions"), op.ints("window_strides", ones)
        self.dilation, self.spread = op.ints("window_dilations", ones), op.ints("base_dilations", ones)
        widths = op.ints("padding", (0, 0) * ndim)
        self.low, self.high = widths[::2], widths[1::2]
        self.builder, self.dims = op.builder, range(ndim)
        steps = zip(self.dims, self.size, self.stride, self.spread, self.low, self.high, strict=True)
        self.moving = [dim for dim, *step in steps if step != [1, 1, 1, 0, 0]]
        still = [dim for dim in self.dims if dim not in self.moving]
        leading: list[Hashable] = [*still[:1], *still[1:][-1:], "batch", "channels"][:2]
        self.space = [dim for dim in self.dims if dim not in leading]
        self.order = [*leading, *self.space] if self.space else [*leading, "space"]
        only_pads = min(widths, default=0) >= 0 and self.spread == ones
        self.padding = tuple((self.low[dim], self.high[dim]) for dim in self.space if only_pads)

    def in_space(self, values: Shape) -> Shape:
        return tuple(values[dim] for dim in self.space) or (1,)

    def of(self, x: Sym, filler: Sym | float) -> Sym:
        """[*order, *size]"""
        size, stride, dilation = map(self.in_space, (self.size, self.stride, self.dilation))
        number = filler.number if isinstance(filler, Sym) else filler
        if self.padding and number is not None:
            x, widths = self._without_padding(x, number)
            x = arrange_dims(x, self.dims, self.order)
            return take_windows(x, widths, number, size=size, stride=stride, dilation=dilation)
        x = pad_edges(x, filler, self.low, self.high, tuple(step - 1 for step in self.spread))
        return unfold(arrange_dims(x, self.dims, self.order), size=size, stride=stride, dilation=dilation)

    def _without_padding(self, x: Sym, value: Number) -> tuple[Sym, Pairs]:
        """JAX pads before the windows of a pooling's gradient. As the windows' own, that padding moves no shards."""
        made, widths = self.builder.find_producer(x.value, pad), dict(zip(self.space, self.padding))
        if made is None or made.attrs["value"] != value:
            return x, self.padding
        x = self.builder.sym(made.operands[0])
        for dim, (before, after, between) in enumerate(padding(x.ndim, made.attrs["widths"], made.attrs["interior"])):
            low, high = before, after
            if dim in widths and x.shape[dim] and before + after >= between:  # whole steps stay, which can be sharded
                low, high = max(between - after, 0), min(between, after)
                widths[dim] = widths[dim][0] + before - low, widths[dim][1] + after - high
            x = pad_edges(x, value, *(resize_dim((0,) * x.ndim, dim, each) for each in (low, high, between)))
        return x, tuple(widths.values())

    def running_sum(self, x: Sym) -> Sym | None:
        """If each window reaches from one end of a dimension to its own position."""
        if len(self.moving) != 1:
            return None
        (axis,) = self.moving
        if (self.size[axis], self.stride[axis], self.dilation[axis], self.spread[axis]) != (x.shape[axis], 1, 1, 1):
            return None
        widths, rest = (self.low[axis], self.high[axis]), x.shape[axis] - 1
        if widths == (0, rest):
            return flip(cumsum(flip(x, axis=axis), axis=axis), axis=axis)
        return cumsum(x, axis=axis) if widths == (rest, 0) else None


def reduce_window(op: Use, reducer: Region, operands: tuple[Sym, ...]) -> list[Sym]:
    xs, inits = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    windows = _Windows(op, xs[0].ndim)
    name = reduction_of(op, reducer, xs[0].dtype)
    if name == "sum" and inits[0].number == 0 and (sums := windows.running_sum(xs[0])) is not None:
        return [sums]
    # XLA takes the initial value in once, and passes over the padding.
    unfolded = [windows.of(x, {"sum": 0, "prod": 1}.get(name or "", init)) for x, init in zip(xs, inits)]
    ys = reduce_axes(op, reducer, unfolded, inits, tuple(range(len(windows.order), unfolded[0].ndim)))
    return [arrange_dims(y, windows.order, windows.dims) for y in ys]


lowering("stablehlo.reduce_window")(lambda op, *operands: reduce_window(op, op.regions[0], operands))


def crop_folded(op: Use, x: Sym, axis: int, start: int, stop: int) -> Sym | None:
    """JAX slices the padding off max pooling's gradient. As the fold's own, that padding moves no shards."""
    turned = op.builder.find_producer(x.value, transpose)
    order, inner = (turned.attrs["axes"], turned.operands[0]) if turned else (range(x.ndim), x.value)
    made = op.builder.find_producer(inner, fold) or op.builder.find_producer(inner, fold_padded)
    if made is None or (dim := order[axis] - 2) < 0 or not 0 <= start < stop <= x.shape[axis]:
        return None
    widths = list(per_dim(made.attrs.get("padding", ((0, 0),)), x.ndim - 2))
    widths[dim] = widths[dim][0] + start, widths[dim][1] + x.shape[axis] - stop
    attrs = {**made.attrs, "padding": widths, "space": resize_dim(made.attrs["space"], dim, stop - start)}
    return fold_padded(op.builder.sym(made.operands[0]), **attrs).transpose(order)


_SELECTORS = {"GE($0,$1)": (max_, 0), "LE($0,$1)": (min_, 1)}


def _select_tap(taps: Sym, inside: Sym, extreme: OpDef, filler: Number) -> Sym:
    """The first extreme along the last dimension, among the taps that are `inside` the operand.

    XLA walks along a window, and moves on whenever the comparison fails. So it forgets all that precedes a NaN.
    """
    positions = taps.builder.call(arange, size=taps.shape[-1], dtype="i32")
    last_nan = max_(where(not_equal(taps, taps), positions, -1), axis=-1, keepdims=True)
    later = logical_and(inside, positions > last_nan)
    best = logical_and(later, equal(taps, extreme(where(later, taps, filler), axis=-1, keepdims=True)))
    first = min_(where(best, positions, taps.shape[-1]), axis=-1, keepdims=True)
    return where(first < taps.shape[-1], first, maximum(last_nan, 0))


@lowering("stablehlo.select_and_scatter")
def _(op: Use, x: Sym, source: Sym, init: Sym) -> Sym:
    select, scatter = op.regions
    (selector,) = formulas(op, select)
    if selector not in _SELECTORS or reduction_of(op, scatter, source.dtype) != "sum":
        raise Unsupported("other than adding at each window's first maximum or minimum")
    if not source.type.size:
        return init.broadcast_to(x.shape)
    extreme, end = _SELECTORS[selector]
    windows = _Windows(op, x.ndim)
    unfolded = windows.of(x, dtypes.limits(x.dtype)[end])
    positions, taps = unfolded.shape[: len(windows.order)], prod(windows.size)
    flat = unfolded.reshape((*positions, taps))
    inside = op.builder.fill(True, (), "bool")
    if any(windows.low + windows.high):
        inside = windows.of(inside.broadcast_to(x.shape), False).reshape(flat.shape)
    source = arrange_dims(source, windows.dims, [*windows.order, "tap"])
    placed = sum_along_axis(source, _select_tap(flat, inside, extreme, dtypes.limits(x.dtype)[end]), size=taps).reshape(
        unfolded.shape
    )
    if windows.padding:
        y = add_windows(
            placed, windows.padding, space=windows.in_space(x.shape), stride=windows.in_space(windows.stride)
        )
        return init + arrange_dims(y, windows.order, windows.dims)
    space = windows.in_space(tuple(map(sum, zip(x.shape, windows.low, windows.high))))
    y = arrange_dims(fold(placed, space=space, stride=windows.in_space(windows.stride)), windows.order, windows.dims)
    return init + pad_edges(y, 0, *(tuple(-width for width in side) for side in (windows.low, windows.high)))
