"""The keys of a plan, and what each may hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from ircli.formats.native.draft import as_sharded_dims
from ircli.ir import dtypes
from ircli.support.documents.located import Items, Table, as_count, as_flag, as_name, as_table, mismatch, quote_value
from ircli.support.documents.scalars import parse_count, parse_number
from ircli.support.errors import InputError, Location, suggest

# Takes a value, its key for messages, and its line. Returns the value as a plan keeps it.
Check = Callable[[Any, str, Location | None], Any]

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")
_ADAM = ("lr", "betas", "eps", "weight_decay")
OPTIMIZERS = {"sgd": ("lr", "momentum", "dampening", "nesterov", "weight_decay"), "adam": _ADAM, "adamw": _ADAM}


def _positive_count(value: Any, what: str, location: Location | None) -> int:
    return as_count(value, what, location, least=1)


def _number(wanted: str, accepts: Callable[[float], bool]) -> Check:
    def check(value: Any, what: str, location: Location | None) -> float:
        number = parse_number(value)
        if type(number) not in (int, float) or not math.isfinite(number) or not accepts(number):
            raise mismatch(what, wanted, value, location)
        return float(number)

    return check


_amount = _number("a number, 0 or more", lambda value: value >= 0)
_beta = _number("at least 0 and less than 1", lambda value: 0 <= value < 1)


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
    return _list_of(_beta)(value, what, location)


def _precision(value: Any, what: str, location: Location | None) -> str:
    floats = [name for name in dtypes.LONG_NAMES if dtypes.is_float(name)]
    return str(_one_of(*floats)(dtypes.short_name(value) or value, what, location))


def _record(example: str, keys: Mapping[str, Check]) -> Check:
    """A mapping with known keys. A null entry stays, since it removes that key from the plans beneath."""

    def check(value: Any, what: str, location: Location | None) -> Table:
        given, checked = as_table(value, what, location, example), Table(location)
        given.allow(keys, what)
        for key in filter(given.__contains__, keys):  # in one order, whichever the file has
            entry, path = given[key], f"{what[1:-1]}.{key}" if what.startswith("`") else key
            checked.put(
                key, None if entry is None else keys[key](entry, f"`{path}`", given.where(key)), given.where(key)
            )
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


def _shard(value: Any, what: str, location: Location | None) -> Any:
    as_sharded_dims(value, what, location)
    return value


def _axis_name(value: Any, what: str, location: Location | None) -> None:
    if not as_name(value, what, location).isidentifier():
        raise InputError(f"{value!r} cannot name a mesh axis", location, "use a plain name such as tp")


def _module_port(value: Any, what: str, location: Location | None) -> None:
    if not as_name(value, what, location).endswith((":in", ":out")):
        hint = f'write "{value}:in" for the first input of the module, or "{value}:out" for its result'
        raise InputError(f"{value!r} does not say which activation is meant", location, hint)


_OPTIMIZER = {
    "kind": _one_of(*OPTIMIZERS),
    "lr": _amount,
    "momentum": _amount,
    "dampening": _amount,
    "nesterov": as_flag,
    "weight_decay": _amount,
    "betas": _betas,
    "eps": _amount,
}
_TRAIN = {
    "loss": as_name,
    "params": _list_of(as_name),
    "optimizer": _record("{kind: adamw, lr: 3e-4}", _OPTIMIZER),
    "clip_norm": _number("a number above 0", lambda value: value > 0),
    "zero": _record("{stage: 1, axis: dp}", {"stage": _one_of(0, 1, 2, 3), "axis": _list_of(as_name)}),
    "micro_batches": _positive_count,
    "schedule": _one_of(*SCHEDULES),
    "recompute": _list_of(as_name),
    "precision": _precision,
}
_PLAN = {
    "mesh": _by_name("{dp: 2, tp: 4}", _axis_name, _positive_count),
    "shard": _by_name('{"*.weight": [tp, null]}', as_name, _shard),
    "activations": _by_name('{"*.norm:in": [dp, tp, null]}', _module_port, _shard),
    "stages": _record("{axis: pp}", {"axis": as_name, "starts": _list_of(as_name), "chunks": _positive_count}),
    "train": _record("{loss: out0, optimizer: {kind: sgd, lr: 0.1}}", _TRAIN),
}


def checked_keys(plan: Any, location: Location | None) -> Table:
    """A plan, or a part of one, with each value checked on its own. The result shares no mapping with `plan`."""
    checked: Table = _record("mesh: {dp: 2}", _PLAN)(plan, "a plan", location)
    return checked


def check_complete(plan: Table) -> None:
    """The checks between keys, which have to wait until all sources of the plan are merged."""
    if "stages" in plan:
        plan["stages"].require("axis", "`stages`", "pp")
    train = plan.get("train", {})
    if "zero" in train:
        train["zero"].require("stage", "`train.zero`", "1")
        train["zero"].require("axis", "`train.zero`", "dp")
    if "optimizer" in train:
        _check_optimizer(train["optimizer"])


def _check_optimizer(optimizer: Table) -> None:
    kind = optimizer.require("kind", "`train.optimizer`", "adamw")
    for key in optimizer:
        if key != "kind" and key not in OPTIMIZERS[kind]:
            hint = f"{kind} takes {', '.join(OPTIMIZERS[kind])}; --set train.optimizer.{key}=null removes the key"
            raise InputError(f"the optimizer {kind} has no {key}", optimizer.where(key), hint)
    if optimizer.get("nesterov") and (not optimizer.get("momentum") or optimizer.get("dampening")):
        raise InputError("nesterov needs a momentum above 0 and no dampening", optimizer.where("nesterov"))
