"""JSON: read strictly where a framework wrote it, and respelled where it stands for YAML."""

from __future__ import annotations

import json
import re
from typing import Any

from ircli.support.errors import InputError, Location
from ircli.support.text import quote_string

_STRING = r'"(?:[^"\\]++|\\.)*+"'
_UNLIKE_YAML = re.compile(rf"({_STRING})(?:(\s*+):)?|\t|NaN|Infinity")
_IN_YAML = {"\t": " ", "NaN": ".nan", "Infinity": ".inf"}


class _Twice(Exception):
    pass


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table = dict(pairs)
    if len(table) < len(pairs):
        raise _Twice
    return table


def load_json(text: str, file: str, hint: str) -> Any:
    """Plain data. Unlike `json.loads`, this lets no key stand twice."""
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        cause = f"broken JSON at column {error.colno}: {error.msg.removesuffix(' at').removesuffix(' starting')}"
        raise InputError(cause, Location(file, error.lineno), hint) from None
    except _Twice:
        key, line = _repeated_key(text)
        raise InputError(f"{key!r} is given twice", Location(file, line), "keep one") from None
    except RecursionError:
        raise InputError("this JSON is nested too deeply", Location(file), hint) from None
    except ValueError:
        raise InputError("a number in this JSON is too large", Location(file), hint) from None


def _repeated_key(text: str) -> tuple[str, int]:
    open_objects: list[set[str]] = []
    for token in re.finditer(rf"({_STRING})(\s*+:)?|[{{}}]", text):
        if token[0] == "{":
            open_objects.append(set())
        elif token[0] == "}":
            open_objects.pop()
        elif token[2]:
            if (key := json.loads(token[1])) in open_objects[-1]:
                return key, text.count("\n", 0, token.start()) + 1
            open_objects[-1].add(key)
    raise AssertionError


def as_yaml(text: str) -> str:
    """JSON as YAML with the same lines; any other text as it is.

    PyYAML differs from JSON on tabs, surrogate pairs, some control characters, and Python's `NaN` and `Infinity`.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def respelled(token: re.Match[str]) -> str:
        if token[1] is None:
            return _IN_YAML[token[0]]
        string = token[1] if token[1].isprintable() and "\\" not in token[1] else quote_string(json.loads(token[1]))
        return string if token[2] is None else f"{string}: " + "\n" * token[2].count("\n")

    return _UNLIKE_YAML.sub(respelled, text)
