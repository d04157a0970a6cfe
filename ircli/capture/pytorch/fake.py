"""Runs a script on tensors that have types and no elements. It may print a value, but not decide by one."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch._subclasses import fake_tensor
from torch.distributed import device_mesh
from torch.utils.data import dataloader

from ircli.capture.link import Link
from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch
from ircli.capture.pytorch.accelerator.imports import after_import
from ircli.capture.pytorch.tensors import has_storage, list_tensors
from ircli.formats.pytorch.aten import Unsupported
from ircli.formats.pytorch.aten.history import find_producer
from ircli.ir import Literal, Sym
from ircli.ops.creation import arange
from ircli.ops.elementwise import add, identity
from ircli.ops.shape import broadcast_to, reshape

HINT = "capture it without --fake, on a smaller model if need be"
LACKS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_DECISIONS = ("bool", "index", "int", "float", "eq", "ne", "lt", "le", "gt", "ge")
_AGREED = "_ircli_agreed"  # marks the storage of a real tensor in which all ranks are taken to hold the same


class _Thread(threading.local):
    is_agreeing = False  # whether new tensors of integers are agreed ones


_thread = _Thread()


def refuse(link: Link) -> NoReturn:
    link.refuse("the script's path depends on a value that --fake does not have", find_user_line(), HINT)


def forget(tensor: torch.Tensor) -> None:
    """A tensor that was made from a literal keeps its value, until communication overwrites it."""
    if _is_agreed(tensor):
        return
    if not isinstance(tensor, fake_tensor.FakeTensor):
        raise Unsupported("with --fake, since the script could then read what never arrived")
    if tensor.constant is not None:
        tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def take_over_data(link: Link, read: Callable[[torch.Tensor], Sym]) -> None:
    """`read` gives the recorded value of a tensor."""
    _FakeMode(allow_non_fake_inputs=True).__enter__()
    unknown = _unknown_number(lambda *_: refuse(link))

    @patch("item", fake_tensor.FakeTensor)
    def _(original: Any, tensor: Any) -> Any:
        return unknown if tensor.constant is None else original(tensor)

    patch("numpy", fake_tensor.FakeTensor)(lambda *_, **__: refuse(link))
    patch("swap_tensors", torch.utils)(_swap)
    _keep_meshes_real()
    _keep_loaders_real()
    _keep_ddp_bookkeeping_real()
    after_import("transformers.masking_utils", partial(_keep_attention_causal, read))


class _FakeMode(fake_tensor.FakeTensorMode):  # type: ignore[misc]
    """Computes on agreed tensors, and on no others."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types or not _gives_agreed(list_tensors((args, kwargs)), kwargs.get("dtype")):
            return super().__torch_dispatch__(function, types, args, kwargs)
        # What is made to receive another rank's value starts as this rank's own, since nothing will arrive.
        returned = args[0].clone() if function is torch.ops.aten.empty_like.default else function(*args, **kwargs)
        for tensor in list_tensors(returned):
            setattr(tensor.untyped_storage(), _AGREED, True)
        return returned


def _is_agreed(tensor: torch.Tensor) -> bool:
    return has_storage(tensor) and hasattr(tensor.untyped_storage(), _AGREED)


def _gives_agreed(operands: list[torch.Tensor], dtype: torch.dtype | None) -> bool:
    return all(map(_is_agreed, operands)) if operands else _thread.is_agreeing and dtype in (torch.int32, torch.int64)


def _keep_ddp_bookkeeping_real() -> None:
    """DDP's C++ reads the integers by which ranks agree on shapes, buckets and unused parameters.

    The same calls allocate the buckets, which hold floats and stay fake.
    """

    def agree(original: Any, *args: Any, **kwargs: Any) -> Any:
        outer, _thread.is_agreeing = _thread.is_agreeing, True
        try:
            return original(*args, **kwargs)
        finally:
            _thread.is_agreeing = outer

    patch("_verify_params_across_processes", dist)(agree)
    for name in ("__init__", "_rebuild_buckets", "_set_static_graph"):
        patch(name, dist.Reducer)(agree)


def _keep_attention_causal(read: Callable[[torch.Tensor], Sym], masking: Any) -> None:
    """transformers takes fake positions for those of packed sequences, and builds a mask that a real run has not."""
    if not hasattr(masking, "find_packed_sequence_indices"):
        return

    @patch("find_packed_sequence_indices", masking)
    def _(original: Any, position_ids: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            positions = read(position_ids)
        return None if _counts_up(positions, positions.shape[-1]) else original(position_ids)


def _counts_up(x: Sym, length: int) -> bool:
    """Whether each row is an `arange`, or one plus a number."""
    if x.shape[-1:] != (length,):
        return False
    if find_producer(x, arange):
        return True
    for op in filter(None, (find_producer(x, kind) for kind in (reshape, broadcast_to, identity, add))):
        tensors = [value for value in op.operands if not isinstance(value, Literal)]
        return len(tensors) == 1 and _counts_up(x.builder.sym(tensors[0]), length)
    return False


def _unknown_number(decide: Callable[..., NoReturn]) -> object:
    """What `item()` gives. Arithmetic keeps it unknown, and it prints as a question mark."""
    same = [*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "abs", "round"]
    methods: dict[str, Any] = {f"__{name}__": lambda self, *_: self for name in same}
    methods |= {f"__{name}__": decide for name in _DECISIONS}
    methods |= {f"__{name}__": lambda *_: "?" for name in ("repr", "format")}
    return type("Unknown", (), methods)()


def _swap(original: Any, first: Any, second: Any) -> None:
    """`Module.to` swaps fake parameters, and would object to the fake mode's own weak references to them."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    for slot in getattr(type(first), "__slots__", ()):
        ours, theirs = getattr(first, slot), getattr(second, slot)
        setattr(first, slot, theirs)
        setattr(second, slot, ours)
    torch._C._swap_tensor_impl(first, second)


def _with_data(original: Any, *args: Any, **kwargs: Any) -> Any:
    with fake_tensor.unset_fake_temporarily():
        return original(*args, **kwargs)


def _keep_meshes_real() -> None:
    """A mesh holds its ranks in a tensor."""
    mesh = device_mesh.DeviceMesh
    patch("init_device_mesh", device_mesh)(_with_data)
    for name, member in list(vars(mesh).items()):
        if isinstance(member, FunctionType) and name not in ("__hash__", "__eq__"):
            patch(name, mesh)(_with_data)
    mesh.mesh = property(partial(_with_data, mesh.mesh.fget))


def _keep_loaders_real() -> None:
    """Samplers draw their indices in tensors. Fake ones cannot cross between processes, so there are no workers."""

    @patch("_get_iterator", dataloader.DataLoader)
    def _(original: Any, loader: Any) -> Any:
        loader.num_workers, loader.timeout = 0, 0
        return _with_data(original, loader)

    patch("__next__", dataloader._BaseDataLoaderIter)(_with_data)
