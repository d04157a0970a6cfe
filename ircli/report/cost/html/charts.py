"""The page's drawings over the time of a step: the schedule, and a rank's memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from math import floor, log10
from xml.etree.ElementTree import Element

from ircli.cost.ledger import Split
from ircli.cost.memory_roles import ROLES
from ircli.report.cost.bars import Bar, BarRow
from ircli.report.cost.html.markup import tag
from ircli.support.text import name_ranks
from ircli.support.units import format_bytes, format_seconds

_LEFT, _PLOT, _RIGHT, _AXIS = 120, 1000, 20, 24
_MEMORY_HEIGHT, _HEADROOM = 170, 20


def legend(kinds: Iterable[str]) -> Element:
    return tag("p", *(tag("span", tag("i", class_=kind), kind.replace("_", " ")) for kind in kinds), class_="legend")


def schedule(rows: Sequence[BarRow], length: float) -> Element:
    pitch = 26 if len(rows) <= 8 else 18
    lanes = [_lane(row, length, index * pitch, pitch - 3) for index, row in enumerate(rows)]
    return _chart("The schedule", len(rows) * pitch, length, lanes)


def memory(row: BarRow, length: float, highest: int) -> Element:
    """Areas stacked by role. `highest` is the top of the scale, which all ranks share."""
    points, bottom = _thin_points(_memory_points(row, length), length), _HEADROOM + _MEMORY_HEIGHT

    def y(nbytes: float) -> float:
        return bottom - nbytes / (highest or 1) * _MEMORY_HEIGHT

    parts = []
    for count in range(len(ROLES), 0, -1):
        outline = " ".join(f"{_x(time, length):.1f},{y(sum(split[:count])):.1f}" for time, split in points)
        corners = f"{_LEFT + _PLOT},{bottom} {_LEFT},{bottom}"
        parts.append(tag("polygon", points=f"{outline} {corners}", class_=ROLES[count - 1]))
    peak = row.cost.memory.peak
    parts.append(tag("line", x1=_LEFT, x2=_LEFT + _PLOT, y1=y(peak), y2=y(peak), class_="peak"))
    parts.append(_label(f"peak {format_bytes(peak)}", y(peak)))
    return _chart("Memory over the step", bottom, length, parts)


def _x(time: float, length: float) -> float:
    return _LEFT + time / length * _PLOT


def _label(text: str, y: float) -> Element:
    return tag("text", text, x=_LEFT - 8, y=y + 4, text_anchor="end")


def _chart(title: str, height: int, length: float, parts: Iterable[Element]) -> Element:
    power = 10.0 ** floor(log10(length))
    step = next(power * factor for factor in (0.2, 0.5, 1, 2) if length <= 8 * power * factor)
    grid = []
    for time in (index * step for index in range(int(length / step) + 1)):
        x = _x(time, length)
        grid.append(tag("line", x1=x, x2=x, y1=0, y2=height + 4, class_="grid"))
        grid.append(tag("text", format_seconds(time), x=x, y=height + 17, text_anchor="middle"))
    box = f"0 0 {_LEFT + _PLOT + _RIGHT} {height + _AXIS}"
    return tag("svg", *grid, *parts, viewBox=box, role="img", aria_label=title)


def _lane(row: BarRow, length: float, top: int, height: int) -> Element:
    """Bars too thin to point at share one path per kind."""
    first, *others = row.ranks
    name = f"rank {first} +{len(others):,}" if others else f"rank {first}"
    lane = tag("g", _label(name, top + height / 2), class_="lane")
    lane[0].append(tag("title", name_ranks(row.ranks)))
    thin = defaultdict(list)
    for bar in row.bars:
        x, width = _x(bar.start, length), (bar.end - bar.start) / length * _PLOT
        if width < (10 if bar.micro_batch is None else 3):
            thin[bar.kind].append(f"M{x:.2f} {top}h{width:.2f}v{height}H{x:.2f}z")
            continue
        kind = bar.kind if bar.micro_batch is None else f"{bar.kind} call"
        if (bar.chunk or 0) % 2:
            kind += " odd"
        lane.append(tag("rect", tag("title", _describe_bar(bar)), x=x, y=top, width=width, height=height, class_=kind))
        if bar.micro_batch is not None and width > 2 + 6 * len(str(bar.micro_batch)):
            lane.append(tag("text", str(bar.micro_batch), x=x + width / 2, y=top + height / 2 + 3.5, class_="batch"))
    lane.extend([tag("path", d="".join(outlines), class_=kind) for kind, outlines in thin.items()])
    return lane


def _describe_bar(bar: Bar) -> str:
    which = "" if bar.micro_batch is None else f", micro-batch {bar.micro_batch}, chunk {bar.chunk or 0}"
    return f"{bar.kind.replace('_', ' ')}{which}: {format_seconds(bar.end - bar.start)}"


def _memory_points(row: BarRow, length: float) -> Iterator[tuple[float, Split]]:
    """Within a call, the curve runs straight to its highest point and on to its end."""
    before = row.cost.memory.inputs
    yield 0, before
    for (highest, at, after), (start, end) in zip(row.cost.memory.levels, row.lane.spans):
        yield from ((start, before), (start + at * (end - start), highest), (end, after))
        before = after
    yield length, before


def _thin_points(points: Iterable[tuple[float, Split]], length: float) -> list[tuple[float, Split]]:
    """Of each column of pixels, the first, the highest and the last point."""
    columns = (list(column) for _, column in groupby(points, lambda point: int(_x(point[0], length))))
    kept = ((column[0], max(column, key=lambda point: sum(point[1])), column[-1]) for column in columns)
    return [point for column in kept for point in dict.fromkeys(column)]
