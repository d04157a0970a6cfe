"""Resizing images: interpolation and adaptive pooling, one dimension at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from ircli.formats.pytorch.aten.history import without_known_gradient
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ir.dtypes import round_to_f32
from ircli.ops.lib import resampling as lib
from ircli.ops.lib.indexing import take_positions
from ircli.ops.lib.shapes import Ints
from ircli.support.limits import check_table_length

Factors = Sequence[float | None] | None
Resize = Callable[[Sym, Ints | None, Factors, bool, Call | None], Sym]
# By operator. Without a call, each is the function that the backward operator transposes.
RESIZES: dict[str, Resize] = {}
_LINEAR = ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_OTHER_NEIGHBOURS = "at these sizes PyTorch's backward pass picks other neighbours than its forward pass; choose others"


def _resized_axes(
    x: Sym, output_size: Ints | None, scale_factors: Factors
) -> Iterator[tuple[int, int, int, float | None]]:
    """Each axis that changes, with its old size, its new one, and the factor if one is given."""
    for dim, old in enumerate(x.shape[2:]):
        factor = scale_factors[dim] if scale_factors else None
        new = output_size[dim] if output_size else int(old * (factor or 1))
        if new != old:
            yield dim + 2, old, check_table_length(new), factor
        elif factor not in (None, 1):
            raise Unsupported("with a scale factor that leaves a size as it is")  # its kernels disagree there


def list_factors(count: int, scales: float | None, *by_axis: float | None) -> Factors:
    """Only the `vec` overloads take a list."""
    return [scales] if count == 1 else by_axis[-count:]


def _register_overloads(names: Sequence[str], resize: Resize) -> None:
    @lowering(*(f"{name}.vec" for name in names))
    def _(x: Sym, output_size: Ints | None, scale_factors: Factors, align_corners: bool = False, *, call: Call) -> Sym:
        return resize(x, output_size, scale_factors, align_corners, call)

    @lowering(*(f"{name}.default" for name in names))
    def _(
        x: Sym,
        output_size: Ints,
        align_corners: bool = False,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
        *,
        call: Call,
    ) -> Sym:
        factors = list_factors(len(output_size), scales, scales_d, scales_h, scales_w)
        return resize(x, output_size, factors, align_corners, call)

    RESIZES.update(dict.fromkeys(names, resize))


def _register_interpolation(taps: Callable[[float], lib.Taps], *names: str) -> None:
    def resize(x: Sym, output_size: Ints | None, scale_factors: Factors, align_corners: bool, _: Call | None) -> Sym:
        y = x
        for axis, old, new, factor in _resized_axes(x, output_size, scale_factors):
            if align_corners:
                sources = [i * ((old - 1) / max(new - 1, 1)) for i in range(new)]
            else:
                sources = [(i + 0.5) * (1 / factor if factor else old / new) - 0.5 for i in range(new)]
            y = lib.resample(y, axis, [taps(source) for source in sources])
        return y.astype(x.dtype)

    _register_overloads(names, resize)


def _takes_short_cuts(call: Call) -> bool:
    """Whether PyTorch picks the CPU kernel that serves small images, and many channels that lie last in memory."""
    meta, sizes = call.arguments["x"].meta, call.result.type.shape[2:]
    channels_last = meta.strides is not None and meta.strides[1] == 1 and meta.type.shape[1] > 3
    return (len(sizes) > 1 and channels_last) or (len(sizes) == 2 and sum(sizes) <= 128)


def _register_nearest(exact: bool, *names: str) -> None:
    """Rounding can decide which neighbour is the nearest, so this rounds as each of PyTorch's kernels does."""
    centre = 0.5 if exact else 0.0

    def with_short_cuts(old: int, new: int, step: float) -> list[int]:
        if new == 2 * old and not exact:
            return [i // 2 for i in range(new)]
        return [min(math.floor(round_to_f32((i + centre) * round_to_f32(step))), old - 1) for i in range(new)]

    def plain(old: int, new: int, step: float, rounded: Callable[[float], float]) -> list[int]:
        places = [rounded(step) * (i + centre) for i in range(new)]
        places = [max(rounded(place - 0.5), 0) + 0.5 if exact else place for place in places]
        return [min(math.floor(round_to_f32(place)), old - 1) for place in places]

    def resize(x: Sym, output_size: Ints | None, scale_factors: Factors, _: bool, call: Call | None) -> Sym:
        """Without a call, it picks the neighbours that the backward operator picks."""
        y = x
        for axis, old, new, factor in _resized_axes(x, output_size, scale_factors):
            step = 1 / factor if factor else old / new
            ids = backward = with_short_cuts(old, new, step)
            if call and not _takes_short_cuts(call):
                ids = plain(old, new, step, float if x.dtype == "f64" else round_to_f32)
            if ids != backward:
                y = without_known_gradient(y, _OTHER_NEIGHBOURS)
            y = take_positions(y, ids, axis)
        return y

    _register_overloads(names, resize)


_register_nearest(False, *(f"upsample_nearest{n}d" for n in (1, 2, 3)))
_register_nearest(True, *(f"_upsample_nearest_exact{n}d" for n in (1, 2, 3)))
_register_interpolation(lambda at: lib.linear_taps(max(at, 0.0)), *_LINEAR)
_register_interpolation(lib.cubic_taps, "upsample_bicubic2d")
lowering(*(f"{prefix}adaptive_avg_pool{n}d" for prefix in ("", "_") for n in (1, 2, 3)))(lib.adaptive_avg_pool)
