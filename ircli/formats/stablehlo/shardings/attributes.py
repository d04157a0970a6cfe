"""Finds shardings among attributes. Shardy's stand there as they are, or in strings once they went through HLO."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from ircli.formats.stablehlo.scanner import STRING, strip_spaces, unquote
from ircli.formats.stablehlo.syntax import Function, Module, Port, Region
from ircli.ir import IllFormed

SHARDY, GSPMD = "sdy.sharding", "mhlo.sharding"

_MESH_ENTRY = rf"([\w.$-]+|{STRING})=#sdy\.mesh<([^>]*)>"


def _frontend_string(attrs: Mapping[str, Any], key: str) -> str | None:
    """Older versions of XLA escape the quotes twice."""
    frontend = attrs.get("mhlo.frontend_attributes")
    if not isinstance(frontend, dict) or key not in frontend:
        return None
    return strip_spaces(re.sub(r'\\+(?:"|22)', '"', str(frontend[key])))


def find_meshes(attrs: Mapping[str, Any]) -> list[tuple[str, str]]:
    """The name and the text of each mesh in a module's `xla.sdy.meshes`."""
    text = _frontend_string(attrs, "xla.sdy.meshes") or "{}"
    if not re.fullmatch(rf"\{{(?:{_MESH_ENTRY},?)*\}}", text):
        raise IllFormed(f"xla.sdy.meshes = {text[:60]} lists no meshes", hint='it reads {mesh = #sdy.mesh<["tp"=2]>}')
    return [(unquote(name), mesh) for name, mesh in re.findall(_MESH_ENTRY, text)]


@cache
def split_shardy(text: str) -> list[str]:
    """The shardings in `[<@mesh, [...]>, ...]`, or the only one. Either may stand within `#sdy.name<...>`."""
    text = re.sub(r"^#sdy\.\w+<(.*)>$", r"\1", strip_spaces(text))
    return re.findall(r"<((?:mesh<[^>]*>)?[^<>]*)>", text) if text.startswith("[") else [text]


def _split_gspmd(text: str) -> list[str]:
    """The leaves of a tuple sharding, or the only one. Metadata only says where a sharding came from."""
    text = re.sub(r"\s*metadata=\{(?:[^{}]|\{[^{}]*\})*\}", "", re.sub(rf"{STRING}|/\*.*?\*/", "", text)).strip()
    if not re.match(r"\{\s*\{", text):
        return [text]
    return re.findall(r"\{[^{}]+(?:\{[^{}]*\}[^{}]*)?\}", text)


def _find_texts(attrs: Mapping[str, Any]) -> tuple[str, list[str]] | None:
    """Where both forms are given, GSPMD's is made from Shardy's, and says less."""
    shardy = str(attrs[SHARDY]) if SHARDY in attrs else _frontend_string(attrs, "xla.sdy.sharding")
    if shardy is not None:
        return SHARDY, split_shardy(shardy)
    return (GSPMD, _split_gspmd(str(attrs[GSPMD]))) if GSPMD in attrs else None


def _distribute(key: str, texts: list[str], count: int) -> list[dict[str, str]]:
    if len(texts) == 1 and (key == GSPMD or not count):
        texts = texts * count
    if len(texts) != count:
        raise IllFormed(f"there are {len(texts)} shardings for {count} values")
    return [{key: text} for text in texts]


def split_by_value(attrs: Mapping[str, Any], count: int) -> list[dict[str, str]]:
    """For each of the values that share `attrs`, its own sharding under `SHARDY` or `GSPMD`, if it has one."""
    found = _find_texts(attrs)
    return _distribute(*found, count) if found else [{}] * count


def annotate_ports(main: Function, attrs: Mapping[str, Any]) -> Function:
    """`main`, with the shardings of its ports that stand elsewhere: in the module's `attrs`, or on custom calls."""

    def annotate(ports: tuple[Port, ...], shardy_key: str, gspmd_key: str) -> list[Port]:
        listed: list[dict[str, str]] = [{}] * len(ports)
        if (shardy := _frontend_string(attrs, shardy_key)) is not None:
            listed = _distribute(SHARDY, split_shardy(shardy), len(ports))
        elif gspmd := attrs.get(gspmd_key):
            texts = gspmd if isinstance(gspmd, tuple) else [gspmd]
            listed = _distribute(GSPMD, [leaf for text in texts for leaf in _split_gspmd(str(text))], len(ports))
        return [Port(port.type, {**sharding, **port.attrs}) for port, sharding in zip(ports, listed)]

    args = annotate(main.args, "xla.sdy.tuple_args_shardings", "mhlo.spmd_parameters_shardings")
    results = annotate(main.results, "xla.sdy.tuple_results_shardings", "mhlo.spmd_output_sharding")
    calls = [op for op in main.body.ops if op.attrs.get("call_target_name") == "xla.sdy.FuncResultSharding"]
    stated = {name: op.attrs for op in calls for name in op.results if _find_texts(op.attrs)}
    for index, name in enumerate(main.body.ops[-1].operands[: len(results)]):
        results[index] = Port(results[index].type, stated.get(name, results[index].attrs))
    return main._replace(args=tuple(args), results=tuple(results))


def list_shardings(module: Module) -> Iterator[tuple[str, str]]:
    """The form and the text of every sharding of a module."""

    seen: set[int] = set()

    def walk(region: Region) -> Iterator[Mapping[str, Any]]:
        for op in region.ops:
            if id(op.attrs) in seen and not op.regions:  # like lines share them
                continue
            seen.add(id(op.attrs))
            yield op.attrs
            if op.name.startswith("sdy."):
                yield {SHARDY: op.attrs.get("sharding") or op.attrs.get("in_shardings") or "[]"}
            for inner in op.regions:
                yield from walk(inner)

    for function in module.functions.values():
        for attrs in (*(port.attrs for port in function.args + function.results), *walk(function.body)):
            if attrs and (found := _find_texts(attrs)):
                yield from ((found[0], text) for text in found[1])
