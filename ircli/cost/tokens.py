"""How many tokens one run of a program takes in."""

from __future__ import annotations

from ircli.ir import Program
from ircli.ir.ports import global_type
from ircli.ir.rewriting.calls import inline_calls


def count_tokens(program: Program) -> int | None:
    """The size of the first input that is looked up in a table. A rank knows it only from the input's shard."""
    is_global = program.rank is None or program.world == 1
    sources = {entry.value: entry for entry in program.inputs if not entry.param and (is_global or entry.shard)}
    for op in inline_calls(program).walk():
        if op.kind.looks_up and op.operands[1] in sources:
            return global_type(sources[op.operands[1]]).size
        if len(op.operands) == 1 and op.operands[0] in sources:
            sources |= dict.fromkeys(op.results, sources[op.operands[0]])
    return None
