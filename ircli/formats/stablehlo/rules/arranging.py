"""What several lowerings do to shapes: ordering dimensions by name, slicing and padding."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ircli.ir import IllFormed, Shape, Sym
from ircli.ops.elementwise import where
from ircli.ops.lib.shapes import slice_axis
from ircli.ops.shape import pad

Labels = Sequence[Hashable]


def arrange_dims(x: Sym, labels: Labels, wanted: Labels) -> Sym:
    """x, whose dimensions have `labels`, with the `wanted` ones. Those that come or go have size 1."""
    sizes = dict(zip(labels, x.shape, strict=True))
    kept = [label for label in labels if label in wanted]
    x = x.reshape(sizes[label] for label in kept).transpose(kept.index(label) for label in wanted if label in kept)
    return x.reshape(sizes.get(label, 1) for label in wanted)


def slice_checked(x: Sym, axis: int, start: int, stop: int, step: int = 1) -> Sym:
    if not 0 <= start <= stop <= x.shape[axis] or step < 1:
        raise IllFormed(f"{start}:{stop}:{step} is no slice of a dimension of {x.shape[axis]}")
    return slice_axis(x, axis, start, stop, step)


def pad_edges(x: Sym, value: Sym | float, low: Shape, high: Shape, interior: Shape | None = None) -> Sym:
    """As StableHLO pads: a negative width crops, and `value` may be computed."""
    widths = [(max(before, 0), max(after, 0)) for before, after in zip(low, high, strict=True)]
    between = interior if interior and any(interior) else None
    if between or any(map(any, widths)):
        number = value.number if isinstance(value, Sym) else value
        if number is None:
            inside = pad(x.full_like(1).astype("bool"), widths=widths, interior=between, value=False)
            x = where(inside, pad(x, widths=widths, interior=between), value)
        else:
            x = pad(x, widths=widths, interior=between, value=number)
    for axis, (before, after) in enumerate(zip(low, high)):
        x = slice_checked(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    return x
