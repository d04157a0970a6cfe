"""What the values of a dump have become, while it is converted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ircli.formats.paddle.parsing.dump import Record
from ircli.formats.paddle.template import Slot, tensors
from ircli.formats.unsupported import Unsupported
from ircli.ir import IllFormed, Value
from ircli.ir.rewriting.folding import Numbers


class Values:
    """`slots` maps the ids in scope to their values. `known` has the elements of those that are constants."""

    def __init__(self, mutable: set[str]) -> None:
        self.mutable = mutable
        self.slots: dict[str, Slot] = {}
        self.known: dict[Value, Numbers] = {}

    def define(self, ids: Sequence[str], slots: Sequence[Slot]) -> None:
        if len(ids) != len(slots):
            raise IllFormed(f"has {len(slots)} results, not {len(ids)}")
        for id_, slot in zip(ids, slots):
            if id_ in self.slots:
                raise IllFormed(f"%{id_} is defined twice")
            self.slots[id_] = slot
            if id_ in self.mutable:
                for value in tensors([slot]):
                    self.known.pop(value, None)

    def forget(self, ids: Iterable[str]) -> None:
        for id_ in ids:
            self.slots.pop(id_, None)

    def slot(self, id_: str | None) -> Slot:
        if id_ is not None and id_ not in self.slots:
            raise IllFormed(f"reads %{id_}, which is not defined here")
        return None if id_ is None else self.slots[id_]

    def present(self, id_: str | None) -> Value | tuple[Value | None, ...]:
        slot = self.slot(id_)
        if slot is None:
            if id_ is None:
                raise IllFormed("lacks an operand")
            raise Unsupported("with an operand that is a by-product, which ircli does not compute")
        return slot

    def tensor(self, id_: str | None) -> Value:
        slot = self.present(id_)
        if not isinstance(slot, Value):
            raise IllFormed(f"needs a tensor, but %{id_} is a vector")
        return slot

    def vector(self, id_: str | None) -> tuple[Value | None, ...]:
        slot = self.present(id_)
        if isinstance(slot, Value):
            raise IllFormed(f"needs a vector, but %{id_} is a tensor")
        return slot


def only_operand(record: Record) -> str | None:
    if len(record.operands) != 1:
        raise IllFormed(f"takes 1 operand, not {len(record.operands)}")
    return record.operands[0]
