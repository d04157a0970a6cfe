"""Applies the lowerings, and supplies what they leave out: shared memory, writes, no_grad and autocast."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from ircli.formats.pytorch.aten.history import Recorder, detach_if_tracked, without_known_gradient
from ircli.formats.pytorch.aten.memory import Meta, Tensor
from ircli.formats.pytorch.aten.registry import LOWERINGS, Call, Lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Sym, Value, dtypes

# Autocast rounds the operands of these to its dtype. Those of other operators it only ever widens.
_NARROWED = re.compile(r"aten::(conv\w+|linear|(linalg_)?matmul|(add|badd)?b?m[mv]|dot|einsum|prelu|scaled_dot\w+)\b")
_LOWERING_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)

# Whether gradients flow into the operands of a call or, as text, why that cannot be known.
Gradient = bool | str


@cache
def _candidates(target: str) -> list[tuple[str, bool]]:
    operator, _, overload = target.partition(".")
    forms = [(operator, False)]
    if operator.startswith("aten::__i"):
        forms.append((operator.replace("__i", "__", 1), True))
    elif operator.startswith("aten::") and operator.endswith("_"):
        forms.append((operator[:-1], True))
    return [(name, in_place) for form, in_place in forms for name in (f"{form}.{overload or 'default'}", form)]


def find(target: str) -> tuple[Lowering, bool]:
    """The lowering of an overload such as `aten::add_.Tensor`, and whether it is applied in place."""
    for name, in_place in _candidates(target):
        if name in LOWERINGS:
            return LOWERINGS[name], in_place
    raise Unsupported


class Translator:
    """Turns calls into ops of `builder`. The caller sets the builder's `origin` and `stem` before each."""

    def __init__(self, builder: Recorder | None = None) -> None:
        self.builder = builder or Recorder()
        self.gradient: Gradient = True
        self.autocast = False

    def tensor(self, value: Value, meta: Meta, requires_grad: bool = False) -> Tensor:
        """A tensor with memory of its own, for a value that no call made."""
        if requires_grad:
            self.builder.tracked.add(value)
        return Tensor(self.builder.sym(value), meta)

    @contextmanager
    def mode(self, *, gradient: Gradient | None = None, autocast: bool | None = None) -> Iterator[None]:
        outer = self.gradient, self.autocast
        self.gradient = outer[0] if gradient is None else gradient
        self.autocast = outer[1] if autocast is None else autocast
        try:
            yield
        finally:
            self.gradient, self.autocast = outer

    def call(
        self, target: str, arguments: Mapping[str, Any], results: Sequence[Meta | None], is_out: bool = False
    ) -> list[Tensor | None]:
        """The results of a call, each held against what PyTorch gave. None stands for one that is not computed.

        `arguments` go by the names of the schema and in its order; those left out have their defaults.
        `is_out` says that the results go to `out` tensors, and take on their dtypes.
        """
        rule, in_place = find(target)
        call = Call(self.builder, rule.bind(arguments), results)
        try:
            if in_place and rule.view is not True:  # `squeeze_` and its like change a view, and write nothing
                return self._write(rule, call)
            if rule.view is True or (rule.view and rule.view(call)):
                return self._views(rule, call)
            casts = self.autocast and any(results) and dtypes.is_float(call.dtype)
            autocast = partial(_autocast, call.dtype, bool(_NARROWED.match(target))) if casts else None
            built = self._lower(rule, call, self.gradient, autocast)
            if is_out:
                built = [x.astype(meta.type.dtype) if x and meta else None for x, meta in zip(built, results)]
            return [Tensor(_check_type(x, meta), meta) if x and meta else None for x, meta in zip(built, results)]
        except IllFormed as error:
            raise Unsupported(f"with these operands ({error.message})") from None
        except _LOWERING_FAULTS as error:
            raise Unsupported(f"with these arguments (its lowering raised {error!r})") from error

    def _lower(
        self, rule: Lowering, call: Call, gradient: Gradient, autocast: Callable[[Sym], Sym] | None = None
    ) -> list[Sym | None]:
        def read(tensor: Tensor) -> Sym:
            x = read_in_mode(tensor.read(), gradient)
            return autocast(x) if autocast else x

        arguments = {name: _map_tensors(read, value) for name, value in call.arguments.items()}
        if "call" in rule.parameters:
            arguments["call"] = call
        built = rule.function(**arguments)
        built = [built] if isinstance(built, Sym) else list(built or ())
        return built + [None] * (len(call.results) - len(built))

    def _write(self, rule: Lowering, call: Call) -> list[Tensor | None]:
        """Overwrites the first argument. An operator that overwrites a list returns nothing."""
        first = next(iter(call.arguments.values()))
        targets: list[Tensor] = first if isinstance(first, list) else [first]
        if self.gradient is not True and any(target.shares_a_gradient for target in targets):
            raise Unsupported("as a write, hidden from autograd, to a tensor that has a gradient")
        for target, new in zip(targets, self._lower(rule, call, self.gradient)):
            assert new is not None
            target.write(new)
        return [] if isinstance(first, list) else [first]

    def _views(self, rule: Lowering, call: Call) -> list[Tensor | None]:
        name, viewed = next(pair for pair in call.arguments.items() if isinstance(pair[1], Tensor | list))
        gradient = self.gradient

        def again(index: int, base: Sym) -> Sym:
            """Result `index` of the same call, made of what its base holds now."""
            fresh = Tensor(base, bases[index].meta)
            given = [*viewed[:index], fresh, *viewed[index + 1 :]] if isinstance(viewed, list) else fresh
            view = self._lower(rule, call._replace(arguments={**call.arguments, name: given}), gradient)[index]
            assert view is not None
            return view

        bases = viewed if isinstance(viewed, list) else [viewed] * len(call.results)
        built = enumerate(zip(self._lower(rule, call, gradient), call.results))
        return [
            Tensor(_check_type(x, meta), meta, bases[i], partial(again, i)) if x and meta else None
            for i, (x, meta) in built
        ]


def read_in_mode(x: Sym, gradient: Gradient) -> Sym:
    """x as an operand in this mode."""
    if isinstance(gradient, str):
        return without_known_gradient(x, gradient)
    return x if gradient else detach_if_tracked(x)


def _autocast(dtype: str, narrows: bool, x: Sym) -> Sym:
    """Autocast converts operands to the dtype that the result then has."""
    return x.astype(dtype) if dtypes.is_float(x.dtype) and (narrows or dtypes.promote(x.dtype, dtype) == dtype) else x


def _map_tensors(read: Callable[[Tensor], Sym], argument: Any) -> Any:
    if isinstance(argument, list):
        return [read(entry) if isinstance(entry, Tensor) else entry for entry in argument]
    return read(argument) if isinstance(argument, Tensor) else argument


def _check_type(x: Sym, meta: Meta) -> Sym:
    if x.type.bare is not meta.type:
        raise Unsupported(f"where PyTorch yields {meta.type}, since its lowering yields {x.type.bare}")
    return x
