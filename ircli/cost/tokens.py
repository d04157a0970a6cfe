"""How many tokens one run of a program takes in."""

from __future__ import annotations

from math import prod

from ircli.ir import Program
from ircli.ir.ports import global_type
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops.collectives import all_gather, all_reduce, barrier, broadcast, reduce_scatter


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


def count_captured_tokens(step: Program) -> int | None:
    """The ids that a rank looks up in its model's first table, times the ranks that have other ids.

    Ranks that reduce activations share their ids, and those that reduce anything else of size do not. Where these two
    kinds of group do not make up the world, as with a pipeline or with experts, the number is not known.
    """
    lookups = [op for op in step.ops if op.kind.name == "embedding" and op.origin.phase == "forward"]
    lookups = [op for op in lookups if op.origin.module == lookups[0].origin.module]
    if not lookups:
        return None
    hidden = {op.results[0].tensor.size for op in lookups}
    reducing, sharing = set(), set()
    for op in step.ops:
        if op.kind in (all_reduce, reduce_scatter):
            x = op.operands[0].tensor
            if op.origin.module and x.ndim > 1 and x.size in hidden:
                sharing.add(op.attrs["group"])
            elif x.size >= lookups[0].results[0].shape[-1]:
                reducing.add(op.attrs["group"])
        elif op.kind.communicates and op.results and op.kind not in (all_gather, barrier, broadcast):
            return None
    if prod(map(len, reducing | sharing)) != step.world:
        return None
    return sum(op.operands[1].tensor.size for op in lookups) * prod(map(len, reducing - sharing))
