"""Index inputs whose negative values only the whole program counts from the end.

JAX and PyTorch put that into every look-up, whether or not any label is negative. Ranks that are written for indices
from 0 on differ there by design. Ranks that count from the end too are tested on negative indices as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircli.analysis.intervals import Analysed
from ircli.ir import Literal
from ircli.ops.elementwise import add, less, where


def wrapped_on_one_side(whole: Sequence[Analysed], ranks: Sequence[Analysed]) -> frozenset[str]:
    return frozenset() if _wrapped_inputs(ranks) else _wrapped_inputs(whole)


def _wrapped_inputs(ops: Sequence[Analysed]) -> frozenset[str]:
    """Those that alone feed the i of a `where(i < 0, i + n, i)` in which i can be negative."""
    made_by = {(at.path, value): at.op for at in ops for value in at.op.results}
    found: set[str] = set()
    for at in ops:
        if at.op.kind is where and at.operands[2].low < 0 and len(at.operands[2].inputs) == 1:
            test, moved = (made_by.get((at.path, value)) for value in at.op.operands[:2])
            if test and moved and test.kind is less and moved.kind is add:
                (index, zero), kept = test.operands, at.op.operands[2]
                if index is kept and kept in moved.operands and isinstance(zero, Literal) and zero.number == 0:
                    found |= at.operands[2].inputs
    return frozenset(found)
