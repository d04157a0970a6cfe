"""What collectives do: from the operands of all members to the results of all."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ircli.ir import Shape
from ircli.ops import collectives as ops
from ircli.runtime.arrays import Array
from ircli.runtime.inputs.partials import reduce_partials
from ircli.runtime.kernels import kernel

Members = Sequence[list[Array]]  # the operands or the results of each member, in group order


def _all_reduce(members: Members, reduce: str = "sum", **attrs: Any) -> list[list[Array]]:
    return [[reduce_partials(reduce, terms) for terms in zip(*members)]] * len(members)


def _all_gather(members: Members, axis: int, **attrs: Any) -> list[list[Array]]:
    return [[np.concatenate(shards, axis) for shards in zip(*members)]] * len(members)


def _dealt(xs: Sequence[Array], group: ops.Group, axis: int, sizes: Shape | None, **attrs: Any) -> list[list[Array]]:
    cut = [np.split(x, list(accumulate(ops.shard_sizes(x.shape[axis], group, sizes)))[:-1], axis) for x in xs]
    return [list(shards) for shards in zip(*cut)]


def _all_to_all(members: Members, split_axis: int, concat_axis: int, **attrs: Any) -> list[list[Array]]:
    sent = [np.split(x, len(members), split_axis) for (x,) in members]
    return [[np.concatenate(arriving, concat_axis)] for arriving in zip(*sent)]


def _of_root(members: Members, group: ops.Group, root: int, **attrs: Any) -> list[Array]:
    return members[group.index(root)]


def _for_root(results: Members, group: ops.Group, root: int, **attrs: Any) -> list[list[Array]]:
    zeros = [np.broadcast_to(np.zeros((), x.dtype), x.shape) for x in results[0]]
    return [own if member == root else zeros for member, own in zip(group, results)]


kernel(ops.all_reduce)(_all_reduce)
kernel(ops.barrier)(_all_reduce)
kernel(ops.all_gather)(_all_gather)
kernel(ops.reduce_scatter)(lambda members, **attrs: _dealt(_all_reduce(members, **attrs)[0], **attrs))
kernel(ops.all_to_all)(_all_to_all)
kernel(ops.broadcast)(lambda members, **attrs: [_of_root(members, **attrs)] * len(members))
kernel(ops.reduce_)(lambda members, **attrs: _for_root(_all_reduce(members, **attrs), **attrs))
kernel(ops.gather)(lambda members, **attrs: _for_root(_all_gather(members, **attrs), **attrs))
kernel(ops.scatter)(lambda members, **attrs: _dealt(_of_root(members, **attrs), **attrs))
