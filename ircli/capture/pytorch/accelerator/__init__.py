"""Makes a script believe that each rank has a CUDA GPU. All data stays on the CPU."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from ircli.capture.link import Link
from ircli.capture.pytorch.accelerator.generators import GpuGenerator, drawing_on_gpu, take_over_generators
from ircli.capture.pytorch.accelerator.graphs import take_over_graphs
from ircli.capture.pytorch.accelerator.kernels import take_over_kernels
from ircli.capture.pytorch.accelerator.libraries import explain_missing_library, take_over_libraries
from ircli.capture.pytorch.accelerator.placement import CPU, choose_device, mark_results, take_over_tensors, thread
from ircli.capture.pytorch.accelerator.runtime import take_over_runtime
from ircli.capture.pytorch.tensors import list_tensors


def take_over_accelerator(count: int, synchronize: Callable[[], None], link: Link) -> list[object]:
    """`synchronize` waits for all that runs beside the host. What this returns must be kept alive."""
    take_over_runtime(count, synchronize)
    take_over_generators(count)
    take_over_graphs()
    take_over_libraries(link)
    return [take_over_tensors(), take_over_kernels()]


def run_operator(
    function: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    operands: list[torch.Tensor],
    run: Callable[..., Any] | None = None,
) -> tuple[Any, list[torch.Tensor]]:
    """What the operator returns, computed on the CPU, and the tensors in that. `run` may make the call."""
    with torch._C.DisableTorchFunction():
        device = choose_device(operands, kwargs)
        on_gpu = (isinstance(device, torch.device) and device != CPU) or isinstance(
            kwargs.get("generator"), GpuGenerator
        )
        outer, thread.in_kernel = thread.in_kernel, True
        try:
            with (
                drawing_on_gpu(kwargs)
                if on_gpu and torch.Tag.nondeterministic_seeded in function.tags
                else nullcontext()
            ):
                returned = run(function, *args, **kwargs) if run else function(*args, **kwargs)
        finally:
            thread.in_kernel = outer
        results = list_tensors(returned)
        mark_results(results, operands, device)
    return returned, results


def explain_error(error: BaseException) -> str | None:
    """A hint, if the script raised for want of a real GPU."""
    if hint := explain_missing_library(error):
        return hint
    if lacking := re.search(r"Could not run '(\S+)' with arguments from the 'CPU' backend", str(error)):
        return f"{lacking[1]} runs only on a GPU, and capture has no reference form of it: switch off what calls it"
    return "capture stands in for the GPU, and lacks this part of it" if "CUDA" in str(error) else None
