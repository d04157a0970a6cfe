"""The text form: one op per line. `docs/formats.md` has the grammar."""

from __future__ import annotations

from ircli.formats.native.text.printer import Printer
from ircli.ir import Op, Program

__all__ = ["Printer", "op_line", "op_text"]


def op_line(op: Op, program: Program, origins: bool = False) -> str:
    """One op of `program` on one line; regions show as `{...}`. For many ops, keep one `Printer`."""
    return Printer(program, origins).line(op)


def op_text(op: Op, program: Program, origins: bool = False) -> str:
    """One op of `program` with its regions."""
    return "\n".join(Printer(program, origins).lines(op))
