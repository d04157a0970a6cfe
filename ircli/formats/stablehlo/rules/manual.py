"""`shard_map`: manual computations, the collectives in them, and the rank's position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ircli.formats.stablehlo.device_groups import groups_along, pairs_along
from ircli.formats.stablehlo.registry import LOWERINGS, Use, lowering
from ircli.formats.stablehlo.rules import arithmetic  # noqa: F401  (its division is wrapped below)
from ircli.formats.stablehlo.rules.reduction import reduction_of
from ircli.formats.stablehlo.shardings.attributes import split_shardy
from ircli.formats.stablehlo.shardings.shardy import axis_names
from ircli.formats.unsupported import Unsupported
from ircli.ir import Axis, Builder, IllFormed, Layout, Mesh, OpDef, Sym, TensorType, Value
from ircli.ir.layout import format_axes
from ircli.ir.mesh import count_shards
from ircli.ops import manual
from ircli.ops.elementwise import floor_divide


def _call(builder: Builder, kind: OpDef, axes: Sequence[Axis], *xs: Sym, **attrs: Any) -> Sym:
    return builder.call(kind, *xs, over=format_axes(axes), size=count_shards(axes), **attrs)


@lowering("sdy.manual_computation")
def _(op: Use, *xs: Sym) -> list[Sym]:
    converter, mesh = op.converter, op.converter.shardings.mesh
    ins, outs = _layouts(op, "in_shardings"), _layouts(op, "out_shardings")
    if any(layout and layout.mesh is not mesh for layout in (*ins, *outs)):
        raise Unsupported("on another mesh than the module's first")
    names = axis_names(str(op.attr("manual_axes")))
    if nested := set(names) & set(converter.manual):
        raise IllFormed(f"the axis {min(nested)} is manual already")
    for axis in map(_written_mesh(op).axis, names):
        if xs and axis.size != mesh.sizes[axis.name]:  # JAX makes all axes manual for a moment to ask for an index
            hint = "lower the function again for that mesh"
            raise IllFormed(f"it is written for {axis}={axis.size}, so --mesh cannot resize that axis", hint=hint)
    axes = [axis for axis in mesh.axes if axis.name in names and axis.size > 1]
    outer, converter.manual = converter.manual, (*converter.manual, *names)
    try:
        ys = converter.inline(op.regions[0], [_enter(op, *pair, axes) for pair in zip(xs, ins, strict=True)])
    finally:
        converter.manual = outer
    return [_leave(op, *pair, axes) for pair in zip(ys, outs, strict=True)]


def _layouts(op: Use, name: str) -> list[Layout | None]:
    written = op.attr(name)
    return [*map(op.converter.shardings.layout, split_shardy(written) if isinstance(written, str) else written)]


def _manual_dims(layout: Layout | None, axes: Sequence[Axis]) -> list[tuple[int, list[Axis]]]:
    """The dimensions that the manual axes shard. They come before the others there."""
    found = []
    for dim, along in enumerate(layout.dim_axes if layout else ()):
        own = [axis for axis in along if axis in axes]
        if own != [axis for axis in along if axis.size > 1][: len(own)]:
            raise IllFormed(f"in {layout}, a manual axis follows another")
        found += [(dim, own)] if own else []
    return found


def _constrain(op: Use, x: Sym, layout: Layout | None, axes: Sequence[Axis]) -> Sym:
    """Where some axes stay automatic, a dimension that names only manual ones is open beyond those."""
    if layout and len(axes) < sum(axis.size > 1 for axis in layout.mesh.axes):
        dims = (None if along and set(along) <= set(axes) else along for along in layout.dims or ())
        layout = Layout(layout.mesh, tuple(dims))
    return op.converter.constrain(x, layout and layout.reduced())


def _enter(op: Use, x: Sym, layout: Layout | None, axes: Sequence[Axis]) -> Sym:
    if layout and layout.partial:
        raise Unsupported("with an unreduced operand")
    x = _constrain(op, x, layout, axes)
    for dim, along in _manual_dims(layout, axes):
        x = _call(op.builder, manual.split, along, x, axis=dim)
    return x


def _leave(op: Use, y: Sym, layout: Layout | None, axes: Sequence[Axis]) -> Sym:
    for axis, reduce in layout.partial if layout else ():
        y = _call(op.builder, manual.all_reduce, [axis], y, reduce=reduce) if axis in axes else y
    if unnamed := [axis for axis in axes if not layout or axis not in layout.axes]:
        y = _call(op.builder, manual.replicated, unnamed, y)
    for dim, along in _manual_dims(layout, axes):
        y = _call(op.builder, manual.join, along, y, axis=dim)
    return _constrain(op, y, layout, axes)


def _written_mesh(op: Use) -> Mesh:
    """Devices are numbered in the mesh as it is written, whatever `--mesh` has made of its automatic axes."""
    return Mesh.of(op.converter.shardings.main[0] if op.converter.shardings.main else {})


def _manual_names(op: Use) -> Sequence[str]:
    """For a mesh of one device, JAX writes the body of a `shard_map` with no manual computation around it."""
    if not op.converter.manual and (
        op.converter.module.attrs.get("mhlo.num_partitions") != 1
        or op.converter.module.attrs.get("mhlo.num_replicas") != 1
    ):
        raise Unsupported("outside shard_map")
    return op.converter.manual


def _rows(op: Use, name: str) -> list[tuple[int, ...]]:
    flat, width = op.ints(name), op.attr(name).type.shape[-1] or 1
    return [flat[start : start + width] for start in range(0, len(flat), width)]


def _collective(op: Use, kind: OpDef, xs: Sequence[Sym], **attrs: Any) -> list[Sym]:
    axes, groups = groups_along(_written_mesh(op), _manual_names(op), _rows(op, "replica_groups"))
    return [_call(op.builder, kind, axes, x, groups=groups, **attrs) if axes else x for x in xs]


def _reduction(op: Use, xs: Sequence[Sym]) -> str:
    name = reduction_of(op, op.regions[0], xs[0].dtype)
    if name is None or any(x.dtype != op.dtype for x in xs):
        raise Unsupported("with a reducer of its own")
    return name


@lowering("stablehlo.all_reduce")
def _(op: Use, *xs: Sym) -> list[Sym]:
    return _collective(op, manual.all_reduce, xs, reduce=_reduction(op, xs))


@lowering("stablehlo.reduce_scatter")
def _(op: Use, x: Sym) -> list[Sym]:
    return _collective(op, manual.reduce_scatter, [x], axis=op.attr("scatter_dimension"), reduce=_reduction(op, [x]))


@lowering("stablehlo.all_gather")
def _(op: Use, *xs: Sym) -> list[Sym]:
    return _collective(op, manual.all_gather, xs, axis=op.attr("all_gather_dim"))


@lowering("stablehlo.all_to_all")
def _(op: Use, *xs: Sym) -> list[Sym]:
    dims = {"split_axis": op.attr("split_dimension"), "concat_axis": op.attr("concat_dimension")}
    return _collective(op, manual.all_to_all, xs, **dims)


@lowering("stablehlo.collective_permute")
def _(op: Use, x: Sym) -> Sym:
    axes, pairs = pairs_along(_written_mesh(op), _manual_names(op), _rows(op, "source_target_pairs"))
    if not pairs:
        return op.builder.fill(0, x.shape, x.dtype)
    return _call(op.builder, manual.permute, axes, x, pairs=pairs) if axes else x


class _DeviceNumber(Sym):
    """The number of the rank's device, divided by `divisor`.

    JAX writes `axis_index` as that quotient's remainder, which so varies over one axis, and not over all.
    """

    __slots__ = ("axes", "divisor")

    def __init__(self, builder: Builder, axes: Sequence[Axis], divisor: int) -> None:
        self.builder, self.axes, self.divisor = builder, axes, divisor

    @property
    def type(self) -> TensorType:
        return TensorType((), "u32")

    @property
    def number(self) -> None:
        return None

    @property
    def value(self) -> Value:  # type: ignore[override]
        return floor_divide(self.index_along(self.axes), self.divisor).value

    def index_along(self, axes: Sequence[Axis]) -> Sym:
        return _call(self.builder, manual.axis_index, axes).astype("u32")


@lowering("stablehlo.partition_id")
def _(op: Use) -> Sym:
    _manual_names(op)
    axes = [axis for axis in _written_mesh(op).axes if axis.size > 1]
    return _DeviceNumber(op.builder, axes, 1) if axes else op.builder.fill(0, (), "u32")


_divide, _remainder = LOWERINGS["stablehlo.divide"], LOWERINGS["stablehlo.remainder"]


@lowering("stablehlo.divide", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym | Sequence[Sym]:
    if isinstance(x, _DeviceNumber) and y.number:
        return _DeviceNumber(x.builder, x.axes, x.divisor * int(y.number))
    return _divide(op, x, y)


@lowering("stablehlo.remainder", elementwise=True)
def _(op: Use, x: Sym, y: Sym) -> Sym | Sequence[Sym]:
    if isinstance(x, _DeviceNumber):
        if y.number == 1:
            return op.builder.fill(0, (), "u32")
        if axes := [axis for axis in x.axes if (axis.stride, axis.size) == (x.divisor, y.number)]:
            return x.index_along(axes)
    return _remainder(op, x, y)
