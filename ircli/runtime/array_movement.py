"""The numpy kernel of every collective that declares its movement."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ircli.ir import Shape
from ircli.ir.movement import Group, Movement, shard_sizes
from ircli.runtime.arrays import Array
from ircli.runtime.inputs.partials import reduce_partials

Members = Sequence[list[Array]]  # the operands or the results of each member, in group order


class _Arrays:
    def split(self, x: Array, axis: int, group: Group, sizes: Shape | None) -> Sequence[Array]:
        return np.split(x, list(accumulate(shard_sizes(x.shape[axis], group, sizes)))[:-1], axis)

    def concat(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    def reduce(self, parts: Sequence[Array], reduction: str) -> Array:
        return reduce_partials(reduction, parts)

    def zeros_like(self, x: Array) -> Array:
        return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def move_arrays(movement: Movement, members: Members, **attrs: Any) -> list[list[Array]]:
    results = [movement.deliver(operands, attrs, _Arrays()) for operands in zip(*members)]
    return [[result[index] for result in results] for index in range(len(members))]
