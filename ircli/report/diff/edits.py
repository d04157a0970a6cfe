"""What a pass changed, in words: `changed causal from true to false`. Ops are matched by their results' names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ircli.ir import Input, Literal, Op, Origin, Output, Program, Value
from ircli.ir.opdef import format_attr
from ircli.report.layout_text import describe_shard


class Edit(NamedTuple):
    """`text` names no value of a layer, so that the same edit reads the same in each."""

    text: str
    origin: Origin


def list_edits(before: Program, after: Program) -> list[Edit]:
    if before is after:
        return []
    comparison = _Comparison(before, after)
    return list(comparison.edits()) or list(comparison.compare_order(lambda op: True))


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


def _describe_op(op: Op) -> str:
    """`multiply with 0.5`"""
    numbers = ", ".join(value.name for value in op.operands if isinstance(value, Literal))
    return f"{op.kind.name} with {numbers}" if numbers else op.kind.name


def _describe_port(port: Input | Output) -> dict[str, Any]:
    """Under the keys of the YAML form."""
    fields = {key: value for key, value in port._asdict().items() if key not in ("value", "dims", "shard")}
    return fields | {"type": port.value.type, "piece": port.shard and describe_shard(port.shard)}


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
            kept = self.look_behind(old, new)
            yield from (Edit(text, kept.origin) for text in self.compare_ops(old, kept))
        yield from (Edit(f"removed {op.kind.name}", op.origin) for op in self.removed)
        yield from (Edit(f"added {_describe_op(op)}", op.origin) for op in self.added)
        yield from self.compare_order(lambda op: op.kind.effects)

    def look_behind(self, old: Op, new: Op) -> Op:
        """If `new` reads an added op of the old kind, it was put after that one, and has not replaced it."""
        if old.kind is not new.kind:
            for maker in map(self.added_by_value.get, new.operands):
                if maker and maker in self.added and maker.kind is old.kind:
                    del self.added[maker]
                    self.added[new] = None
                    return maker
        return new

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
                texts = [f"{text} in {subject}" for text in _compare_tables(_describe_port(old), _describe_port(new))]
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
        if old.kind is new.kind and old.needs != new.needs and old.operands == new.operands:
            yield f"changed the layouts that {name} needs from {format_attr(old.needs)} to {format_attr(new.needs)}"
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

    def compare_order(self, counts: Callable[[Op], bool]) -> Iterator[Edit]:
        """The first change in the order of the ops that count."""

        def common(keys: Iterable[object]) -> list[object]:
            return [key for key in keys if key in self.old and key in self.new and counts(self.old[key])]

        for was, now in zip(common(self.old), common(self.new)):
            if was != now:
                moved, passed = self.new[now], self.old[was]
                other = "another" if moved.kind is passed.kind else passed.kind.name
                yield Edit(f"moved {moved.kind.name} before {other}", moved.origin)
                return
