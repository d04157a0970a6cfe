"""Finding the ops of a module by its dotted path."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from ircli.formats.plan.patterns import NameTable, enclosing_modules
from ircli.ir import Op


class ModuleCalls:
    """The indices of each module's ops, once for each time that it is called."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._spans: dict[str, list[range]] = {}
        for path, run in groupby(range(len(ops)), lambda index: ops[index].origin.module):
            indices = list(run)
            for module in enclosing_modules(path):
                spans = self._spans.setdefault(module, [])
                start = spans.pop().start if spans and spans[-1].stop == indices[0] else indices[0]
                spans.append(range(start, indices[-1] + 1))
        self._names = NameTable(self._spans)

    def find(self, *patterns: str) -> list[tuple[str, range]]:
        """The calls of the outermost modules that match, in program order."""
        named = {module for pattern in patterns for module in self._names.find(pattern)}
        outermost = (module for module in named if named.isdisjoint(enclosing_modules(module)[:-1]))
        calls = ((module, span) for module in outermost for span in self._spans[module])
        return sorted(calls, key=lambda call: call[1].start)
