"""Finding passes and pipelines by name, and loading a user's own code."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from ircli.pipeline.base import PASSES, Pass
from ircli.support.decoding import decode
from ircli.support.documents.located import Table, mismatch, quote_value
from ircli.support.documents.scalars import parse_count, parse_truth
from ircli.support.errors import InputError, IrcliError, Location, suggest
from ircli.support.files import read_bytes
from ircli.support.plugins import LOADED, load_installed


def _folder(package: str) -> Path:
    return Path(importlib.import_module(package).__path__[0])


def _built_in_passes() -> list[str]:
    return [path.stem.replace("_", "-") for path in _folder("ircli.passes").glob("[!_]*.py")]


def all_passes() -> dict[str, type[Pass]]:
    return {name: find_pass(name) for name in sorted({*_built_in_passes(), *PASSES})}


def find_pass(name: str) -> type[Pass]:
    """A built-in pass is imported only when it is asked for."""
    if name not in PASSES and name in _built_in_passes():
        importlib.import_module(f"ircli.passes.{name.replace('-', '_')}")
    if name not in PASSES:
        load_installed()
    if name not in PASSES:
        hint = f"{suggest(name, {*_built_in_passes(), *PASSES})} (see `ircli list passes`)"
        raise InputError(f"unknown pass {name!r}", hint=hint)
    return PASSES[name]


def parse_pass(spelling: str) -> Pass:
    """The pass written as `name` or `name:option=value,option=value`."""
    name, _, listed = spelling.partition(":")
    options = []
    for entry in filter(None, listed.split(",")):
        option, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f"{entry!r} in {spelling!r} is no option", hint="write pass:option=value,option=value")
        options.append((option.strip(), value.strip()))
    return _with_options(name.strip(), options)


def parse_passes(spelling: str) -> list[Pass]:
    """One pass or, for the name of a built-in pipeline, all of its passes."""
    if spelling not in PASSES and spelling in pipeline_files():
        return read_pipeline(spelling)[1]
    return [parse_pass(spelling)]


def _with_options(name: str, given: Iterable[tuple[object, object]]) -> Pass:
    """A null option is one that is left out."""
    kind, options = find_pass(name), Table()
    types = kind.options()
    for option, value in given:
        field = str(option).replace("-", "_")
        if field not in types:
            raise InputError(f"pass {name} has no option {option!r}", hint=suggest(option, types))
        if isinstance(value, list | dict):
            raise mismatch(f"option {option} of pass {name}", "one value", value, None)
        spell = {"int": parse_count, "bool": parse_truth}.get(types[field])
        options.add(field, spell(value) if spell else value, None)
    return kind(**{field: value for field, value in options.items() if value is not None})


def pipeline_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_folder("ircli.specs") / "pipelines").glob("*.yaml"))}


def read_pipeline(name: str | os.PathLike[str]) -> tuple[str, list[Pass]]:
    """The description and the passes of a built-in pipeline, or of a YAML file."""
    from ircli.support.documents.yaml import load_settings

    files = pipeline_files()
    file = str(files.get(str(name), name))
    if not os.path.exists(file):
        raise InputError(f"{file!r} is neither a pipeline nor a file", hint=suggest(file, files))
    example = "passes: [propagate, partition]"
    document = load_settings(file, "pipeline", example)
    document.allow(("name", "description", "passes"), "a pipeline")
    document.require("passes", "a pipeline", "[propagate, partition]")
    passes = []
    for entry, location in document.list("passes", example).located():
        try:
            passes += _listed_passes(entry)
        except IrcliError as error:
            raise error.at(location) from None
    return str(document.get("description") or ""), passes


def _listed_passes(entry: object) -> list[Pass]:
    if isinstance(entry, str):
        return parse_passes(entry)
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
        if isinstance(options, Mapping | None):
            return [_with_options(str(name), (options or {}).items())]
    raise InputError(f"{quote_value(entry)} is no pass", hint="write `- dce`, or `- backward: {loss: loss}`")


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a Python file, whose ops, passes and kernels register themselves. A file is run once."""
    file = os.fspath(path)
    name = f"{LOADED}{os.path.abspath(file)}"
    if name in sys.modules:
        return
    source = decode(read_bytes(file), file)
    module = sys.modules[name] = type(sys)(name)
    module.__file__ = file
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        import traceback

        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line = lines[-1] if lines else getattr(error, "lineno", 0)
        cause = str(error) if isinstance(error, IrcliError) else f"{type(error).__name__}: {error}"
        raise InputError(f"cannot load: {cause}", Location(file, line or 0)) from None
