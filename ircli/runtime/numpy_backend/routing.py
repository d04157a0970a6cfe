"""Rows routed to experts and back."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ircli.ir.movement import Group
from ircli.ops import routing as ops
from ircli.runtime.array_movement import Members
from ircli.runtime.arrays import Array
from ircli.runtime.kernels import kernel
from ircli.runtime.moe_routing import check_announced, sides


def _route(members: Members, outbound: bool, group: Group, capacity: int, **attrs: Any) -> list[list[Array]]:
    sending, receiving = zip(*(sides(counts, len(group), len(x), capacity, outbound) for x, *counts in members))
    payloads = [np.split(x[side.rows], np.cumsum(side.per_member)[:-1]) for (x, *_), side in zip(members, sending)]
    results = []
    for place, (side, arriving) in enumerate(zip(receiving, zip(*payloads))):
        check_announced(group[place], group, side.counts, np.array([sender.counts[place] for sender in sending]))
        y = np.zeros((capacity, *arriving[0].shape[1:]), arriving[0].dtype)
        y[side.rows] = np.concatenate(arriving)
        results.append([y])
    return results


kernel(ops.global_scatter)(partial(_route, outbound=True))
kernel(ops.global_gather)(partial(_route, outbound=False))
