"""What each pattern of a plan matches."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ircli.formats.plan.patterns import NameTable, enclosing_modules, inputs_by_name, module_paths, recompute_policies
from ircli.formats.plan.trained import can_train
from ircli.ir import Program
from ircli.ir.plan import Plan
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


def match_patterns(program: Program, plan: Plan) -> list[Match]:
    """Inputs go by their first name, also where a pattern fits an alias."""
    by_name = inputs_by_name(program)
    modules, inputs = NameTable(module_paths(program)), NameTable(by_name)
    trainable = {entry.name for entry in program.inputs if can_train(entry)}

    def match_inputs(pattern: str) -> list[str]:
        indices = sorted(index for name in inputs.find(pattern) for index in by_name[name])
        return list(dict.fromkeys(program.inputs[index].name for index in indices))

    def match_ports(pattern: str) -> list[str]:
        path, _, side = pattern.rpartition(":")
        return [f"{module}:{side}" for module in match_outermost(path)]

    def match_trained(pattern: str) -> list[str]:
        return [name for name in match_inputs(pattern) if name in trainable]

    def match_outermost(pattern: str) -> list[str]:
        found = modules.find(pattern)
        nested = _inside_others(found)
        return [module for module in found if module not in nested]

    starts = plan.stages and plan.stages.starts
    inner = _inside_others([module for pattern in plan.train.recompute for module in match_outermost(pattern)])
    policies = recompute_policies(program, plan.train.recompute)
    recomputed = _match_in_order(plan, "train.recompute", plan.train.recompute, match_outermost, taken=inner)
    return [
        *_match_in_order(plan, "shard", plan.shard, match_inputs),
        *_match_in_order(plan, "activations", plan.activations, match_ports),
        *_match_in_order(plan, "stages.starts", starts or (), lambda pattern: match_outermost(pattern)[:1]),
        *_match_in_order(plan, "train.params", plan.train.params, match_trained),
        *(match for match in recomputed if match.pattern not in policies),
    ]


def _inside_others(modules: Sequence[str]) -> set[str]:
    given = set(modules)
    return {module for module in modules if not given.isdisjoint(enclosing_modules(module)[:-1])}


def _match_in_order(
    plan: Plan, key: str, patterns: Iterable[str], find: Callable[[str], list[str]], taken: Iterable[str] = ()
) -> Iterator[Match]:
    """The first of the `patterns` under `key` that fits a name takes it."""
    gone = set(taken)
    for index, pattern in enumerate(patterns):
        names = find(pattern)
        location = plan.where(*key.split("."), pattern if isinstance(patterns, Mapping) else index)
        yield Match(key, pattern, [x for x in names if x not in gone], [x for x in names if x in gone], location)
        gone.update(names)
