"""The ops of a dump that cannot be read, and the placeholders that let reading go on past them."""

from __future__ import annotations

from itertools import count

from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, Record, input_name
from ircli.formats.paddle.registry import NotConstant
from ircli.formats.paddle.template import Slot
from ircli.formats.unsupported import EXAMPLE_SIZE, Omissions, Unsupported, UnsupportedOps
from ircli.ir import Builder, IllFormed, Origin, TensorType, Value, dtypes
from ircli.support.errors import InputError, Location

_HINT = "these are unsupported, and docs/paddle.md says what is read; write them with other ops and export again"


class Placeholders:
    def __init__(self, file: str, omissions: Omissions | None, builder: Builder) -> None:
        self.file, self.omissions, self.builder = file, omissions, builder
        self.unsupported = UnsupportedOps()
        self.made = False  # whether there are placeholders, which make the ops that lead to them seem unread
        self._unknown: set[str | None] = set()  # their ids, and those of the values that are computed from them
        self._positions = count()  # JSON has no lines to order the ops by

    def refuse(self, record: Record, reason: str = "") -> None:
        origin = Origin(Location(self.file, record.line), record.traits.module)
        self.unsupported.add(record.name, reason, record.line or next(self._positions), origin)

    def report(self) -> None:
        self.unsupported.report(self.omissions, self.file, _HINT)

    def follow(self, record: Record) -> None:
        if self.made and not self._unknown.isdisjoint(record.operands):
            self._unknown.update(record.results)

    def skip(self, record: Record, form: Unsupported) -> list[Slot]:
        """Lists an unsupported use of an op, unless a placeholder has taken the place of its constant."""
        if not isinstance(form, NotConstant) or self._unknown.isdisjoint(record.operands):
            self.refuse(record, str(form))
        return self.for_results(record)

    def recover(self, record: Record, error: InputError) -> list[Slot]:
        """Placeholders for the results of an op that failed. A strict read goes on only to complete its list."""
        if self.omissions is None and self.unsupported:
            return self.for_results(record)
        if self.omissions is None or input_name(record):
            raise error
        if not self.omissions.dynamic and not isinstance(error, IllFormed):
            self.refuse(record, f"({error.message})")
        elif not self.omissions.dynamic and not self.unsupported:  # no guess or placeholder can be to blame
            raise error
        return self.for_results(record)

    def for_results(self, record: Record) -> list[Slot]:
        self.made = True
        self._unknown.update(record.results)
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
