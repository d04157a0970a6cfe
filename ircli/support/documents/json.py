"""JSON: read strictly where a framework wrote it, and rewritten where it stands for YAML."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from ircli.support.errors import InputError, Location
from ircli.support.text import quote_string

_UNLIKE_YAML = re.compile(r'("(?:[^"\\]++|\\.)*+")(?:(\s*+):)?|\t|NaN|Infinity')
_IN_YAML = {"\t": " ", "NaN": ".nan", "Infinity": ".inf"}


def load_json(text: str, file: str, hint: str) -> Any:
    """Plain data. Unlike `json.loads`, this lets no key stand twice."""

    def make_table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise InputError(f"{key!r} is given twice", Location(file), "keep one")
        return table

    try:
        return json.loads(text, object_pairs_hook=make_table)
    except json.JSONDecodeError as error:
        cause = f"broken JSON at column {error.colno}: {error.msg.removesuffix(' at').removesuffix(' starting')}"
        raise InputError(cause, Location(file, error.lineno), hint) from None
    except RecursionError:
        raise InputError("this JSON is nested too deeply", Location(file), hint) from None
    except ValueError:
        raise InputError("a number in this JSON is too large", Location(file), hint) from None


def convert_to_yaml(text: str) -> str:
    """JSON as YAML with the same lines, which `json.loads` would forget; any other text as it is.

    PyYAML differs from JSON on tabs, surrogate pairs, some control characters, and Python's `NaN` and `Infinity`.
    """
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def rewrite_token(token: re.Match[str]) -> str:
        if token[1] is None:
            return _IN_YAML[token[0]]
        string = token[1] if token[1].isprintable() and "\\" not in token[1] else quote_string(json.loads(token[1]))
        return string if token[2] is None else f"{string}: " + "\n" * token[2].count("\n")

    return _UNLIKE_YAML.sub(rewrite_token, text)
