"""From the bytes that editors, shells and web pages make to plain text. Every line keeps its number."""

from __future__ import annotations

import json
import re

from ircli.support.errors import InputError, Location

_STRAY = "\udc80-\udcff"  # a byte b that is not UTF-8 stands in the text as the surrogate 0xdc00 + b
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_HINT = "check that this is the right file, and save it as UTF-8"


def decode(data: bytes, file: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text whose lines end in a line feed."""
    return refuse_stray_bytes(decode_loosely(data, file), file)


def decode_loosely(data: bytes, file: str, errors: str = "surrogateescape") -> str:
    """As `decode`, but bytes that are not UTF-8 stay, since the part of the text that holds them may be of no use."""
    try:
        return normalize_lines(data.decode(json.detect_encoding(data), errors))
    except UnicodeDecodeError as error:
        location = Location(file, data.count(b"\n", 0, error.start) + 1)
        raise InputError("this is a binary file, or text that is damaged or cut short", location, _HINT) from None


def normalize_lines(text: str) -> str:
    """`text` without byte order marks, and with line feeds for its line ends. Joined files have several marks."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


def refuse_stray_bytes(text: str, file: str) -> str:
    """A comment in a legacy code page is emptied. Anywhere else, which letter a byte means would be a guess."""
    if text.isascii() and "\0" not in text:
        return text
    text = re.sub(rf"""(?m)^((?:[^"'#\n]*[^\S\n])?#).*[{_STRAY}].*""", r"\1", text)
    if stray := re.search(f"[\0{_STRAY}]", text):
        location = Location(file, text.count("\n", 0, stray.start()) + 1)
        raise InputError(f"this is not UTF-8 text: it has the byte {ord(stray[0]) & 0xFF:#04x}", location, _HINT)
    return text


def strip_paste_marks(text: str) -> str:
    """`text` without what copying from a page adds: a Markdown fence around it, and no-break spaces."""
    if "`" in text and (fenced := re.fullmatch(r"(?s)(\s*+)```\w*+ *+(\n.*\n)```\s*+", text)):
        text = fenced[1] + fenced[2]
    if "\xa0" in text:
        text = re.sub(f"({_QUOTED})|\xa0", lambda found: found[1] or " ", text)
    return text
