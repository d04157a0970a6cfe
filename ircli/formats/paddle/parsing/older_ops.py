"""Gives the ops of the 3.0 betas the operands and results that they have in later versions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from ircli.formats.paddle.parsing.dump import DeclaredVector, Record

T = TypeVar("T")

_ADAMS = ("adam", "adam_", "adamw", "adamw_")


def upgrade(records: list[Record]) -> None:
    for index, record in enumerate(records):
        if record.name in _ADAMS and len(record.results) == 6:  # without AMSGrad's largest second moment
            results, types = _insert(record.results, 3, f"{record.results[2]}_max"), _insert(record.types, 3, None)
            records[index] = _add_operand(record, 5, None)._replace(results=results, types=tuple(types))
        elif record.name == "instance_norm_grad" and len(record.operands) == 5:
            records[index] = _add_operand(record, 2, record.operands[1])  # of the bias only the type matters
        elif record.name == "coalesce_tensor" and record.types and _is_uninferred(record.types[0]):
            vector = next((each.types[:1] for each in records if each.results == record.operands), record.types[:1])
            records[index] = record._replace(types=(*vector, *record.types[1:]))
        for region in record.regions:
            upgrade(region.ops)


def _is_uninferred(type_: object) -> bool:
    """Whether a vector has the shapes that the betas state where they have inferred none."""
    return isinstance(type_, DeclaredVector) and all(each and each.shape in ((), (0,)) for each in type_.elements)


def _add_operand(record: Record, index: int, operand: str | None) -> Record:
    placement = record.traits.placement
    traits = record.traits._replace(placement=placement._replace(needs=tuple(_insert(placement.needs, index, ()))))
    return record._replace(operands=_insert(record.operands, index, operand), traits=traits)


def _insert(entries: Iterable[T], index: int, entry: T) -> list[T]:
    longer = list(entries)
    longer.insert(index, entry)
    return longer
