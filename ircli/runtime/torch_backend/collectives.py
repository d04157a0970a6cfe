"""One rank's part in each collective.

A kernel here is a generator over a `Team` and the rank's own operands. It posts its work, yields the handles, and
returns its results once they are done. An asynchronous op posts nothing after its first yield, so it keeps its
place on its communicator however late it is waited for.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ircli.ir import Shape
from ircli.ir.movement import Group, shard_sizes
from ircli.ops import collectives as ops
from ircli.ops import routing
from ircli.ops.shape import resize_dim
from ircli.runtime.moe_routing import check_announced, sides
from ircli.runtime.torch_backend.tensors import from_array, kernel, to_array
from ircli.runtime.torch_backend.wire import Kind, as_terms, from_terms, kind_of, nbytes, pack_tensors, unpack_tensors

T = TypeVar("T")
Posting = Generator[list[Any], None, list[Tensor]]

_REDUCTIONS = {"sum": "SUM", "avg": "SUM", "max": "MAX", "min": "MIN", "prod": "PRODUCT"}


class Team(NamedTuple):
    """A rank among the members of a `group`. Torch's own group, the `handle`, has them sorted.

    Only if every member `blocks` may a kernel post again after its first yield.
    """

    rank: int
    group: Group
    handle: Any
    device: torch.device
    blocks: bool

    def by_rank(self, in_group_order: Iterable[T]) -> list[T]:
        given = dict(zip(self.group, in_group_order, strict=True))
        return [given[member] for member in sorted(self.group)]

    def in_group_order(self, by_rank: Iterable[T]) -> list[T]:
        given = dict(zip(sorted(self.group), by_rank, strict=True))
        return [given[member] for member in self.group]

    def buffer(self, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.uint8, device=self.device)

    def post(self, function: Any, *arguments: Any, reduce: str | None = None) -> Any:
        reducing = {"op": getattr(dist.ReduceOp, _REDUCTIONS[reduce])} if reduce else {}
        return function(*arguments, **reducing, group=self.handle, async_op=True)


def _member_kinds(x: Tensor, team: Team, axis: int, sizes: Shape | None) -> list[Kind]:
    """What each member holds, if this one holds x."""
    return [(resize_dim(tuple(x.shape), axis, size), x.dtype) for size in sizes or [x.shape[axis]] * len(team.group)]


def _split(x: Tensor, team: Team, axis: int, sizes: Shape | None) -> list[Tensor]:
    return list(x.split(shard_sizes(x.shape[axis], team.group, sizes), axis))


def _by_dtype(tensors: Sequence[Tensor]) -> Mapping[torch.dtype, list[int]]:
    places: dict[torch.dtype, list[int]] = {}
    for place, x in enumerate(tensors):
        places.setdefault(x.dtype, []).append(place)
    return places


def _swap(team: Team, outgoing: Sequence[Sequence[Tensor]], incoming: Sequence[Sequence[Kind]]) -> Posting:
    """Sends each member its list of tensors, and gives those that arrive, as one list in group order."""
    payloads = team.by_rank(pack_tensors(xs) if xs else team.buffer(0) for xs in outgoing)
    sizes = team.by_rank(map(nbytes, incoming))
    arrived = team.buffer(sum(sizes))
    yield [team.post(dist.all_to_all_single, arrived, torch.cat(payloads), sizes, list(map(len, payloads)))]
    buffers = team.in_group_order(arrived.split(sizes))
    return [x for buffer, kinds in zip(buffers, incoming) if kinds for x in unpack_tensors(buffer, kinds)]


@kernel(ops.all_reduce)
def all_reduce(team: Team, *xs: Tensor, reduce: str = "sum", **attrs: Any) -> Posting:
    terms = [as_terms(x, reduce) for x in xs]
    buckets = [(places, torch.cat([terms[place] for place in places])) for places in _by_dtype(terms).values()]
    yield [team.post(dist.all_reduce, bucket, reduce=reduce) for _, bucket in buckets]
    for places, bucket in buckets:
        for place, total in zip(places, bucket.split([len(terms[place]) for place in places])):
            terms[place] = total
    return [from_terms(total, reduce, len(team.group), kind_of(x)) for total, x in zip(terms, xs)]


@kernel(ops.barrier)
def barrier(team: Team, *xs: Tensor, **attrs: Any) -> Posting:
    # One more element, so that even an empty tensor makes the members wait.
    sums = yield from all_reduce(team, *xs, team.buffer(1).int())
    return sums[:-1]


kernel(ops.monitored_barrier)(barrier)
kernel(ops.connect)(barrier)  # all groups are made before the first op, so only the wait is left


@kernel(ops.reduce_)
def reduce_(team: Team, x: Tensor, root: int, reduce: str, **attrs: Any) -> Posting:
    total = as_terms(x, reduce).clone()
    yield [team.post(dist.reduce, total, root, reduce=reduce)]
    return [from_terms(total, reduce, len(team.group), kind_of(x)) if team.rank == root else torch.zeros_like(x)]


@kernel(ops.reduce_scatter)
def reduce_scatter(team: Team, *xs: Tensor, axis: int, reduce: str, sizes: Shape | None, **attrs: Any) -> Posting:
    split, own = [_split(x, team, axis, sizes) for x in xs], team.group.index(team.rank)
    members = [[as_terms(shard, reduce) for shard in shards] for shards in zip(*split)]
    totals, buckets, posted = list(members[own]), [], []
    for places in _by_dtype(totals).values():
        blocks = [torch.cat([terms[place] for place in places]) for terms in members]
        buckets.append((places, bucket := torch.empty_like(blocks[own])))
        posted.append(team.post(dist.reduce_scatter, bucket, team.by_rank(blocks), reduce=reduce))
    yield posted
    for places, bucket in buckets:
        for place, total in zip(places, bucket.split([len(totals[place]) for place in places])):
            totals[place] = total
    return [from_terms(total, reduce, len(members), kind_of(shards[own])) for total, shards in zip(totals, split)]


@kernel(ops.all_gather)
def all_gather(team: Team, *xs: Tensor, axis: int, sizes: Shape | None, **attrs: Any) -> Posting:
    members = list(zip(*(_member_kinds(x, team, axis, sizes) for x in xs)))
    longest = max(map(nbytes, members))  # gloo gathers equal shards only
    own, arrived = pack_tensors(xs), [team.buffer(longest) for _ in members]
    yield [team.post(dist.all_gather, arrived, torch.cat([own, team.buffer(longest - len(own))]))]
    return [torch.cat(shards, axis) for shards in zip(*map(unpack_tensors, team.in_group_order(arrived), members))]


@kernel(ops.broadcast)
def broadcast(team: Team, x: Tensor, root: int, **attrs: Any) -> Posting:
    buffer = pack_tensors([x])
    yield [team.post(dist.broadcast, buffer, root)]
    return unpack_tensors(buffer, [kind_of(x)])


@kernel(ops.all_to_all)
def all_to_all(team: Team, x: Tensor, split_axis: int, concat_axis: int, **attrs: Any) -> Posting:
    shards = _split(x, team, split_axis, None)
    arrived = yield from _swap(team, [[shard] for shard in shards], [[kind_of(shard)] for shard in shards])
    return [torch.cat(arrived, concat_axis)]


@kernel(ops.gather)
def gather(team: Team, x: Tensor, root: int, axis: int, sizes: Shape | None, **attrs: Any) -> Posting:
    kinds, is_root = _member_kinds(x, team, axis, sizes), team.rank == root
    outgoing = [[x] * (member == root) for member in team.group]
    arrived = yield from _swap(team, outgoing, [[kind] * is_root for kind in kinds])
    return [torch.cat(arrived if is_root else [x.new_zeros(shape) for shape, _ in kinds], axis)]


@kernel(ops.scatter)
def scatter(team: Team, x: Tensor, root: int, axis: int, sizes: Shape | None, **attrs: Any) -> Posting:
    shards = _split(x, team, axis, sizes)
    incoming = [[kind_of(shards[team.group.index(team.rank)])] * (member == root) for member in team.group]
    return (yield from _swap(team, [[shard] * (team.rank == root) for shard in shards], incoming))


def _route(team: Team, x: Tensor, *counts: Tensor, outbound: bool, capacity: int, **attrs: Any) -> Posting:
    sending, receiving = sides(list(map(to_array, counts)), len(team.group), len(x), capacity, outbound)
    row, announced = tuple(x.shape[1:]), from_array(sending.counts, team.device)
    payloads = x[from_array(sending.rows, team.device)].split(sending.per_member)
    if team.blocks:  # gloo aborts on more rows than expected, so ask first where we can
        told = yield from _swap(team, [[tally] for tally in announced], [[kind_of(tally)] for tally in announced])
        check_announced(team.rank, team.group, receiving.counts, np.array(list(map(to_array, told))))
    outgoing = [[tally, payload] for tally, payload in zip(announced, payloads)]
    incoming = [[kind_of(announced[0]), ((count, *row), x.dtype)] for count in receiving.per_member]
    arrived = yield from _swap(team, outgoing, incoming)
    check_announced(team.rank, team.group, receiving.counts, np.array(list(map(to_array, arrived[::2]))))
    y = x.new_zeros((capacity, *row))
    y[from_array(receiving.rows, team.device)] = torch.cat(arrived[1::2])
    return [y]


kernel(routing.global_scatter)(partial(_route, outbound=True))
kernel(routing.global_gather)(partial(_route, outbound=False))
