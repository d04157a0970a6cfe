"""What input may ask of the machine. docs/limits.md states each limit; a release may raise one, never lower it."""

from __future__ import annotations

import os
from contextlib import suppress

from ircli.support.errors import IllFormed, InputError

MAX_FILE_BYTES = 512 << 20  # of a program or a plan, also once it is unpacked
MAX_RANKS = 1 << 20
MAX_MICRO_BATCHES = 1 << 14
MAX_PROCESSES = 256  # that ircli starts on one machine, one per rank
MAX_MESH_RANKS = 4 << 20  # of all meshes of a program together
MAX_DIMENSIONS = 64  # of a tensor
MAX_ELEMENTS = 1 << 62  # of a tensor, whose empty dimensions count as 1
MAX_PARTS = 100_000  # results of one op, or steps that a reader unrolls for one
MAX_TABLE = 1 << 22  # indices or weights that a reader works out for one op, such as an interpolation
MAX_INLINED_OPS = 5_000_000  # that calls and modules stand for
MAX_EXPRESSION = 200  # characters of a size
WHOLE_NUMBERS = range(-(1 << 63), 1 << 63)  # those of i64, the widest dtype
MAX_NESTING = 40  # of regions, of modules, of calls in a line, and of brackets in a value
MAX_YAML_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000  # beside ten for each character of the text
MAX_ITERATIONS = 100_000  # of one loop that is run

_WHEN_UNKNOWN = 8 << 30


def available_memory() -> int:
    """The least of what the machine has, what its container has, and what `ulimit -v` allows."""
    limits = []
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        limits.append(int(file.read()))
    with suppress(ImportError):
        import resource

        if (allowed := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            limits.append(allowed)
    return min(limits, default=_WHEN_UNKNOWN)


def require_processes(count: int, hint: str) -> None:
    if count > MAX_PROCESSES:
        raise InputError(f"{count} processes on one machine are beyond the limit of {MAX_PROCESSES}", hint=hint)


def check_part_count(count: int) -> int:
    if count > MAX_PARTS:
        raise IllFormed(f"it has more parts than the limit of {MAX_PARTS}")
    return count


def check_table_length(length: int) -> int:
    if length > MAX_TABLE:
        raise IllFormed(f"it needs a table of more entries than the limit of {MAX_TABLE}")
    return length
