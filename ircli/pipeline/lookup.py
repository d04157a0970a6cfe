"""Finding passes and pipelines by name, and loading a user's own code."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path

from ircli.pipeline.base import BUILT_IN_PASSES, PASSES, Pass
from ircli.support.documents.located import Table, mismatch, quote_value
from ircli.support.documents.scalars import parse_count, parse_truth
from ircli.support.errors import InputError, IrcliError, Location, suggest
from ircli.support.files import read_bytes
from ircli.support.plugins import LOADED, load_installed


def _find_folder(package: str) -> Path:
    return Path(importlib.import_module(package).__path__[0])


@cache
def _built_in_passes() -> list[str]:
    return [path.stem.replace("_", "-") for path in _find_folder("ircli.passes").glob("[!_]*.py")]


def all_passes() -> dict[str, type[Pass]]:
    return {name: find_pass(name) for name in sorted({*_built_in_passes(), *PASSES})}


def find_built_in_pass(name: str) -> type[Pass] | None:
    """It is imported only when it is asked for."""
    if name in _built_in_passes():
        importlib.import_module(f"ircli.passes.{name.replace('-', '_')}")
    return BUILT_IN_PASSES.get(name)


def find_pass(name: str) -> type[Pass]:
    if name not in PASSES:
        find_built_in_pass(name)
    if name not in PASSES:
        load_installed()
    if name not in PASSES:
        hint = f"{suggest(name, {*_built_in_passes(), *PASSES})} (see `ircli list passes`)"
        raise InputError(f"unknown pass {name!r}", hint=hint)
    return PASSES[name]


def parse_pass(text: str) -> Pass:
    """The pass written as `name` or `name:option=value,option=value`."""
    name, _, listed = text.partition(":")
    options = []
    for entry in filter(None, listed.split(",")):
        option, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f"{entry!r} in {text!r} is no option", hint="write pass:option=value,option=value")
        options.append((option.strip(), value.strip()))
    return _make_pass(name.strip(), options)


def parse_passes(text: str) -> list[Pass]:
    """One pass or, for the name of a built-in pipeline, all of its passes."""
    if text not in PASSES and text in pipeline_files():
        return read_pipeline(text)[1]
    return [parse_pass(text)]


def _make_pass(name: str, given: Iterable[tuple[object, object]]) -> Pass:
    """A null option is one that is left out."""
    kind, options = find_pass(name), Table()
    types = kind.options()
    for option, value in given:
        field = kind.find_option(option)
        if isinstance(value, list | dict):
            raise mismatch(f"option {option} of pass {name}", "one value", value, None)
        parse = {"int": parse_count, "bool": parse_truth}.get(types[field])
        options.add(field, parse(value) if parse else value, None)
    return kind(**{field: value for field, value in options.items() if value is not None})


@cache
def pipeline_files() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_find_folder("ircli.specs") / "pipelines").glob("*.yaml"))}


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
            passes += _read_entry(entry)
        except IrcliError as error:
            raise error.at(location) from None
    return str(document.get("description") or ""), passes


def _read_entry(entry: object) -> list[Pass]:
    if isinstance(entry, str):
        return parse_passes(entry)
    if isinstance(entry, Mapping) and len(entry) == 1:
        ((name, options),) = entry.items()
        if isinstance(options, Mapping | None):
            return [_make_pass(str(name), (options or {}).items())]
    raise InputError(f"{quote_value(entry)} is no pass", hint="write `- dce`, or `- backward: {loss: loss}`")


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Runs a Python file, whose ops, passes and kernels register themselves. A file is run once."""
    file = os.fspath(path)
    name = f"{LOADED}{os.path.abspath(file)}"
    if name in sys.modules:
        return
    source, loader = read_bytes(file), SourceFileLoader(name, file)
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    try:
        # As for a script, no bytecode is cached: the cache would miss an edit within one second that keeps the size.
        exec(loader.source_to_code(source, file), vars(module))
    except Exception as error:
        import traceback

        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        line = lines[-1] if lines else getattr(error, "lineno", 0)
        cause = str(error) if isinstance(error, IrcliError) else f"{type(error).__name__}: {error}"
        raise InputError(f"cannot load: {cause}", Location(file, line or 0)) from None
