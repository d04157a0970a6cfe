"""The ops of programs that `jax.export` left with symbolic sizes.

Once the inputs' shapes are fixed, all sizes fold to numbers, and each op is its static twin.
"""

from __future__ import annotations

import re

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.arranging import slice_checked
from ircli.formats.stablehlo.rules.contraction import convolution
from ircli.formats.stablehlo.rules.indexing import gather
from ircli.formats.stablehlo.rules.shape import broadcast_in_dim, dynamic_slice, static_pad, static_slice
from ircli.formats.stablehlo.rules.sorting import top_k
from ircli.formats.stablehlo.rules.windows import reduce_window
from ircli.formats.unsupported import Unsupported
from ircli.ir import Sym
from ircli.ops.elementwise import add
from ircli.support.errors import InputError


def _make_static(op: Use, names: str, *operands: Sym) -> Use:
    """The op with these operands as attributes."""
    return op.with_attrs(dict(zip(names.split(), map(op.sizes, operands), strict=True)))


lowering("stablehlo.get_dimension_size")(lambda op, x: op.builder.fill(x.shape[op.attr("dimension")], (), "i32"))
lowering("stablehlo.dynamic_broadcast_in_dim")(lambda op, x, shape: broadcast_in_dim(op, x, op.sizes(shape)))
lowering("stablehlo.dynamic_reshape")(lambda op, x, shape: x.reshape(op.sizes(shape)))
lowering("stablehlo.dynamic_iota")(
    lambda op, shape: op.builder.iota(op.sizes(shape), op.attr("iota_dimension"), op.dtype)
)
lowering("stablehlo.dynamic_gather")(lambda op, x, ids, sizes: gather(_make_static(op, "slice_sizes", sizes), x, ids))
lowering("stablehlo.dynamic_conv")(lambda op, x, w, padding: convolution(_make_static(op, "padding", padding), x, w))
lowering("@stablehlo.dynamic_top_k")(lambda op, x, k: top_k(x, *op.sizes(k)))


@lowering("stablehlo.dynamic_pad")
def _(op: Use, x: Sym, value: Sym, *widths: Sym) -> Sym:
    return static_pad(_make_static(op, "edge_padding_low edge_padding_high interior_padding", *widths), x, value)


@lowering("@stablehlo.dynamic_reduce_window")
def _(op: Use, *operands: Sym) -> list[Sym]:
    static = _make_static(
        op, "window_dimensions window_strides base_dilations window_dilations padding", *operands[-5:]
    )
    return reduce_window(static, op.converter.function(op.attr("called_computations")[0]).body, operands[:-5])


@lowering("stablehlo.real_dynamic_slice")
def _(op: Use, x: Sym, starts: Sym, limits: Sym, strides: Sym) -> Sym:
    if op.builder.elements(starts) is not None:
        return static_slice(_make_static(op, "start_indices limit_indices strides", starts, limits, strides), x)
    # This is how JAX writes `dynamic_slice`: the limits are the starts plus the sizes.
    sum_ = op.builder.find_producer(limits.value, add)
    if sum_ is None or sum_.operands[0] is not starts.value or set(op.sizes(strides)) != {1}:
        raise Unsupported("with sizes that depend on data")
    sizes = op.builder.sym(sum_.operands[1]).broadcast_to(starts.shape)
    each = (slice_checked(starts, 0, axis, axis + 1).reshape(()) for axis in range(x.ndim))
    return dynamic_slice(_make_static(op, "slice_sizes", sizes), x, *each)


@lowering("@shape_assertion")
def _(op: Use, holds: Sym, *details: Sym) -> list[Sym]:
    if not op.sizes(holds)[0]:
        message = op.attr("error_message").partition(" Please see")[0]
        message = re.sub(r"\{(\d+)\}", lambda place: str(op.sizes(details[int(place[1])])[0]), message)
        raise InputError(message, hint="choose other sizes with --shape")
    return []
