"""What an observed script is given in place of its own: no dropout, and on one rank the other run's draws."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler

from ircli.capture.patching import patch
from ircli.capture.pytorch.operators import describe_operator

_ATEN = torch.ops.aten
Call = tuple[Any, Sequence[Any], dict[str, Any]]


def without_dropout(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call | None:
    """A mask becomes its mean, which dropout then divides by. None says that the call is no dropout."""
    if torch.Tag.nondeterministic_seeded not in function.tags and "attention" not in function._opname:
        return None
    names = list(describe_operator(function).defaults)
    given = dict(zip(names, args)) | kwargs
    if function is _ATEN.bernoulli_.float:
        return _ATEN.fill_.Scalar, (args[0], given.get("p", 0.5)), {}
    if function is _ATEN.native_dropout.default and given["train"] is not False:
        return function, (args[0], 0.0, False), {}
    if not given.get("dropout_p"):
        return None
    given["dropout_p"] = 0.0
    return function, [given[name] for name in names[: len(args)]], {name: given[name] for name in kwargs}


def enlarge_batches(factor: int) -> None:
    @patch("__init__", BatchSampler)
    def _(original: Any, batches: Any, sampler: Any, batch_size: int, *args: Any, **kwargs: Any) -> None:
        original(batches, sampler, batch_size * factor, *args, **kwargs)
