"""Says, in a user's words, why a value has to change its layout."""

from __future__ import annotations

from ircli.ir import Layout, Op, Origin, Output, Value, rule_of
from ircli.ir.layout import format_axes
from ircli.sharding.propagation.strategies import lost_dims

_FALLBACK = "cannot work on shards"


def fell_back(reason: str) -> bool:
    """Whether a reason says that an op had no rule for its operand's layout, which was gathered instead."""
    return _FALLBACK in reason


def explain_reshard(value: Value, source: Value, need: Layout, maker: Op | None, reader: Op | Output) -> Origin:
    """The origin of a reshard of `value` from its copy `source`.

    A reduction is attributed to `maker`, the op that left it partial, and anything else to the reader.
    """
    held = source.layout
    assert held is not None
    if isinstance(reader, Op):
        who, origin = reader.kind.name, reader.origin
    else:
        who = f"the {'update of' if reader.update else 'output'} `{reader.name}`"
        origin = maker.origin if maker else Origin(reader.location)
    completed = [(axis, kind) for axis, kind in held.partial if axis not in dict(need.partial)]
    if completed:
        partial = f"a partial {completed[0][1]} over {format_axes(axis for axis, _ in completed)}"
        if maker is None:
            return origin._replace(reason=f"`{value.name}` arrives with {partial}, and {who} needs the result")
        verb = "contracts" if maker.kind.flop_rule else "reduces"
        reason = f"{maker.kind.name} {verb} a sharded dimension, which leaves {partial}; {who} needs the result"
        return maker.origin._replace(reason=reason if held.mesh is need.mesh else f"{reason} {_place(need)}")
    if isinstance(reader, Op) and reader.kind.is_reshard:
        asks = origin.reason or "the program asks for it"
        return origin._replace(reason=f"{asks}: `{reader.operands[0].name}` from {held} to {need}")
    if held.mesh is not need.mesh:
        return origin._replace(reason=f"`{value.name}` is {_place(held)}, but {who} is {_place(need)}")
    if isinstance(reader, Op) and not reader.regions and not reader.kind.accepts_stacks and value in reader.operands:
        for dim in lost_dims(rule_of(reader), reader.operands.index(value), held):
            if need.cuts[dim] != held.cuts[dim]:
                cut = format_axes(held.cuts[dim])
                return origin._replace(reason=f"{who} {_FALLBACK} of dimension {dim} of `{value.name}`, cut over {cut}")
    return origin._replace(reason=f"{who} needs `{value.name}` as {_cuts(need)}, but it is {_cuts(held)}")


def _place(layout: Layout) -> str:
    return repr(layout.mesh) if layout.mesh.name or layout.mesh.at else "on the whole mesh"


def _cuts(layout: Layout) -> str:
    partial = f", partial over {format_axes(axis for axis, _ in layout.partial)}" if layout.partial else ""
    return f"[{', '.join(format_axes(axes) or '-' for axes in layout.cuts)}]{partial}"
