"""Parses the types and layouts of the text form: what `repr` of a type or a layout prints."""

from __future__ import annotations

from typing import Any

from ircli.formats.native.draft import (
    LayoutDraft,
    Size,
    StackDraft,
    TensorDraft,
    TypeDraft,
    VectorDraft,
    as_known_size,
    as_size,
)
from ircli.formats.native.text.scanner import Scanner
from ircli.ir.layout import OPEN
from ircli.ir.plan import ShardedDims
from ircli.support.errors import InputError, Location

_PLACES = ("partial", "on", "at")


def parse_type(text: str, location: Location) -> TypeDraft:
    line = Scanner(text, location, "a type reads like f32[8@dp, 16] partial(tp=sum) at(pp=0)")
    draft = type_(line)
    line.end()
    return draft


def type_(line: Scanner) -> TypeDraft:
    if line.take("vec"):
        return VectorDraft(tuple(line.enclosed("<>", lambda: _tensor(line))))
    if line.take("stack"):
        line.expect("<")
        element = _tensor(line)
        line.expect(">")
        return StackDraft(element)
    return _tensor(line)


def _tensor(line: Scanner) -> TensorDraft:
    if line.token in ("[", "open", *_PLACES):
        return TensorDraft(layout=layout(line))
    if not line.at_word or line.following != "[":
        raise line.expected("a type", "a type reads like f32[8@dp, 16], and a scalar's like f32[]")
    dtype = line.advance()
    dims = line.enclosed("[]", lambda: (_size(line), _axes(line) if line.take("@") else None))
    shape, shard = tuple(size for size, _ in dims), tuple(axes for _, axes in dims)
    if line.take("open"):
        if any(shard):
            raise InputError("a type that is `open` names no axes", line.location, "mark an open dimension as 8@?")
        return TensorDraft(shape, dtype, _placement(line, None))
    if line.take("whole") or any(shard):
        return TensorDraft(shape, dtype, _placement(line, shard))
    return TensorDraft(shape, dtype, _placement(line, None) if line.token in _PLACES else None)


def layout(line: Scanner) -> LayoutDraft:
    """A layout without a shape: `[dp*tp, -] at(pp=0)`, or `open at(pp=0)`."""
    if line.take("open") or line.token in _PLACES:
        return _placement(line, None)
    if line.token != "[":
        raise line.expected("a layout", "a layout reads like [dp, -] at(pp=0)")
    unsharded = ("-", "null", "None")
    return _placement(line, tuple(line.enclosed("[]", lambda: None if any(map(line.take, unsharded)) else _axes(line))))


def _placement(line: Scanner, shard: ShardedDims | None) -> LayoutDraft:
    found: dict[str, Any] = {}
    while keyword := line.clause(_PLACES, found):
        if keyword == "on":
            found[keyword] = line.argument(lambda: line.word("a mesh's name"))
        else:
            entry = (lambda: _index(line)) if keyword == "at" else lambda: line.word("a reduction")
            found[keyword] = tuple(line.pairs("()", "=", lambda: _axis(line), entry).items())
    return LayoutDraft(shard, found.get("partial", ()), found.get("at", ()), found.get("on", ""))


def _index(line: Scanner) -> int | str:
    return as_known_size(line.value(), "an index", line.location)


def _size(line: Scanner) -> Size:
    if line.take("?"):
        return None
    if line.token in ("@", ",", "]", ""):
        raise line.expected("a size")
    return as_size(line.value(), line.location)


def _axes(line: Scanner) -> tuple[str, ...] | str:
    if line.take(OPEN):
        return OPEN
    axes = [_axis(line)]
    while line.take("*"):
        axes.append(_axis(line))
    return tuple(axes)


def _axis(line: Scanner) -> str:
    """`tp`, or the part `tp:(1)2`."""
    name = line.word("a mesh axis")
    if not line.take(":"):
        return name
    before = line.argument(lambda: line.count("the size of the more major parts"))
    size = line.count("the size of the part")
    return f"{name}:({before}){size}"
