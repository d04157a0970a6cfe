"""Padding with a constant, or with the tensor's own elements."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Number, Sym
from ircli.ops.lib.shapes import concat_nonempty, slice_axis
from ircli.ops.shape import flip, pad, resize_dim
from ircli.support.limits import check_part_count

Widths = Sequence[tuple[int, int]]  # before and after each of the last axes

PAD_MODES = ("constant", "reflect", "replicate", "circular")


def _margins(x: Sym, axis: int, before: int, after: int, mode: str) -> tuple[Sym, Sym]:
    size = x.shape[axis]
    if mode == "circular":
        periods = concat_nonempty([x] * check_part_count(-(-max(before, after) // size)), axis)
        return slice_axis(periods, axis, periods.shape[axis] - before), slice_axis(periods, axis, stop=after)
    if mode == "reflect":
        first, last = slice_axis(x, axis, 1, before + 1), slice_axis(x, axis, size - after - 1, size - 1)
        return flip(first, axis=axis), flip(last, axis=axis)
    first, last = slice_axis(x, axis, stop=1), slice_axis(x, axis, size - 1)
    return first.broadcast_to(resize_dim(x.shape, axis, before)), last.broadcast_to(resize_dim(x.shape, axis, after))


def pad_or_crop(x: Sym, widths: Widths, mode: str = "constant", value: Number = 0) -> Sym:
    """A negative width crops, after the padding."""
    widths = [*[(0, 0)] * (x.ndim - len(widths)), *widths]
    added = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode != "constant":
        for axis, (before, after) in enumerate(added):
            if before or after:
                first, last = _margins(x, axis, before, after, mode)
                x = concat_nonempty([first, x, last], axis)
    elif any(map(any, added)):
        x = pad(x, widths=added, value=value)
    for axis, (before, after) in enumerate(widths):
        x = slice_axis(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x
