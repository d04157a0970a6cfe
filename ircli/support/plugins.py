"""Installed plug-ins: modules, named by entry points, whose ops, passes, kernels and backends register themselves."""

from __future__ import annotations

import sys
from types import FrameType

from ircli.support.errors import Location
from ircli.support.warning_policy import warn

ENTRY_POINTS = "ircli.plugins"
LOADED = "ircli_plugin:"  # before its path, the module name of a file that was loaded

_scanned = False
_packages: set[str] = set()


def is_plugin(module: str) -> bool:
    return module.startswith(LOADED) or module.partition(".")[0] in _packages


def is_built_in(code: object) -> bool:
    """Whether a function or a class is ircli's own."""
    return str(getattr(code, "__module__", "")).startswith("ircli.")


def calling_plugin() -> Location | None:
    """The line outside ircli that led to this call, or None if one of ircli's own modules is being run."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("ircli."):
        if frame.f_code.co_name == "<module>":
            return None
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def load_installed() -> None:
    """Imports every installed plug-in, once. The scan is slow, so it is kept for unknown names and for listings."""
    global _scanned
    if _scanned:
        return
    _scanned = True  # first, since a plug-in may look names up as it loads
    from importlib.metadata import entry_points

    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        _packages.add(entry.module.partition(".")[0])
        try:
            entry.load()
        except Exception as error:  # one broken plug-in must not hide the others
            warn(
                "broken-plugin",
                f"cannot load the plug-in {entry.name} ({entry.value}): {type(error).__name__}: {error}",
            )
