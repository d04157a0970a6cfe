"""The tokens of one line of the text form, and the names, numbers and lists that they make."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from ircli.ir import Number
from ircli.support.documents.located import Items, Table, whole_number
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_NESTING

T = TypeVar("T")

STRING = r'"(?:[^"\\]|\\.)*+"'
NAME = r"[A-Za-z_%][A-Za-z0-9_.]*+"
NUMBER = r"[-+]?(?:[0-9]++\.?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|[-+]inf"
PATH = r"[A-Za-z0-9_./-]++"
CONSTANTS: dict[str, Any] = {"true": True, "false": False, "null": None, "inf": float("inf"), "nan": float("nan")}
CONSTANTS |= {"True": True, "False": False, "None": None}

_WORD = r"(?:[\w.%/+-]|[^\x00-\x7f\s])++"
_tokens = re.compile(rf"{_WORD}|{STRING}|#.*|\S").findall
_is_word = re.compile(_WORD).match
_is_number = re.compile(NUMBER).fullmatch
_is_name = re.compile(r"(?![0-9.])[^/+-]+").fullmatch
_OPERATORS = "+-*/"
_ESCAPES = {'"': '"', "\\": "\\", "n": "\n", "t": "\t"}


def number(word: str, location: Location | None) -> Number:
    """The value of a word that matches `NUMBER`."""
    return whole_number(word, location) if word.lstrip("+-").isdigit() else float(word)


class Scanner:
    """`token` is the next token, and is empty at the end of the line. `usage` is the hint of last resort."""

    def __init__(self, text: str, location: Location, usage: str | None = None) -> None:
        self.location = location
        self.usage = usage
        self.tokens: list[str] = _tokens(text)
        if self.tokens and self.tokens[-1].startswith("#"):
            self.tokens.pop()
        self.tokens += ("", "")
        self.index = 0
        self.token = self.tokens[0]

    @property
    def following(self) -> str:
        return self.tokens[self.index + 1]

    @property
    def at_word(self) -> bool:
        return bool(_is_word(self.token))

    def advance(self) -> str:
        token = self.token
        if token:
            self.index += 1
            self.token = self.tokens[self.index]
        return token

    def take(self, token: str) -> bool:
        if self.token != token:
            return False
        self.advance()
        return True

    def expect(self, token: str, hint: str | None = None) -> None:
        if not self.take(token):
            raise self.expected(f"`{token}`", hint)

    def end(self, hint: str | None = None) -> None:
        if self.token:
            raise self.expected("the end of the line", hint)

    def expected(self, what: str, hint: str | None = None) -> InputError:
        found = repr(self.token[:40]) if self.token else "the end of the line"
        after = f" after {self.tokens[self.index - 1][:40]!r}" if self.index else ""
        if self.token in ('"', "'"):
            hint = "text stands in double quotes, which close on the same line"
        return InputError(f"expected {what}{after}, but found {found}", self.location, hint or self.usage)

    def separated(self, entry: Callable[[], T]) -> list[T]:
        entries = [entry()]
        while self.take(","):
            entries.append(entry())
        return entries

    def enclosed(self, brackets: str, entry: Callable[[], T]) -> list[T]:
        """Entries between a pair of brackets, with commas between them."""
        opening, closing = brackets[0], brackets[1]
        self.expect(opening)
        entries = []
        while not self.take(closing):
            entries.append(entry())
            if not self.take(",") and self.token != closing:
                raise self.expected(f"`,` or `{closing}`", f"each `{opening}` closes on its own line")
        return entries

    def argument(self, entry: Callable[[], T]) -> T:
        """One entry in parentheses."""
        self.expect("(")
        value = entry()
        self.expect(")")
        return value

    def clause(self, keywords: Collection[str], seen: Collection[str]) -> str | None:
        """Takes the next token if it is one of the keywords, each of which may stand once."""
        if self.token not in keywords:
            return None
        if self.token in seen:
            raise InputError(f"`{self.token}` is given twice", self.location, "keep one")
        return self.advance()

    def word(self, what: str) -> str:
        """Any word, or text in quotes."""
        if len(self.token) > 1 and self.token[0] == '"':
            return re.sub(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)", self._unescape, self.advance()[1:-1])
        if not self.at_word:
            raise self.expected(what)
        return self.advance()

    def _unescape(self, escape: re.Match[str]) -> str:
        if escape[1] in _ESCAPES:
            return _ESCAPES[escape[1]]
        if len(escape[1]) > 1 and (code := int(escape[1][1:], 16)) <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
        raise InputError(f"unknown escape {escape[0]}", self.location, "write a backslash as \\\\")

    def name(self, what: str = "a name") -> str:
        if self.at_word and (self.token in CONSTANTS or not _is_name(self.token)):
            raise self.expected(what, "a name that is not letters, digits, _ and . stands in double quotes")
        return self.word(what)

    def reference(self) -> str | Number:
        """A value's name, or a number."""
        if CONSTANTS.get(self.token) is not None or _is_number(self.token):
            literal: Number = self._scalar()
            return literal
        return self.name("a name or a number")

    def count(self, what: str) -> int:
        if not (self.token.isascii() and self.token.isdigit()):
            raise self.expected(what)
        return whole_number(self.advance(), self.location)

    def value(self, depth: int = 0) -> Any:
        """Plain data: a number, true, false, null, a word, text in quotes, a size, a `[list]` or a `{key: value}`."""
        if depth > MAX_NESTING:
            raise InputError(f"a value is nested more than {MAX_NESTING} deep", self.location, "check the brackets")
        if self.token == "[":
            items = Items(self.location)
            items += self.enclosed("[]", lambda: self.value(depth + 1))
            return items
        if self.token == "{":
            return self.pairs("{}", ":", lambda: self.word("a key"), lambda: self.value(depth + 1))
        return self._expression() or self._scalar()

    def _scalar(self) -> Any:
        if self.token in CONSTANTS:
            return CONSTANTS[self.advance()]
        return number(self.advance(), self.location) if _is_number(self.token) else self.word("a value")

    def _expression(self) -> str | None:
        """The text of a size that has several tokens. An operator may be a token, or cling to a word."""
        end, depth, awaits_operand = self.index, 0, True
        while token := self.tokens[end]:
            if token == "(" and awaits_operand:
                depth += 1
            elif token == ")" and depth:
                depth -= 1
            elif not (token == "*" or _is_word(token)) or not (awaits_operand or token[0] in _OPERATORS):
                break
            awaits_operand = token[-1] in _OPERATORS or token == "("
            end += 1
        if depth and token == ",":
            raise InputError("a `,` cannot stand in a size", self.location, "a list stands in square brackets: [8, 16]")
        count = end - self.index
        return " ".join([self.advance() for _ in range(count)]) if count > 1 else None

    def pairs(self, brackets: str, between: str, key: Callable[[], str], value: Callable[[], Any]) -> Table:
        table = Table(self.location)

        def pair() -> None:
            name = key()
            self.expect(between)
            table.add(name, value(), self.location)

        self.enclosed(brackets, pair)
        return table
