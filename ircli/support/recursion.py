"""Recursion whose depth follows the user's program, and so cannot use Python's stack."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


def recurse(function: Callable[[K], Generator[K, V, V]], argument: K, memo: dict[K, V]) -> V:
    """`function(argument)`, where `function` calls itself by yielding an argument, and is sent the result."""
    calls = [] if argument in memo else [(argument, function(argument))]
    result: Any = None
    while calls:
        try:
            inner = calls[-1][1].send(result)
        except StopIteration as stop:
            result = memo[calls.pop()[0]] = stop.value
        else:
            result = memo.get(inner)
            if inner not in memo:
                calls.append((inner, function(inner)))
    return memo[argument]
