"""Backends: where tensors live, and how rank programs are run there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ircli.ir import Program
from ircli.support.errors import InputError, suggest
from ircli.support.plugins import load_installed

if TYPE_CHECKING:
    from ircli.runtime.arrays import Array

Tensor = Any  # a backend's own; it has a `shape`

BUILT_IN = ("numpy", "torch")  # each is named after the package that it needs
TIMEOUT = 600.0

_BACKENDS: dict[str, type[Backend]] = {}


class Job(NamedTuple):
    """Rank programs in rank order, with a function that gives one's inputs. `timeout` is in seconds.

    The `simulator` runs a job in this process, and gives what each rank yields and the bytes that it received.
    """

    programs: Sequence[Program]
    inputs: Callable[[Program], list[Array]]
    timeout: float
    simulator: Callable[[Job, Backend], tuple[list[list[Array]], tuple[int, ...]]]


class RankError(InputError):
    """An error that one rank met as it ran, such as an index out of range."""

    def __init__(self, rank: int, cause: InputError) -> None:
        super().__init__(f"on rank {rank}, {cause.message}", cause.location, cause.hint)
        self.rank = rank
        self.cause = cause


class Backend:
    """A device. Defining a subclass with a `name` registers it; its kernels are registered under that name.

    As it stands it holds numpy arrays, and its ranks are simulated in one process.
    """

    name: ClassVar[str]
    layout: ClassVar[str] = "dense"
    simulated: ClassVar[bool] = True  # if not, communication is checked before `run_ranks`

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _BACKENDS[cls.name] = cls

    def upload(self, array: Array) -> Tensor:
        """The array as a tensor of this device. They may share memory: neither is ever changed."""
        return array

    def download(self, tensor: Tensor) -> Array:
        import numpy as np

        return np.asarray(tensor)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        """What a kernel returned, as a tensor of a dtype that is given by its short name."""
        from ircli.runtime.arrays import convert_array

        return self.upload(convert_array(self.download(tensor), dtype))

    def run_ranks(self, job: Job) -> list[list[Array]] | None:
        """What each rank yields. None says that another process of the job has it."""
        return job.simulator(job, self)[0]


def load_built_in(name: str) -> None:
    """Built-in kernels are loaded before a user's, so that they never replace one."""
    if name in BUILT_IN:
        if name not in _BACKENDS and find_spec(name) is None:
            raise InputError(f"the {name} backend needs the package {name}", hint=f"pip install 'ircli[{name}]'")
        import_module(f"ircli.runtime.{name}_backend")


def find_backend(name: str) -> Backend:
    load_built_in(name)
    if name not in _BACKENDS:
        load_installed()
    if name not in _BACKENDS:
        raise InputError(f"unknown backend {name!r}", hint=suggest(name, {*BUILT_IN, *_BACKENDS}))
    return _BACKENDS[name]()
