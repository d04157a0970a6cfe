"""The comment by which ircli knows a file as its own, and as unedited. No reader looks at it."""

from __future__ import annotations

import re

SIGNATURE = "written by ircli"
# Of a program that `opt` made from a rank program that may hold someone's work.
DERIVED = "derived by ircli"
_SIGNED = r"(\w+ by ircli), digest ([0-9a-f]{16})"
_PROGRAM_START = r"(?m)^(?=---\nircli: |ircli \d)"


def digest(text: str) -> str:
    from hashlib import sha256

    return sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def sign_text(before: str, after: str, signature: str = SIGNATURE) -> str:
    """The two texts, with the signature and a digest of it all between them."""
    return f"{before}{signature}, digest {digest(before + signature + after)}{after}"


def mark_derived(program: str) -> str:
    found = re.search(_SIGNED, program)
    return sign_text(program[: found.start()], program[found.end() :], DERIVED) if found else program


def strip_digests(text: str) -> str:
    """`text` as release 0915b38 would have signed it."""
    return re.sub(f"{_SIGNED}(?:; that of .*)?", SIGNATURE, text)


def is_unedited(text: str, signatures: tuple[str, ...] = (SIGNATURE,)) -> bool:
    """Whether `text`, or each program in it, is as it was signed."""

    def matches_digest(part: str) -> bool:
        found = re.search(_SIGNED, part)
        if not found or found[1] not in signatures:
            return False
        return digest(part[: found.end(1)] + part[found.end() :]) == found[2]

    return matches_digest(text) or all(map(matches_digest, filter(None, re.split(_PROGRAM_START, text))))
