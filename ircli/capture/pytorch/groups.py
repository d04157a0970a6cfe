"""Gives the script process groups that open no socket, whichever backend it asks for."""

from __future__ import annotations

import inspect
import os
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import c10d_logger
from torch.distributed import distributed_c10d as c10d

from ircli.capture.link import Job, Link
from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch
from ircli.capture.pytorch.c10d import C10dRecorder
from ircli.capture.pytorch.collectives import Group

_BACKEND = "ircli"


def take_over_groups(job: Job, link: Link, recorder: C10dRecorder) -> None:
    def backend(options: Any, _: Any) -> Any:
        """It gives the group its rank and size. No call reaches it."""
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    dist.Backend.register_backend(_BACKEND, backend, extended_api=True, devices=["cpu"])

    @patch("init_process_group", c10d)
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        for name, ours in (("rank", link.rank), ("world_size", job.world)):
            if given.get(name, -1) not in (-1, ours):
                message = f"the script gives init_process_group {name}={given[name]}, where it is {ours}"
                hint = "take RANK and WORLD_SIZE from the environment, or change --world"
                link.refuse(message, find_user_line(), hint)
        store = dist.HashStore() if job.fake else dist.FileStore(os.path.join(job.folder, "store"))
        original(given.get("backend") or "gloo", store=store, rank=link.rank, world_size=job.world)

    @patch("_new_process_group_helper", c10d)
    def _(original: Any, size: int, rank: int, ranks: Any, asked: str, store: Any, name: str, **kwargs: Any) -> Any:
        kwargs |= {"backend_options": None, "device_id": None}
        group, store = original(size, rank, ranks, _BACKEND, store, name, **kwargs)
        if store is not None:
            c10d._world.pg_map[group] = asked, store  # `get_backend` tells the script what it asked for
            members = tuple(map(int, ranks or range(size)))
            recorder.groups[group.group_name] = Group(group.group_name, members, "nccl" in asked)
        return group, store

    @patch("batch_isend_irecv", c10d)
    def _(original: Any, transfers: Any) -> Any:
        recorder.begin_batch()
        try:
            return original(transfers)
        finally:
            recorder.end_batch()

    patch("_start_coalescing", dist.ProcessGroup)(lambda original, group, device: recorder.begin_batch())
    patch("_end_coalescing", dist.ProcessGroup)(lambda original, group, device: recorder.end_batch())
    patch("is_nccl_available", c10d)(lambda original: True)
    patch("_get_default_timeout", c10d)(lambda original, backend: original(dist.Backend.GLOO))
    patch("_get_msg_dict", c10d_logger)(lambda original, *args, **kwargs: {})  # it would ask NCCL for its version

    def refuse_to_spawn(original: Any, *args: Any, **kwargs: Any) -> None:
        hint = "capture starts the ranks, as torchrun does: call the function with RANK and WORLD_SIZE instead"
        link.refuse("the script starts rank processes of its own", find_user_line(), hint)

    for name in ("spawn", "start_processes"):
        patch(name, torch.multiprocessing)(refuse_to_spawn)
