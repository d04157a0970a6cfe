"""The backward operators of views, padding and interpolation, all of which are linear."""

from __future__ import annotations

from functools import partial
from math import prod

from ircli.formats.pytorch.aten.parts import find_true
from ircli.formats.pytorch.aten.registry import lowering
from ircli.formats.pytorch.aten.rules import resampling, views
from ircli.formats.pytorch.aten.rules.backward.autodiff import transpose_linear
from ircli.formats.pytorch.aten.rules.joins import pad_
from ircli.ir import Sym
from ircli.ops.elementwise import where
from ircli.ops.indexing import embedding
from ircli.ops.lib.creation import iota
from ircli.ops.lib.padding import pad_or_crop
from ircli.ops.lib.shapes import Ints, reshape_once
from ircli.ops.reduction import sum_


@lowering("slice_backward")
def slice_backward(grad_output: Sym, input_sizes: Ints, dim: int, start: int, end: int, step: int) -> Sym:
    return transpose_linear(grad_output, lambda x: views.slice_(x, dim, start, end, step), input_sizes)


@lowering("select_backward")
def select_backward(grad_output: Sym, input_sizes: Ints, dim: int, index: int) -> Sym:
    return transpose_linear(grad_output, lambda x: views.select(x, dim, index), input_sizes)


@lowering("diagonal_backward")
def diagonal_backward(grad_output: Sym, input_sizes: Ints, offset: int, dim1: int, dim2: int) -> Sym:
    return transpose_linear(grad_output, lambda x: views.diagonal(x, offset, dim1, dim2), input_sizes)


@lowering("unfold_backward")
def unfold_backward(grad_in: Sym, input_sizes: Ints, dim: int, size: int, step: int) -> Sym:
    return transpose_linear(grad_in, lambda x: views.unfold(x, dim, size, step), input_sizes)


@lowering("masked_scatter_backward")
def masked_scatter_backward(grad_output: Sym, mask: Sym, sizes: Ints) -> Sym:
    mask, count = mask.broadcast_to(grad_output.shape), min(prod(sizes), grad_output.type.size)
    chosen = embedding(views.flatten(grad_output), find_true(mask, count))
    chosen = where(iota(mask.builder, (count,)) < sum_(mask), chosen, 0.0)
    return reshape_once(pad_or_crop(chosen, [(0, prod(sizes) - count)]), sizes)


def _pad_backward(grad_output: Sym, self: Sym, padding: Ints, *, mode: str) -> Sym:
    return transpose_linear(grad_output, lambda x: pad_(x, padding, mode), self.shape)


def _register_upsampling(name: str, resize: resampling.Resize) -> None:
    @lowering(f"{name}_backward")
    def _(
        grad_output: Sym,
        output_size: Ints,
        input_size: Ints,
        align_corners: bool = False,
        scales: float | None = None,
        scales_d: float | None = None,
        scales_h: float | None = None,
        scales_w: float | None = None,
    ) -> Sym:
        factors = resampling.list_factors(len(output_size), scales, scales_d, scales_h, scales_w)
        return transpose_linear(grad_output, lambda x: resize(x, output_size, factors, align_corners, None), input_size)


lowering(*(f"reflection_pad{n}d_backward" for n in (1, 2, 3)))(partial(_pad_backward, mode="reflect"))
lowering(*(f"replication_pad{n}d_backward" for n in (1, 2, 3)))(partial(_pad_backward, mode="replicate"))
for _name, _resize in resampling.RESIZES.items():
    _register_upsampling(_name, _resize)
