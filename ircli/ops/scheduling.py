"""The ops of a schedule: a function for each task of a stage, a call per micro-batch, and a micro-batch's rows."""

from __future__ import annotations

from typing import Any

from ircli.ir import IllFormed, OpDef, TensorType
from ircli.ir.attrs import AXIS, COUNT, POSITIVE, STRING, one_of
from ircli.ir.rewriting.calls import CALL, FUNCTION
from ircli.ops.nn import dropout
from ircli.ops.shape import resize_dim

TASKS = ("forward", "backward", "input_gradient", "weight_gradient")

function = OpDef(
    FUNCTION,
    "",
    "Defines a function for later calls. Its body takes arguments, and reads earlier values by name.",
    {"name": STRING},
    regions=("body",),
    effects=True,
)
function.types(lambda name, regions: ())

call = OpDef(
    CALL,
    "xs?...",
    "What the function yields for these arguments. The other attributes say which task of a schedule that is.",
    {"function": STRING, "task": one_of(*TASKS)(None), "micro_batch": COUNT(None), "chunk": COUNT(None)},
    variadic_results=True,
    accepts_stacks=True,
    effects=True,
)
call.declared(lambda results, *xs, **attrs: None)  # held against the function by `check_calls`

mesh_rows = OpDef(
    "mesh.rows",
    "x",
    "One micro-batch of x: from `start` to `stop` in each of the `blocks` shards along `axis`.",
    {"axis": AXIS, "start": COUNT, "stop": COUNT, "blocks": POSITIVE},
)


def count_rows(size: int, start: int, stop: int, blocks: int) -> int:
    """How many of `size` rows lie from `start` to `stop` in their shard. The last shards may be shorter, or empty."""
    full, rest = divmod(size, max(-(-size // blocks), 1))
    return full * (stop - start) + len(range(rest)[start:stop])


@mesh_rows.types
def _(x: TensorType, axis: int, start: int, stop: int, blocks: int) -> TensorType:
    if not start <= stop <= -(-x.shape[axis] // blocks):
        raise IllFormed(f"there are no rows {start}:{stop} in {blocks} shards")
    return x.reshaped(resize_dim(x.shape, axis, count_rows(x.shape[axis], start, stop, blocks)))


mesh_join_rows = OpDef(
    "mesh.join_rows",
    "xs...",
    "The whole batch from its micro-batches, which are concatenated in each of the `blocks` shards along `axis`.",
    {"axis": AXIS, "blocks": POSITIVE},
)


@mesh_join_rows.types
def _(*xs: TensorType, axis: int, blocks: int) -> TensorType:
    if len({(x.dtype, x.ndim, resize_dim(x.shape, axis, 0)) for x in xs}) > 1:
        raise IllFormed(f"the types must agree except along axis {axis}")
    return xs[0].reshaped(resize_dim(xs[0].shape, axis, sum(x.shape[axis] for x in xs)))


mesh_dropout = OpDef(
    "mesh.dropout",
    "x, step?",
    "dropout on one micro-batch, with the full batch's mask: a part lies at `offset` in its shard of `within`.",
    dropout.attrs,
)


@mesh_dropout.types
def _(x: TensorType, *step: TensorType, **attrs: Any) -> TensorType:
    if len(attrs["offset"] or ()) != x.ndim or len(attrs["within"] or ()) != x.ndim:
        raise IllFormed("needs offset and within, each with one entry per dimension")
    return x
