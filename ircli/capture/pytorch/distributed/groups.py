"""Gives the script process groups that open no socket, and records how each is made."""

from __future__ import annotations

import inspect
import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import c10d_logger
from torch.distributed import distributed_c10d as c10d

from ircli.capture.link import Job, Link, Step
from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch, replace
from ircli.capture.pytorch.distributed.c10d import C10dRecorder, choose_backend
from ircli.capture.pytorch.distributed.communicators import Communicator, Group

_BACKEND = "ircli"
_UNNAMED = {"cpu": "gloo", "cuda": "nccl"}  # the script may be meant for either kind of machine


class _NcclOptions(SimpleNamespace):
    def __init__(self, is_high_priority_stream: bool = False) -> None:
        super().__init__(is_high_priority_stream=is_high_priority_stream, config=SimpleNamespace())


class _Groups:
    def __init__(self, job: Job, link: Link, recorder: C10dRecorder) -> None:
        self._job, self._link, self._recorder = job, link, recorder
        self._worlds = 0  # how often the script has called init_process_group
        self._split_name: str | None = None

    def initialize(self, original: Any, *args: Any, **kwargs: Any) -> None:
        link, world = self._link, self._job.world
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        rank = given["rank"] if given.get("rank", -1) != -1 else int(os.environ.get("RANK", link.rank))
        if link.inherited and self._worlds:
            link.refuse("a rank starts a process that makes a process group of its own", find_user_line())
        if link.inherited:
            link.claim(min(max(rank, 0), world - 1))
        size = given["world_size"] if given.get("world_size", -1) != -1 else int(os.environ.get("WORLD_SIZE", world))
        for name, theirs, ours in (("world_size", size, world), ("rank", rank, link.rank)):
            if theirs != ours:
                message = f"the script gives init_process_group {name}={theirs}, where it is {ours}"
                link.refuse(
                    message, find_user_line(), "take RANK and WORLD_SIZE from the environment, or change --world"
                )
        link.send(Step(0))
        self._worlds += 1
        store = self.open_store(port=f"{link.run}.{self._worlds}")
        original(given.get("backend"), store=store, rank=rank, world_size=world, device_id=given.get("device_id"))

    def open_store(self, host_name: str = "", port: object = 0, *args: Any, **kwargs: Any) -> Any:
        """In place of a `TCPStore`."""
        return dist.HashStore() if self._job.fake else dist.FileStore(os.path.join(self._job.folder, f"store{port}"))

    def make_group(
        self, original: Any, size: int, rank: int, ranks: Any, asked: Any, store: Any, name: str, **kwargs: Any
    ) -> Any:
        device, asked = kwargs.pop("device_id", None), dist.Backend(asked)
        is_named, config = asked != dist.Backend.UNDEFINED, dist.BackendConfig(asked)
        named = config.get_device_backend_map() if is_named else _UNNAMED
        backends = {kind: str(each) if each in _UNNAMED.values() else None for kind, each in named.items()}
        is_eager = device is not None and "nccl" in backends.values()
        own_name, self._split_name = self._split_name, None
        if ranks and is_eager and not own_name and c10d._get_default_group().bound_device_id:
            own_name = self._split(c10d._get_default_group())
        handle, store = original(size, rank, ranks, _BACKEND, store, name, **kwargs | {"backend_options": None})
        if store is None or handle.group_name != name:
            return handle, store  # this rank is no member, or the group is one that it has
        c10d._world.pg_map[handle] = asked, store  # `get_backend` tells the script what it asked for
        c10d._world.pg_backend_config[handle] = str(config)
        handle.bound_device_id = device
        # Names begin again with each world, and with each worker that is the rank.
        prefix = f"{self._link.run}.{self._worlds}." if self._link.run or self._worlds > 1 else ""
        members = tuple(map(int, ranks or range(size)))
        group = Group(own_name or prefix + name, members, backends, is_eager, find_user_line())
        described = kwargs.get("group_desc")
        group.label = described and described.removeprefix("mesh_") if ranks else "world"
        self._recorder.groups[name] = group
        if own_name:
            group.connected.add(Communicator(group, "nccl"))
        for backend in dict.fromkeys(backends.values()):
            if (backend == "gloo" and is_named) or (backend == "nccl" and is_eager):
                self._recorder.connect(Communicator(group, backend), "new_group")
        return handle, store

    def make_mesh_group(self, original: Any, layout: Any, ranks: Any, dim_name: str, *args: Any) -> Any:
        """A dimension that spans the world uses the default group, and so gives that its name."""
        name = original(layout, ranks, dim_name, *args)
        group = self._recorder.groups.get(name)
        if group and group.label == "world" and not dim_name.startswith("dim_"):
            group.label = dim_name
        return name

    def _split(self, parent: Any) -> str:
        """Gives the name of the groups that come of it. Their members meet by the split, and not by c10d's name."""
        group = self._recorder.groups[parent.group_name]
        self._recorder.connect(Communicator(group, "nccl"), "split")
        group.splits += 1
        return f"{group.name}.split{group.splits}"

    def split_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if not given.get("split_ranks") or not c10d._get_default_group().bound_device_id:
            return original(*args, **kwargs)  # which raises
        parent = given.get("parent_pg") or c10d._get_default_group()
        name, members = self._split(parent), dist.get_process_group_ranks(parent)
        own = next((sorted(ranks) for ranks in given["split_ranks"] if parent.rank() in ranks), None)
        if own is None:
            return None
        self._split_name, backend = name, given.get("backend") or dist.get_backend(parent)
        ranks, described = [members[index] for index in own], given.get("group_desc")
        return dist.new_group(
            ranks, None, backend, use_local_synchronization=True, group_desc=described, sort_ranks=False
        )

    def post_batch(self, original: Any, transfers: Any) -> list[Any]:
        """NCCL gives one handle for all, and gloo one for each."""
        c10d._check_p2p_op_list(transfers)
        group = self._recorder.groups[(transfers[0].group or c10d._get_default_group()).group_name]
        is_one_call = choose_backend(group, [transfers[0].tensor]) != "gloo"
        if is_one_call:
            self._recorder.begin_batch()
        try:
            works = [each.op(each.tensor, each.peer, each.group, each.tag) for each in transfers]
        finally:
            batch = [self._recorder.end_batch()] if is_one_call else None
        return batch or works


def take_over_groups(job: Job, link: Link, recorder: C10dRecorder) -> None:
    def backend(options: Any, _: Any) -> Any:
        """It gives the group its rank and size. No call reaches it."""
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    def set_reduction(original: Any, options: Any, reduction: Any) -> None:
        recorder.note_reduction(reduction)
        original(options, reduction)

    def list_devices(handle: Any) -> list[torch.device]:
        return list(map(torch.device, dist.BackendConfig(dist.get_backend(handle)).get_device_backend_map()))

    dist.Backend.register_backend(_BACKEND, backend, extended_api=True, devices=["cpu", "cuda"])
    groups = _Groups(job, link, recorder)
    patch("init_process_group", c10d)(groups.initialize)
    patch("_new_process_group_helper", c10d)(groups.make_group)
    mesh = dist.device_mesh.DeviceMesh
    mesh._init_one_process_group = staticmethod(partial(groups.make_mesh_group, mesh._init_one_process_group))
    patch("split_group", c10d)(groups.split_group)
    patch("batch_isend_irecv", c10d)(groups.post_batch)
    for name in ("isend", "irecv"):
        patch(name, c10d)(lambda original, *args, **kwargs: recorder.guard_transfer(original(*args, **kwargs)))
    patch("_start_coalescing", dist.ProcessGroup)(lambda original, group, device: recorder.begin_batch())
    patch("_end_coalescing", dist.ProcessGroup)(lambda original, group, device: recorder.end_batch())
    for options in (
        c10d.AllreduceOptions,
        c10d.AllreduceCoalescedOptions,
        c10d.ReduceOptions,
        c10d.ReduceScatterOptions,
    ):
        options.reduceOp = property(options.reduceOp.fget, partial(set_reduction, options.reduceOp.fset))
    dist.ProcessGroup._device_types = property(list_devices)
    replace(
        c10d,
        is_nccl_available=lambda: True,
        _get_split_source=lambda group: None,
        _get_default_timeout=lambda backend: dist.default_pg_timeout,
    )
    nccl = type("ProcessGroupNCCL", (), {"Options": _NcclOptions})
    store = type("TCPStore", (), {"__new__": lambda cls, *args, **kwargs: groups.open_store(*args, **kwargs)})
    replace(dist, ProcessGroupNCCL=nccl, TCPStore=store)
    c10d.ProcessGroupNCCL = nccl
    replace(c10d_logger, _get_msg_dict=lambda *args, **kwargs: {})  # it would ask NCCL for its version
