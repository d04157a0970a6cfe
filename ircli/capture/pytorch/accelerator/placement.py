"""Which tensors are on the GPU. A storage is marked with its device, and an operator's results follow its operands.

PyTorch's C++ sees only CPU tensors, so what it allocates by itself, such as a bucket or a gradient's zeros, has no
known device. Such a tensor counts as on the GPU, once the script uses that.
"""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext, _device_constructors

from ircli.capture.patching import patch
from ircli.capture.pytorch.tensors import has_storage

CPU = torch.device("cpu")
_HOST = torch.device("cpu")  # by its identity, a call that has been dealt with here
_UNKNOWN = "unknown"
_MARK = "_ircli_device"
_MAY_ALIAS = (torch.as_tensor, torch.asarray)
_real_device = torch._C.TensorBase.device.__get__


class _Thread(threading.local):
    asked: torch.device | None = None  # the device that the Python call under way names
    in_constructor = False
    in_kernel = False  # there, tensors show where they really are


class _Process:
    current = torch.device("cuda", 0)
    uses_gpu = False


thread, process = _Thread(), _Process()


def as_device(device: Any) -> torch.device:
    """A bare number is a GPU, and a GPU without a number is the current one."""
    with torch._C.DisableTorchFunction():
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return process.current if device.type == "cuda" and device.index is None else device


def mark_storage(storage: Any, device: torch.device | str | None) -> None:
    process.uses_gpu |= device not in (CPU, _UNKNOWN, None)
    setattr(storage, _MARK, None if device == CPU else device)


def _mark_of(tensor: torch.Tensor) -> torch.device | str | None:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # as under `vmap`
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if type(tensor) is not torch.Tensor and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return next((_mark_of(each) for each in inner if isinstance(each, torch.Tensor)), None)
    return getattr(tensor.untyped_storage(), _MARK, None) if has_storage(tensor) else _UNKNOWN


def _mark(tensor: torch.Tensor, device: torch.device | str | None) -> torch.Tensor:
    with torch._C.DisableTorchFunction():
        if has_storage(tensor) and not hasattr(tensor, "__tensor_flatten__"):
            mark_storage(tensor.untyped_storage(), device)
    return tensor


def known_device(tensor: torch.Tensor) -> torch.device | None:
    """Where the script has put a tensor that is really on the CPU. None if PyTorch's C++ made it."""
    with torch._C.DisableTorchFunction():
        mark = _mark_of(tensor)
    return None if mark == _UNKNOWN else mark or CPU


def device_of(tensor: torch.Tensor, real: Callable[[Any], torch.device] = _real_device) -> torch.device:
    with torch._C.DisableTorchFunction():
        device = real(tensor)
    if thread.in_kernel or device.type != "cpu":
        return device
    return known_device(tensor) or (process.current if process.uses_gpu else device)


def choose_device(operands: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> torch.device | str | None:
    """The mark for an operator's results. A GPU among its `kwargs` becomes the CPU."""
    device = kwargs.get("device")
    if device is not None and device.type == "cuda":
        kwargs["device"] = CPU
        return as_device(device)
    if thread.asked is not None:
        return thread.asked
    marks = list(map(_mark_of, operands))
    if gpu := next((mark for mark in marks if isinstance(mark, torch.device)), None):
        return gpu
    return _UNKNOWN if _UNKNOWN in marks or not (operands or thread.in_constructor) else None


def mark_results(results: Sequence[torch.Tensor], operands: Sequence[torch.Tensor], device: Any) -> None:
    """A view, or a tensor that is written, stays where it is."""
    if device is None or device == CPU:
        return
    given = {id(tensor.untyped_storage()) for tensor in operands if has_storage(tensor)}
    for tensor in filter(has_storage, results):
        storage = tensor.untyped_storage()
        if id(storage) not in given:
            mark_storage(storage, device)


@contextmanager
def _asking(device: torch.device | None, in_constructor: bool = False) -> Iterator[None]:
    outer = thread.asked, thread.in_constructor
    thread.asked, thread.in_constructor = device, in_constructor
    try:
        yield
    finally:
        thread.asked, thread.in_constructor = outer


class DeviceArguments(TorchFunctionMode):  # type: ignore[misc]
    """Takes the GPU out of a call's `device=`, before PyTorch's C++ looks for a real one."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.device or function is torch._C._nn._parse_to:
            args = (as_device(args[0]), *args[1:]) if args and type(args[0]) is int else args
            kwargs = kwargs | {"device": as_device(kwargs["device"])} if type(kwargs.get("device")) is int else kwargs
            return function(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        device = kwargs.get("device")
        if device is None and function in _device_constructors():
            with _asking(None, in_constructor=True):
                return function(*args, **kwargs)
        if device is None or device is _HOST or (device := as_device(device)).type not in ("cuda", "cpu"):
            return function(*args, **kwargs)
        if function in _MAY_ALIAS:
            return function(*args, **kwargs | {"device": None if isinstance(args[0], torch.Tensor) else _HOST}).to(
                device
            )
        with _asking(device):
            result = function(*args, **kwargs | {"device": _HOST})
        # A tensor that is made from Python's numbers passes no operator that would mark it.
        return _mark(result, device) if function in (torch.tensor, torch.Tensor.new_tensor) else result


def _move(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.to`. A move between the host and the GPU is a copy, as it really is."""
    if kwargs.get("device") is _HOST:
        return original(tensor, *args, **kwargs)
    rest = dict(kwargs)
    if other := [x for x in (*args[:1], rest.pop("other", None)) if isinstance(x, torch.Tensor)]:
        args = (other[0].device, other[0].dtype, *args[1:])
    if not args or not isinstance(args[0], torch.dtype):
        rest |= dict(zip(("device", "dtype", "non_blocking", "copy"), args))
    if rest.get("device") is None or (device := as_device(rest["device"])).type not in ("cuda", "cpu"):
        return original(tensor, *args, **kwargs)
    moves = device != tensor.device and not thread.in_kernel
    with _asking(device):
        return original(tensor, **rest | {"device": _HOST, "copy": rest.get("copy", False) or moves})


def _move_to_gpu(original: Any, tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return tensor.to("cuda" if device is None else device, **kwargs)


def _change_type(original: Any, tensor: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.type`, whose types name a device too: `torch.cuda.FloatTensor`."""
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    if dtype is None:
        with torch._C.DisableTorchFunction():
            name = original(tensor)
        return name.replace("torch.", "torch.cuda.") if tensor.is_cuda else name
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    return tensor.to("cuda" if ".cuda." in name else "cpu", getattr(torch, name.rpartition(".")[2]).dtype)


class _GpuTensorType(type):
    """As `torch.cuda.FloatTensor`."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).cuda(device)

    def __instancecheck__(cls, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.dtype == cls.dtype


def _set_default_type(original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)


def _allocate(operator: Any, *args: Any, device: torch.device, **kwargs: Any) -> torch.Tensor:
    return _mark(operator(*args, device=_HOST, **kwargs | {"pin_memory": False}), as_device(device))


def _take_over_files() -> None:
    """A saved tensor names its device, and is loaded there."""

    def tag(storage: Any) -> str | None:
        mark = getattr(storage, _MARK, None)
        return str(mark) if isinstance(mark, torch.device) else None

    def restore(storage: Any, location: str) -> Any:
        if not location.startswith("cuda"):
            return None
        mark_storage(storage, as_device(location))
        return storage

    torch.serialization.register_package(1, tag, restore)


def take_over_tensors() -> torch.library.Library:
    tensor = torch.Tensor
    tensor.device = property(device_of)
    FakeTensor.device = property(partial(device_of, real=FakeTensor.device.fget), FakeTensor.device.fset)
    tensor.is_cuda = property(lambda x: x.device.type == "cuda")
    tensor.is_cpu = property(lambda x: x.device.type == "cpu")
    tensor.get_device = lambda x: x.device.index if x.is_cuda else -1
    tensor.is_pinned = lambda x, device=None: x.is_cpu
    tensor.pin_memory = lambda x, device=None: x
    tensor.record_stream = lambda x, stream: None
    tensor.cpu = lambda x, **kwargs: x.to("cpu", **kwargs)
    tensor.type_as = lambda x, other: x.to(other)
    patch("to", tensor)(_move)
    patch("cuda", tensor)(_move_to_gpu)
    patch("type", tensor)(_change_type)
    patch("__deepcopy__", tensor)(lambda original, x, memo: _mark(original(x, memo), known_device(x)))
    patch("set_default_tensor_type", torch)(_set_default_type)
    for name in ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short"):
        members = {"dtype": getattr(torch, f"{name}Tensor").dtype, "__module__": "torch.cuda"}
        setattr(torch.cuda, f"{name}Tensor", _GpuTensorType(f"{name}Tensor", (), members))

    make_wrapper = tensor._make_wrapper_subclass

    def make_wrapper_on_host(*args: Any, device: Any = None, **kwargs: Any) -> Any:
        device = as_device(device or CPU)
        return _mark(make_wrapper(*args, device=_HOST if device.type == "cuda" else device, **kwargs), device)

    tensor._make_wrapper_subclass = staticmethod(make_wrapper_on_host)

    @patch("__torch_function__", DeviceContext)
    def _(original: Any, context: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A default device is filled in beneath all other modes."""
        if function in _device_constructors() and (kwargs or {}).get("device") is None:
            kwargs = (kwargs or {}) | {"device": context.device}
            return DeviceArguments().__torch_function__(function, types, args, kwargs)
        return original(context, function, types, args, kwargs)

    _take_over_files()
    # Where the modes are off, all constructors still end in one of these two.
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
            library.impl(operator, partial(_allocate, operator), "CUDA")
    return library
