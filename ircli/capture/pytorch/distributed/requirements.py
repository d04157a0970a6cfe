"""What each backend requires of a call's tensors. Where the real one raises, so does the recorded call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ircli.capture.pytorch.accelerator.placement import CPU, known_device, thread
from ircli.capture.pytorch.tensors import Window, list_tensors
from ircli.comm.backends import G6, N7, N8, Rule

TRANSFERS = ("send", "recv_", "recv_any_source_")
_IN_PLACE = ("allreduce_", "reduce_", "broadcast_")


def _refusal(message: str, rule: Rule) -> RuntimeError:
    error = RuntimeError(message)
    error.add_note(f"The real backend raises here too, by {rule}")
    return error


def check_tensors(name: str, backend: str | None, members: int, arguments: Sequence[Any]) -> None:
    """Lists of tensors that a backend copies into one buffer may be laid out in any way."""
    tensors = list_tensors(arguments)
    lists = [x if isinstance(x, list) else [x] for x in arguments]
    direct = [x for listed in lists for x in listed if isinstance(x, torch.Tensor)]
    if backend and any(x.dtype == torch.int16 for x in tensors) and (backend == "nccl" or name not in TRANSFERS):
        raise _refusal(f"{backend} cannot communicate int16", N8 if backend == "nccl" else G6)
    if backend == "nccl" and name != "barrier":
        if not thread.in_kernel and any(known_device(x) == CPU for x in tensors):
            raise _refusal("No backend type associated with device type cpu", N7)
        if not all(Window.of(x).is_dense if name in TRANSFERS else _is_contiguous(x) for x in direct):
            raise _refusal("Tensors must be contiguous", N7)
    elif backend == "gloo":
        if name in (*TRANSFERS, "alltoall_base_", "alltoall_") and not all(x.is_contiguous() for x in direct):
            raise _refusal("tensor has to be contiguous", G6)
        if (shapes := _gathered_shapes(name, members, arguments)) and len(set(shapes)) > 1:
            raise _refusal(f"invalid tensor size: gloo gathers equal shapes, not {sorted(map(list, set(shapes)))}", G6)


def _is_contiguous(x: torch.Tensor) -> bool:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return bool(x.is_contiguous() or (x.ndim in formats and x.is_contiguous(memory_format=formats[x.ndim])))


def _gathered_shapes(name: str, members: int, arguments: Sequence[Any]) -> list[tuple[int, ...]]:
    """Those of a rank's own shard, and of all the members'."""
    if name == "_allgather_base_" and arguments[0].ndim:
        return [tuple(x.shape) for x in (arguments[1], arguments[0].chunk(members)[0])]
    if name in ("allgather_", "gather_", "scatter_"):
        return [tuple(x.shape) for x in list_tensors(arguments[:2])]
    return []


def takes_other_elements(name: str, backend: str | None, arguments: Sequence[Any]) -> bool:
    """Gloo reads and writes a run of memory, so it is silently wrong on a tensor with gaps."""
    return backend == "gloo" and name in _IN_PLACE and not all(Window.of(x).is_dense for x in arguments[0])
