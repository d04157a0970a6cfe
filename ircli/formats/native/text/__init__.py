"""The text form: one op per line. `docs/formats.md` has the grammar."""

from ircli.formats.native.text.printer import Printer

__all__ = ["Printer"]
