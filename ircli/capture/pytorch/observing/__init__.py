"""Observes a script's training steps for `check`. Here are the hooks that tell each rank's observer of them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ircli.capture.link import Link
from ircli.capture.locations import find_user_line
from ircli.capture.observations import Watch
from ircli.capture.patching import patch
from ircli.capture.pytorch.observing.observer import MADE_AT, Observer
from ircli.capture.pytorch.observing.substitutes import enlarge_batches
from ircli.capture.pytorch.steps import Steps
from ircli.support.text import format_count

__all__ = ["Observer", "take_over_training"]


def take_over_training(watch: Watch, link: Link, steps: Steps, current: Callable[[], Observer | None]) -> None:
    """`current` gives the calling thread's observer, if it has one."""

    def tell(method: Callable[..., None], *args: Any) -> None:
        if observer := current():
            method(observer, *args)

    def call_module(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        arguments = {**{str(index): value for index, value in enumerate(args)}, **kwargs}
        tell(Observer.enter_model, module, arguments if torch.is_grad_enabled() else {})

    def read_on_host(original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if torch._C._len_torch_dispatch_stack():  # or it is ircli that reads
            tell(Observer.read_on_host, tensor)
        return original(tensor, *args, **kwargs)

    @patch("__init__", torch.optim.Optimizer)
    def _(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        setattr(optimizer, MADE_AT, find_user_line())
        tell(Observer.expect_optimizer)

    steps.on_model, steps.on_backward = call_module, partial(tell, Observer.enter_backward)
    register_optimizer_step_pre_hook(lambda optimizer, *_: tell(Observer.enter_optimizer, optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: tell(Observer.leave_optimizer, optimizer))
    for name in ("tolist", "numpy"):
        patch(name, Tensor)(read_on_host)
    torch.backends.mkldnn.enabled = False  # its kernels have no f64
    if watch.feed.batch_factor > 1:
        enlarge_batches(watch.feed.batch_factor)
    _limit_parameters(watch.most_parameters, link)


def _limit_parameters(most: int, link: Link) -> None:
    """A parameter is registered before it is initialised, and so before it takes any memory."""
    sizes: dict[tuple[int, str], int] = {}
    total = [0]

    def forget(key: tuple[int, str]) -> None:
        total[0] -= sizes.pop(key)

    def count(module: Any, name: str, parameter: Any) -> None:
        if (key := (id(module), name)) not in sizes:
            weakref.finalize(module, forget, key).atexit = False
        size = 0 if torch.nn.parameter.is_lazy(parameter) else parameter.numel()
        total[0], sizes[key] = total[0] + size - sizes.get(key, 0), size
        if total[0] > most:
            message = f"the model has more than {format_count(most, 'parameter')}, which is too large for this machine"
            link.refuse(message, find_user_line(), "shrink its layers, width and vocabulary: a slip shows at any size")

    register_module_parameter_registration_hook(count)
