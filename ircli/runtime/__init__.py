"""Runs programs: a whole program on one device, or rank programs together under the strict communication model.

The names below are loaded on first use, so that the modules which need no numpy can be imported without it.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ircli.runtime.backends import Backend, Job
from ircli.runtime.kernels import kernel, kernel_table

if TYPE_CHECKING:
    from ircli.runtime.inputs.seeded import random_inputs
    from ircli.runtime.interpreter import run_program
    from ircli.runtime.jobs import simulate

__all__ = ["Backend", "Job", "kernel", "kernel_table", "random_inputs", "run_program", "simulate"]

_HOMES = {"run_program": "interpreter", "random_inputs": "inputs.seeded", "simulate": "jobs"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
