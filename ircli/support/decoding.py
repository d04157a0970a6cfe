"""From the bytes that editors, shells and web pages make to plain text. Every line keeps its number."""

from __future__ import annotations

import codecs
import re

from ircli.support.errors import InputError, Location

# The longer marks come first, since UTF-32's begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NO_TEXT = "[\0\udc80-\udcff]"  # a stray byte b stands in the text as the surrogate 0xdc00 + b
_QUOTED = r""""(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_HINT = "check that this is the right file, and save it as UTF-8"


def decode(data: bytes, file: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text whose lines end in a line feed."""
    return without_stray_bytes(decode_loosely(data, file), file)


def decode_loosely(data: bytes, file: str) -> str:
    """As `decode`, but bytes that are no UTF-8 stay, for the part of the text that holds them may be of no use."""
    encoding = _encoding(data)
    try:
        return plain_lines(data.decode(encoding, "surrogateescape" if encoding == "utf-8" else "strict"))
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding).count("\n") + 1
        raise InputError(f"this {encoding.upper()} text is damaged or cut short", Location(file, line), _HINT) from None


def _encoding(data: bytes) -> str:
    marked = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), None)
    if marked or b"\0" not in data[:2]:
        return marked or "utf-8"
    if re.match(rb"(?:[\t\n\r -~]\0){4}", data):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(?:\0[\t\n\r -~]){4}", data) else "utf-8"


def plain_lines(text: str) -> str:
    """`text` without byte order marks, and with line feeds for its line ends. Joined files have several marks."""
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").replace("\n\ufeff", "\n")


def without_stray_bytes(text: str, file: str) -> str:
    """A legacy code page does no harm in a comment. Anywhere else, which letter a byte means would be a guess."""
    if text.isascii() and "\0" not in text:
        return text
    if "\0" in text:
        location = Location(file, text.count("\n", 0, text.index("\0")) + 1)
        raise InputError("this is a binary file, not text: it has the byte 0x00", location, _HINT)
    if not re.search(_NO_TEXT, text):
        return text
    lines = text.split("\n")
    for index, line in enumerate(lines):
        if stray := re.search(_NO_TEXT, line):
            comment = re.match(r"""(?:[^"'#]*\s)?#""", line[: stray.start()])
            if not comment:
                message = f"this is not UTF-8 text: it has the byte {ord(stray[0]) - 0xDC00:#04x}"
                raise InputError(message, Location(file, index + 1), _HINT)
            lines[index] = comment[0]
    return "\n".join(lines)


def strip_paste_marks(text: str) -> str:
    """`text` without what copying from a page adds: a Markdown fence around it, and no-break spaces."""
    if "```" in text and (fenced := re.fullmatch(r"(?s)(\s*+)```\w*+ *+(\n.*\n)```\s*+", text)):
        text = fenced[1] + fenced[2]
    if "\xa0" in text:
        text = re.sub(f"({_QUOTED})|\xa0", lambda found: found[1] or " ", text)
    return text
