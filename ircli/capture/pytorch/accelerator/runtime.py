"""`torch.cuda` and `torch.accelerator`: devices, statistics and autocast."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from ircli.capture.patching import patch, replace
from ircli.capture.pytorch.accelerator.placement import as_device, process
from ircli.capture.pytorch.accelerator.streams import Event, Stream, streams, use_stream

_MEMORY = 85_017_493_504
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=132,
    max_threads_per_multi_processor=2048,
    warp_size=32,
    L2_cache_size=50 << 20,
    shared_memory_per_block=48 << 10,
    regs_per_multiprocessor=65536,
    is_integrated=0,
    is_multi_gpu_board=0,
    gcnArchName="NVIDIA H100 80GB HBM3",
    uuid="00000000-0000-0000-0000-000000000000",
    pci_bus_id=0,
    pci_device_id=0,
    pci_domain_id=0,
)
_ANSWERS: dict[Any, dict[str, Any]] = {
    torch.cuda: {
        "is_available": True,
        "is_bf16_supported": True,
        "is_tf32_supported": True,
        "can_device_access_peer": True,
        "get_device_properties": _PROPERTIES,
        "get_arch_list": ["sm_90"],
        "get_allocator_backend": "native",
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_summary": "",
        "list_gpu_processes": "",
        "memory_snapshot": [],
        "get_per_process_memory_fraction": 1.0,
        **dict.fromkeys(("utilization", "memory_usage", "device_memory_used", "temperature", "power_draw"), 0),
        **dict.fromkeys(("clock_rate", "get_sync_debug_mode"), 0),
        **dict.fromkeys(("init", "empty_cache", "ipc_collect", "set_sync_debug_mode")),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_accumulated_memory_stats")),
        **dict.fromkeys(("reset_peak_host_memory_stats", "set_per_process_memory_fraction")),
    },
    torch.cuda.memory: {
        "_snapshot": {"segments": [], "device_traces": []},
        **dict.fromkeys(("_record_memory_history", "_dump_snapshot", "_set_allocator_settings")),
    },
    torch.cuda.nvtx: dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), 0),
    torch.cuda.profiler: dict.fromkeys(("start", "stop")),
    torch.cuda.nccl: {"version": (2, 30, 7), "is_available": True},
    torch.backends.cuda: {"is_built": True},
    torch.accelerator: dict.fromkeys(("empty_host_cache",)),
}
# The names in `torch.accelerator` that differ from those in `torch.cuda`.
_RENAMED = {"current_device_index": "current_device", "set_device_index": "set_device", "device_index": "device"}
_RENAMED |= {"current_device_idx": "current_device", "set_device_idx": "set_device", "get_memory_info": "mem_get_info"}


class _Statistics(dict[str, int]):
    """No memory is in use, whichever figure is asked for."""

    def __missing__(self, name: str) -> int:
        return 0

    def get(self, name: str, default: Any = None) -> int:
        return 0


def _set_device(device: Any) -> None:
    if not (isinstance(device, int) and device < 0) and device is not None:
        process.current = as_device(device)


@contextmanager
def _on_device(device: Any) -> Iterator[None]:
    outer = process.current
    _set_device(device if device is None or isinstance(device, int) or as_device(device).type == "cuda" else None)
    try:
        yield
    finally:
        process.current = outer


def _answer(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _take_over_autocast() -> None:
    """The kernels are the CPU's, so its autocast follows the GPU's."""

    def follow(original: Any, device_type: Any, *value: Any) -> None:
        original(device_type, *value)
        if device_type == "cuda":
            enabled = torch.is_autocast_enabled("cuda")
            torch.set_autocast_enabled("cpu", enabled)
            torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda") if enabled else torch.bfloat16)

    patch("set_autocast_enabled", torch)(follow)
    patch("set_autocast_dtype", torch)(follow)


def take_over_runtime(count: int, synchronize: Callable[[], None]) -> None:
    gpu = torch.device("cuda")

    def wait_for_all(device: Any = None) -> None:
        synchronize()
        streams.default.synchronize()

    for module, answers in _ANSWERS.items():
        replace(module, True, **{name: _answer(value) for name, value in answers.items()})
    replace(
        torch.cuda,
        device_count=_answer(count),
        current_device=lambda: process.current.index,
        set_device=_set_device,
        device=_on_device,
        device_of=lambda tensor: _on_device(tensor.device),
        synchronize=wait_for_all,
        memory_stats=lambda device=None: _Statistics(),
        memory_stats_as_nested_dict=lambda device=None: defaultdict(lambda: defaultdict(lambda: defaultdict(int))),
        Stream=Stream,
        ExternalStream=Stream,
        Event=Event,
        current_stream=lambda device=None: streams.current,
        default_stream=_answer(streams.default),
        set_stream=streams.switch,
        stream=use_stream,
        StreamContext=use_stream,
    )
    replace(torch, Stream=Stream, Event=Event, everywhere=False)
    torch.cuda._initialized = True
    torch.version.cuda = torch.version.cuda or "13.0"
    shared = {name: _RENAMED.get(name, name) for name in torch.accelerator.__all__}
    replace(
        torch.accelerator,
        **{name: getattr(torch.cuda, own) for name, own in shared.items() if hasattr(torch.cuda, own)},
    )
    replace(torch.accelerator, current_accelerator=_answer(gpu))
    replace(torch._C, _get_accelerator=_answer(gpu))
    _take_over_autocast()
