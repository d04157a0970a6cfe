"""What keeps a file from being read in full: ops that a reader lacks, and sizes that nothing fixes.

A reader goes on past an op that it cannot read, so that one error lists them all. Given `Omissions` in its options, it
notes both kinds there and does not fail. Its program may then have placeholders: it can be shown, but not run.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ircli.ir import Origin, Shape
from ircli.support.errors import InputError, Location
from ircli.support.text import format_count

EXAMPLE_SIZE = 8


class Unsupported(Exception):
    """Raised by a lowering for a use of its op that it cannot express exactly. The text follows the op's name."""


class UnsupportedOp(NamedTuple):
    """`reason` says which uses cannot be read. It is empty for an op that is not read at all."""

    name: str
    reason: str
    uses: int
    first: Origin
    remark: str = ""

    def __str__(self) -> str:
        what = f"{self.name} {self.reason}".strip()
        count = "once," if self.uses == 1 else f"{self.uses} times, first"
        module = f" in {self.first.module}" if self.first.module else ""
        return f"{what}: {count} at {self.first.location}{module}" + (f" ({self.remark})" if self.remark else "")


class Omissions:
    """`dynamic` has the inputs whose shapes are only examples, with None for each size that the file leaves free."""

    def __init__(self) -> None:
        self.unsupported: list[UnsupportedOp] = []
        self.dynamic: dict[str, tuple[int | None, ...]] = {}

    def guess(self, name: str, stated: Sequence[int | None]) -> Shape:
        """Notes that an input is dynamic, and gives a shape to go on with."""
        self.dynamic[name] = tuple(stated)
        return tuple(EXAMPLE_SIZE if size is None else size for size in stated)


class UnsupportedOps:
    """The uses of ops that a reader could not read."""

    def __init__(self) -> None:
        self._uses: dict[tuple[str, str, str], dict[int, Origin]] = {}

    def __bool__(self) -> bool:
        return bool(self._uses)

    def add(self, name: str, reason: str, position: int, origin: Origin, remark: str = "") -> None:
        """`position` orders the uses in the file. One that is met twice, as in an inlined function, counts once."""
        self._uses.setdefault((name, reason, remark), {}).setdefault(position, origin)

    def report(self, omissions: Omissions | None, file: str, hint: str) -> None:
        """Notes the ops in `omissions` or, without those, raises the one error that lists them."""
        ops = [
            UnsupportedOp(name, reason, len(uses), uses[min(uses)], remark)
            for (name, reason, remark), uses in sorted(self._uses.items(), key=lambda entry: min(entry[1]))
        ]
        if omissions:
            omissions.unsupported += ops
        elif ops:
            listed = "".join(f"\n  {op}" for op in ops)
            cause = "it is unsupported" if len(ops) == 1 else "they are unsupported"
            message = f"cannot read {format_count(len(ops), 'kind')} of op: {cause}{listed}"
            raise InputError(message, Location(file), hint)
