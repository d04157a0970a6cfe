"""Warnings: their codes, and which of them the user accepts or makes fatal."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase

from ircli.support.errors import CheckFailed, InputError, IrcliWarning, Location, Undecided, suggest

ALL = "all"
LINTS = ("parameter-gathered", "logits-gathered", "repeated-work", "fallback")  # these name a module
# Each code, with the only command that gives it, if there is one. Scripts name them, so none may change.
CODES: dict[str, str | None] = {
    **dict.fromkeys(LINTS, "report"),
    "missing-kernel": "run",
    "foreign-report": "partition",
    **dict.fromkeys(("unreached-parameter", "unread-parameter", "listed-mesh", "newer-schema", "broken-plugin")),
}


class WarningPolicy:
    """`given` has each warning that was not accepted, once, by its text."""

    def __init__(self) -> None:
        self.accepted: list[tuple[str, str]] = []  # a code, and a pattern for modules
        self.fatal: set[str] = set()
        self.given: dict[str, IrcliWarning] = {}

    def accept(self, entry: str, command: str | None = None) -> None:
        """`entry` is `CODE` or `CODE:PATTERN`."""
        code, colon, pattern = entry.partition(":")
        is_in_report = command == "partition" and code in LINTS  # which lists them, but does not give them
        _require_code(code, CODES, None if is_in_report else command)
        if colon and code not in LINTS:
            raise InputError(f"the warning {code} names no module, so it takes no pattern", hint=f"accept {code}")
        if colon and not pattern:
            raise InputError(f"{entry!r} lacks its pattern", hint=f"write it as {code}:layers.*.attn")
        self.accepted.append((code, pattern or "*"))
        self._refuse_both(code)

    def make_fatal(self, code: str, command: str | None = None) -> None:
        _require_code(code, [*CODES, ALL], command)
        self.fatal.add(code)
        self._refuse_both(code)

    def _refuse_both(self, code: str) -> None:
        if code in self.fatal and (code, "*") in self.accepted:
            raise InputError(f"the warning {code} is both accepted and fatal", hint="keep one")

    def accepts(self, code: str, module: str) -> bool:
        return any(code == each and fnmatchcase(module, pattern) for each, pattern in self.accepted)

    def is_fatal(self, code: str) -> bool:
        return code in self.fatal or ALL in self.fatal

    def list_fatal(self) -> list[IrcliWarning]:
        return [warning for warning in self.given.values() if self.is_fatal(warning.code)]

    def describe_fatal(self) -> list[str]:
        return [f"fatal warning: {warning}" for warning in self.list_fatal()]


def _require_code(code: str, known: Iterable[str], command: str | None) -> None:
    if code not in known:
        raise InputError(f"no warning has the code {code!r}", hint=suggest(code, known))
    if command and CODES.get(code) not in (None, command):
        message = f"the code {code} can take no effect, since only `ircli {CODES[code]}` gives that warning"
        raise InputError(message, hint="leave it out")


_POLICY: ContextVar[WarningPolicy | None] = ContextVar("warning_policy", default=None)


def current_policy() -> WarningPolicy:
    return _POLICY.get() or WarningPolicy()


@contextmanager
def handle_warnings(accept: str | Iterable[str] = (), fatal: str | Iterable[str] = ()) -> Iterator[None]:
    """Silences the warnings whose codes are in `accept`. Those in `fatal` raise `CheckFailed` as the block ends."""
    policy = WarningPolicy()
    for entry in [accept] if isinstance(accept, str) else accept:
        policy.accept(entry)
    for code in [fatal] if isinstance(fatal, str) else fatal:
        policy.make_fatal(code)
    token = _POLICY.set(policy)
    try:
        yield
    except (CheckFailed, Undecided) as error:
        if found := policy.describe_fatal():
            raise CheckFailed("\n".join([str(error), *found])) from error
        raise
    finally:
        _POLICY.reset(token)
    if found := policy.describe_fatal():
        raise CheckFailed("\n".join(found))


@contextmanager
def hold_warnings() -> Iterator[Collection[str]]:
    """Gives no warning, and yields their texts."""
    policy = WarningPolicy()
    policy.make_fatal(ALL)
    token = _POLICY.set(policy)
    try:
        yield policy.given
    finally:
        _POLICY.reset(token)


def warn(code: str, message: str, location: Location | None = None, module: str = "") -> None:
    """A fatal warning does not pass through Python's filters, so nothing that silences warnings can lose it."""
    assert code in CODES, code
    policy = current_policy()
    if not policy.accepts(code, module):
        warning = IrcliWarning(code, message, location, module)
        policy.given[str(warning)] = warning
        if not policy.is_fatal(code):
            warnings.warn(warning, stacklevel=2)
