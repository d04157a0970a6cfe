"""Ops that rearrange elements."""

from __future__ import annotations

from ircli.formats.paddle.registry import Ints, dim_of, lowers, require
from ircli.ir import Sym
from ircli.ops.elementwise import broadcast
from ircli.ops.lib import images
from ircli.ops.lib.shapes import align_vector, infer_sizes, merge_axes, move_axes, repeat_elements, split_axis, tile
from ircli.ops.shape import concat, flip, roll, split_sizes
from ircli.support.limits import check_part_count


def channel_dim(data_format: str, ndim: int) -> int:
    """Paddle does not match the length of a format to its tensor: NCHW also serves for three dimensions."""
    require(data_format == "AnyLayout" or (data_format[:1] == "N" and "C" in data_format), f"format {data_format!r}")
    return ndim - 1 if data_format.endswith("C") else min(1, ndim - 1)


def from_format(x: Sym, data_format: str) -> Sym:
    """x with its channels in dimension 1, where ircli's ops have them."""
    return move_axes(x, [channel_dim(data_format, x.ndim)], [1])


def to_format(x: Sym, data_format: str) -> Sym:
    return move_axes(x, [1], [channel_dim(data_format, x.ndim)])


@lowers("reshape")
def _reshape(x: Sym, shape: Ints) -> Sym:
    # A size of 0 copies the operand's, unless the operand is empty.
    sizes = tuple(x.shape[dim] if size == 0 and x.type.size else size for dim, size in enumerate(shape))
    return x.reshape(infer_sizes(sizes, x.type.size))


@lowers("reshape_grad flatten_grad squeeze_grad unsqueeze_grad")
def _reshape_grad(x: Sym, g: Sym, _axis: None) -> Sym:
    return g.reshape(x.shape)


@lowers("flatten")
def _flatten(x: Sym, *, start_axis: int, stop_axis: int) -> Sym:
    return merge_axes(x, dim_of(start_axis, x.ndim or 1), dim_of(stop_axis, x.ndim or 1) + 1)


@lowers("squeeze")
def _squeeze(x: Sym, axis: Ints) -> Sym:
    dims = {dim_of(entry, x.ndim or 1) for entry in axis} or range(x.ndim)
    return x.reshape(size for dim, size in enumerate(x.shape) if size != 1 or dim not in dims)


@lowers("unsqueeze")
def _unsqueeze(x: Sym, axis: Ints) -> Sym:
    shape = list(x.shape)
    for entry in axis:
        shape.insert(dim_of(entry, len(shape) + 1), 1)
    return x.reshape(shape)


@lowers("transpose")
def _transpose(x: Sym, *, perm: Ints) -> Sym:
    return x.transpose(dim_of(axis, x.ndim) for axis in perm)


@lowers("transpose_grad")
def _transpose_grad(g: Sym, *, perm: Ints) -> Sym:
    return g.transpose(map([dim_of(axis, g.ndim) for axis in perm].index, range(g.ndim)))


@lowers("expand", "x, g, shape")
def _expand(x: Sym, shape: Ints) -> Sym:
    own = (1,) * (len(shape) - x.ndim) + x.shape
    return x.broadcast_to(old if size == -1 else size for size, old in zip(shape, own, strict=True))


@lowers("expand_as")
def _expand_as(x: Sym, y: Sym | None, *, target_shape: Ints = ()) -> Sym:
    return x.broadcast_to(y.shape if y else target_shape)


@lowers("expand_as_grad", ignores="target_shape")
def _expand_as_grad(x: Sym, g: Sym) -> Sym:
    return g.sum_to(x.shape)


@lowers("broadcast_tensors", "xs, g")
def _broadcast_tensors(xs: list[Sym]) -> list[Sym]:
    shape = broadcast(*(x.shape for x in xs))
    return [x.broadcast_to(shape) for x in xs]


@lowers("meshgrid", "xs, g")
def _meshgrid(xs: list[Sym]) -> list[Sym]:
    return _broadcast_tensors([align_vector(x, dim, len(xs)) for dim, x in enumerate(xs)])


@lowers("tile", "x, g, repeat_times")
def _tile(x: Sym, repeat_times: Ints) -> Sym:
    return tile(x, repeat_times)


@lowers("repeat_interleave", "x, g", ignores="output_size")
def _repeat_interleave(x: Sym, *, repeats: int, axis: int) -> Sym:
    return repeat_elements(x, repeats, dim_of(axis, x.ndim))


@lowers("concat", "xs, g, axis")
def _concat(xs: list[Sym], axis: int) -> Sym:
    filled = [x for x in xs if x.type.size] or xs  # an empty operand may have any shape
    return concat(*filled, axis=axis) if len(filled) > 1 else filled[0]


@lowers("stack", "xs, g")
def stack(xs: list[Sym], *, axis: int = 0) -> Sym:
    return _concat([_unsqueeze(x, (axis,)) for x in xs], axis)


@lowers("split")
def _split(x: Sym, sections: Ints, axis: int) -> list[Sym]:
    size = x.shape[axis]
    sizes = [size - sum(sections) - 1 if section == -1 else section for section in sections]
    require(sum(sizes) == size, f"sections {list(sections)} of {size} elements")
    return split_sizes(x, sizes, axis)


@lowers("split_with_num")
def _split_with_num(x: Sym, axis: int, *, num: int) -> list[Sym]:
    require(0 < num <= (x.shape[axis] or num), f"{num} parts")
    return _split(x, (x.shape[axis] // num,) * check_part_count(num), axis)


@lowers("unstack unbind", ignores="num")
def unstack(x: Sym, *, axis: int = 0) -> list[Sym]:
    return [_squeeze(part, (axis,)) for part in _split_with_num(x, axis, num=x.shape[axis])]


lowers("split_grad split_with_num_grad")(_concat)
lowers("unstack_grad unbind_grad")(stack)


@lowers("flip", "g")
def _flip(x: Sym, *, axis: Ints) -> Sym:
    return flip(x, axis=axis)


@lowers("roll", "x, g, shifts")
def _roll(x: Sym, shifts: Ints, *, axis: Ints = ()) -> Sym:
    return roll(x, shift=shifts, axis=axis or None)


@lowers("pixel_shuffle")
def _pixel_shuffle(x: Sym, *, upscale_factor: int, data_format: str) -> Sym:
    return to_format(images.pixel_shuffle(from_format(x, data_format), upscale_factor), data_format)


@lowers("pixel_unshuffle")
def _pixel_unshuffle(x: Sym, *, downscale_factor: int, data_format: str) -> Sym:
    return to_format(images.pixel_unshuffle(from_format(x, data_format), downscale_factor), data_format)


@lowers("pixel_shuffle_grad")
def _pixel_shuffle_grad(g: Sym, *, upscale_factor: int, data_format: str) -> Sym:
    return _pixel_unshuffle(g, downscale_factor=upscale_factor, data_format=data_format)


@lowers("pixel_unshuffle_grad")
def _pixel_unshuffle_grad(g: Sym, *, downscale_factor: int, data_format: str) -> Sym:
    return _pixel_shuffle(g, upscale_factor=downscale_factor, data_format=data_format)


@lowers("channel_shuffle", "g")
def _channel_shuffle(x: Sym, *, groups: int, data_format: str) -> Sym:
    dim = channel_dim(data_format, x.ndim)
    return move_axes(split_axis(x, dim, (groups, -1)), [dim], [dim + 1]).reshape(x.shape)
