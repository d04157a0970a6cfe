"""Stands in for a framework's functions. A rank's process ends with its script, so nothing is ever put back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def patch(name: str, owner: object) -> Callable[[F], F]:
    """Puts a function in the place of `name` in a class, or in a module and all that have imported it from there.

    The function gets the original as its first argument.
    """

    def install(function: F) -> F:
        original = getattr(owner, name)

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        modules = list(sys.modules.values()) if isinstance(owner, ModuleType) else []
        for holder in [owner, *(module for module in modules if getattr(module, "__dict__", {}).get(name) is original)]:
            setattr(holder, name, replacement)
        return function

    return install
