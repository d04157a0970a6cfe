"""Finding the ops of a module by its dotted path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby

from ircli.formats.plan.patterns import enclosing_modules
from ircli.ir import Op


def find_calls(ops: Sequence[Op], wanted: Callable[[str], object]) -> list[tuple[str, range]]:
    """Each outermost wanted module with the indices of its ops, once for each time that it is called."""
    outermost = cache(lambda module: next(filter(wanted, enclosing_modules(module)), None))
    calls = []
    for module, run in groupby(range(len(ops)), lambda index: outermost(ops[index].origin.module)):
        if module is not None:
            indices = list(run)
            calls.append((module, range(indices[0], indices[-1] + 1)))
    return calls
