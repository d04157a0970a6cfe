"""Loads YAML 1.2 as `Table`s, `Items` and scalars, straight from the parser's events.

PyYAML's own loader reads YAML 1.1, forgets lines, lets a duplicate key win, and can be crashed by deep nesting or
stalled by aliases. Building from the events mends all that, and is several times faster.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ircli.support.documents.json import convert_to_yaml
from ircli.support.documents.located import Items, Table, as_table, mismatch, whole_number
from ircli.support.documents.version import check_version
from ircli.support.errors import InputError, Location
from ircli.support.files import display_name, read_text
from ircli.support.limits import MAX_ALIASED_VALUES, MAX_YAML_DEPTH

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL", "None")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_NUMBER = re.compile(
    r"(?P<decimal>[-+]?[0-9]+)|(?P<based>0o[0-7]+|0x[0-9a-fA-F]+)"
    r"|(?P<float>[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?)"
    r"|(?P<special>[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))"
)
_CORE = "tag:yaml.org,2002:"
_SCALAR_TAGS = {_CORE + "int": int, _CORE + "float": float, _CORE + "bool": bool, _CORE + "null": type(None)}
_HINTS = {
    "cannot start any token": "indent with spaces, not tabs, and quote text that starts with @, % or `",
    "alias": 'quote text that starts with *, as in "*.weight"',
    "mapping values are not allowed": "check the indentation, and quote text that contains a colon",
    "flow": "close every [ and {, and put commas between entries",
    "quoted scalar": "close the quotes; a backslash in double quotes starts an escape",
}


def load_yaml(text: str, file: str) -> Any:
    """The one document in `text`; None if it is empty."""
    documents = load_yaml_stream(text, file)
    if len(documents) > 1:
        raise InputError("a second YAML document starts here", documents[1][1], "keep one, without `---` between")
    return documents[0][0] if documents else None


def load_settings(path: str | Path, what: str, example: str) -> Table:
    """The keys of a plan, a pipeline or a cluster, without that of the format version."""
    file = display_name(path)
    document = load_yaml(read_text(path), file)
    if document is None:
        raise InputError(f"the {what} is empty", Location(file), f"a {what} has keys such as `{example}`")
    keys = as_table(document, f"a {what}", Location(file, 1), example)
    if (version := keys.pop("ircli", None)) is not None:
        check_version(version, keys.where("ircli"))
    return keys


def load_yaml_stream(text: str, file: str) -> list[tuple[Any, Location]]:
    """The documents in `text` that are not empty, each with its first line."""
    source = convert_to_yaml(text) if re.match(r'\s*\{\s*"', text) else text
    try:
        return list(_Loader(source, file).read_documents())
    except yaml.MarkedYAMLError as error:
        if comment := re.search(r"(?m)^[ \t]*/[/*]", text):
            location = Location(file, text.count("\n", 0, comment.start()) + 1)
            raise InputError("neither YAML nor JSON has such comments", location, "start it with #") from None
        raise _syntax_error(error, file, text.rstrip("\n").count("\n") + 1) from None
    except (yaml.YAMLError, UnicodeError):
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        location = Location(file, text.count("\n", 0, found.start()) + 1 if found else 0)
        message = f"YAML cannot hold the character {found[0]!r}" if found else "this is not YAML text"
        raise InputError(message, location, "check that this is the right file, and save it as UTF-8") from None


def _syntax_error(error: yaml.MarkedYAMLError, file: str, last_line: int) -> InputError:
    line = min(error.problem_mark.line + 1, last_line) if error.problem_mark else 0
    message = f"broken YAML: {error.problem}"
    if error.context:
        start = error.context_mark.line + 1 if error.context_mark else line
        message += f" {error.context}" + (f" that starts on line {start}" if start < line else "")
    hint = next((hint for cause, hint in _HINTS.items() if cause in message), "check the indentation and the colons")
    return InputError(message, Location(file, line), hint)


def _parse_scalar(text: str, location: Location) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    number = _NUMBER.fullmatch(text)
    if number is None:
        return text
    if number.lastgroup in ("decimal", "based"):
        return whole_number(text, location, 10 if number.lastgroup == "decimal" else 0)
    return float(text.replace(".", "") if number.lastgroup == "special" else text)


class _Loader:
    def __init__(self, text: str, file: str) -> None:
        self.next_event: Any = yaml.CSafeLoader(text).get_event
        self.location = Location(file, 0)
        self.scalars: dict[str, Any] = {}
        self.anchors: dict[str, tuple[Any, int, int]] = {}  # the value, how many values it holds, and its height
        self.count = 0
        self.deepest = 0
        self.budget = MAX_ALIASED_VALUES + 10 * len(text)

    def read_documents(self) -> Iterator[tuple[Any, Location]]:
        while not isinstance(event := self.next_event(), yaml.StreamEndEvent):
            if isinstance(event, yaml.NodeEvent):
                self.anchors.clear()
                location = self.locate(event)
                if (document := self.read_value(event, location, 0)) is not None:
                    yield document, location

    def locate(self, event: Any) -> Location:
        """The event's line. Those of one line share one object."""
        line = event.start_mark.line + 1
        if line != self.location.line:
            self.location = Location(self.location.file, line)
        return self.location

    def read_value(self, event: Any, location: Location, depth: int) -> Any:
        if type(event) is yaml.AliasEvent:
            return self.read_alias(str(event.anchor), location, depth)
        if event.anchor is None:
            return self.read_node(event, location, depth)
        count, deepest, self.deepest = self.count, self.deepest, depth
        self.anchors.pop(event.anchor, None)
        value = self.read_node(event, location, depth)
        self.anchors[event.anchor] = (value, self.count - count, self.deepest - depth)
        self.deepest = max(self.deepest, deepest)
        return value

    def read_node(self, event: Any, location: Location, depth: int) -> Any:
        self.count += 1
        if type(event) is yaml.ScalarEvent:
            text = event.value
            if event.tag is not None:
                return self.read_tagged(event.tag, text, location)
            if event.style:
                return text
            if text not in self.scalars:
                self.scalars[text] = _parse_scalar(text, location)
            return self.scalars[text]
        if event.tag not in (None, "!", _CORE + "map", _CORE + "seq"):
            raise InputError(f"the YAML tag {event.tag} is not read", location, "write plain data, without the tag")
        self.check_depth(depth + 1, location)
        read = self.read_mapping if type(event) is yaml.MappingStartEvent else self.read_sequence
        return read(location, depth + 1)

    def read_tagged(self, tag: str, text: str, location: Location) -> Any:
        if tag in ("!", _CORE + "str"):
            return text
        value, wanted = _parse_scalar(text, location), _SCALAR_TAGS.get(tag)
        if wanted is float and type(value) is int:
            return float(value)
        if type(value) is not wanted:
            raise InputError(f"{text!r} cannot be read with the YAML tag {tag}", location, "leave the tag out")
        return value

    def check_depth(self, depth: int, location: Location) -> None:
        if depth > self.deepest:
            self.deepest = depth
            if depth > MAX_YAML_DEPTH:
                raise InputError(f"YAML is nested more than {MAX_YAML_DEPTH} deep", location, "check the brackets")

    def read_alias(self, anchor: str, location: Location, depth: int) -> Any:
        if anchor not in self.anchors:
            hint = f"write &{anchor} on an earlier, complete value, or quote text that starts with *"
            raise InputError(f"the alias *{anchor} has no anchor", location, hint)
        value, count, height = self.anchors[anchor]
        self.check_depth(depth + height, location)
        self.count += count
        self.budget -= count
        if self.budget < 0:
            raise InputError("aliases repeat too much data", location, "do not nest aliases within aliases")
        return value

    def read_sequence(self, location: Location, depth: int) -> Items:
        items = Items(location)
        while type(event := self.next_event()) is not yaml.SequenceEndEvent:
            place = self.locate(event)
            items.add(self.read_value(event, place, depth), place)
        return items

    def read_mapping(self, location: Location, depth: int) -> Table:
        table = Table(location)
        merged: set[Any] = set()
        while type(event := self.next_event()) is not yaml.MappingEndEvent:
            place = self.locate(event)
            key = self.read_value(event, place, depth)
            if isinstance(key, list | dict):
                raise mismatch("a key", "a name", key, place, "check the brackets, or put the key in quotes")
            merges = key == "<<" and type(event) is yaml.ScalarEvent and not event.style
            event = self.next_event()
            value = self.read_value(event, self.locate(event), depth)
            if merges:
                merged |= _merge(table, value, place)
            elif key in merged:
                merged.remove(key)
                table.put(key, value, place)
            else:
                table.add(key, value, place)
        return table


def _merge(table: Table, sources: Any, location: Location) -> set[Any]:
    """Adds the entries that `table` lacks, and returns their keys."""
    added = set()
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, Table):
            raise mismatch("what `<<` merges", "a mapping", source, location, "write `<<: *anchor`")
        for key, value in source.items():
            if key not in table:
                table.put(key, value, source.where(key))
                added.add(key)
    return added
