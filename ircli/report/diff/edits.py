"""What a pass changed, in words: `changed causal from true to false`. Ops are matched by their results' names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ircli.ir import Literal, Op, Origin, Program, Value
from ircli.ir.opdef import format_attr


class Edit(NamedTuple):
    """`text` names no value of a layer, so that the same edit reads the same in each."""

    text: str
    origin: Origin


def list_edits(before: Program, after: Program) -> list[Edit]:
    return [] if before is after else list(_Comparison(before, after).edits())


def _index_ops(program: Program) -> dict[object, Op]:
    """An op without results goes by its kind, its line and its turn among such ops."""
    ops: dict[object, Op] = {}
    turns: dict[object, int] = {}
    for op in program.walk():
        if op.results:
            ops[op.results[0].name] = op
        else:
            key = (op.kind, op.origin, *(value.name for value in op.operands))
            turns[key] = turns.get(key, 0) + 1
            ops[key, turns[key]] = op
    return ops


def _compare_tables(old: Mapping[str, Any], new: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if isinstance(was, Mapping) and isinstance(now, Mapping):
            yield from _compare_tables(was, now, f"{prefix}{key}.")
        elif format_attr(was) != format_attr(now):
            yield f"changed `{prefix}{key}` from {format_attr(was)} to {format_attr(now)}"


class _Comparison:
    def __init__(self, before: Program, after: Program) -> None:
        self.before, self.after = before, after
        self.old, self.new = _index_ops(before), _index_ops(after)
        self.removed = dict.fromkeys(op for key, op in self.old.items() if key not in self.new)
        self.added = dict.fromkeys(op for key, op in self.new.items() if key not in self.old)
        self.removed_by_value = {value: op for op in self.removed for value in op.results}
        self.added_by_value = {value: op for op in self.added for value in op.results}
        self.pairs = [(op, self.new[key]) for key, op in self.old.items() if self.new.get(key, op) is not op]

    def edits(self) -> Iterator[Edit]:
        yield from self.compare_ports()
        for old, new in self.pairs:  # which grows, as new ops are found to stand for old ones
            yield from (Edit(text, new.origin) for text in self.compare_ops(old, new))
        yield from (Edit(f"removed {op.kind.name}", op.origin) for op in self.removed)
        yield from (Edit(f"added {op.kind.name}", op.origin) for op in self.added)
        yield from self.compare_order()

    def compare_ports(self) -> Iterator[Edit]:
        before, after = self.before, self.after
        if before.plan is not after.plan:
            yield from (Edit(text, Origin()) for text in _compare_tables(before.plan.to_table(), after.plan.to_table()))
        inputs = {entry.value.name: entry for entry in after.inputs}
        outputs = {(output.name, output.update): output for output in after.outputs}
        pairs: list[tuple[Any, Any]] = [(entry, inputs.get(entry.value.name)) for entry in before.inputs]
        pairs += [(output, outputs.get((output.name, output.update))) for output in before.outputs]
        for old, new in pairs:
            subject = f"the {type(old).__name__.lower()} `{old.name}`"
            if new is None:
                yield Edit(f"removed {subject}", Origin(old.location))
            elif new is not old:
                was, now = ({**port._asdict(), "value": port.value.type, "dims": ()} for port in (old, new))
                texts = [f"{text} in {subject}" for text in _compare_tables(was, now)]
                texts += self.compare_reads(subject, [old.value], [new.value])
                yield from (Edit(text, Origin(old.location)) for text in texts)

    def compare_ops(self, old: Op, new: Op) -> Iterator[str]:
        name = old.kind.name
        if old.kind is not new.kind:
            yield f"replaced {name} with {new.kind.name}"
        else:
            yield from _compare_tables(old.attrs, new.attrs)
        for was, now in zip(old.results, new.results):
            if was.type is not now.type:
                yield f"changed the type of {name} from {was.type} to {now.type}"
        if len(old.operands) == len(new.operands):
            yield from self.compare_reads(name, old.operands, new.operands)
        elif old.kind is new.kind:
            yield f"changed the number of operands of {name} from {len(old.operands)} to {len(new.operands)}"
        for old_region, new_region in zip(old.regions, new.regions):
            yield from self.compare_reads(f"a region of {name}", old_region.yields, new_region.yields)

    def compare_reads(self, user: str, old: Sequence[Value], new: Sequence[Value]) -> Iterator[str]:
        """Where a new op is read in place of a removed one, it stands for that one."""
        differing = [(was, now) for was, now in zip(old, new) if was.name != now.name]
        if differing and sorted(value.name for value in old) == sorted(value.name for value in new):
            yield f"reordered the operands of {user}"
            return
        for was, now in differing:
            removed, added = self.removed_by_value.get(was), self.added_by_value.get(now)
            if removed in self.removed and added in self.added and removed and added:
                del self.removed[removed], self.added[added]
                self.pairs.append((removed, added))
            elif isinstance(was, Literal) and isinstance(now, Literal):
                yield f"changed an operand of {user} from {was.name} to {now.name}"
            elif not removed and not added:
                yield f"made {user} read `{now.name}` in place of `{was.name}`"

    def compare_order(self) -> Iterator[Edit]:
        """Only the order of ops with effects matters."""

        def with_effects(keys: Iterable[object], others: Mapping[object, Op]) -> list[object]:
            return [key for key in keys if key in others and others[key].kind.effects]

        for was, now in zip(with_effects(self.old, self.new), with_effects(self.new, self.old)):
            if was != now:
                yield Edit(f"moved {self.new[now].kind.name} before {self.old[was].kind.name}", self.new[now].origin)
                return
