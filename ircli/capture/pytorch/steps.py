"""Where a script stands: in which module, in which phase, and in which optimizer step."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable
from itertools import dropwhile
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch
from ircli.capture.pytorch.accelerator.graphs import graphs, replayed
from ircli.capture.pytorch.accelerator.placement import DeviceArguments
from ircli.ir import Origin

WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")
_next_node = torch._C._autograd._get_sequence_nr


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[str] = []
        self.optimizers = 0  # whose `step` is under way
        # From each of these autograd nodes on, the forward pass was in that module.
        self.first_nodes: list[int] = [0]
        self.node_modules: list[str] = [""]
        self.last_backward = ""


class Steps:
    """A step begins with the first forward or backward pass after an optimizer has run. `begin` is told its number.

    So what follows `optimizer.step()`, such as the gathering of new weights or a second optimizer, is part of the step.
    """

    def __init__(self, begin: Callable[[int], None]) -> None:
        self.step = self.completed = 0
        self._begin = begin
        self.on_model: Callable[..., None] = lambda module, args, kwargs: None  # as an outermost module is called
        self.on_backward: Callable[..., None] = lambda roots: None
        self._thread = _Thread()
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        patch("_call_impl", torch.nn.Module)(self._call_module)
        patch("_engine_run_backward", torch.autograd.graph)(self._run_backward)
        register_optimizer_step_pre_hook(lambda *_: self._count_optimizer(1))
        register_optimizer_step_post_hook(lambda *_: self._count_optimizer(-1))

    @property
    def is_between_steps(self) -> bool:
        return self.step == self.completed

    @property
    def depth(self) -> int:
        """How many modules the calling thread is in."""
        return len(self._thread.modules)

    def complete(self) -> None:
        self.completed = self.step

    def origin(self) -> Origin:
        thread = self._thread
        if origin := graphs.replayed:
            return origin._replace(phase="optimizer" if thread.optimizers else origin.phase, step=self.step)
        module = thread.modules[-1] if thread.modules else ""
        if torch._C._current_graph_task_id() >= 0:
            phase = "recompute" if thread.modules else "backward"
            module = module or self._find_backward_module()
        else:
            phase = "optimizer" if thread.optimizers else "forward"
        return Origin(find_user_line(), module, phase, step=self.step)

    def _find_backward_module(self) -> str:
        """A node that accumulates a gradient has no number, and follows the one that computed it."""
        thread, node = self._thread, torch._C._current_autograd_node()
        if node is None:
            return ""
        if node._sequence_nr() < _next_node():
            thread.last_backward = thread.node_modules[bisect_right(thread.first_nodes, node._sequence_nr()) - 1]
        return thread.last_backward

    @replayed
    def note_work(self) -> None:
        if self.is_between_steps:
            self._begin(self.step + 1)
            self.step += 1

    @replayed
    def _count_optimizer(self, change: int) -> None:
        self.step = self.step or 1
        self._thread.optimizers += change
        if not self._thread.optimizers:
            self.complete()

    def _call_module(self, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not thread.modules and threading.current_thread() is threading.main_thread():
            self.note_work()
            if torch._C._current_graph_task_id() < 0:
                self.on_model(module, args, kwargs)
        if module not in self._names:
            outer = thread.modules[-1:]
            for name, inner in module.named_modules():
                parts = [part for part in (*outer, *name.split(".")) if part and part not in WRAPPERS]
                parts = list(dropwhile("module".__eq__, parts))  # as DDP and its like call the model
                self._names.setdefault(inner, ".".join(parts))
        thread.modules.append(self._names[module])
        self._note_module()
        try:
            return original(module, *args, **kwargs)
        finally:
            thread.modules.pop()
            self._note_module()

    def _note_module(self) -> None:
        thread = self._thread
        thread.first_nodes.append(_next_node())
        thread.node_modules.append(thread.modules[-1] if thread.modules else "")

    def _run_backward(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """`backward()` is itself a call that the mode is handling, so hooks would run without it."""
        thread = self._thread
        self.note_work()
        self.on_backward(args[0])
        outer, thread.modules = thread.modules, []
        try:
            with DeviceArguments():
                return original(*args, **kwargs)
        finally:
            thread.modules = outer
