"""Watches every operator that a rank calls, and makes a rank program of them."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ircli.capture.link import Job, Link, Recording
from ircli.capture.locations import callers, find_user_line
from ircli.capture.pytorch import fake
from ircli.capture.pytorch.async_work import Transport
from ircli.capture.pytorch.c10d import OPERATORS, C10dRecorder
from ircli.capture.pytorch.compute import Compute
from ircli.capture.pytorch.devices import take_over_devices
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.groups import take_over_groups
from ircli.capture.pytorch.tensors import list_tensors
from ircli.formats import write
from ircli.formats.pytorch.aten import Translator, Unsupported
from ircli.formats.pytorch.aten.history import Recorder
from ircli.ir import IllFormed, Origin, Program
from ircli.support.errors import Location

# Their kernels are written in terms of c10d's operators.
_FUNCTIONAL = ("_c10d_functional", "_dtensor")
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


class ScriptRecorder:
    def __init__(self, job: Job, link: Link) -> None:
        self._job, self._link = job, link
        self._builder = Recorder(rank=link.rank)
        memory = Memory(self._builder)
        transport = Transport(self._builder, memory, None if job.fake else link, self._end)
        self._compute = Compute(Translator(self._builder), memory)
        self._c10d = C10dRecorder(self._builder, memory, transport, self._record_communication)
        self._busy = False
        self._kernels = _take_over_operators(self._c10d)
        # Real ranks draw different numbers. These do too, and the same ones in every capture.
        torch.manual_seed(link.rank)
        np.random.seed(link.rank)
        take_over_groups(job, link, self._c10d)
        take_over_devices()
        if job.fake:
            fake.take_over_data(link)
        _Watch(self).__enter__()

    def finish(self) -> NoReturn:
        if not self._c10d.groups and self._job.world > 1:
            hint = "capture takes a script that torchrun could start"
            self._link.refuse("the script ended without making a process group", Location(self._job.script), hint)
        self._end(None)

    def explain(self, error: BaseException) -> str | None:
        if self._job.fake:
            return f"if that is for want of data, {fake.HINT}"
        return "capture runs the script on the CPU" if "CUDA" in str(error) else None

    def dispatch(self, mode: TorchDispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
        if function.namespace == "c10d" and function._opname in OPERATORS:
            return self._c10d.call(function, *args, **kwargs)
        if function.namespace in _FUNCTIONAL and function.has_kernel_for_dispatch_key("CompositeExplicitAutograd"):
            with mode:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        try:
            returned = function(*args, **kwargs)
        except fake.LACKS_DATA:
            if self._job.fake and not _is_inferring_types():
                fake.refuse(self._link)
            raise
        if not self._busy and function.namespace != "prim" and self._is_work(list_tensors([args, returned])):
            self._builder.origin = _origin()
            self._compute.record(function, args, kwargs, returned)
        return returned

    def _is_work(self, tensors: list[torch.Tensor]) -> bool:
        """Libraries also call operators only to learn the types of their results."""
        if self._link.inherited or all(tensor.is_meta for tensor in tensors):
            return False
        if not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return True
        return self._job.fake and not _is_inferring_types()

    @contextmanager
    def _record_communication(self, name: str) -> Iterator[None]:
        if self._link.inherited or threading.current_thread() is not threading.main_thread():
            message = f"{name} is called outside the script's main thread, so its place in the rank's order is unknown"
            self._link.refuse(message, find_user_line(), "communicate from the main thread for the capture")
        self._builder.origin, self._builder.stem, self._busy = _origin(), name, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Unsupported as error:
            self._link.refuse(f"{name} cannot be recorded {error}", find_user_line())
        except IllFormed as error:
            self._link.refuse(f"the tensors do not fit {name}: {error.message}", find_user_line())
        finally:
            self._busy = False

    def _end(self, stuck: str | None) -> NoReturn:
        rank, groups = self._link.rank, self._c10d.groups.values()
        named = {group.members: f"group{group.name}" if group.comm() else "world" for group in reversed(groups)}
        program = Program(
            Path(self._job.script).stem,
            ops=tuple(self._builder.ops),
            rank=rank,
            world=self._job.world,
            groups={name: members for members, name in reversed(named.items())},
        )
        self._link.end(Recording({f"rank{rank}.ir": write(program)}, stuck))


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: ScriptRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and this spares the compiler's import

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            return NotImplemented  # a subclass such as DTensor goes first, and its local operators come back here
        return self._recorder.dispatch(self, function, args, kwargs or {})


def _take_over_operators(c10d: C10dRecorder) -> torch.library.Library:
    """A mode holds for one thread, and can be switched off. Kernels catch the calls that it does not see."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in OPERATORS:
            library.impl(name, partial(c10d.call, getattr(torch.ops.c10d, name).default), "CPU")
    return library


def _origin() -> Origin:
    return Origin(find_user_line(), phase="forward" if torch._C._current_graph_task_id() < 0 else "backward")


def _is_inferring_types() -> bool:
    """DTensor tries each new call on tensors of the global shapes."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in callers())
