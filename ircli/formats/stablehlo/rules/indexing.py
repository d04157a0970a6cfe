"""Gather and scatter."""

from __future__ import annotations

from math import prod

from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.rules.addressing import Addressing
from ircli.formats.stablehlo.rules.arranging import arrange_dims, slice_checked
from ircli.formats.stablehlo.rules.formulas import formulas
from ircli.formats.stablehlo.rules.reduction import reduction_of
from ircli.formats.unsupported import Unsupported
from ircli.ir import Shape, Sym, dtypes
from ircli.ops.elementwise import add, equal, maximum, minimum, multiply, where
from ircli.ops.indexing import update_slice

_AS_IN_GATHER = {
    "update_window_dims": "offset_dims",
    "inserted_window_dims": "collapsed_slice_dims",
    "input_batching_dims": "operand_batching_dims",
    "scatter_indices_batching_dims": "start_indices_batching_dims",
    "scatter_dims_to_operand_dims": "start_index_map",
}
_COMBINING = {"sum": add, "prod": multiply, "max": maximum, "min": minimum}


@lowering("stablehlo.gather")
def gather(op: Use, x: Sym, indices: Sym) -> Sym:
    places = Addressing(op.with_attrs(op.attr("dimension_numbers")), x.shape, indices, op.ints("slice_sizes"))
    found = places.take_rows(places.to_table(x), places.rows(clamp=True))
    return arrange_dims(found, [*places.points, *places.passing], places.window_labels)


@lowering("stablehlo.scatter")
def _(op: Use, *operands: Sym) -> list[Sym]:
    """Windows that reach outside the operand are skipped. Where several set one element, the last wins."""
    count = len(operands) // 2
    xs, indices, updates = operands[:count], operands[count], operands[count + 1 :]
    if not updates[0].type.size:
        return list(xs)
    places = _addressing(op, xs[0], indices, updates[0])
    if count == 1 and (corner := places.fixed_corner(op.builder.elements(indices))) is not None:
        update = arrange_dims(updates[0], places.window_labels, range(xs[0].ndim))
        (new,) = op.converter.map_region(op.regions[0], [_take_box(xs[0], corner, update.shape), update])
        return [_write_box(xs[0], corner, new)]
    rows, (region,) = places.rows(clamp=False), op.regions
    updates = tuple(arrange_dims(u, places.window_labels, [*places.points, *places.passing]) for u in updates)
    texts = formulas(op, region)
    if reduce := reduction_of(op, region, xs[0].dtype):
        return [_combine_updates(places, xs[0], updates[0], rows, reduce)]
    if texts == ["subtract($0,$1)"]:
        return [xs[0] - _place_updates(places, updates[0], rows)]
    if not op.attrs.get("unique_indices") and rows.type.size > 1:
        if texts != [f"${count + index}" for index in range(count)]:
            raise Unsupported("with its own update function and indices that may repeat")
        rows = _keep_last_writers(places, rows)
    ones = op.builder.fill(1, rows.shape + (1,) * len(places.passing), "i32")
    hit = places.from_table(places.combine_rows(ones, rows, "sum"), 0) > 0
    news = op.converter.map_region(region, [*xs, *(_place_updates(places, update, rows) for update in updates)])
    return [where(hit, new, x) for new, x in zip(news, xs, strict=True)]


def _take_box(x: Sym, corner: Shape, sizes: Shape) -> Sym:
    for axis, (start, size) in enumerate(zip(corner, sizes)):
        x = slice_checked(x, axis, start, start + size)
    return x


def _write_box(x: Sym, corner: Shape, update: Sym) -> Sym:
    axis = next((axis for axis, size in enumerate(x.shape) if update.shape[axis] < size), None)
    if axis is None:
        return update
    around = slice_checked(x, axis, corner[axis], corner[axis] + update.shape[axis])
    return update_slice(x, _write_box(around, corner, update), axis=axis, start=corner[axis])


def _addressing(op: Use, x: Sym, indices: Sym, update: Sym) -> Addressing:
    op = op.with_attrs(
        {_AS_IN_GATHER.get(key, key): value for key, value in op.attr("scatter_dimension_numbers").items()}
    )
    dropped = op.dims("collapsed_slice_dims", x.ndim) + op.dims("operand_batching_dims", x.ndim)
    window = zip((dim for dim in range(x.ndim) if dim not in dropped), op.dims("offset_dims", update.ndim), strict=True)
    sizes = {dim: update.shape[update_dim] for dim, update_dim in window}
    return Addressing(op, x.shape, indices, tuple(sizes.get(dim, 1) for dim in range(x.ndim)))


def _as_numbers(x: Sym) -> Sym:
    return x.astype("u8") if x.dtype == "bool" else x


def _place_updates(places: Addressing, update: Sym, rows: Sym) -> Sym:
    """Zeros in the operand's shape, with the updates added."""
    return places.from_table(places.combine_rows(_as_numbers(update), rows, "sum"), 0).astype(update.dtype)


def _combine_updates(places: Addressing, x: Sym, update: Sym, rows: Sym, reduce: str) -> Sym:
    table = places.combine_rows(_as_numbers(update), rows, reduce)
    lowest, highest = dtypes.limits(table.dtype)
    spread = places.from_table(table, {"sum": 0, "prod": 1, "max": lowest, "min": highest}[reduce])
    return _COMBINING[reduce](x, spread.astype(x.dtype))


def _keep_last_writers(places: Addressing, rows: Sym) -> Sym:
    """The rows, with none for a point that a later one overwrites."""
    builder, column = places.builder, rows.shape + (1,) * len(places.passing)
    turn = builder.fill(0, rows.shape, "i32" if prod(rows.shape) < 2**31 else "i64")
    for axis, size in enumerate(rows.shape):
        turn = turn * size + builder.iota(rows.shape, axis, turn.dtype)
    last = places.take_rows(places.combine_rows(turn.reshape(column), rows, "max"), rows, offset=0)
    return where(equal(last.reshape(rows.shape), turn), rows, -1)
