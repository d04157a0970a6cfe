"""Lowers calls of PyTorch's operators to ircli's ops, wherever the calls were recorded.

`Translator` takes them one at a time. The lowerings are a module per family, and importing this package
registers them all.
"""

import ircli.formats.pytorch.aten.rules  # noqa: F401
from ircli.formats.pytorch.aten.memory import Meta, Tensor
from ircli.formats.pytorch.aten.registry import Call, lowering
from ircli.formats.pytorch.aten.translator import Translator, find
from ircli.formats.unsupported import Unsupported

__all__ = ["Call", "Meta", "Tensor", "Translator", "Unsupported", "find", "lowering"]
