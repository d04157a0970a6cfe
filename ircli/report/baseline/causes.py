"""What differs in all that two reports were made from: the cause of any change in their figures."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from ircli.report.baseline.reading import Configuration, SavedReport
from ircli.report.layer_names import Families

_FEW = 4  # entries of a list
_TYPE, _LAYOUT = 0, 1  # of an input


class Cause(NamedTuple):
    """None stands for a side that has no such thing."""

    what: str
    old: str | None
    new: str | None


def find_causes(old: SavedReport, new: SavedReport) -> list[Cause]:
    """What a user sets comes first, and then what may only follow from it, such as the inputs' shapes."""
    causes = list(compare_clusters(old, new))
    if old.configuration and new.configuration:
        causes += _compare_configurations(old.configuration, new.configuration)
    elif old.world is not None:
        causes += _compare_keys("", {"world": old.world}, {"world": new.world})
    return causes


def compare_clusters(old: SavedReport, new: SavedReport) -> list[Cause]:
    """The rates decide, if both tell them: a cluster's file may be renamed, or edited under the same name."""
    renamed = [Cause("cluster", old.cluster, new.cluster)] if old.cluster not in (None, new.cluster) else []
    if old.rates is None or new.rates is None:
        return renamed
    edited = list(_compare_keys("cluster.", old.rates, new.rates))
    return edited and (renamed or edited)


def _compare_configurations(old: Configuration, new: Configuration) -> Iterator[Cause]:
    meshes = [", ".join(f"{axis}={size}" for axis, size in each.mesh.items()) or None for each in (old, new)]
    if meshes[0] != meshes[1]:  # also in the order of the axes, which decides the links that they use
        yield Cause("mesh", *meshes)
    yield from _compare_keys("", old.plan, new.plan)
    yield from _compare_keys("dims.", old.dims, new.dims)
    yield from _compare_inputs(old, new, _LAYOUT)
    yield from _compare_keys("", *({"passes": each.passes, "ircli": each.version} for each in (old, new)))
    yield from _compare_ops(old.op_counts, new.op_counts)
    if old.inputs.keys() != new.inputs.keys():
        yield Cause("inputs and parameters", _list_own_inputs(old, new), _list_own_inputs(new, old))
    yield from _compare_inputs(old, new, _TYPE)


def _compare_keys(prefix: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[Cause]:
    for key in {**old, **new}:
        was, now = old.get(key), new.get(key)
        if was != now:
            if isinstance(was, list) and isinstance(now, list) and max(len(was), len(now)) > _FEW:
                was, now = _drop_common_ends(was, now)
            yield Cause(prefix + key, *(None if value is None else _format_value(value) for value in (was, now)))


def _drop_common_ends(old: list[Any], new: list[Any]) -> list[list[Any]]:
    def count_common(first: list[Any], second: list[Any]) -> int:
        return len(commonprefix([list(map(repr, first)), list(map(repr, second))]))  # noqa: RUF071  (no file paths)

    head = count_common(old, new)
    tail = count_common(old[head:][::-1], new[head:][::-1])
    return [["..."] * bool(head) + each[head : len(each) - tail] + ["..."] * bool(tail) for each in (old, new)]


def _format_value(value: object) -> str:
    """As in a plan."""
    return f"{value:.12g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False).replace('"', "")


def _compare_inputs(old: Configuration, new: Configuration, field: int) -> Iterator[Cause]:
    both = {name: (old.inputs[name][field], now[field]) for name, now in new.inputs.items() if name in old.inputs}
    changed = [name for name, (was, now) in both.items() if was != now]
    for label, names in Families(both).grouped(changed, kind=both.__getitem__):
        yield Cause(label, *both[names[0]])


def _list_own_inputs(own: Configuration, other: Configuration) -> str | None:
    names = [name for name in own.inputs if name not in other.inputs]
    return _list_some([label for label, _ in Families(own.inputs).grouped(names)])


def _compare_ops(old: Mapping[str, float], new: Mapping[str, float]) -> Iterator[Cause]:
    changed = [op for op in {**old, **new} if old.get(op) != new.get(op)]
    changed.sort(key=lambda op: -abs(new.get(op, 0) - old.get(op, 0)))
    if changed:
        yield Cause("ops", *(_list_some([f"{each[op]} x {op}" for op in changed if op in each]) for each in (old, new)))


def _list_some(entries: Sequence[str]) -> str | None:
    more = f", and {len(entries) - 2:,} more" if len(entries) > 2 else ""
    return ", ".join(entries[:2]) + more or None
