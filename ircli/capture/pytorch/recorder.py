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

from ircli.capture.link import Job, Link, Recording, Step
from ircli.capture.locations import callers, find_user_line
from ircli.capture.patching import patch
from ircli.capture.pytorch import fake
from ircli.capture.pytorch.accelerator import explain_error, run_operator, take_over_accelerator
from ircli.capture.pytorch.accelerator.graphs import capture_operator, graphs
from ircli.capture.pytorch.accelerator.kernels import find_reference
from ircli.capture.pytorch.accelerator.placement import DeviceArguments
from ircli.capture.pytorch.attention import describe_attention
from ircli.capture.pytorch.compute import Compute
from ircli.capture.pytorch.distributed.async_work import Transport
from ircli.capture.pytorch.distributed.c10d import OPERATORS, C10dRecorder
from ircli.capture.pytorch.distributed.groups import take_over_groups
from ircli.capture.pytorch.functionalize import Memory
from ircli.capture.pytorch.marks import Marks, take_over_allocations
from ircli.capture.pytorch.observing import Observer, take_over_training
from ircli.capture.pytorch.steps import Steps
from ircli.capture.pytorch.tensors import list_tensors
from ircli.capture.pytorch.widening import run_widened, widening
from ircli.formats import write
from ircli.formats.pytorch.aten import Translator, Unsupported
from ircli.formats.pytorch.aten.history import Recorder
from ircli.ir import IllFormed, Origin, Program
from ircli.ir.rewriting.rewriter import clone_ops
from ircli.ops.collectives import connect, partners

# Their kernels are written in terms of c10d's operators.
_FUNCTIONAL = ("_c10d_functional", "_dtensor")
_NO_DISPATCH = torch._C._disabled_torch_dispatch_impl


class _Thread:
    """What one thread does. Threads have no order among them, so each has a list of ops of its own."""

    def __init__(self, script: ScriptRecorder, job: Job, link: Link) -> None:
        self.builder = Recorder(rank=link.rank)
        self.memory = memory = Memory(self.builder)
        self.compute = Compute(Translator(self.builder), memory, joins_attention=not job.watch)
        self.transport = Transport(self.builder, memory, link, not job.fake, script.stop, script.is_past_last_step)
        self.is_communicating = False
        self.observer: Observer | None = None
        self.marks: Marks | None = None


class ScriptRecorder:
    def __init__(self, job: Job, link: Link) -> None:
        self._job, self._link = job, link
        self._threads: dict[threading.Thread, _Thread] = {}  # in the order in which they were started
        self._ending = threading.Lock()
        self._c10d = C10dRecorder(self)
        self._kernels = [_take_over_operators(self._c10d), *take_over_accelerator(job.world, self._synchronize, link)]
        self._steps = Steps(self._begin_step)
        # Real ranks draw different numbers. These do too, and the same ones in every capture.
        torch.manual_seed(link.rank)
        np.random.seed(link.rank)
        take_over_groups(job, link, self._c10d)
        if job.fake:
            fake.take_over_data(link, lambda tensor: self._thread.memory.read(tensor))
        if job.watch:
            take_over_training(job.watch, link, self._steps, self.find_observer)
        else:
            take_over_allocations(self._steps, self._find_marks)
        self._watch_thread()
        patch("start", threading.Thread)(self._start_thread)
        patch("_bootstrap_inner", threading.Thread)(self._run_thread)

    def _start_thread(self, original: Any, thread: threading.Thread) -> None:
        self._threads[thread] = _Thread(self, self._job, self._link)
        original(thread)

    def _run_thread(self, original: Any, thread: threading.Thread) -> None:
        self._watch_thread()
        original(thread)

    def _watch_thread(self) -> None:
        DeviceArguments().__enter__()
        _Watch(self).__enter__()

    @property
    def _thread(self) -> _Thread:
        """A worker that has become a rank starts afresh."""
        thread = threading.current_thread()
        if thread not in self._threads or self._threads[thread].builder.rank != self._link.rank:
            self._threads[thread] = _Thread(self, self._job, self._link)
        return self._threads[thread]

    @property
    def transport(self) -> Transport:
        return self._thread.transport

    def find_observer(self) -> Observer | None:
        """Only a rank's main thread has one."""
        if not self._job.watch or self._link.inherited or threading.current_thread() is not threading.main_thread():
            return None
        thread = self._thread
        thread.observer = thread.observer or Observer(self._job.watch, self._steps, thread.transport)
        return thread.observer

    def _find_marks(self) -> Marks | None:
        """Only a rank's main thread has them, and not under `check`."""
        if self._job.watch or self._link.inherited or threading.current_thread() is not threading.main_thread():
            return None
        thread = self._thread
        if thread.marks is None:
            thread.marks = Marks(thread.builder)
            thread.transport.on_start = thread.marks.note_communication
        return thread.marks

    def origin(self) -> Origin:
        return self._steps.origin()

    def finish(self) -> NoReturn:
        self.stop(None)

    def explain(self, error: BaseException) -> str | None:
        return explain_error(error) or (f"if that is for want of data, {fake.HINT}" if self._job.fake else None)

    def is_past_last_step(self) -> bool:
        return self._job.steps is not None and self._steps.completed >= self._job.steps

    def _begin_step(self, number: int) -> None:
        if not self._link.inherited:
            if self.is_past_last_step():
                self.stop(None, is_cut=True)
            self._link.send(Step(number))

    def _synchronize(self) -> None:
        if self.transport.in_flight:
            with self.recording("wait"):
                self.transport.finish_on_gpu()

    def dispatch(self, mode: TorchDispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
        if function.namespace == "c10d" and function._opname in OPERATORS:
            return self._c10d.call(function, *args, **kwargs)
        if function.namespace in _FUNCTIONAL and function.has_kernel_for_dispatch_key("CompositeExplicitAutograd"):
            with mode:
                return function._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if function.namespace == "prim":
            return function(*args, **kwargs)
        if observer := self.find_observer():
            function, args, kwargs = observer.substitute(function, args, kwargs)
        is_one_op = not self._job.watch and describe_attention(function, args, kwargs) is not None
        if not is_one_op and (reference := find_reference(function, args, kwargs)):
            with mode:
                return reference(*args, **kwargs)
        if graphs.capturing and not _is_inferring_types():
            returned = capture_operator(function, args, kwargs, self.origin())
            if returned is not NotImplemented:
                return returned
        operands = list_tensors((args, kwargs))
        if observer and (not operands or self._is_work(operands)) and not self._thread.is_communicating:
            self._thread.builder.origin = self._steps.origin()
            return observer.run(function, args, kwargs, operands, self._record)
        try:
            run = run_widened if widening.is_on and not self._link.inherited else None
            returned, results = run_operator(function, args, kwargs, operands, run)
        except fake.LACKS_DATA:
            if self._job.fake and not _is_inferring_types():
                fake.refuse(self._link)
            raise
        self._record(function, args, kwargs, operands, results)
        return returned

    def _record(self, function: Any, args: Any, kwargs: Any, operands: list[Any], results: list[Any]) -> bool:
        if not self._is_work(operands + results) or (thread := self._thread).is_communicating:
            return False
        thread.builder.origin = self._steps.origin()
        with torch._C.DisableTorchFunction():
            if marks := self._find_marks():
                marks.note_operator(function, args, kwargs, operands, results)
            thread.compute.record(function, args, kwargs, operands, results)
        return True

    def _is_work(self, tensors: list[torch.Tensor]) -> bool:
        """Libraries also call operators only to learn the types of their results."""
        if self._link.inherited or all(tensor.is_meta for tensor in tensors):
            return False
        if not any(isinstance(tensor, FakeTensor) for tensor in tensors):
            return True
        return self._job.fake and not _is_inferring_types()

    @contextmanager
    def recording(self, name: str, reason: str = "") -> Iterator[None]:
        if self._link.inherited:
            self._link.refuse(f"{name} is called in a process that is no rank", find_user_line())
        thread = self._thread
        builder, outer = thread.builder, (thread.builder.origin, thread.builder.stem, thread.is_communicating)
        builder.origin, builder.stem, thread.is_communicating = self._steps.origin()._replace(reason=reason), name, True
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Unsupported as error:
            self._link.refuse(f"{name} cannot be recorded {error}", find_user_line())
        except IllFormed as error:
            self._link.refuse(f"the tensors do not fit {name}: {error.message}", find_user_line())
        finally:
            builder.origin, builder.stem, thread.is_communicating = outer

    def stop(self, stuck: str | None, is_cut: bool = False) -> NoReturn:
        """Other threads' ops follow the main thread's. Those that use other groups can then meet in any case."""
        self._ending.acquire()
        rank, main = self._link.rank, self._threads.pop(threading.main_thread(), None) or self._thread
        observation = main.observer.finish(is_cut) if main.observer and not stuck else None
        ops = main.transport.list_ops()
        ops = main.marks.insert(ops) if main.marks else ops
        for thread in list(self._threads.values()):
            if thread.transport.calls and thread is not main:
                ops += clone_ops(thread.transport.list_ops(), {}, main.builder)
        groups = {group.label or "": group.members for group in reversed(self._c10d.used)}
        name = self._job.script.rpartition(".")[2] if self._job.is_module else Path(self._job.script).stem
        program = Program(name, ops=tuple(ops), rank=rank, world=self._job.world, groups=dict(reversed(groups.items())))
        talks = any(op.kind.communicates and op.kind is not connect and set(partners(op)) - {rank} for op in ops)
        files = {f"rank{rank}.ir": write(program)}
        self._link.end(Recording(files, stuck, talks, self._steps.completed, is_cut, observation))


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, recorder: ScriptRecorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and this spares the compiler's import

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not FakeTensor and kind.__torch_dispatch__ is not _NO_DISPATCH for kind in types):
            if observer := self._recorder.find_observer():
                observer.note_operands(list_tensors(args))
            return NotImplemented  # a subclass such as DTensor goes first, and its local operators come back here
        return self._recorder.dispatch(self, function, args, kwargs or {})


def _take_over_operators(c10d: C10dRecorder) -> torch.library.Library:
    """A mode can be switched off. Kernels catch the calls that it does not see."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in OPERATORS:
            library.impl(name, partial(c10d.call, getattr(torch.ops.c10d, name).default), "CPU")
    return library


def _is_inferring_types() -> bool:
    """DTensor tries each new call on tensors of the global shapes."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in callers())
