"""Halo exchange along an op's seam: each rank fetches the strips that it lacks, and joins its shard of the results."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

from ircli.ir import Layout, Op, Rule, Seam, Strip, TensorType, rule_of
from ircli.ir.boxes import Span, shard_span
from ircli.ir.dtypes import WIDTH, concrete
from ircli.ir.layout import Axes
from ircli.ir.mesh import count_shards
from ircli.ir.signatures import once_per_signature
from ircli.sharding.axes import merge_axes, shard_spans


class Move(NamedTuple):
    """A strip of the `sender`'s shard that is the next part of the `receiver`'s. Both are shard numbers."""

    sender: int
    receiver: int
    result: int
    strip: Strip


@once_per_signature
def halo_axes(op: Op) -> Axes:
    """The axes that shard the seam of an op in a partitioned program."""
    layout = op.results[0].layout if op.kind.factor_rule and op.results else None
    seam = rule_of(op).seam if layout and layout.axes else None
    return layout.dim_axes[seam.axis] if layout and seam else ()


@cache
def can_exchange_halo(rule: Rule, axes: Axes) -> bool:
    """A shard must show where it lies, so that it can be proved: by a strip of an operand, or by its length."""
    seam = rule.seam
    if seam is None or 0 in rule.sizes:
        return False
    if count_shards(axes) == 1 or axes != merge_axes(axis for axis in axes if axis.size > 1):
        return False
    for result in range(len(seam.strips)):
        length, count = seam.length(result), count_shards(axes)
        spans = shard_spans(length, axes)
        if spans != [shard_span((0, length), count, index) for index in range(count)]:
            return False
        for span in spans:
            if {strip.operand for _, strip in seam.within(result, span)} == {None}:
                return False
    return True


def moves_of(seam: Seam, axes: Axes, operands: Sequence[TensorType]) -> list[Move]:
    """In the order in which each rank joins them. Along the seam an operand is sharded over `axes`, or replicated."""
    lengths = [x.shape[seam.axis] if x.layout and x.layout.dim_axes[seam.axis] else None for x in operands]
    return _plan_moves(seam, axes, tuple(lengths))


def fetched_bytes(seam: Seam, operands: Sequence[TensorType], result: Layout) -> Counter[int]:
    """By the number of each shard along the seam."""
    lacking: Counter[int] = Counter()
    across = prod(size for dim, size in enumerate(result.largest_shard(operands[0].shape)) if dim != seam.axis)
    for move in moves_of(seam, result.dim_axes[seam.axis], operands):
        if move.sender != move.receiver:
            lacking[move.receiver] += move.strip.length * across * WIDTH[concrete(operands[0].dtype)]
    return lacking


@cache
def _plan_moves(seam: Seam, axes: Axes, lengths: tuple[int | None, ...]) -> list[Move]:
    moves = []
    for result in range(len(seam.strips)):
        for receiver, span in enumerate(shard_spans(seam.length(result), axes)):
            for _, strip in seam.within(result, span):
                length = None if strip.operand is None else lengths[strip.operand]
                held = [(receiver, strip)] if length is None else _holders(strip, shard_spans(length, axes))
                moves += [Move(sender, receiver, result, part) for sender, part in held]
    return moves


def _holders(strip: Strip, shards: Sequence[Span]) -> Iterator[tuple[int, Strip]]:
    """The parts of a strip, each counted from the start of the shard that has it."""
    at = strip.start
    while at < strip.stop:
        index = bisect_right(shards, at, key=lambda span: span[1])
        start, stop = shards[index]
        yield index, Strip(strip.operand, at - start, min(stop, strip.stop) - start)
        at = stop
