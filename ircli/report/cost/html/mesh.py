"""The page's view of the mesh: along each axis, how a group lies in the nodes and what a rank receives."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from xml.etree.ElementTree import Element

from ircli.report.cost.html.markup import Content, table, tag
from ircli.report.cost.summary import CostSummary
from ircli.support.text import format_count
from ircli.support.units import format_bytes

_MOST_MEMBERS = 8


def traffic_table(report: CostSummary) -> Element:
    source, per_node = report.source, report.cluster.devices_per_node
    names = [(axis.name,) for axis in source.mesh.axes if axis.size > 1] + list(report.by_axes)
    most = max(report.by_axes.values(), default=0) or 1
    rows: list[list[Content]] = []
    for axes in dict.fromkeys(names):
        group, nbytes = _first_group(report, axes), report.by_axes.get(axes, 0)
        nodes = len({rank // per_node for rank in group})
        bar = tag("div", tag("div", style=f"width: {nbytes / most:.1%}"), class_="meter")
        where = [f"{len(group):,}", _members(group, per_node), format_count(nodes, "node")] if group else ["", "", ""]
        rows.append(["*".join(axes) or "(unnamed)", *where, format_bytes(nbytes), bar])
    return table(["axis", "ranks", "its first group, by node", "spans", "a rank receives", ""], "<><<><", rows)


def _first_group(report: CostSummary, names: tuple[str, ...]) -> Sequence[int]:
    mesh = report.source.mesh
    if names and set(names) <= mesh.sizes.keys():
        return mesh.group([mesh.axis(name) for name in names], mesh.ranks[0])
    return report.source.groups.get(names[0], ()) if names else ()


def _members(group: Sequence[int], per_node: int) -> Element:
    nodes = groupby(group[:_MOST_MEMBERS], lambda rank: rank // per_node)
    boxes = [tag("span", *(tag("b", str(rank)) for rank in ranks), class_="node") for _, ranks in nodes]
    return tag("div", *boxes, "..." if len(group) > _MOST_MEMBERS else "", class_="group")
