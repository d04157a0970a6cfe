"""Runs a script as a real gloo rank, and logs what c10d is asked to do: on_gloo.py FOLDER [--gpu] SCRIPT [ARG]..."""

import json
import os
import runpy
import sys

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FOLDER, ON_GPU = sys.argv[1], sys.argv[2] == "--gpu"
sys.argv = sys.argv[2 + ON_GPU :]
SCRIPT = sys.argv[0]
KINDS = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
calls = []


def log(function, given):
    kind = (
        function._opname.strip("_")
        .removesuffix("_coalesced")
        .removesuffix("_base")
        .removesuffix("_into_tensor")
        .removesuffix("_tensor")
    )
    kind = KINDS.get(kind, kind)
    if "process_group" in given:
        group = dist.ProcessGroup.unbox(given["process_group"])
    else:
        group = dist.distributed_c10d._resolve_process_group(given["group_name"])
    members = dist.get_process_group_ranks(group)
    side = "output" if kind == "scatter" else "input"
    tensors = tree_leaves(next(value for name, value in given.items() if name.startswith((side, "tensor"))))
    whom = [members[given[name]] for name in ("dst", "src") if name in given] or members
    root = members[given["root_rank"]] if "root_rank" in given else None
    frame = sys._getframe()
    while frame.f_code.co_filename != SCRIPT:
        frame = frame.f_back
    calls.append([frame.f_lineno, kind, whom, root, 0 if kind == "barrier" else sum(x.nbytes for x in tensors)])


class Logger(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) and kind.__name__ != "FakeTensor" for kind in types):
            return NotImplemented
        given = dict(zip((argument.name for argument in function._schema.arguments), args))
        if "c10d" in function.namespace and given.keys() & {"process_group", "group_name"}:
            log(function, given)
        if ON_GPU and function.namespace != "c10d":
            return run_operator(function, args, kwargs or {}, list_tensors((args, kwargs)))[0]
        return function(*args, **(kwargs or {}))


def make_gloo_group(original, size, rank, ranks, asked, store, name, **kwargs):
    group, store = original(
        size, rank, ranks, "gloo", store, name, **kwargs | {"backend_options": None, "device_id": None}
    )
    if store is not None:
        dist.distributed_c10d._world.pg_map[group] = asked, store
    return group, store


def divide_without_premul_sum(original, module, factor):
    original(module, factor)
    module.set_force_sum_reduction_for_comms(True)


if ON_GPU:
    from torch.distributed.fsdp import FSDPModule

    from ircli.capture.patching import patch, replace
    from ircli.capture.pytorch.accelerator import run_operator, take_over_accelerator
    from ircli.capture.pytorch.accelerator.placement import DeviceArguments
    from ircli.capture.pytorch.steps import Steps
    from ircli.capture.pytorch.tensors import list_tensors

    os.environ.update(TORCHDYNAMO_DISABLE="1", USE_HUB_KERNELS="NO")
    kept = take_over_accelerator(int(os.environ["WORLD_SIZE"]), lambda: None, link=None), Steps(lambda step: None)
    patch("_new_process_group_helper", dist.distributed_c10d)(make_gloo_group)
    replace(
        dist.distributed_c10d, is_nccl_available=lambda: True, _get_default_timeout=lambda _: dist.default_pg_timeout
    )
    patch("set_gradient_divide_factor", FSDPModule)(divide_without_premul_sum)
    DeviceArguments().__enter__()
with Logger():
    runpy.run_path(SCRIPT, run_name="__main__")
with open(f"{FOLDER}/calls{os.environ['RANK']}.json", "w") as file:
    json.dump(calls, file)
