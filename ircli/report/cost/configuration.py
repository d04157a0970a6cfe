"""What a report was made from, as JSON. A later report names the cause of a change by comparing it with its own."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ircli.cost.cluster import Cluster
from ircli.ir import Input, Op, Program
from ircli.report.cost.summary import Origins
from ircli.report.layer_names import Families


def describe_configuration(origins: Origins) -> dict[str, Any]:
    """Layouts are those that the program and the plan state. What the passes choose is an effect, and no cause."""
    source = origins.source
    return {
        "version": origins.version,
        "mesh": source.mesh.sizes,
        "dims": {name: int(size) for name, size in source.dims.items()},
        "plan": json.loads(json.dumps(dict(_flatten(source.plan.to_table())))),  # with lists for its tuples
        "passes": list(origins.passes),
        "inputs": _describe_inputs(source),
        "op_counts": dict(Counter(map(_describe_op, source.walk()))),
    }


def describe_rates(cluster: Cluster) -> dict[str, float]:
    """All that the estimate takes from a cluster."""
    numbers = {key: value for key, value in _flatten(cluster._asdict()) if type(value) in (int, float)}
    return {
        key: value for key, value in numbers.items() if key.partition(".")[0] not in ("memory", "headroom", "measured")
    }


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """With dotted keys, as `--set` takes them."""
    for key, value in table.items():
        inner = value._asdict() if hasattr(value, "_asdict") else value
        if isinstance(inner, Mapping):
            yield from _flatten(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe_inputs(program: Program) -> list[dict[str, Any]]:
    def describe(entry: Input) -> dict[str, str]:
        frozen = " frozen" if entry.param and entry.stop_gradient else ""
        return {"type": f"{entry.value.type.bare}{frozen}", "layout": str(entry.value.layout or "open")}

    families = Families(entry.name for entry in program.inputs)
    groups = families.grouped(program.inputs, lambda entry: entry.name, lambda entry: tuple(describe(entry).values()))
    return [{"name": label, **describe(alike[0]), "names": [each.name for each in alike]} for label, alike in groups]


def _describe_op(op: Op) -> str:
    """Its kind, and the layout that is stated for its result."""
    layout = op.results[0].layout if op.results else None
    return f"{op.kind.name} as {layout}" if layout else op.kind.name
