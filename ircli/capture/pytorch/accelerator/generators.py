"""The GPU's random numbers. They are apart from the CPU's, and their state is Philox's: a seed and an offset."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from ircli.capture.patching import replace
from ircli.capture.pytorch.accelerator.placement import CPU, as_device, known_device, process

_STATE = struct.Struct("<QQ")
_CpuGenerator = torch._C.Generator
_ODD = 0x9E3779B97F4A7C15  # spreads offsets over all bits of a seed
# An operator gets a new Python object for the same generator, so each is found by its address.
_ON_GPU: WeakValueDictionary[int, GpuGenerator] = WeakValueDictionary()


class GpuGenerator(_CpuGenerator):  # type: ignore[misc, valid-type]
    """`state` is shared, and not copied, by the `graphsafe` methods."""

    def __new__(cls, device: Any = None) -> GpuGenerator:
        self: GpuGenerator = _CpuGenerator.__new__(cls)
        return self

    def __init__(self, device: Any = None) -> None:
        self.state = [0, 0]
        _ON_GPU[self._cdata] = self

    @property
    def device(self) -> torch.device:
        return process.current

    def manual_seed(self, seed: int) -> GpuGenerator:
        self.state[:] = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        """Every capture gives the same program, so even this seed is drawn from the CPU's."""
        return self.manual_seed(torch.initial_seed() * _ODD + self.state[1]).initial_seed()

    def initial_seed(self) -> int:
        return self.state[0]

    def get_offset(self) -> int:
        return self.state[1]

    def set_offset(self, offset: int) -> GpuGenerator:
        self.state[1] = int(offset)
        return self

    def get_state(self) -> torch.Tensor:
        with _disable_current_modes():
            return torch.frombuffer(bytearray(_STATE.pack(*self.state)), dtype=torch.uint8).clone()

    def set_state(self, state: torch.Tensor) -> GpuGenerator:
        if not hasattr(state, "fake_mode"):  # with --fake no number is drawn anyway
            with _disable_current_modes():
                self.state[:] = _STATE.unpack(bytes(state.view(torch.uint8).tolist()).ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> GpuGenerator:
        return GpuGenerator().manual_seed(self.state[0]).set_offset(self.state[1])

    def graphsafe_get_state(self) -> GpuGenerator:
        return GpuGenerator().graphsafe_set_state(self)

    def graphsafe_set_state(self, other: GpuGenerator) -> GpuGenerator:
        self.state = other.state
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GpuGenerator, (), self.__dict__

    def __setstate__(self, members: dict[str, Any]) -> None:
        self.state = list(members["state"])


class _AnyGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return GpuGenerator() if as_device(device).type == "cuda" else _CpuGenerator(CPU)

    def __instancecheck__(cls, generator: Any) -> bool:
        return isinstance(generator, _CpuGenerator)


_DEFAULT = GpuGenerator()


@contextmanager
def drawing_on_gpu(kwargs: dict[str, Any]) -> Iterator[None]:
    """For one operator, the CPU's generator stands in for the GPU's, or for the GPU's one among the `kwargs`."""
    generator = _ON_GPU.get((kwargs.get("generator") or _DEFAULT)._cdata)
    if generator is None:
        yield
        return
    if "generator" in kwargs:
        kwargs["generator"] = None
    seed, offset = generator.state
    with unset_fake_temporarily():
        kept = torch.default_generator.get_state()
    mixed = (seed + offset * _ODD) % 2**64
    torch.default_generator.manual_seed(mixed ^ mixed >> 32)  # it reads only 32 bits
    try:
        yield
    finally:
        generator.state[1] += 4
        with unset_fake_temporarily():
            torch.default_generator.set_state(kept)


def describe_generator(like: torch.Tensor) -> str:
    """The state of the default generator of a tensor's device."""
    if known_device(like) not in (CPU, None):
        return str(_DEFAULT.state)
    return str(zlib.crc32(torch._C.TensorBase.numpy(torch.default_generator.get_state())))


def take_over_generators(count: int) -> None:
    replace(torch, Generator=_AnyGenerator("Generator", (), {"__module__": "torch"}), everywhere=False)
    torch.cuda.default_generators = (_DEFAULT,) * count
