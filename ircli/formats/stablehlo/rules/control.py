"""Calls, loops and branches, and ops that only say something about a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ircli.formats.stablehlo.registry import LOWERINGS, Use, lowering
from ircli.formats.stablehlo.shardings.attributes import split_shardy
from ircli.formats.stablehlo.spec import SPEC
from ircli.ir import Block, Sym, Value
from ircli.ops.control import if_, while_
from ircli.ops.elementwise import equal, identity, logical_and

lowering("func.call", elementwise=True)(lambda op, *xs: op.converter.call(op.attr("callee"), xs))
lowering("stablehlo.map")(lambda op, *xs: op.converter.map_region(op.regions[0], xs))


@lowering("sdy.named_computation")
def _(op: Use, *xs: Sym) -> list[Sym]:
    def constrain(values: Sequence[Sym], key: str) -> list[Sym]:
        if key not in op.attrs:
            return list(values)
        texts = op.attrs[key] if isinstance(op.attrs[key], tuple) else split_shardy(op.attrs[key])
        layouts = map(op.converter.shardings.layout, texts)
        return [op.converter.constrain(x, layout) for x, layout in zip(values, layouts, strict=True)]

    return constrain(op.converter.inline(op.regions[0], constrain(xs, "in_shardings")), "out_shardings")


@lowering("stablehlo.composite")
def _(op: Use, *xs: Sym) -> Sym | Sequence[Sym]:
    """A lowering under the composite's name comes before its decomposition."""
    if rule := LOWERINGS.get(op.attr("name")):
        return rule(op.with_attrs(op.attrs.get("composite_attributes", {})), *xs)
    return op.converter.call(op.attr("decomposition"), xs)


@lowering("sdy.sharding_constraint", "sdy.reshard")
def _(op: Use, x: Sym) -> Sym:
    return op.converter.constrain(x, op.converter.shardings.layout(op.attr("sharding")))


# These only pass values on. The converter reads their shardings, as it does those of any op.
lowering(*SPEC["pass_values_on"], elementwise=True)(lambda op, *xs: xs)
lowering("sdy.sharding_group", "@xla.sdy.ShardingGroup")(lambda op, x: [x] * len(op.written.results))


@lowering("stablehlo.optimization_barrier")
def _(op: Use, *xs: Sym) -> list[Sym]:
    """`jax.checkpoint` sets this before its recomputation, which `cse` would otherwise undo."""
    return [x if x.number is not None else identity(x) for x in xs]


def _block(op: Use, build: Callable[[], Sequence[Sym]], args: Sequence[Value] = ()) -> Block:
    with op.builder.region() as ops:
        yields = tuple(x.value for x in build())
    return Block(tuple(ops), yields, tuple(args))


@lowering("stablehlo.while")
def _(op: Use, *firsts: Sym) -> list[Sym]:
    """What the body yields unchanged, such as the weights of a scan, is not carried: the body reads it from outside."""
    (condition, body), builder, inline = op.regions, op.builder, op.converter.inline
    carried = [i for i, (arg, last) in enumerate(zip(body.args, body.ops[-1].operands, strict=True)) if arg != last]

    def state(values: Sequence[Value]) -> list[Sym]:
        changed = dict(zip(carried, map(builder.sym, values)))
        return [changed.get(index, first) for index, first in enumerate(firsts)]

    def iteration() -> list[Sym]:
        nexts = inline(body, state(args))
        return [*inline(condition, nexts), *(nexts[index] for index in carried)]

    operands = [x.value for x in (*inline(condition, firsts), *(firsts[index] for index in carried))]
    args = [builder.value(firsts[index].type.bare) for index in carried]
    return state(builder.emit(while_, operands, regions=(_block(op, iteration, args),)))


def _emit_branch(
    op: Use, condition: Sym, then: Callable[[], list[Sym]], otherwise: Callable[[], list[Sym]]
) -> list[Sym]:
    if condition.number is not None:
        return then() if condition.number else otherwise()
    regions = (_block(op, then), _block(op, otherwise))
    return [*map(op.builder.sym, op.builder.emit(if_, [condition.value], regions=regions))]


@lowering("stablehlo.if")
def _(op: Use, condition: Sym) -> list[Sym]:
    then, otherwise = op.regions
    return _emit_branch(op, condition, lambda: op.converter.inline(then), lambda: op.converter.inline(otherwise))


@lowering("stablehlo.case")
def _(op: Use, index: Sym) -> list[Sym]:
    """An index outside the branches takes the last. Halving them keeps the nesting low."""

    def among(first: int, stop: int) -> list[Sym]:
        if stop - first <= 1:
            return op.converter.inline(op.regions[first])
        middle = (first + stop) // 2
        early = equal(index, first) if middle - first == 1 else logical_and(index >= first, index < middle)
        return _emit_branch(op, early, lambda: among(first, middle), lambda: among(middle, stop))

    return among(0, len(op.regions))
