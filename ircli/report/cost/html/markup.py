"""Builds the page as a tree. Text is escaped when the tree is written, so a user's names can never be markup."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from ircli.support.text import escape_controls

Content = Element | str

MOST_ROWS = 200


def tag(name: str, /, *content: Content, **attributes: str | float) -> Element:
    """In the name of an attribute, `_` stands for `-`, and is dropped at the end: `class_`, `data_panel`."""
    texts = {key: f"{value:.1f}" if isinstance(value, float) else str(value) for key, value in attributes.items()}
    element = Element(name, {key.rstrip("_").replace("_", "-"): value for key, value in texts.items()})
    for part in content:
        if not isinstance(part, str):
            element.append(part)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + escape_controls(part)
        else:
            element.text = (element.text or "") + escape_controls(part)
    return element


def verbatim(name: str, text: str) -> Element:
    """An element whose text keeps its lines."""
    element = Element(name)
    element.text = "\n".join(map(escape_controls, text.split("\n")))
    return element


def table(header: Sequence[str], alignment: str, rows: Sequence[Sequence[Content]], most: int = MOST_ROWS) -> Element:
    """`alignment` has a `<` or a `>` per column. Columns that are empty throughout are left out."""
    used = [index for index in range(len(header)) if any(row[index] != "" for row in rows[:most])]

    def line(cell: str, cells: Sequence[Content]) -> Element:
        return tag("tr", *(tag(cell, cells[i], class_="number" if alignment[i] == ">" else "text") for i in used))

    shown = tag("table", line("th", header), *(line("td", row) for row in rows[:most]))
    return tag("div", shown, *left_out(len(rows) - most, "more rows"), class_="table")


def left_out(count: int, what: str) -> Iterable[Element]:
    return [tag("p", f"... and {count:,} {what}.", class_="aside")] if count > 0 else []
