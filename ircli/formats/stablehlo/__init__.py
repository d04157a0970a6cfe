"""Reads the StableHLO text that JAX and PyTorch/XLA print. Neither they nor numpy are imported.

A plug-in adds an op with `lowering`.
"""

from __future__ import annotations

import ircli.formats.stablehlo.rules  # noqa: F401
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.stablehlo.convert import Converter
from ircli.formats.stablehlo.frameworks import find_framework
from ircli.formats.stablehlo.parser import parse
from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.stablehlo.tuples import flatten_tuples
from ircli.formats.unsupported import Unsupported
from ircli.ir import Program
from ircli.support.errors import InputError, Location

__all__ = ["Unsupported", "Use", "lowering", "read"]

_HINT = (
    "write these steps with other ops, or do them outside the compiled function. "
    "Or add a lowering with --load: see `ircli.formats.stablehlo.lowering`"
)


def read(text: str, file: str, options: ReadOptions = NO_OPTIONS) -> Program:
    module = parse(text, file)
    try:
        module = flatten_tuples(module, file) if "tuple" in text else module
        converter = Converter(module, file, options, find_framework(text))
        program = converter.program()
    except RecursionError:
        raise InputError("calls, regions or locations are nested too deeply", Location(file, 1)) from None
    converter.unsupported.report(options.omissions, file, _HINT)
    return program
