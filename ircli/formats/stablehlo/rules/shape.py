"""Constants, and ops that rearrange elements."""

from __future__ import annotations

from ircli.formats.stablehlo.lazy import Repeated
from ircli.formats.stablehlo.numbers import decode_elements
from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arranging import arrange_dims, pad_edges, slice_checked
from ircli.formats.stablehlo.rules.windows import crop_folded
from ircli.formats.stablehlo.syntax import Dense
from ircli.ir import IllFormed, Shape, Sym
from ircli.ops.creation import arange
from ircli.ops.elementwise import clip, logical_and, where
from ircli.ops.indexing import spread_window, take_along_axis, update_slice
from ircli.ops.lib.shapes import concat_nonempty
from ircli.ops.shape import flip, resize_dim


@lowering("stablehlo.constant", "chlo.constant", "sdy.constant", elementwise=True)
def _(op: Use) -> Sym:
    dense = op.attr("value")
    if not isinstance(dense, Dense) or dense.type != op.written.result_types[0]:
        raise IllFormed(f"the value must be dense<...> : {op.written.result_types[0]}")
    return op.builder.table(decode_elements(dense), op.shape, op.dtype)


def broadcast_in_dim(op: Use, x: Sym, shape: Shape) -> Sym:
    if x.ndim:
        x = arrange_dims(x, op.dims("broadcast_dimensions", len(shape)), range(len(shape)))
    return x.broadcast_to(shape)


lowering("stablehlo.iota")(lambda op: op.builder.iota(op.shape, op.attr("iota_dimension"), op.dtype))
lowering("stablehlo.broadcast")(lambda op, x: x.broadcast_to(op.ints("broadcast_sizes") + x.shape))
lowering("stablehlo.concatenate")(lambda op, *xs: concat_nonempty(xs, op.attr("dimension")))
lowering("stablehlo.reshape")(lambda op, x: x.reshape(op.shape))
lowering("stablehlo.transpose")(lambda op, x: x.transpose(op.dims("permutation", x.ndim)))


@lowering("stablehlo.broadcast_in_dim", elementwise=True)
def _(op: Use, x: Sym) -> Sym:
    return broadcast_in_dim(op, x, op.shape) if op.shape else x


@lowering("stablehlo.reverse")
def _(op: Use, x: Sym) -> Sym:
    axes = [axis for axis in op.dims("dimensions", x.ndim) if x.shape[axis] > 1]
    return flip(x, axis=axes) if axes else x


@lowering("stablehlo.slice")
def static_slice(op: Use, x: Sym) -> Sym:
    ranges = zip(range(x.ndim), op.ints("start_indices"), op.ints("limit_indices"), op.ints("strides"), strict=True)
    for axis, start, stop, step in ranges:
        crops = step == 1 and stop - start < x.shape[axis] and not isinstance(x, Repeated)
        x = (crop_folded(op, x, axis, start, stop) if crops else None) or slice_checked(x, axis, start, stop, step)
    return x


@lowering("stablehlo.pad")
def static_pad(op: Use, x: Sym, value: Sym) -> Sym:
    return pad_edges(x, value, op.ints("edge_padding_low"), op.ints("edge_padding_high"), op.ints("interior_padding"))


def as_index(x: Sym) -> Sym:
    """In a dtype that is signed, and wide enough for any dimension."""
    return x.astype("i64" if x.dtype in ("i64", "u32") else "i32")


def _windows(x: Sym, starts: tuple[Sym, ...], sizes: Shape) -> list[tuple[int, Sym, int]]:
    """The axis, start and size wherever a window is smaller than x. It is moved until it lies within x."""
    if any(size > length for size, length in zip(sizes, x.shape, strict=True)):
        raise IllFormed(f"a window of {list(sizes)} does not fit into {list(x.shape)}")
    return [
        (axis, clip(as_index(start), 0, x.shape[axis] - size), size)
        for axis, (start, size) in enumerate(zip(starts, sizes, strict=True))
        if size != x.shape[axis]
    ]


@lowering("stablehlo.dynamic_slice")
def dynamic_slice(op: Use, x: Sym, *starts: Sym) -> Sym:
    for axis, start, size in _windows(x, starts, op.ints("slice_sizes")):
        if start.number is not None:
            x = slice_checked(x, axis, int(start.number), int(start.number) + size)
        else:
            ids = start if size == 1 else start + op.builder.call(arange, size=size, dtype=start.dtype)
            x = take_along_axis(x, ids.reshape(resize_dim((1,) * x.ndim, axis, size)), axis=axis)
    return x


@lowering("stablehlo.dynamic_update_slice")
def _(op: Use, x: Sym, update: Sym, *starts: Sym) -> Sym:
    """A window that is short in several dimensions is chosen by a mask, which needs no slice of x."""
    if not update.type.size:
        return x
    windows = _windows(x, starts, update.shape)
    if len(windows) == 1:
        ((axis, start, _),) = windows
        if start.number is not None:
            return update_slice(x, update, axis=axis, start=int(start.number))
        return update_slice(x, update, starts[axis], axis=axis, clamp=True)
    inside = op.builder.fill(True, (), "bool")
    for axis, start, _ in windows:
        covered, update = spread_window(update, axis, start, x.shape[axis])
        inside = logical_and(inside, covered)
    return where(inside, update, x)
