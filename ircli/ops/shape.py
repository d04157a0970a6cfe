"""Ops that rearrange elements without computing."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from math import gcd, prod
from typing import Any

from ircli.ir import Factors, IllFormed, Number, OpDef, Seam, Shape, Site, Strip, Sym, TensorType, dtypes, lookup
from ircli.ir.attrs import AXES, AXIS, INT, INTS, NUMBER, ORDERED_AXES, PAIRS, SIZES, Attr
from ircli.ir.factors import Dim, Label, broadcast_dims, every_dim
from ircli.ir.rewriting.folding import Elements
from ircli.ops.creation import arange, full, local_shape
from ircli.ops.elementwise import broadcast
from ircli.support.limits import check_part_count

Pairs = tuple[tuple[int, int], ...]


def resize_dim(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def unsharded_factors(x: TensorType, axes: Sequence[int], linear: bool = True, seam: Seam | None = None) -> Factors:
    """The factors of an op on one tensor that mixes positions along `axes`."""
    dims = every_dim(x.ndim, but=axes)
    return Factors([dims], [dims], [[0]] if linear else (), seam=seam)


reshape = OpDef(
    "reshape", "x", "The same elements in another shape. One size may be -1.", {"shape": INTS}, is_view=True
)
reshape.gradient(lambda g, y, x, shape: g.reshape(x.shape))
reshape.local(local_shape)
reshape.fold(lambda y, x, shape: x.numbers)


@reshape.types
def _(x: TensorType, shape: Shape) -> TensorType:
    known = prod(size for size in shape if size != -1)
    if shape.count(-1) == 1 and known:
        shape = tuple(x.size // known if size == -1 else size for size in shape)
    if prod(shape) != x.size or min(shape, default=0) < 0:
        raise IllFormed(f"{x.size} elements do not fill the shape {list(shape)}")
    return x.reshaped(shape)


@reshape.factors
def _(y: TensorType, x: TensorType, shape: Shape) -> Factors:
    """Walks both shapes from the major end, and peels off what they have in common."""
    shapes = (x.shape, y.shape)
    dims: tuple[list[list[Label]], ...] = tuple([[] for _ in shape] for shape in shapes)
    left = [[[dim, size] for dim, size in enumerate(shape) if size > 1][::-1] for shape in shapes]
    sizes: dict[Label, int] = {}
    unsharded = []
    done = [1, 1]

    def peel(sides: Sequence[int], size: int) -> int:
        sizes[label := len(sizes)] = size
        for side in sides:
            dims[side][left[side][-1][0]].append(label)
            done[side] *= size
            left[side][-1][1] //= size
            if left[side][-1][1] == 1:
                left[side].pop()
        return label

    while x.size and (left[0] or left[1]):
        common = gcd(left[0][-1][1], left[1][-1][1]) if done[0] == done[1] else 1
        if common > 1:
            peel((0, 1), common)
        else:  # nothing corresponds until both sides have passed equally many elements again
            behind = 1 if done[1] < done[0] else 0
            unsharded.append(peel((behind,), left[behind][-1][1]))
    ins, outs = ([tuple(dim) for dim in side] for side in dims)
    return Factors([ins], [outs], [[0]], sizes=sizes, whole=unsharded)


transpose = OpDef(
    "transpose",
    "x",
    "The dimensions in the order of `axes`; reversed if absent.",
    {"axes": ORDERED_AXES(None)},
    is_view=True,
)


def _order(axes: Shape | None, ndim: int) -> Shape:
    if axes is not None and len(axes) != ndim:
        raise IllFormed(f"axes {list(axes)} must name each of the {ndim} dimensions")
    return tuple(reversed(range(ndim))) if axes is None else axes


transpose.types(lambda x, axes: x.reshaped(x.shape[dim] for dim in _order(axes, x.ndim)))
transpose.factors(lambda y, x, axes: Factors([every_dim(x.ndim)], [_order(axes, x.ndim)], [[0]]))
transpose.gradient(lambda g, y, x, axes: g.transpose(map(_order(axes, x.ndim).index, range(x.ndim))))

broadcast_to = OpDef("broadcast_to", "x", "x repeated to fill `shape`.", {"shape": SIZES}, is_view=True)
broadcast_to.factors(lambda y, x, shape: Factors([broadcast_dims(x.shape, shape)], [every_dim(y.ndim)], [[0]]))
broadcast_to.gradient(lambda g, y, x, shape: g)
broadcast_to.local(local_shape)
broadcast_to.fold(lambda y, x, shape: x.numbers if x.type.size in (1, y.size) else None)


@broadcast_to.types
def _(x: TensorType, shape: Shape) -> TensorType:
    if broadcast(x.shape, shape) != shape:
        raise IllFormed(f"shape {list(x.shape)} does not broadcast to {list(shape)}")
    return x.reshaped(shape)


concat = OpDef("concat", "xs...", "The operands joined along `axis`.", {"axis": AXIS(0)}, rearranges=True)


@concat.types
def _(*xs: TensorType, axis: int) -> TensorType:
    if len({(x.ndim, resize_dim(x.shape, axis, 0)) for x in xs}) > 1:
        raise IllFormed(f"the shapes must agree except along axis {axis}")
    size = sum(x.shape[axis] for x in xs)
    return TensorType(resize_dim(xs[0].shape, axis, size), dtypes.promote(*(x.dtype for x in xs)))


@concat.factors
def _(y: TensorType, *xs: TensorType, axis: int) -> Factors:
    dims = every_dim(y.ndim, but=[axis])
    seam = Seam(axis, (tuple(Strip(index, 0, x.shape[axis]) for index, x in enumerate(xs)),))
    return Factors(
        [dims] * len(xs), [dims], [range(len(xs))], seam=seam if all(x.dtype == y.dtype for x in xs) else None
    )


@concat.fold
def _(y: TensorType, *xs: Elements, axis: int) -> list[Number] | None:
    if prod(y.shape[:axis]) != 1 or any(x.type.dtype != y.dtype for x in xs):
        return None
    return [number for x in xs for number in x.numbers]


@concat.gradient
def _(g: Sym, y: Sym, *xs: Sym, axis: int) -> list[Sym]:
    return split_sizes(g, [x.shape[axis] for x in xs], axis)


def _sections(value: Any, ndim: int) -> int | Shape:
    return tuple(INTS.convert(value, ndim)) if isinstance(value, tuple) else int(INT.convert(value, ndim))


split = OpDef(
    "split",
    "x",
    "x split along `axis` into `sections` equal parts or, given a list, before each of those indices.",
    {"sections": Attr("a number of parts or a list of indices", _sections), "axis": AXIS(0)},
    variadic_results=True,
    is_view=True,
)
split.gradient(lambda gs, ys, x, sections, axis: concat(*gs, axis=axis))


def split_bounds(size: int, sections: int | Shape) -> list[tuple[int, int]]:
    if isinstance(sections, int):
        if not 0 < sections <= max(size, 1) or size % sections:
            hint = "give `sections` as a list of the indices to split at"
            raise IllFormed(f"{size} elements do not make {sections} equal parts", hint=hint)
        bounds = [size // sections * part for part in range(1, check_part_count(sections))]
    else:
        bounds = [min(index, size) if index >= 0 else max(index + size, 0) for index in sections]
        if bounds != sorted(bounds):
            raise IllFormed(f"the indices {list(sections)} must ascend", hint="they are places to split at, not sizes")
    return list(zip([0, *bounds], [*bounds, size]))


def split_sizes(x: Sym, sizes: Sequence[int], axis: int) -> list[Sym]:
    equal = len(set(sizes)) == 1 and sizes[0] > 0
    return split.call([x], sections=len(sizes) if equal else list(accumulate(sizes))[:-1], axis=axis)


@split.types
def _(x: TensorType, sections: int | Shape, axis: int) -> list[TensorType]:
    return [x.reshaped(resize_dim(x.shape, axis, b - a)) for a, b in split_bounds(x.shape[axis], sections)]


@split.factors
def _(ys: list[TensorType], x: TensorType, sections: int | Shape, axis: int) -> Factors:
    dims = every_dim(x.ndim, but=[axis])
    seam = Seam(axis, tuple((Strip(0, *span),) for span in split_bounds(x.shape[axis], sections)))
    return Factors([dims], [dims] * len(ys), [[0]], seam=seam)


slice_ = OpDef(
    "slice",
    "x",
    "x[start:stop:step] along `axis`, as Python slices.",
    {"axis": AXIS(0), "start": INT(None), "stop": INT(None), "step": INT(1)},
    selects=True,
    is_view=True,
)
slice_.fold(lambda y, x, axis, start, stop, step: x.numbers[start:stop:step] if y.ndim == 1 else None)


def _slice_range(size: int, start: int | None, stop: int | None, step: int) -> range:
    if step == 0:
        raise IllFormed("step must not be 0")
    return range(size)[start:stop:step]


@slice_.types
def _(x: TensorType, axis: int, **bounds: Any) -> TensorType:
    return x.reshaped(resize_dim(x.shape, axis, len(_slice_range(x.shape[axis], **bounds))))


def _strided_factors(narrow: TensorType, axis: int, step: int, widens: bool, linear: bool = True) -> Factors:
    """Each element of the `narrow` tensor stands for `step` of the other one, so whole steps may be sharded."""
    dims = every_dim(narrow.ndim)
    wide: list[Dim] = [*dims[:axis], (axis, "step"), *dims[axis + 1 :]]
    ins, outs = (dims, wide) if widens else (wide, dims)
    return Factors([ins], [outs], [[0]] if linear else (), sizes={"step": step}, whole=["step"])


@slice_.local
def _(site: Site, axis: int, step: int, **bounds: Any) -> dict[str, Any]:
    size = site.shapes[0][axis]
    if step == 1 or site.operands[0][axis] == (0, size):
        return {}
    return {"start": _slice_range(size, step=step, **bounds).start, "stop": None}


@slice_.factors
def _(y: TensorType, x: TensorType, axis: int, step: int, **bounds: Any) -> Factors:
    if step > 1 and 0 < y.shape[axis] * step == x.shape[axis]:
        return _strided_factors(y, axis, step, widens=False)
    if step != 1 or y.shape == x.shape:
        return unsharded_factors(x, [] if step == 1 else [axis])
    start = _slice_range(x.shape[axis], step=step, **bounds).start
    return unsharded_factors(x, [axis], seam=Seam(axis, ((Strip(0, start, start + y.shape[axis]),),)))


@slice_.decomposition
def _(x: Sym, axis: int, **bounds: Any) -> Sym:
    taken = _slice_range(x.shape[axis], **bounds)
    ids = x.builder.call(arange, size=len(taken)) * taken.step + taken.start
    return lookup("take_along_axis")(x, ids.reshape(resize_dim((1,) * x.ndim, axis, len(taken))), axis=axis)


@slice_.gradient
def _(g: Sym, y: Sym, x: Sym, axis: int, **bounds: Any) -> Sym | None:
    taken = _slice_range(x.shape[axis], **bounds)
    if not taken:
        return None
    if taken.step < 0:
        g, taken = flip(g, axis=axis), taken[::-1]
    widths = [(taken[0], x.shape[axis] - taken[-1] - 1) if dim == axis else (0, 0) for dim in range(x.ndim)]
    interior = resize_dim((0,) * x.ndim, axis, taken.step - 1) if taken.step > 1 else None
    return pad(g, widths=widths, interior=interior)


pad = OpDef(
    "pad",
    "x",
    "x with `value` added before and after each dimension, and `interior` times between its elements.",
    {"widths": PAIRS, "value": NUMBER(0), "interior": SIZES(None)},
)


def padding(ndim: int, widths: Pairs, interior: Shape | None) -> list[tuple[int, int, int]]:
    """Before, after and between, for every dimension. One entry of `widths` serves for all."""
    widths = widths * ndim if len(widths) == 1 else widths
    interior = (0,) * ndim if interior is None else interior
    if len(widths) != ndim or len(interior) != ndim:
        raise IllFormed(f"needs one entry for each of the {ndim} dimensions")
    return [(before, after, between) for (before, after), between in zip(widths, interior)]


def _pad_widths(value: Any, ndim: int) -> Pairs:
    # As in NumPy, a bare [before, after] is one pair for all dimensions.
    bare_pair = isinstance(value, tuple) and len(value) == 2 and not isinstance(value[0], tuple)
    return tuple(PAIRS.convert((value,) if bare_pair else value, ndim))


pad.attrs["widths"] = PAIRS._replace(convert=_pad_widths)


@pad.types
def _(x: TensorType, widths: Pairs, value: Number, interior: Shape | None) -> TensorType:
    added = zip(x.shape, padding(x.ndim, widths, interior))
    return x.reshaped(n + before + after + max(n - 1, 0) * between for n, (before, after, between) in added)


@pad.factors
def _(y: TensorType, x: TensorType, widths: Pairs, value: Number, interior: Shape | None) -> Factors:
    padded = {dim: added for dim, added in enumerate(padding(x.ndim, widths, interior)) if any(added)}
    for axis, (before, after, between) in padded.items():
        if len(padded) == 1 and before + after == between and x.shape[axis]:
            return _strided_factors(x, axis, between + 1, widens=True, linear=value == 0)
    seam = None
    if len(padded) == 1 and (value == 0 or dtypes.is_float(x.dtype)):
        ((axis, (before, after, between)),) = padded.items()
        strips = Strip(None, 0, before), Strip(0, 0, x.shape[axis]), Strip(None, 0, after)
        seam = None if between else Seam(axis, (strips,), value)
    return unsharded_factors(x, list(padded), linear=value == 0, seam=seam)


@pad.gradient
def _(g: Sym, y: Sym, x: Sym, widths: Pairs, value: Number, interior: Shape | None) -> Sym:
    for dim, (before, after, between) in enumerate(padding(x.ndim, widths, interior)):
        if before or after or between:
            g = slice_(g, axis=dim, start=before, stop=y.shape[dim] - after, step=between + 1)
    return g


join_slices = OpDef(
    "join_slices",
    "x",
    "Slices of x, joined along `axis`. They may overlap, and hold `value` where they reach outside x.",
    {"starts": INTS, "lengths": SIZES, "axis": AXIS(0), "value": NUMBER(0)},
    gives_way=True,
)


def _strips_of(size: int, starts: Shape, lengths: Shape) -> tuple[Strip, ...]:
    if len(starts) != len(lengths):
        raise IllFormed("needs one length for each start")
    strips: list[Strip] = []
    for start, length in zip(starts, lengths):
        before, after = (min(max(outside, 0), length) for outside in (-start, start + length - size))
        strips += Strip(None, 0, before), Strip(0, start + before, start + length - after), Strip(None, 0, after)
    return tuple(strip for strip in strips if strip.length)


@join_slices.decomposition
def _(x: Sym, starts: Shape, lengths: Shape, axis: int, value: Number) -> Sym:
    def take(strip: Strip) -> Sym:
        if strip.operand is None:
            return x.builder.call(full, shape=resize_dim(x.shape, axis, strip.length), value=value, dtype=x.dtype)
        return slice_(x, axis=axis, start=strip.start, stop=strip.stop)

    return concat(*map(take, _strips_of(x.shape[axis], starts, lengths) or [Strip(0, 0, 0)]), axis=axis)


@join_slices.factors
def _(y: TensorType, x: TensorType, starts: Shape, lengths: Shape, axis: int, value: Number) -> Factors:
    seam = Seam(axis, (_strips_of(x.shape[axis], starts, lengths),), value)
    return unsharded_factors(x, [axis], value == 0, seam if value == 0 or dtypes.is_float(x.dtype) else None)


flip = OpDef("flip", "x", "x reversed along `axis`.", {"axis": AXES("all")}, rearranges=True)
flip.types(lambda x, axis: x)
flip.factors(lambda y, x, axis: unsharded_factors(x, axis))
flip.gradient(lambda g, y, x, axis: flip(g, axis=axis))

roll = OpDef(
    "roll",
    "x",
    "x shifted along `axis`, wrapping round. Without `axis`, x is shifted as if flattened.",
    {"shift": INTS, "axis": ORDERED_AXES(None)},
    rearranges=True,
)
roll.gradient(lambda g, y, x, shift, axis: roll(g, shift=[-step for step in shift], axis=axis))


@roll.types
def _(x: TensorType, shift: Shape, axis: Shape | None) -> TensorType:
    if len(shift) not in (1, len(axis or (0,))):
        raise IllFormed("takes one shift, or one per axis")
    return x


@roll.factors
def _(y: TensorType, x: TensorType, shift: Shape, axis: Shape | None) -> Factors:
    axes = range(x.ndim) if axis is None else axis
    if len(axes) != 1 or not x.size:
        return unsharded_factors(x, axes)
    size = x.shape[axes[0]]
    first = -shift[0] % size
    return unsharded_factors(x, axes, seam=Seam(axes[0], ((Strip(0, first, size), Strip(0, 0, first)),)))
