"""Turns `loc(...)` annotations into origins: the user's source line, the name stack, and the phase."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from ircli.formats.source_paths import portable_path
from ircli.formats.stablehlo.scanner import STRING, unquote
from ircli.ir import Origin
from ircli.support.errors import Location

_PART = re.compile(rf"(#\w+)|({STRING})(?:\s*+:\s*+(\d{{1,9}}))?")
_FUNCTIONS = re.compile(r"\b(?:p?jit|xla_call)\([^()]*\)")
# Older versions of JAX end a name with the primitive's parameters. Those, like a file without a line, can be paths.
_NO_NAME = re.compile(r"\[\w+=.*\]$|^(?:[/~\\]|[A-Za-z]:[/\\]).*")
_LIBRARIES = ("torch/", "torch_xla/")  # JAX leaves its own frames out
_TRANSFORMS = re.compile(r"\w+\(|\)")
# What JAX itself puts on the name stack, an einsum's equation included.
_NO_MODULE = re.compile(
    r"|while|body|cond|body_pred|branch_\d+_fun|closed_call|checkpoint|remat\d?|rematted_computation"
    r"|custom_[jv]\w+_call|.*->.*"
)


class _Loc(NamedTuple):
    stack: str = ""
    source: Location | None = None


class Origins:
    def __init__(self, aliases: Mapping[str, str], file: str) -> None:
        self.aliases, self.file = aliases, file
        self._locs: dict[str, _Loc] = {}

    def of(self, loc: str, line: int, caller: Origin | None) -> Origin:
        """The origin of an op at `line`. Name stacks within a function continue that of its `caller`."""
        written = Location(self.file, line)
        if not loc and caller is None:
            return Origin(written)
        stack, source = self._resolve(loc)
        outer = caller or Origin()
        if source is None and outer.written_at:
            source = outer.location
        scopes = _TRANSFORMS.sub("", _FUNCTIONS.sub("", stack)).split("/")[:-1]  # the last is the primitive
        module = ".".join(scope for scope in (outer.module, *scopes) if not _NO_MODULE.fullmatch(scope))
        phase = outer.phase
        if "rematted_computation" in scopes:
            phase = "recompute"
        elif "transpose(" in stack:
            phase = "backward"
        return Origin(source or written, module, phase, written_at=source and written)

    def _resolve(self, loc: str) -> _Loc:
        """The outermost name and the first source line, which in a call stack is the user's innermost frame's."""
        if loc not in self._locs:
            self._locs[loc] = _Loc()  # ends a cycle of aliases
            stack, source = "", None
            for alias, text, line in _PART.findall(loc):
                if alias:
                    found = self._resolve(self.aliases.get(alias, ""))
                elif line:
                    found = _Loc("", Location(portable_path(unquote(text)), int(line)))
                else:
                    found = _Loc(_NO_NAME.sub("", unquote(text)))
                # "add:"(...) only says which kind of op the inner location belongs to.
                stack = stack or ("" if found.stack.endswith(":") else found.stack)
                if found.source and not found.source.file.startswith(_LIBRARIES):
                    source = found.source
                    break
                source = source or found.source
            self._locs[loc] = _Loc(stack, source)
        return self._locs[loc]
