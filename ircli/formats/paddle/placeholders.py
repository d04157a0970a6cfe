"""The ops of a dump that cannot be read, and the placeholders that let a lenient read go on past them."""

from __future__ import annotations

from itertools import count

from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, Record, input_name
from ircli.formats.paddle.template import Slot
from ircli.formats.unsupported import EXAMPLE_SIZE, Omissions, UnsupportedOps
from ircli.ir import Builder, IllFormed, Origin, TensorType, Value, dtypes
from ircli.support.errors import InputError, Location

_HINT = "docs/paddle.md says what is read; write these ops with others and export again"


class Placeholders:
    def __init__(self, file: str, omissions: Omissions | None, builder: Builder) -> None:
        self.file, self.omissions, self.builder = file, omissions, builder
        self.unsupported = UnsupportedOps()
        self.made = False  # whether there are placeholders, which make the ops that lead to them seem unread
        self._positions = count()  # JSON has no lines to order the ops by

    def refuse(self, record: Record, reason: str = "") -> None:
        origin = Origin(Location(self.file, record.line), record.traits.module)
        self.unsupported.add(record.name, reason, record.line or next(self._positions), origin)

    def report(self) -> None:
        self.unsupported.report(self.omissions, self.file, _HINT)

    def recover(self, record: Record, error: InputError) -> list[Slot]:
        """Placeholders for the results of an op that failed. Outside a lenient read the error stands."""
        if self.omissions is None or input_name(record):
            raise error
        if not self.omissions.dynamic and not isinstance(error, IllFormed):
            self.refuse(record, f"({error.message})")
        elif not self.omissions.dynamic and not self.unsupported:  # no guess or placeholder can be to blame
            raise error
        return self.for_results(record)

    def for_results(self, record: Record) -> list[Slot]:
        self.made = True
        return [
            tuple(map(self._make_placeholder, type_.elements))
            if isinstance(type_, DeclaredVector)
            else self._make_placeholder(type_)
            for type_ in record.types
        ]

    def _make_placeholder(self, declared: Declared | None) -> Value | None:
        if declared is None:
            return None
        shape = tuple(EXAMPLE_SIZE if size < 0 else size for size in declared.shape)
        return self.builder.value(TensorType(shape, declared.dtype if declared.dtype in dtypes.WIDTH else "f32"))
