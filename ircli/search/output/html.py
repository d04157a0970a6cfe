"""The plans as one page that needs nothing else, with a plot of time against memory."""

from __future__ import annotations

from collections.abc import Iterator
from math import floor, log10
from xml.etree.ElementTree import Element

from ircli.report.cost.html import charts, write_page
from ircli.report.cost.html.markup import table, tag, verbatim
from ircli.search.choices import Choice
from ircli.search.output.tables import LOSERS_HEADER, describe_search, list_remarks, tabulate
from ircli.search.plans import Plans
from ircli.support.units import format_bytes, format_seconds

_LEFT, _WIDTH, _RIGHT, _TOP, _HEIGHT, _AXIS = 80, 1020, 40, 10, 380, 40
_REACH = 2  # the plot ends at so many times the best time, and the limit of memory
_CELL = 4  # pixels; of plans that fall into one, the first is drawn


def render(plans: Plans) -> str:
    entries = [plans.nearest] if plans.nearest else plans.entries
    remarks = [*list_remarks(plans), *(f"It would take {each}." for each in plans.advice)]
    heading = tag("h1", plans.name, tag("span", describe_search(plans)))
    legend = charts.legend(["best", "fits", "too_large"])
    sections = [
        tag("header", heading, *(tag("p", remark, class_="remark") for remark in remarks)),
        tag("section", tag("div", tag("h2", "Time against memory"), legend, class_="heading"), _plot(plans)),
        tag("section", tag("h2", "The nearest plan" if plans.nearest else "The best plans"), table(*tabulate(entries))),
    ]
    if plans.losers:
        rows = [[kind, str(choice), why] for kind, choice, why in plans.losers]
        sections.append(tag("section", tag("h2", "Why others lost"), table(LOSERS_HEADER, "<<<", rows)))
    texts = {"The best plan": plans.entries and plans.to_yaml(), "Settings": plans.settings and plans.settings.text}
    sections += [tag("section", tag("h2", name), verbatim("pre", str(text))) for name, text in texts.items() if text]
    return write_page(f"{plans.name}: ircli plan", *sections)


def _plot(plans: Plans) -> Element:
    first = plans.nearest or plans.entries[0]
    longest, largest = _REACH * first.step_time or 1, _REACH * max(plans.memory_limit, first.peak_memory)
    if all(each.peak_memory < plans.memory_limit / _REACH for each in plans.considered):
        largest = _REACH * max(each.peak_memory for each in plans.considered) or 1

    def place(memory: float, time: float) -> tuple[float, float]:
        return _LEFT + memory / largest * _WIDTH, _TOP + _HEIGHT - time / longest * _HEIGHT

    def dot(choice: Choice, memory: int, time: float, kind: str) -> Element:
        (x, y), title = place(memory, time), f"{choice}: {format_seconds(time)}, {format_bytes(memory)}"
        return tag("circle", tag("title", title), cx=x, cy=y, r=6 if kind == "best" else 3, class_=kind)

    parts = []
    unit = 1024 ** (max(largest.bit_length() - 1, 0) // 10)
    for memory in (round(tick * unit) for tick in _list_ticks(largest / unit)):
        x, y = place(memory, 0)
        parts.append(tag("line", x1=x, x2=x, y1=_TOP, y2=y, class_="grid"))
        parts.append(tag("text", format_bytes(memory), x=x, y=y + 17, text_anchor="middle"))
    for time in _list_ticks(longest):
        x, y = place(0, time)
        parts.append(tag("line", x1=x, x2=x + _WIDTH, y1=y, y2=y, class_="grid"))
        parts.append(tag("text", format_seconds(time), x=x - 8, y=y + 4, text_anchor="end"))
    if plans.memory_limit <= largest:
        x, y = place(plans.memory_limit, 0)
        parts += [tag("line", x1=x, x2=x, y1=_TOP, y2=y, class_="peak"), tag("text", "limit", x=x + 5, y=y - 6)]
    dots: dict[tuple[float, ...], Element] = {}
    for each in plans.considered:
        cell = tuple(at // _CELL for at in place(each.peak_memory, each.step_time))
        if each.peak_memory <= largest and each.step_time <= longest and cell not in dots:
            kind = "fits" if each.peak_memory <= plans.memory_limit else "too_large"
            dots[cell] = dot(each.choice, each.peak_memory, each.step_time, kind)
    parts += [*dots.values(), dot(first.choice, first.peak_memory, first.step_time, "best")]
    box = f"0 0 {_LEFT + _WIDTH + _RIGHT} {_TOP + _HEIGHT + _AXIS}"
    return tag("svg", *parts, viewBox=box, role="img", aria_label="The time of a step against the peak of memory")


def _list_ticks(length: float) -> Iterator[float]:
    power = 10.0 ** floor(log10(length))
    step = next(power * factor for factor in (0.2, 0.5, 1, 2) if length <= 8 * power * factor)
    return (index * step for index in range(int(length / step) + 1))
