"""Reads the StableHLO and Shardy text that JAX prints. Neither JAX nor numpy is imported.

A plug-in adds an op with `lowering`.
"""

from __future__ import annotations

import ircli.formats.stablehlo.rules  # noqa: F401
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.stablehlo.convert import Converter
from ircli.formats.stablehlo.parser import parse
from ircli.formats.stablehlo.registry import Use, lowering
from ircli.formats.unsupported import Unsupported
from ircli.ir import Program
from ircli.support.errors import InputError, Location

__all__ = ["Unsupported", "Use", "lowering", "read"]

_HINT = (
    "write these steps with other ops, or do them outside the jitted function. "
    "Or add a lowering with --load: see `ircli.formats.stablehlo.lowering`"
)


def read(text: str, file: str, options: ReadOptions = NO_OPTIONS) -> Program:
    converter = Converter(parse(text, file), file, options)
    try:
        program = converter.program()
    except RecursionError:
        raise InputError("calls, regions or locations are nested too deeply", Location(file, 1)) from None
    converter.unsupported.report(options.omissions, file, _HINT)
    return program
