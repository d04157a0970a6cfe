"""Ops that regroup values or change their layout. On one device none of them computes anything."""

from __future__ import annotations

from ircli.ir import REDUCTIONS, IllFormed, OpDef, Sym, TensorType, Type, dtypes
from ircli.ir.attrs import AXIS, STRING, Attr, one_of

combine = OpDef("combine", "xs...", "The operands as one vector.", variadic_results=True, forwards=True, meshless=True)
unpack = OpDef("unpack", "vector...", "The elements of a vector.", variadic_results=True, forwards=True, meshless=True)
reshard = OpDef(
    "reshard",
    "x...",
    "x in the layout that the result is declared with; a vector, element by element.",
    variadic_results=True,
    forwards=True,
    is_reshard=True,
)
reshard.gradient(lambda gs, ys, *xs: gs)
reshard_with_gradient = OpDef(
    "reshard_with_gradient",
    "x",
    "As `reshard`, and the gradient gets that layout too.",
    forwards=True,
    is_reshard=True,
    gives_way=True,
)


@reshard_with_gradient.gradient
def _(g: Sym, y: Sym, x: Sym) -> Sym:
    layout = y.type.layout
    return g.builder.sym(g.builder.emit(reshard, [g.value], types=[g.type.laid_out(layout)])[0]) if layout else g


def _same_types(*xs: TensorType, **attrs: object) -> tuple[TensorType, ...]:
    if any(x.dtype in dtypes.WEAK for x in xs):
        raise IllFormed("takes no bare number", hint="make a tensor of it with `full`")
    return xs


for _op in (combine, unpack, reshard, reshard_with_gradient):
    _op.types(_same_types)


def _step(name: str, doc: str, bucket: bool = False, /, **attrs: Attr) -> OpDef:
    """Declares a step of a lowered reshard. `over` names mesh axes, major first, as in `dp*tp`."""
    op = OpDef(f"mesh.{name}", "xs..." if bucket else "x", doc, attrs, is_reshard=True, variadic_results=bucket)
    op.types(_same_types)
    return op


_REDUCING = {"over": STRING, "reduce": one_of(*REDUCTIONS)("sum")}

mesh_slice = _step("slice", "Each rank keeps part of what it holds.")
mesh_all_gather = _step(
    "all_gather", "Undoes the sharding of one dimension over its last axes.", True, over=STRING, axis=AXIS
)
mesh_all_to_all = _step(
    "all_to_all",
    "Moves the last axes that shard one dimension to another.",
    over=STRING,
    split_axis=AXIS,
    concat_axis=AXIS,
)
mesh_all_reduce = _step("all_reduce", "Completes a partial reduction on every rank.", True, **_REDUCING)
mesh_reduce_scatter = _step(
    "reduce_scatter", "Completes a partial reduction, and shards one dimension instead.", True, axis=AXIS, **_REDUCING
)
mesh_exchange = _step("exchange", "Each rank fetches the boxes that it lacks, from any mesh.")
mesh_defer = _step("defer", "Makes a value the terms of the partial reduction that the result declares.")
mesh_wait = _step("wait", "The results of a collective, which runs beside other ops until here.", True)

remote = OpDef("remote", "", "Stands for a value that only other ranks hold.")


def check_one_tensor(results: tuple[Type, ...], **attrs: object) -> None:
    if len(results) != 1 or not isinstance(results[0], TensorType):
        raise IllFormed("needs its one result's shape and dtype written out")


remote.declared(check_one_tensor)
