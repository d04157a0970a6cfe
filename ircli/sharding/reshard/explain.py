"""Says in plain words why a value has to change its layout."""

from __future__ import annotations

from ircli.ir import Layout, Op, Origin, Output, Value, rule_of
from ircli.ir.layout import format_axes
from ircli.ops.attention import attention, attention_grad
from ircli.sharding.propagation.strategies import lost_dims

_FALLBACK = "cannot work on shards"


def is_fallback(reason: str) -> bool:
    """Whether a reason says that an op had no rule for its operand's layout, which was gathered instead."""
    return _FALLBACK in reason


def explain_reshard(value: Value, source: Value, need: Layout, producer: Op | None, user: Op | Output) -> Origin:
    """The origin of a reshard of `value` from its copy `source`.

    A reduction is attributed to `producer`, the op that left it partial, and anything else to the user.
    """
    held = source.layout
    assert held is not None
    if isinstance(user, Op):
        who, origin = user.kind.name, user.origin
    else:
        who = f"the {'update of' if user.update else 'output'} `{user.name}`"
        origin = producer.origin if producer else Origin(user.location)
    completed = [(axis, kind) for axis, kind in held.partial if axis not in dict(need.partial)]
    if not completed:
        return origin.because(_explain_move(value, held, need, user, who))
    partial = f"a partial {completed[0][1]} over {format_axes(axis for axis, _ in completed)}"
    if producer is None:
        return origin._replace(reason=f"`{value.name}` arrives with {partial}, and {who} needs the result")
    verb = "contracts" if producer.kind.flop_rule else "reduces"
    reason = f"{producer.kind.name} {verb} a sharded dimension, which leaves {partial}; {who} needs the result"
    return producer.origin.because(reason if held.mesh is need.mesh else f"{reason} {_describe_place(need)}")


def _explain_move(value: Value, held: Layout, need: Layout, user: Op | Output, who: str) -> str:
    if isinstance(user, Op) and user.kind.is_reshard:
        return f"{user.origin.reason or 'the program asks for it'}: `{user.operands[0].name}` from {held} to {need}"
    if held.mesh is not need.mesh:
        return f"`{value.name}` is {_describe_place(held)}, but {who} is {_describe_place(need)}"
    if isinstance(user, Op) and not user.regions and not user.kind.accepts_stacks and value in user.operands:
        for dim in lost_dims(rule_of(user), user.operands.index(value), held):
            is_meant = user.kind in (attention, attention_grad) and dim == len(value.shape) - 2  # all keys count
            if need.dim_axes[dim] != held.dim_axes[dim] and not is_meant:
                axes = format_axes(held.dim_axes[dim])
                return f"{who} {_FALLBACK} of dimension {dim} of `{value.name}`, sharded over {axes}"
    return f"{who} needs `{value.name}` as {_describe_sharding(need)}, but it is {_describe_sharding(held)}"


def _describe_place(layout: Layout) -> str:
    return repr(layout.mesh) if layout.mesh.name or layout.mesh.at else "on the whole mesh"


def _describe_sharding(layout: Layout) -> str:
    partial = f", partial over {format_axes(axis for axis, _ in layout.partial)}" if layout.partial else ""
    return f"[{', '.join(format_axes(axes) or '-' for axes in layout.dim_axes)}]{partial}"
