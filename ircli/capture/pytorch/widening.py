"""Computes in f64 behind a script's back, so that two runs do not differ by rounding.

Each storage of narrower floats has a shadow in f64. An operator runs on the tensors and on their shadows, and the
tensors then get the shadows' results, rounded. So the script sees its own dtypes. Where a tensor no longer equals its
rounded shadow, it was written behind our back in turn, and the shadow takes its elements.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ircli.capture.pytorch.operators import describe_operator
from ircli.capture.pytorch.tensors import DTYPES, has_storage, list_tensors

_NARROW = (torch.bfloat16, torch.float16, torch.float32)  # the coarsest first
_SHADOWS = "_ircli_shadows"
_WITHOUT_EFFECTS = ("aten", "fsdp")  # any other operator may not be run twice
_ATEN = torch.ops.aten
_MOVE_NOTHING = (_ATEN.record_stream, _ATEN._unsafe_view, _ATEN.unsafe_split, _ATEN.set_, _ATEN.resize_)


class _State:
    is_on = False
    may_begin = False
    has_halves = False

    def __init__(self) -> None:
        self.rounded: dict[str, str] = {}


widening = _State()


@contextmanager
def unwatched() -> Iterator[None]:
    """For ircli's own work on tensors."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad(), torch._C._DisableAutocast():
        yield


def is_narrow(x: Tensor) -> bool:
    return x.dtype in _NARROW and has_storage(x) and type(x).__torch_dispatch__ is Tensor.__torch_dispatch__


def _shadow_of(x: Tensor) -> Tensor:
    storage = x.untyped_storage()
    shadows, size = storage.__dict__.setdefault(_SHADOWS, {}), storage.nbytes() // x.element_size()
    if x.dtype not in shadows or len(shadows[x.dtype]) < size:
        shadows[x.dtype] = torch.from_numpy(np.zeros(size))  # numpy's zeros take memory only where they are written
    return shadows[x.dtype].as_strided(x.shape, x.stride(), x.storage_offset())


def _without_repeats(x: Tensor) -> Tensor:
    return x.as_strided([size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride())], x.stride())


def widen(x: Tensor) -> Tensor:
    """The tensor's elements in f64, if they are narrower floats and widening is on."""
    if not (widening.is_on and is_narrow(x)):
        return x
    shadow = _shadow_of(x)
    if not torch.equal(shadow.to(x.dtype), x):
        wide, narrow = _without_repeats(shadow), _without_repeats(x.detach())
        wide.copy_(torch.where(wide.to(x.dtype) == narrow, wide, narrow))
    return shadow


def store(x: Tensor, elements: Tensor) -> None:
    """Gives a tensor elements of its shape, which may be wider than its own."""
    if widening.is_on and is_narrow(x):
        widening.has_halves |= x.dtype != torch.float32
        _without_repeats(_shadow_of(x)).copy_(elements if 0 not in x.stride() else _first_of(elements, x))
    _without_repeats(x.detach()).copy_(elements if 0 not in x.stride() else _first_of(elements, x))


def _first_of(elements: Tensor, x: Tensor) -> Tensor:
    return elements[tuple(slice(None if stride else 1) for stride in x.stride())]


def run_widened(function: Any, *args: Any, **kwargs: Any) -> Any:
    """What the operator returns."""
    operator, operands = describe_operator(function), list_tensors((args, kwargs))
    given = dict(zip(operator.defaults, args)) | kwargs
    if function is _ATEN.view.dtype and is_narrow(args[0]) and args[1] != args[0].dtype:
        _note_rounding(function, operands)
    if (
        function.is_view
        or function.overloadpacket in _MOVE_NOTHING
        or torch.Tag.inplace_view in function.tags
        or operator.is_uninitialised
        or operator.draws(given)
        or not all(x.device.type == "cpu" and (is_narrow(x) or x.dtype not in _NARROW) for x in operands)
    ):
        return function(*args, **kwargs)
    if function.namespace not in _WITHOUT_EFFECTS:
        _note_rounding(function, operands)
        return function(*args, **kwargs)
    written = list_tensors([given.get(name) for name in (*operator.list_written(given), *operator.outs)])
    wide = {} if operator.type_only else {id(x): widen(x) for x in operands}
    wide |= {id(x): wide.get(id(x), x).clone() for x in written}
    returned = function(*args, **kwargs)
    storages = {id(x.untyped_storage()) for x in operands if has_storage(x)}
    results = list_tensors(returned)
    if not any(map(is_narrow, (*operands, *results))) or any(x.is_meta for x in results):
        return returned
    if "dtype" in operator.defaults and "dtype" not in given and results and is_narrow(results[0]):
        kwargs = kwargs | {"dtype": results[0].dtype}
    wide_returned = _try_wide(function, args, kwargs, operands, wide)
    if wide_returned is NotImplemented:
        _note_rounding(function, [*operands, *results])
        return returned
    fresh = [(x, y) for x, y in zip(results, list_tensors(wide_returned)) if has_storage(x)]
    fresh = [(x, y) for x, y in fresh if id(x.untyped_storage()) not in storages]
    for x, elements in (*((x, wide[id(x)]) for x in written), *fresh):
        if x.shape == elements.shape:
            store(x, elements)
    return wide_returned if isinstance(returned, bool | float) else returned


def _try_wide(function: Any, args: Any, kwargs: Any, operands: Sequence[Tensor], wide: dict[int, Tensor]) -> Any:
    """Some kernels take their scalars, such as a gradient scaler's, only in f32."""

    def convert(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [convert(entry) for entry in argument]
        if isinstance(argument, torch.dtype) and argument in _NARROW:
            return torch.float64
        return wide.get(id(argument), argument)

    scalars = {id(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.numel() == 1}
    for _ in range(2):
        with suppress(RuntimeError):
            return function(*convert(args), **{name: convert(value) for name, value in kwargs.items()})
        wide |= {id(x): wide[id(x)].to(x.dtype) for x in operands if id(x) in scalars and id(x) in wide}
    return NotImplemented


def _note_rounding(function: Any, tensors: Sequence[Tensor]) -> None:
    present = {x.dtype for x in tensors}
    if dtype := next((dtype for dtype in _NARROW if dtype in present), None):
        widening.rounded[f"{function.name()} in {DTYPES[dtype]}"] = DTYPES[dtype]


def pack_tensor(tensor: Tensor, factor: float | None = None) -> bytes:
    with unwatched():
        wide = widen(tensor)
        flat = torch.empty(wide.shape, dtype=wide.dtype).copy_(wide).view(-1)
        if factor is not None:
            flat *= factor
        return bytes(flat.view(torch.uint8).numpy())


def unpack_tensor(data: bytes, dtype: torch.dtype, count: int) -> Tensor:
    """The elements, in one dimension. A later stage of a pipeline learns from wide ones that training has begun."""
    if len(data) > count * dtype.itemsize:
        widening.is_on, dtype = widening.may_begin, torch.float64
    return torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
