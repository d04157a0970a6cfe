"""What ircli and its plug-ins offer, as the rows that `ircli list` prints."""

from __future__ import annotations

from typing import Any

from ircli.ir import REGISTRY, OpDef
from ircli.pipeline import all_passes, pipeline_files, read_pipeline

Rows = list[dict[str, Any]]


def ops() -> Rows:
    return [
        {"name": name, "signature": op.signature, "kind": _kind_of(op), "description": op.doc}
        for name, op in sorted(REGISTRY.items())
    ]


def _kind_of(op: OpDef) -> str:
    if op.expansion:
        return "composite"
    return "communication" if op.communicates else "primitive"


def passes() -> Rows:
    return [
        {"name": name, "options": dict(step.options()), "description": step.describe().partition("\n")[0]}
        for name, step in all_passes().items()
    ]


def pipelines() -> Rows:
    read = {name: read_pipeline(name) for name in pipeline_files()}
    return [
        {"name": name, "passes": [step.name for step in steps], "description": description}
        for name, (description, steps) in read.items()
    ]


def kernels() -> Rows:
    from ircli.runtime import kernel_table

    return [row._asdict() for row in kernel_table()]


def clusters() -> Rows:
    from ircli.cost.cluster import cluster_files, read_cluster

    read = map(read_cluster, cluster_files())
    return [{"name": each.name, "description": each.description, "source": each.source} for each in read]


TOPICS = {topic.__name__: topic for topic in (ops, passes, pipelines, kernels, clusters)}
