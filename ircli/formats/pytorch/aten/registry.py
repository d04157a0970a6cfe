"""How the lowering of an operator is declared, and what it is told about a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from ircli.formats.pytorch.aten.memory import Meta
from ircli.formats.unsupported import Unsupported
from ircli.ir import Builder

F = TypeVar("F", bound=Callable[..., Any])

# These say where a result is stored, never what it holds. `Meta` records their effect.
_PLACEMENT = frozenset({"device", "layout", "memory_format", "non_blocking", "pin_memory"})


class Call(NamedTuple):
    """One call: its arguments by name, with a `Tensor` for each tensor, and the results that PyTorch gave it."""

    builder: Builder
    arguments: Mapping[str, Any]
    results: Sequence[Meta | None]

    @property
    def result(self) -> Meta:
        """The first result."""
        return next(filter(None, self.results))

    @property
    def dtype(self) -> str:
        return self.result.type.dtype


class Lowering:
    def __init__(self, function: Callable[..., Any], view: bool | Callable[[Call], bool]) -> None:
        self.function = function
        self.view = view
        self._rename = cache(self._find_names)

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _required(self) -> frozenset[str]:
        return frozenset(name for name, p in self.parameters.items() if p.default is p.empty and name != "call")

    def bind(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments under the function's names for them. None is left out, and none is missing."""
        names = self._rename(*arguments)
        return {name: value for name, value in zip(names, arguments.values()) if name}

    def _find_names(self, *given: str) -> list[str | None]:
        names: list[str | None] = []
        for name in given:
            if name in self.parameters:
                names.append(name)
            elif name in ("self", "input") and not any(names):
                names.append(next(iter(self.parameters)))
            elif name in _PLACEMENT:
                names.append(None)
            else:
                raise Unsupported(f"with the argument `{name}`")
        if missing := self._required.difference(names):
            raise Unsupported(f"without the argument `{min(missing)}`")
        return names


LOWERINGS: dict[str, Lowering] = {}


def lowering(*names: str, view: bool | Callable[[Call], bool] = False) -> Callable[[F], F]:
    """Registers a function that builds an operator from ircli's ops. A later one replaces an earlier one.

    A name is `namespace::operator` for all its overloads, or `namespace::operator.overload` for one; the
    namespace defaults to `aten`. The in-place form, `operator_`, follows from it.

    The function's parameters have the names and defaults of the operator's schema, except that a leading `self`
    or `input` may have any name. Tensors arrive as `Sym`s and dtypes by their short names. A parameter named
    `call` receives the `Call`. The function returns a `Sym` per result, or raises `Unsupported`. It may leave
    out results, which is an error only if they are read.

    `view` says that the results share memory with the first tensor argument: always, or for the calls it accepts.
    """
    if not all(isinstance(name, str) for name in names):
        raise TypeError('`lowering` takes the names of ops: write @lowering("name")')

    def register(function: F) -> F:
        for name in names:
            LOWERINGS[name if "::" in name else f"aten::{name}"] = Lowering(function, view)
        return function

    return register
