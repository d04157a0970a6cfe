"""Reads the small parts of MLIR's text: types and attributes. Any space, and any comment, may part two tokens."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from ircli.formats.stablehlo.frameworks import choose_advice, find_framework
from ircli.formats.stablehlo.spec import SPEC
from ircli.formats.stablehlo.syntax import Dense, Written
from ircli.support.errors import InputError, Location

T = TypeVar("T")

STRING = r'"(?:[^"\\\n]++|\\.)*+"'
SYMBOL = rf"@(?:[\w.$-]+|{STRING})"

_SPACE = re.compile(r"\s*+")
_BRACKET = re.compile(rf"{STRING}|->|[<>()\[\]{{}}]")
_DEPTHS = dict.fromkeys("<([{", 1) | dict.fromkeys(">)]}", -1)
_TENSOR = r"tensor<(?:(?:\d{1,18}|\?)x)*+[a-z]\w*>"
_DIM_ORDER = r"\[[\w,\s]*+\]"
_CONVOLUTION_ORDERS = rf"{_DIM_ORDER}\s*+x\s*+{_DIM_ORDER}\s*+->\s*+{_DIM_ORDER}"
_NUMBER = r"([-+]?\s*+(?:0x[0-9A-Fa-f]+|\d{1,40}(\.\d*(?:[eE][-+]?\d+)?)?))(?:\s*+:\s*+(?:[su]?i\d+|b?f\d+|index)\b)?"
# One token of a location in MLIR's "pretty" form, which has no `loc(...)` and does not quote files.
_PRETTY_TOKEN = re.compile(
    rf"[^\S\n]*+(?:(?P<place>\[unknown\]|#loc\d*+|{STRING})|(?P<opener>[(\[])"
    r'|(?P<file>[^\s"#,){}\]][^\n"]*?)(?P<line>:\d++:\d++))'
)
# The data of a `dense_resource` follows its alignment, of four bytes.
_RESOURCE = re.compile(rf'([\w.$-]++|{STRING})\s*+:\s*+"0x\w{{8}}(\w*+)"')


@cache
def _compile(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern)


@cache
def _tensor(text: str) -> Written:
    """From `tensor<4x?xf32>`. What follows a comma is a bound on the dynamic sizes."""
    sizes, element = re.fullmatch(r"tensor<((?:(?:\d{1,18}|\?)x)*)(.*?)(?:,#.*)?>", text).groups()  # type: ignore[union-attr]
    return Written.of(tuple(None if size == "?" else int(size) for size in sizes.split("x")[:-1]), element)


def strip_spaces(text: str) -> str:
    """`text` without the space outside its strings."""
    return re.sub(rf"({STRING})|\s+", r"\1", text)


def unquote(text: str) -> str:
    """A string or a symbol without its marks. MLIR escapes bytes, as in `\\C3\\A9`."""
    text = text.removeprefix("@")
    if not text.startswith('"'):
        return text
    if "\\" not in text:
        return text[1:-1]

    def byte(escape: re.Match[bytes]) -> bytes:
        return bytes.fromhex(escape[1].decode()) if escape[1] else {b"n": b"\n", b"t": b"\t"}.get(escape[2], escape[2])

    return re.sub(rb"\\(?:([0-9A-Fa-f]{2})|(.))", byte, text[1:-1].encode(errors="replace")).decode(errors="replace")


class Scanner:
    """A position in a text. Each method skips leading space, and none skips trailing space."""

    def __init__(self, text: str, file: str) -> None:
        self.text = re.sub(rf"({STRING})|//.*", r"\1", text) if "//" in text else text
        self.file = file
        self.aliases: dict[str, Any] = {}  # the attributes `#name` and the types `!name`
        self.pretty = "[unknown]" in text or bool(re.match(r'#loc\d* = (?!//)[/"]', text))
        self.resources: dict[str, str] = {}
        if self.text.rstrip().endswith("#-}") and "{-#" in self.text:
            self.text, _, trailer = self.text.rpartition("{-#")
            self.resources = {name: f'"0x{data}"' for name, data in _RESOURCE.findall(trailer)}
        self.at = 0
        self._counted, self._line = 0, 1

    def skip(self) -> int:
        """Where the next token starts."""
        return _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]

    def line(self) -> int:
        """The line of the next token."""
        return self.line_at(self.skip())

    def line_at(self, at: int) -> int:
        start = self._counted
        self._line += self.text.count("\n", start, at) if start <= at else -self.text.count("\n", at, start)
        self._counted = at
        return self._line

    def behind(self) -> Location:
        """The line of the last token."""
        return Location(self.file, self.text.count("\n", 0, self.at) + 1)

    def peek(self, pattern: str) -> re.Match[str] | None:
        return _compile(pattern).match(self.text, self.skip())

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise self.error(what)

    def error(self, expected: str) -> InputError:
        found = self.peek(r".{1,30}")
        if found is None:
            last = Location(self.file, self.text.rstrip().count("\n") + 1)
            return InputError(f"the text ends where {expected} should follow", last, "is the file cut short?")
        hint = choose_advice(SPEC["how_to_print"], find_framework(self.text))
        return InputError(f"expected {expected}, but found {found[0]!r}", Location(self.file, self.line()), hint)

    def take_list(self, entry: Callable[[], T], closer: str) -> list[T]:
        """Entries with commas between them, up to and including a closing bracket."""
        entries: list[T] = []
        while not self.take("\\" + closer):
            if entries:
                self.expect(",", f"',' or '{closer}'")
            entries.append(entry())
        return entries

    def take_brackets(self) -> str:
        """The text within the brackets that open here."""
        start = self.skip()
        depth = 0
        for mark in _BRACKET.finditer(self.text, start):
            depth += _DEPTHS.get(mark[0], 0)
            if depth <= 0:
                self.at = mark.end()
                return self.text[start + 1 : mark.start()]
        self.at = start
        raise self.error("brackets that close")

    def type(self) -> Written:
        if plain := self.take(_TENSOR):
            return _tensor(plain[0])
        name = self.expect(r"(?:tensor|tuple)(?=\s*+<)|![\w.]+", "a type")[0]
        if isinstance(aliased := self.aliases.get(name), Written):
            return aliased
        text = f"{name}<{strip_spaces(self.take_brackets())}>" if self.peek("<") else name
        return _tensor(text) if name == "tensor" else Written.of((), text)

    def types(self) -> tuple[Written, ...]:
        """`(T, T)`, or the same without parentheses."""
        if self.take(r"\("):
            return tuple(self.take_list(self.type, ")"))
        types = [self.type()]
        while self.take(r",(?=\s*+(?:tensor|tuple|!))"):
            types.append(self.type())
        return tuple(types)

    def loc(self) -> str:
        if self.take(r"loc(?=\s*+\()"):
            return self.take_brackets()
        return self.pretty_loc() if self.pretty else ""

    def pretty_loc(self) -> str:
        """A location as PyTorch/XLA prints it, with its parts as they would stand within `loc(...)`."""
        token = _PRETTY_TOKEN.match(self.text, self.at)
        if token is None:
            return ""
        self.at = token.end()
        if token["opener"]:
            parts = self.take_list(self.pretty_loc, ")" if token["opener"] == "(" else "]")
        else:
            parts = [token["place"] or f'"{token["file"]}"{token["line"]}'.replace("\\", "/")]
        if self.text.startswith("(", self.at) or self.take(r"at(?= )"):  # what a name stands for, or the caller
            parts.append(self.pretty_loc())
        return " ".join(parts)

    def dictionary(self, closer: str = "}") -> dict[str, Any]:
        """What follows the opening bracket of `{key = value, flag}`."""

        def entry() -> tuple[str, Any]:
            key = unquote(self.expect(rf"[\w.$-]+|{STRING}", "the name of an attribute")[0])
            return key, self.attribute() if self.take("=") else True

        return self.unique(self.take_list(entry, closer))

    def unique(self, entries: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in entries:
            if key in table:
                raise InputError(f"the attribute {key} is given twice", self.behind(), "keep one")
            table[key] = value
        return table

    def attribute(self) -> Any:
        """Lists become tuples, records dicts, and symbols and enumerators strings. Shardy's attributes stay text."""
        if self.take(r"#(?=sdy\.)"):
            self.expect(r"[\w.]+(?=\s*+<)", "a Shardy attribute")
            return self.take_brackets()
        if number := self.take(_NUMBER):
            digits = "".join(number[1].split())
            return float(digits) if number[2] else int(digits, 16 if "x" in digits else 10)
        if text := self.take(rf"{STRING}|{SYMBOL}|{_CONVOLUTION_ORDERS}"):
            return unquote(text[0])
        if self.take(r"\["):
            return tuple(self.take_list(self.attribute, "]"))
        if self.take(r"array\s*+<\s*+\w+\s*+:?"):
            return tuple(self.take_list(self.attribute, ">"))
        if self.peek(r'\{\s*+"[^"]*"\s*+[,}]'):  # a set of mesh axes
            return self.take_brackets()
        if self.take(r"\{"):
            return self.dictionary()
        if dense := self.take(r"(?:dense|dense_resource)\s*+<([^>]*+)>\s*+:"):
            return Dense(self.resources.get(dense[1], dense[1]) if self.resources else dense[1], self.type())
        if enumerator := self.take(r"#\w+\s*+<\s*+\w++\s++(\w+)\s*+>"):
            return enumerator[1]
        if self.take(r"#(?:stable|m)hlo\.(?:gather|scatter|dot)\s*+<"):
            return self.dictionary(">")
        if self.peek(r"\("):
            inputs = self.types()
            self.expect("->", "'->'")
            return inputs, self.types()
        if self.take(r"[#!]?[\w.]*+(?=\s*+<)"):
            return self.take_brackets()
        if alias := self.take(r"#\w++(?!\.)"):
            if alias[0] not in self.aliases:
                raise InputError(f"the attribute {alias[0]} is not defined", self.behind())
            return self.aliases[alias[0]]
        word = self.expect(r"#?[A-Za-z_][\w.]*", "an attribute")[0]
        return {"true": True, "false": False}.get(word, word)
