"""Stands in for a framework's functions. A rank's process ends with its script, so nothing is ever put back."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def replace(owner: object, everywhere: bool = True, **members: object) -> None:
    """Sets members of a class or a module, and `everywhere` of the modules that have imported them from there."""
    originals = {name: getattr(owner, name, None) for name in members}
    for name, member in members.items():
        setattr(owner, name, member)
    for module in list(sys.modules.values()) if everywhere and isinstance(owner, ModuleType) else ():
        known = getattr(module, "__dict__", {})
        for name in originals.keys() & known.keys():
            if known[name] is originals[name] is not None:
                setattr(module, name, members[name])


def patch(name: str, owner: object) -> Callable[[F], F]:
    """Puts a function in the place of `name`, as `replace` does. It gets the original as its first argument."""

    def install(function: F) -> F:
        original = getattr(owner, name)

        @wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return function(original, *args, **kwargs)

        replace(owner, True, **{name: replacement})
        return function

    return install
