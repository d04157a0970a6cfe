"""Tells a mistake in a user's rule, kernel or pass from a fault in ircli, and finds its line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from ircli.support.errors import InternalError, IrcliError, Location
from ircli.support.plugins import is_built_in, is_plugin


class PluginFault(IrcliError):
    """A mistake in a user's own code. It is no `InputError`, which a check may take for a reason to stay undecided."""


def wrong_result(function: object, message: str, hint: str | None = None) -> IrcliError:
    """The error for a rule, kernel or pass that has returned what it must not."""
    if function is None or is_built_in(function):
        return InternalError(message)
    return PluginFault(message, defined_at(function), hint)


def defined_at(function: object) -> Location | None:
    """The first line of a user's function. A compiled or a built-in one has none."""
    code = None if is_built_in(function) else getattr(function, "__code__", None)
    return Location(code.co_filename, code.co_firstlineno) if code else None


def raised_in_plugin(error: Exception) -> PluginFault | None:
    """The exception at the last line of a plug-in that it passed, if it passed one."""
    from traceback import walk_tb

    for frame, line in reversed(list(walk_tb(error.__traceback__))):
        if is_plugin(frame.f_globals.get("__name__", "")):
            message = f"the plug-in raised {type(error).__name__}: {error}"
            return PluginFault(message, Location(frame.f_code.co_filename, line), "IRCLI_TRACEBACK=1 shows the calls")
    return None


def check_parameters(
    function: Callable[..., Any], role: str, first: Sequence[str], operands: Sequence[str], keywords: Iterable[str]
) -> None:
    """Refuses a user's function that no use of its op can call. Such a call would fail in a line of ircli's."""
    if is_built_in(function) or any(operand.endswith("...") for operand in operands):
        return
    from inspect import signature

    try:
        declared = signature(function)
    except (TypeError, ValueError):  # a compiled function may state none
        return
    by_keyword = dict.fromkeys(keywords)
    required = [operand for operand in operands if not operand.endswith("?")]
    for count in range(len(required), len(operands) + 1):
        with suppress(TypeError):
            declared.bind(*first, *operands[:count], **by_keyword)
            return
    wanted = ", ".join([*first, *operands, *(f"{name}=" for name in by_keyword)])
    raise PluginFault(f"{role} is called with ({wanted}), but takes ({', '.join(declared.parameters)})")
