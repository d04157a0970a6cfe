"""Names an exported model's source files as they are on every machine."""

from __future__ import annotations

import re
from functools import cache

_INSTALLED = re.compile(r"^.*(?:site|dist)-packages/")
# A root, a home, a drive or a URL, or a way out of the folder that the exporter ran in.
_OF_ONE_MACHINE = re.compile(r"^(?:[/~]|[A-Za-z]:|\w+://)|(?:^|/)\.\./")


@cache
def portable_path(path: str) -> str:
    """An installed package's file is named from the package on, and any other absolute one without its folders.

    A relative path stays. The result depends on `path` alone, so the same export gives the same bytes everywhere.
    """
    path = _INSTALLED.sub("", path.replace("\\", "/"))
    if not _OF_ONE_MACHINE.search(path):
        return path
    parts = [part for part in re.split(r"[/:]", path) if part]
    return "/".join(parts[-2 if path.endswith("/__init__.py") else -1 :])
