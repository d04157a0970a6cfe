"""Makes the process groups that a job's ops use, and on NCCL every connection between their members."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ircli.ir import Op, Program
from ircli.ops.collectives import is_asynchronous, transfers


class Communicator(NamedTuple):
    """Ops that the model keeps apart get different ones. Transfers go through one that spans the world."""

    members: tuple[int, ...]
    comm: int | None = None
    backend: str | None = None

    @staticmethod
    def of(op: Op, world: int) -> Communicator:
        members = op.attrs["group"] if op.kind.is_collective else range(world)
        return Communicator(tuple(sorted(members)), op.attrs["comm"], op.attrs["backend"])


class ProcessGroup(NamedTuple):
    """Torch's `handle`, and whether every op on it blocks, on all its members."""

    handle: Any
    blocks: bool


def needs_gloo(programs: Sequence[Program]) -> bool:
    """Ops that state gloo need not be in one order, which NCCL could not run."""
    return any(op.kind.communicates and op.attrs.get("backend") == "gloo" for each in programs for op in each.walk())


def make_groups(
    programs: Sequence[Program], library: str, device: torch.device, timeout: timedelta
) -> dict[Communicator, ProcessGroup]:
    """Every rank makes every group, in one order (G8). None is bound to a device, so none is split off (N9)."""
    world = len(programs)
    links: dict[Communicator, set[tuple[int, int]]] = {}  # senders and receivers
    overlapped = set()
    for rank, program in enumerate(programs):
        for op in program.walk():
            if op.kind.communicates and (op.kind.is_collective or any(transfers(op))):
                key, (sends, recvs) = Communicator.of(op, world), transfers(op)
                links.setdefault(key, set()).update([(rank, t.peer) for t in sends], [(t.peer, rank) for t in recvs])
                if is_asynchronous(op):
                    overlapped.add(key)
    groups = {}
    for key in links:
        is_default = library == "gloo" and key == Communicator(tuple(range(world)))
        handle = dist.group.WORLD if is_default else dist.new_group(list(key.members), timeout, library)
        if library == "nccl" and dist.get_rank() in key.members:
            _warm_up(handle, links[key], device)
        groups[key] = ProcessGroup(handle, key not in overlapped)
    return groups


def _warm_up(handle: Any, links: Collection[tuple[int, int]], device: torch.device) -> None:
    """NCCL blocks in a group's first call until all members come (N3), and in a link's until its other end does (N4).

    Here they all do. In the program, one `exchange` may meet transfers that its peers post one after another.
    """
    rank, batch = dist.get_rank(), []
    dist.all_reduce(torch.zeros(1, device=device), group=handle)
    for sender, receiver in sorted(links):
        if sender != receiver and rank in (sender, receiver):
            post, peer = (dist.isend, receiver) if rank == sender else (dist.irecv, sender)
            batch.append(dist.P2POp(post, torch.zeros(1, device=device), peer, handle))
    for work in dist.batch_isend_irecv(batch) if batch else ():
        work.wait()
    torch.cuda.synchronize()
