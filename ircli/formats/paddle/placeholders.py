"""The ops of a dump that cannot be read, and the stand-ins that let a survey go on past them."""

from __future__ import annotations

from itertools import count

from ircli.formats.paddle.parsing.dump import Declared, DeclaredVector, Record, input_name
from ircli.formats.paddle.template import Slot
from ircli.formats.unsupported import EXAMPLE_SIZE, Omissions, UnsupportedOps
from ircli.ir import Builder, IllFormed, Origin, TensorType, Value, dtypes
from ircli.support.errors import InputError, Location

_HINT = "docs/paddle.md says what is read; write these ops with others and export again"


class Holes:
    def __init__(self, file: str, gaps: Omissions | None, builder: Builder) -> None:
        self.file, self.gaps, self.builder = file, gaps, builder
        self.refusals = UnsupportedOps()
        self.any = False  # whether there are stand-ins, which make the ops that lead to them seem unread
        self._positions = count()  # JSON has no lines to order the ops by

    def refuse(self, record: Record, reason: str = "") -> None:
        origin = Origin(Location(self.file, record.line), record.traits.module)
        self.refusals.add(record.name, reason, record.line or next(self._positions), origin)

    def report(self) -> None:
        self.refusals.report(self.gaps, self.file, _HINT)

    def past(self, record: Record, error: InputError) -> list[Slot]:
        """Stand-ins for the results of an op that failed. Only a survey has them; otherwise the error stands."""
        if self.gaps is None or input_name(record):
            raise error
        if not self.gaps.dynamic and not isinstance(error, IllFormed):
            self.refuse(record, f"({error.message})")
        elif not self.gaps.dynamic and not self.refusals:  # no guess or stand-in can be to blame
            raise error
        return self.stand_ins(record)

    def stand_ins(self, record: Record) -> list[Slot]:
        self.any = True
        return [
            tuple(map(self._stand_in, type_.elements)) if isinstance(type_, DeclaredVector) else self._stand_in(type_)
            for type_ in record.types
        ]

    def _stand_in(self, declared: Declared | None) -> Value | None:
        if declared is None:
            return None
        shape = tuple(EXAMPLE_SIZE if size < 0 else size for size in declared.shape)
        return self.builder.value(TensorType(shape, declared.dtype if declared.dtype in dtypes.WIDTH else "f32"))
