"""What one pass did to a program. Names of values are unique and outlast passes, so ops are matched by them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

from ircli.formats.native.text import Printer
from ircli.ir import Input, Op, Output, Program
from ircli.ops.scheduling import function

Stage = tuple[str, Program]
Item = Input | Op | Output


class Change(NamedTuple):
    """The inputs, ops and outputs that the pass called `name` added, removed and rebuilt, perhaps just as they were."""

    name: str
    before: Program
    after: Program
    added: list[Item]
    removed: list[Item]
    rebuilt: list[tuple[Item, Item]]
    reordered: bool

    @staticmethod
    def between(earlier: Stage, later: Stage) -> Change:
        (_, before), (name, after) = earlier, later
        if (before.ops, before.inputs, before.outputs) == (after.ops, after.inputs, after.outputs):
            return Change(name, before, after, [], [], [], False)
        old, new = _index_items(before), _index_items(after)
        added = [item for key, item in new.items() if key not in old]
        removed = [item for key, item in old.items() if key not in new]
        rebuilt = [(old[key], item) for key, item in new.items() if old.get(key, item) is not item]
        reordered = not (added or removed) and list(old) != list(new)
        return Change(name, before, after, added, removed, rebuilt, reordered)

    @property
    def changed(self) -> list[tuple[Item, Item]]:
        """The items whose lines differ."""
        return [(was, now) for was, now in self.rebuilt if _content(was) != _content(now)]


def _index_items(program: Program) -> dict[Hashable, Item]:
    """The inputs, ops and outputs in program order, under keys that last from pass to pass."""
    found: dict[Hashable, Item] = {entry.value.name: entry for entry in program.inputs}
    seen: Counter[Hashable] = Counter()
    for op in program.walk():
        if op.results:
            found[op.results[0].name] = op
        elif op.kind is function:
            found[op.kind, op.attrs["name"]] = op
        else:
            seen[op.kind, op.origin] += 1
            found[op.kind, op.origin, seen[op.kind, op.origin]] = op
    found.update(((output.name, output.update), output) for output in program.outputs)
    return found


def _content(item: Item) -> object:
    """All that an item's line shows. The ops inside its regions are items of their own."""
    if isinstance(item, Op):
        defined = [(value.name, value.type) for value in item.results]
        borders = [[value.name for value in region.args + region.yields] for region in item.regions]
        return item.kind, item.attrs, item.needs, [value.name for value in item.operands], defined, borders
    return item._asdict() | {"value": (item.value.name, isinstance(item, Input) and item.value.type)}


def format_item(printer: Printer, item: Item) -> str:
    if isinstance(item, Op):
        return printer.line(item)
    return (printer.input(item) if isinstance(item, Input) else printer.output(item)).strip()
