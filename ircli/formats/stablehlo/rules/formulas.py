"""Formats what a small region computes, so that reducers and comparators can be recognised."""

from __future__ import annotations

from ircli.formats.stablehlo.numbers import decode_elements
from ircli.formats.stablehlo.registry import Use
from ircli.formats.stablehlo.syntax import Region

_LONGEST = 4000  # characters; a value that is read twice is written twice


def formulas(use: Use, region: Region) -> list[str]:
    """What the region yields, in terms of its arguments `$0`, `$1`, ...: `select(GT($0,$1),$0,$1)`."""
    texts = {name: f"${index}" for index, name in enumerate(region.args)}
    texts |= {name: repr(x.number) for name, x in use.converter.captures(region).items()}  # hoisted constants
    for op in region.ops[:-1]:
        name = op.name.removeprefix("stablehlo.")
        if name == "compare":
            name = op.attrs["comparison_direction"] + ("_TOTAL" if op.attrs.get("compare_type") == "TOTALORDER" else "")
        text = f"{name}({','.join(texts.get(operand, '?') for operand in op.operands)})"
        if name == "constant":
            text = ",".join(map(repr, decode_elements(op.attrs["value"])))
        is_sharding = name == "sdy.sharding_constraint" or op.attrs.get("call_target_name") == "Sharding"
        if is_sharding and op.operands:  # of a scalar, so it says nothing
            text = texts.get(op.operands[0], "?")
        if len(op.results) == 1 and len(text) < _LONGEST:
            texts[op.results[0]] = text
    return [texts.get(name, "?") for name in region.ops[-1].operands]


def combiner(use: Use, region: Region) -> str | None:
    """The name of the commutative op that is all a region of two arguments does."""
    texts = formulas(use, region)
    for name in ("add", "multiply", "maximum", "minimum", "and", "or"):
        if texts in ([f"{name}($0,$1)"], [f"{name}($1,$0)"]):
            return name
    return None
