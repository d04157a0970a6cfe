"""The version of the file format, which programs, plans, pipelines and cluster files share."""

from __future__ import annotations

from ircli.support.documents.located import mismatch
from ircli.support.documents.scalars import parse_count
from ircli.support.errors import InputError, Location

VERSION = 1


def check_version(version: object, location: Location | None) -> None:
    version = parse_count(version)
    if type(version) is not int or version < 1:
        raise mismatch("the format version", "an integer", version, location, f"this ircli writes {VERSION}")
    if version > VERSION:
        message = f"this file has format version {version}, which is newer than this ircli reads ({VERSION})"
        raise InputError(message, location, "upgrade ircli")
