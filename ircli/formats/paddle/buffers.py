"""Finds the values of a dump whose buffers are written in place. Those are neither constants nor safe to share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise

from ircli.formats.paddle.catalog import find_rule
from ircli.formats.paddle.parsing.dump import Record

CALC_SYNCS = ("sync_calc_stream", "sync_calc_stream_", "c_sync_calc_stream", "c_sync_calc_stream_")
COMM_SYNCS = ("sync_comm_stream", "sync_comm_stream_", "c_sync_comm_stream", "c_sync_comm_stream_")
_REGROUPINGS = ("builtin.combine", "builtin.slice", "builtin.split", "dist_op.reshard", "share_data_")
_SHARING = {*_REGROUPINGS, *CALC_SYNCS, *COMM_SYNCS}


def mutable_values(records: Iterable[Record]) -> set[str]:
    """The ids of in-place targets, and of all values that may share a buffer with one."""
    sharers: defaultdict[str, list[str]] = defaultdict(list)
    worklist: list[str] = []
    for record in records:
        if record.name in _SHARING:
            group = [*filter(None, record.operands), *record.results]
            for one, other in pairwise(group):
                sharers[one].append(other)
                sharers[other].append(one)
        elif rule := find_rule(record.name):
            for result, operand in rule.writes.items():
                worklist += record.results[result : result + 1]
                worklist += filter(None, record.operands[operand : operand + 1])
    mutable: set[str] = set()
    while worklist:
        value = worklist.pop()
        mutable.add(value)
        worklist += sharers.pop(value, ())
    return mutable
