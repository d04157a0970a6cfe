"""What an operator's schema says of a call, and what it fails to say: hidden writes, and whether the call is pure."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

import torch

from ircli.capture.pytorch.tensors import DTYPES

# These take a tensor's type and not its elements, which may still be on their way.
_TYPE_ONLY = re.compile(r"aten::(\w+_like|new_\w+)")
_UNINITIALISED = re.compile(r"aten::(new_)?empty\w*")
# These update running statistics, whether or not their schemas say so.
_KEEPS_STATISTICS = re.compile(r"aten::((native|cudnn|miopen)_batch_norm|batch_norm_(update|gather)_stats\w*)")
# The results of these depend on more than their operands' elements: on strides, on stale memory, or on a file.
_READS_MEMORY = re.compile(r"aten::\w*(empty|as_strided|resize|_reshape_alias|from_file)\w*|aten::set\w*")
_PLAIN = bool | int | float | complex | str | torch.dtype | torch.layout | torch.memory_format | None


class Operator(NamedTuple):
    target: str
    functional: str  # the overload that returns what this one writes to `outs`
    defaults: dict[str, Any]  # every parameter, in order
    written: tuple[str, ...]  # without the `outs`
    outs: tuple[str, ...]
    type_only: bool
    is_uninitialised: bool
    is_seeded: bool
    is_closed: bool  # it reads nothing but its arguments; another library's operator may read the rank, or draw

    def draws(self, given: Mapping[str, Any]) -> bool:
        """Whether the call draws random numbers."""
        switches = (name for name in ("dropout_p", "train", "training") if name in self.defaults)
        return self.is_seeded and all(given.get(name, self.defaults[name]) != 0 for name in switches)

    def list_written(self, given: Mapping[str, Any]) -> tuple[str, ...]:
        """Outside training, a norm leaves its statistics alone."""
        return tuple(name for name in self.written if not name.startswith("running_") or given.get("training", True))

    def describe_arguments(self, given: Mapping[str, Any]) -> str | None:
        """Text that tells the call from all others on equal operands, or None if no text can."""
        if not self.is_closed or self.type_only or self.draws(given):
            return None
        try:
            return ", ".join(f"{name}={_describe(given[name])}" for name in self.defaults if name in given)
        except TypeError:
            return None


def _describe(argument: Any) -> str:
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_describe, argument))}]"
    if isinstance(argument, torch.Tensor):  # the operand's type tells the rest
        flags = [flag for flag, is_set in (("conj", argument.is_conj()), ("neg", argument.is_neg())) if is_set]
        return " ".join([*flags, "tensor" if argument.dtype in DTYPES else str(argument.dtype)])
    if isinstance(argument, torch.device):  # each rank has its own
        return "device"
    if not isinstance(argument, _PLAIN):
        raise TypeError
    return repr(argument)


@cache
def describe_operator(function: Any) -> Operator:
    name, arguments = function._schema.name, function._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write and not each.is_out]
    outs = tuple(each.name for each in arguments if each.is_out)
    return Operator(
        function.name(),
        (_find_functional(function) if outs else function).name(),
        {each.name: each.default_value for each in arguments},
        ("running_mean", "running_var") if _KEEPS_STATISTICS.fullmatch(name) else tuple(written),
        outs,
        bool(_TYPE_ONLY.fullmatch(name)),
        bool(_UNINITIALISED.fullmatch(name)),
        torch.Tag.nondeterministic_seeded in function.tags,
        function.namespace == "aten" and not _READS_MEMORY.fullmatch(name),
    )


def _find_functional(function: Any) -> Any:
    """The overload with the same parameters but for the `out` ones. A factory's also has a dtype and a device."""

    def list_parameters(overload: Any) -> list[tuple[str, str]]:
        skipped = ("dtype", "layout", "device", "pin_memory")
        return [(x.name, str(x.type)) for x in overload._schema.arguments if not x.is_out and x.name not in skipped]

    packet, wanted = function.overloadpacket, list_parameters(function)
    overloads = (getattr(packet, name) for name in packet.overloads())
    functional = (each for each in overloads if not any(x.is_out for x in each._schema.arguments))
    return next((each for each in functional if list_parameters(each) == wanted), function)
