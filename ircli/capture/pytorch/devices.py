"""Lets a script that names CUDA devices run on the CPU."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from ircli.capture.locations import is_users
from ircli.capture.patching import patch

_CPU = torch.device("cpu")


def _move_to_cpu(device: Any) -> Any:
    """A bare number is a CUDA device, wherever a device is expected."""
    is_cuda = isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"
    return _CPU if is_cuda or type(device) is int else device


class _OnCpu(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.device and is_users(sys._getframe(1).f_code.co_filename):
            return _move_to_cpu(function(*args, **kwargs))  # libraries name CUDA only to ask whether it is in use
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], _move_to_cpu(args[1]), *args[2:])
        elif function is torch._C._nn._parse_to and args:
            args = (_move_to_cpu(args[0]), *args[1:])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _move_to_cpu(kwargs["device"])}
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return function(*args, **kwargs)


def take_over_devices() -> None:
    _OnCpu().__enter__()
    for name in ("set_device", "synchronize"):
        patch(name, torch.cuda)(lambda original, *args, **kwargs: None)
    patch("current_device", torch.cuda)(lambda original: 0)

    @patch("__init__", torch.autocast)
    def _(original: Any, context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(context, str(_move_to_cpu(device_type)), *args, **kwargs)

    patch("__init__", DeviceContext)(lambda original, context, device: original(context, _move_to_cpu(device)))

    @patch("__init__", DeviceMesh)
    def _(original: Any, mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        original(mesh, str(_move_to_cpu(device_type)), *args, **kwargs)

    @patch("__init__", DistributedDataParallel)
    def _(
        original: Any,
        model: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        original(model, module, None, None, *args, **kwargs)
