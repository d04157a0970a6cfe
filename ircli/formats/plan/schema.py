"""Checks a plan as it is written against the keys that `ircli.ir.plan` declares."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, get_args, get_origin

from ircli.formats.native.draft import as_known_size, as_sharded_dims
from ircli.ir import dtypes
from ircli.ir import plan as declared
from ircli.ir.plan import OPTIMIZER_KEYS, Optimizer, Plan, Section
from ircli.support.documents.located import Items, Table, as_count, as_flag, as_name, as_table, mismatch, quote_value
from ircli.support.documents.scalars import parse_count, parse_number
from ircli.support.errors import InputError, Location, suggest
from ircli.support.limits import MAX_MICRO_BATCHES

# Takes a value, its key for messages, and its line. Returns the value as a plan keeps it.
Check = Callable[[Any, str, Location | None], Any]


def check_keys(written: Any, location: Location | None) -> Table:
    """A plan, or a part of one, with each value checked on its own. The result shares no mapping with `written`."""
    checked: Table = _section(Plan, "mesh: {dp: 2}")(written, "a plan", location)
    return checked


def drop_nulls(value: Any) -> Any:
    if not isinstance(value, Table):
        return value
    kept = Table(value.location)
    for key, entry in value.items():
        if entry is not None:
            kept.put(key, drop_nulls(entry), value.where(key))
    return kept


def check_complete(plan: Plan) -> None:
    """The checks between keys, which have to wait until all sources of the plan are merged."""
    _check_required(plan, "")
    if plan.train.optimizer:
        _check_optimizer(plan.train.optimizer)
    if plan.train.micro_batches > MAX_MICRO_BATCHES:
        message = f"{plan.train.micro_batches} micro-batches are beyond the limit of {MAX_MICRO_BATCHES}"
        raise InputError(message, plan.train.where("micro_batches"))
    _check_roles(plan)


def _check_roles(plan: Plan) -> None:
    parallel = plan.parallel
    if parallel.sequence and not parallel.tensor:
        hint = "it shards the tokens over the axis of `tensor`, so name one; `context` has an axis of its own"
        raise InputError("`parallel.sequence` needs `parallel.tensor`", parallel.where("sequence"), hint)
    roles = dict.fromkeys(parallel.data, "`parallel.data`")
    roles |= {plan.stages.axis: "`stages`"} if plan.stages and plan.stages.axis not in roles else {}
    for role in ("context", "tensor", "expert"):
        axis = getattr(parallel, role)
        if axis in roles and not (role == "expert" and axis in parallel.data):
            message = f"{axis} cannot be the axis of both {roles[axis]} and `parallel.{role}`"
            raise InputError(message, parallel.where(role), "give each role an axis of its own")
        roles |= {axis: f"`parallel.{role}`"} if axis else {}
    if plan.stages and plan.stages.axis in parallel.data:
        message = f"{plan.stages.axis} cannot be the axis of both `stages` and `parallel.data`"
        raise InputError(message, parallel.where("data"), "give each role an axis of its own")


def _check_required(outer: Section, prefix: str) -> None:
    for name in outer.given:
        if isinstance(section := getattr(outer, name), Section):
            for inner, key in section.KEYS.items():
                if key.required and inner not in section.given:
                    hint = f"add it, as in `{inner}: {key.example}`"
                    raise InputError(f"`{prefix}{name}` needs the key {inner!r}", outer.where(name), hint)
            _check_required(section, f"{prefix}{name}.")


def _check_optimizer(optimizer: Optimizer) -> None:
    kind, own = optimizer.kind, OPTIMIZER_KEYS[optimizer.kind]
    for key in optimizer.given:
        if key != "kind" and key not in own:
            hint = f"{kind} takes {', '.join(own)}; --set train.optimizer.{key}=null removes the key"
            raise InputError(f"the optimizer {kind} has no {key}", optimizer.where(key), hint)
    if optimizer.nesterov and (not optimizer.momentum or optimizer.dampening):
        raise InputError("nesterov needs a momentum above 0 and no dampening", optimizer.where("nesterov"))


def _check_for(type_: Any, example: str = "") -> Check:
    origin, arguments = get_origin(type_), get_args(type_)
    if type_ in _CHECKS:
        return _CHECKS[type_]
    if origin is Literal:
        return _one_of(*arguments)
    if origin is Sequence:
        return _list_of(_check_for(arguments[0]))
    if origin is Mapping:
        return _by_name(example, *map(_check_for, arguments))
    return _section(type_, example)


def _number(wanted: str, accepts: Callable[[float], bool]) -> Check:
    def check(value: Any, what: str, location: Location | None) -> float:
        number = parse_number(value)
        if type(number) not in (int, float) or not math.isfinite(number) or not accepts(number):
            raise mismatch(what, wanted, value, location)
        return float(number)

    return check


def _one_of(*choices: object) -> Check:
    def check(value: Any, what: str, location: Location | None) -> Any:
        choice = parse_count(value.lower() if isinstance(value, str) else value)
        if type(choice) is not type(choices[0]) or choice not in choices:
            raise InputError(f"{what} cannot be {quote_value(value)}", location, suggest(value, map(str, choices)))
        return choice

    return check


def _list_of(entry: Check) -> Check:
    """One entry may stand without the brackets."""

    def check(value: Any, what: str, location: Location | None) -> Items:
        items = Items(location)
        for part, place in value.located() if isinstance(value, Items) else [(value, location)]:
            items.add(entry(part, f"an entry of {what}", place), place)
        return items

    return check


def _betas(value: Any, what: str, location: Location | None) -> Any:
    if not isinstance(value, list) or len(value) != 2:
        raise mismatch(what, "two numbers", value, location, "write it as [0.9, 0.999]")
    beta = _number("at least 0 and less than 1", lambda value: 0 <= value < 1)
    return tuple(_list_of(beta)(value, what, location))


def _precision(value: Any, what: str, location: Location | None) -> str:
    floats = [name for name in dtypes.LONG_NAMES if dtypes.is_float(name)]
    return str(_one_of(*floats)(dtypes.short_name(value) or value, what, location))


def _section(section: type[Section], example: str) -> Check:
    """A mapping with known keys. A null entry stays, since it removes that key from the plans beneath."""

    def check(value: Any, what: str, location: Location | None) -> Table:
        given, checked = as_table(value, what, location, example), Table(location)
        given.allow(section.KEYS, what)
        for name, key in section.KEYS.items():  # in one order, whichever the file has
            if name in given:
                entry, place = given[name], given.where(name)
                path = name if section is Plan else f"{what[1:-1]}.{name}"
                check_entry = _check_for(key.type, key.example)
                checked.put(name, None if entry is None else check_entry(entry, f"`{path}`", place), place)
        return checked

    return check


def _by_name(example: str, check_key: Check, check_entry: Check) -> Check:
    def check(value: Any, what: str, location: Location | None) -> Table:
        given, checked = as_table(value, what, location, example), Table(location)
        for key, entry in given.items():
            place = given.where(key)
            check_key(key, f"a key of {what}", place)
            checked.put(key, None if entry is None else check_entry(entry, f"`{what[1:-1]}.{key}`", place), place)
        return checked

    return check


def _axis_name(value: Any, what: str, location: Location | None) -> None:
    if not as_name(value, what, location).isidentifier():
        raise InputError(f"{value!r} cannot name a mesh axis", location, "use a plain name such as tp")


def _module_port(value: Any, what: str, location: Location | None) -> None:
    if not as_name(value, what, location).endswith((":in", ":out")):
        hint = f'write "{value}:in" for the first input of the module, or "{value}:out" for its result'
        raise InputError(f"{value!r} does not say which activation is meant", location, hint)


_CHECKS: dict[Any, Check] = {
    str: as_name,
    bool: as_flag,
    declared.Count: lambda value, what, location: as_count(value, what, location, least=1),
    declared.Amount: _number("a number, 0 or more", lambda value: value >= 0),
    declared.Limit: _number("a number above 0", lambda value: value > 0),
    declared.Betas: _betas,
    declared.FloatDtype: _precision,
    declared.AxisName: _axis_name,
    declared.ModulePort: _module_port,
    declared.KnownSize: as_known_size,
    declared.ShardedDims: as_sharded_dims,
}
