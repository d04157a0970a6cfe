"""What a pass did, in a sentence and a few lines. Layouts and new names are counted, and are not shown as changes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Literal, NamedTuple

from ircli.analysis.aliasing import nbytes
from ircli.formats.native.text import Printer
from ircli.ir import Input, Op, Output, Value
from ircli.ops.scheduling import call
from ircli.ops.structure import remote
from ircli.report.layer_names import group_label
from ircli.report.partition.pass_changes import Change, Item, format_item
from ircli.support.text import format_count

_MOST_EXAMPLES = 3
_MOST_KINDS = 3
_MOST_OPERANDS = 3

_ROLE = attrgetter(*(field for field in Input._fields if field not in ("value", "dims", "shard", "location")))

_Effect = Literal["changed", "laid out", "local"]
_Edit = tuple[Item | None, Item | None]  # before and after


class Example(NamedTuple):
    """The first of `times` edits that differ only in their layer. `module` is folded over the layers."""

    before: str
    after: str
    times: int
    module: str


class PassSummary(NamedTuple):
    """`facts` complete "The pass ...". There are none if it changed no op."""

    name: str
    facts: list[str]
    examples: list[Example]


def summarize_pass(change: Change) -> PassSummary:
    added, removed, renamed = _cancel_renamed(change.added, change.removed)
    replaced = set(_list_names(change.added + change.removed))
    effects: dict[_Effect | None, list[tuple[Item, Item]]] = {"changed": [], "laid out": [], "local": [], None: []}
    for was, now in change.rebuilt:
        effects[_find_effect(was, now, replaced)].append((was, now))
    changed, laid_out, local = effects["changed"], effects["laid out"], effects["local"]
    facts = [
        added and f"adds {_count_items(added)}",
        removed and f"removes {_count_items(removed)}",
        changed and f"rewrites {_count_items([now for _, now in changed], [was for was, _ in changed])}",
        renamed and f"rebuilds {format_count(renamed, 'op')} under new names",
        laid_out and f"sets the layout of {format_count(len(laid_out), 'value')}",
        local and f"makes {format_count(len(local), 'value')} local",
        change.reordered and "changes the order",
    ]
    edits: list[_Edit] = [*((None, item) for item in added), *((item, None) for item in removed), *changed]
    edits += [(was, now) for was, now in laid_out if _is_newly_sharded(was, now)]
    return PassSummary(change.name, [fact for fact in facts if isinstance(fact, str)], _choose_examples(change, edits))


def _cancel_renamed(added: Sequence[Item], removed: Sequence[Item]) -> tuple[list[Item], list[Item], int]:
    """Without placeholders, and without the ops that went and came back, whose number is the third result."""
    came, went = (Counter((op.kind, op.origin) for op in side if isinstance(op, Op)) for side in (added, removed))
    both = came & went

    def others(items: Sequence[Item]) -> Iterator[Item]:
        left = both.copy()
        for item in items:
            if not isinstance(item, Op):
                yield item
            elif left[item.kind, item.origin]:
                left[item.kind, item.origin] -= 1
            elif item.kind is not remote:
                yield item

    return list(others(added)), list(others(removed)), both.total()


def _list_values(item: Item) -> Sequence[Value]:
    return item.results if isinstance(item, Op) else (item.value,)


def _list_names(items: Iterable[Item]) -> Iterator[str]:
    for item in items:
        if not isinstance(item, Output):
            yield from (value.name for value in _list_values(item))
        if isinstance(item, Op):
            yield from (arg.name for region in item.regions for arg in region.args)


def _find_effect(was: Item, now: Item, replaced: set[str]) -> _Effect | None:
    """To read a value in place of one that came or went is part of that edit, and no change of its own."""
    if isinstance(was, Op) and isinstance(now, Op):
        if was.kind is not now.kind or len(was.results) != len(now.results):
            return "changed"
        effect = _compare_types(was.results, now.results)
        if effect == "local":  # its attributes follow its shapes
            return effect
        is_same = was.attrs is now.attrs or was.attrs == now.attrs
        is_same = is_same and _reads_alike(was.operands, now.operands, replaced)
        for old, new in zip(was.regions, now.regions):
            is_same = is_same and _reads_alike(old.yields, new.yields, replaced)
        return effect if is_same else "changed"
    if isinstance(was, Input) and isinstance(now, Input):
        is_same = _ROLE(now) == _ROLE(was)
        return _compare_types([was.value], [now.value]) if is_same else "changed"
    if isinstance(was, Output) and isinstance(now, Output):
        return None if _reads_alike([was.value], [now.value], replaced) else "changed"
    return "changed"


def _compare_types(old: Sequence[Value], new: Sequence[Value]) -> _Effect | None:
    for was, now in zip(old, new):
        if was.type is not now.type:
            if was.layout and not now.layout:
                return "local"
            return "laid out" if was.type.bare is now.type.bare else "changed"
    return None


def _reads_alike(old: Sequence[Value], new: Sequence[Value], replaced: set[str]) -> bool:
    for was, now in zip(old, new):
        if was.name != now.name and was.name not in replaced and now.name not in replaced:
            return False
    return len(old) == len(new)


def _is_newly_sharded(was: Item, now: Item) -> bool:
    """Of all layouts, those chosen for inputs are the ones that a user has to supply."""
    if not (isinstance(was, Input) and isinstance(now, Input)):
        return False
    old, new = (list(entry.value.layout.axes) if entry.value.layout else [] for entry in (was, now))
    return old != new


def _name_kind(item: Item) -> str:
    if isinstance(item, Op):
        return item.kind.name
    if isinstance(item, Input):
        return "param" if item.param else "input"
    return "update" if item.update else "output"


def _count_items(items: Sequence[Item], earlier: Sequence[Item] = ()) -> str:
    """`12 ops (8 `add`, 4 `exp`), 2 params`. With what they were `earlier`, also `1 op (`mean` as `divide`)`."""
    ops: Counter[str] = Counter()
    ports: Counter[str] = Counter()
    for item, old in zip(items, earlier or items):
        was, now = _name_kind(old), _name_kind(item)
        if isinstance(item, Op):
            ops[f"`{now}`" if was == now else f"`{was}` as `{now}`"] += 1
        else:
            ports[now] += 1
    counts = [format_count(count, role) for role, count in ports.items()]
    if ops:
        kinds = [f"{count:,} {kind}" if len(ops) > 1 else kind for kind, count in ops.most_common(_MOST_KINDS)]
        counts.insert(0, f"{format_count(ops.total(), 'op')} ({', '.join(kinds + ['...'] * (len(ops) > len(kinds)))})")
    return ", ".join(counts)


def _choose_examples(change: Change, edits: Iterable[_Edit]) -> list[Example]:
    """The weightiest edits, and of as many kinds as there is room for."""
    groups: dict[Hashable, tuple[Item, list[_Edit]]] = {}
    for edit in edits:
        item = edit[1] or edit[0]
        assert item is not None
        place = (_fold_module(item), item.origin.phase) if isinstance(item, Op) else group_label(item.name)
        types = tuple([value.type.bare for value in _list_values(item)])
        groups.setdefault((edit[0] is None, edit[1] is None, _name_kind(item), place, types), (item, []))[1].append(
            edit
        )
    ranked = sorted(groups.values(), key=lambda group: _weigh(group[0], len(group[1])), reverse=True)
    seen: Counter[str] = Counter()

    def count_earlier(group: tuple[Item, list[_Edit]]) -> int:
        seen[_name_kind(group[0])] += 1
        return seen[_name_kind(group[0])]

    chosen = sorted(ranked, key=count_earlier)[:_MOST_EXAMPLES]
    printers = Printer(change.before), Printer(change.after)
    examples = []
    for item, alike in chosen:
        before, after = (_format_briefly(printer, side) if side else "" for printer, side in zip(printers, alike[0]))
        examples.append(Example(before, after, len(alike), _fold_module(item)))
    return examples


def _format_briefly(printer: Printer, item: Item) -> str:
    """Without the layouts that an op reads. Of a long call, the attributes say more than the names and types do."""
    if not isinstance(item, Op):
        return format_item(printer, item)
    if len(item.results) <= 1 and len(item.operands) <= _MOST_OPERANDS:
        return printer.line(item.replace(needs=None))

    def list_first(values: Sequence[Value]) -> str:
        return ", ".join([value.name for value in values[:1]] + ["..."] * (len(values) > 1))

    arguments = ", ".join(filter(None, [list_first(item.operands), printer.facts.attrs(item)]))
    return f"{list_first(item.results)}{' = ' if item.results else ''}{item.kind.name}({arguments})"


def _fold_module(item: Item) -> str:
    return group_label(item.origin.module) if isinstance(item, Op) else ""


def _weigh(item: Item, times: int) -> tuple[int, int]:
    """Communication and calls come first, then products, then inputs and outputs. Among them, bytes decide."""
    if isinstance(item, Op):
        kind = item.kind
        tier = 3 if kind.communicates or kind.is_reshard or kind is call else 2 if kind.flop_rule else 0
    else:
        tier = 1
    return tier, times * nbytes(*_list_values(item))
