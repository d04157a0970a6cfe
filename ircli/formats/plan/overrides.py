"""Where a plan's keys come from: files, and `--set`. Both become settings, which are laid over a program's keys."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ircli.formats.plan.schema import check_keys, drop_nulls
from ircli.ir.plan import Plan
from ircli.ir.program import NO_PLAN
from ircli.support.documents.located import Table, locate_data
from ircli.support.errors import InputError, Location
from ircli.support.files import display_name

PATTERN_SECTIONS = ("shard", "activations")
PlanFiles = str | Path | Sequence[str | Path] | None


class Setting(NamedTuple):
    """A checked value for the key at `path`. None removes the key. `is_flag` marks a `--set` of just this key."""

    path: tuple[str, ...]
    value: Any
    location: Location | None
    is_flag: bool = False

    def apply(self, keys: Table) -> None:
        *outer, key = self.path
        for name in outer:
            if name not in keys:
                if self.value is None:
                    return
                keys.put(name, Table(self.location), self.location)
            keys = keys[name]
        if self.value is None:
            keys.pop(key, None)
        elif outer or key not in keys:  # a section is only ever made, never replaced
            # The first pattern that matches wins, so a new one goes before the others.
            weaker = list(keys) if outer and outer[0] in PATTERN_SECTIONS and key not in keys else []
            keys.put(key, drop_nulls(self.value), self.location)
            keys.update({pattern: keys.pop(pattern) for pattern in weaker})


class Overrides(NamedTuple):
    """Settings, weakest first, and the files that the first of them come from."""

    settings: tuple[Setting, ...] = ()
    files: tuple[str | Path, ...] = ()

    def merge(self, beneath: Plan = NO_PLAN) -> Plan:
        keys = beneath.to_table()
        for setting in self.settings:
            setting.apply(keys)
        return Plan.of(keys)

    @property
    def mesh(self) -> Mapping[str, int]:
        return self.merge().mesh


NO_OVERRIDES = Overrides()


def load_plan(paths: PlanFiles = None, settings: Sequence[str] = ()) -> Overrides:
    """Reads plan files in order, and then settings such as `train.micro_batches=8`."""
    files = (paths,) if isinstance(paths, str | Path) else tuple(paths or ())
    found: tuple[Setting, ...] = ()
    for path in files:
        found += tuple(_settings(_read_file(path), Overrides(found).merge().to_table()))
    return Overrides((*found, *(setting for text in settings for setting in _read_flag(text))), files)


def _settings(keys: Table, earlier: Table) -> Iterator[Setting]:
    """One setting for each key of each section, so that the section's other keys stay.

    A mapping in a section merges with that of `earlier` plan files, but replaces the program's own.
    """
    for section, entries in keys.items():
        yield Setting((section,), None if entries is None else Table(keys.where(section)), keys.where(section))
        settings = [Setting((section, key), entries[key], entries.where(key)) for key in entries or ()]
        if section in PATTERN_SECTIONS:  # these patterns go first, in their own order
            yield from (setting._replace(value=None) for setting in settings)
            settings.reverse()
        for setting in settings:
            path, value = setting.path, setting.value
            if isinstance(value, Table) and path[1] in earlier.get(section, ()):
                yield from (Setting((*path, key), value[key], value.where(key)) for key in value)
            else:
                yield setting


def _read_file(path: str | Path) -> Table:
    from ircli.support.documents.yaml import load_settings

    keys, file = load_settings(path, "plan", "mesh: {dp: 2}"), display_name(path)
    if "ops" in keys:
        raise InputError("this is a program, not a plan", Location(file), "a plan has keys such as mesh and shard")
    return check_keys(keys, Location(file, 1))


def _read_flag(text: str) -> Iterator[Setting]:
    from ircli.support.documents.yaml import load_yaml

    location = Location(f"--set {text}")
    key, _, written = (part.strip() for part in text.partition("="))
    if not key or not written:
        raise InputError("a setting is a key, `=` and a value", location, "for example --set train.micro_batches=8")
    section, _, pattern = key.partition(".")
    path = (section, pattern) if pattern and section in PATTERN_SECTIONS else tuple(key.split(".", 3))
    try:
        value = written if written.startswith("*") else load_yaml(written, location.file)  # a glob, not an alias
    except InputError as error:
        raise InputError(error.message, location, error.hint) from None
    for name in reversed(path):
        value = {name: value}
    value = check_keys(locate_data(value, location), location)
    if len(path) == 1 and value[key] is not None:
        yield from _settings(value, Table())
        return
    for name in path:
        value = value[name]
    yield Setting(path, value, location, is_flag=True)
