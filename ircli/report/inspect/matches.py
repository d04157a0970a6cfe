"""What each pattern of a plan matches."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ircli.formats.plan.apply import locate_key
from ircli.formats.plan.patterns import enclosing_modules, glob, inputs_by_name, module_paths
from ircli.formats.plan.trained import can_train
from ircli.ir import Program
from ircli.support.errors import Location


class Match(NamedTuple):
    """The pattern under the plan's `key` takes effect on `matched`. It also fits `shadowed`, which others took."""

    key: str
    pattern: str
    matched: list[str]
    shadowed: list[str]
    location: Location | None

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"location": self.location and str(self.location)}


def match_patterns(program: Program, keys: Mapping[str, Any]) -> list[Match]:
    """Inputs go by their first name, also where a pattern fits an alias."""
    modules, by_name = module_paths(program), inputs_by_name(program)
    trainable = {entry.name for entry in program.inputs if can_train(entry)}

    def inputs(pattern: str) -> list[str]:
        indices = sorted(index for name in filter(glob(pattern).fullmatch, by_name) for index in by_name[name])
        return list(dict.fromkeys(program.inputs[index].name for index in indices))

    def ports(pattern: str) -> list[str]:
        path, _, side = pattern.rpartition(":")
        return [f"{module}:{side}" for module in _outermost(path, modules)]

    train = keys.get("train", {})
    shard, activations = keys.get("shard", {}), keys.get("activations", {})
    starts, recompute = keys.get("stages", {}).get("starts", ()), train.get("recompute", ())
    recomputed = [_outermost(pattern, modules) for pattern in recompute]
    inner = _inside_others([module for found in recomputed for module in found])
    return [
        *_first_wins(keys, "shard", map(inputs, shard)),
        *_first_wins(keys, "activations", map(ports, activations)),
        *_first_wins(keys, "stages.starts", (_outermost(pattern, modules)[:1] for pattern in starts)),
        *_first_wins(keys, "train.params", ([x for x in inputs(p) if x in trainable] for p in train.get("params", ()))),
        *_first_wins(keys, "train.recompute", recomputed, taken=inner),
    ]


def _outermost(pattern: str, modules: Sequence[str]) -> list[str]:
    found = list(filter(glob(pattern).fullmatch, modules))
    inner = _inside_others(found)
    return [module for module in found if module not in inner]


def _inside_others(modules: Sequence[str]) -> set[str]:
    given = set(modules)
    return {module for module in modules if not given.isdisjoint(enclosing_modules(module)[:-1])}


def _first_wins(
    keys: Mapping[str, Any], key: str, found: Iterable[list[str]], taken: Iterable[str] = ()
) -> Iterator[Match]:
    """`found` has the names that fit each of the patterns under `key`."""
    path, patterns, gone = key.split("."), keys, set(taken)
    for part in path:
        patterns = patterns.get(part, {})
    for index, (pattern, names) in enumerate(zip(patterns, found)):
        location = locate_key(keys, *path, pattern if isinstance(patterns, Mapping) else index)
        yield Match(key, pattern, [x for x in names if x not in gone], [x for x in names if x in gone], location)
        gone.update(names)
