"""Tells which framework wrote a module, so that hints name its flags."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ircli.formats.stablehlo.spec import SPEC


def find_framework(text: str) -> str | None:
    return next((name for name, mark in SPEC["framework_marks"].items() if re.search(mark, text)), None)


def choose_advice(advice: str | Mapping[str, str], framework: str | None) -> str:
    """`advice` may differ by framework. If that is unknown, each one's is given."""
    if isinstance(advice, str):
        return advice
    return advice.get(framework, "") if framework else "; ".join(f"in {name}, {text}" for name, text in advice.items())
