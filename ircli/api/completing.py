"""Brings rank programs, whoever made them, into the form that is run and checked."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.api.partitioning import build_pipeline, meaning, optimize
from ircli.ir import Program
from ircli.ir.rank_classes import expand_classes, rewrite_classes
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops.storage import turn_files_into_ports


def complete_ranks(ranks: Sequence[Program], program: Program | None = None) -> list[Program]:
    """Rank programs, whoever made them, with calls inlined, writes resolved, and files as inputs and outputs.

    An input or output that names no shard takes the one that the whole `program` gives it. Raises CheckFailed if a
    write races with communication.
    """
    from ircli.verify.comm.races import find_early_writes

    for fault in find_early_writes(ranks):
        raise fault
    return resolve_ranks([*map(inline_calls, expand_classes(ranks))], program, program and meaning(program))


def resolve_ranks(ranks: Sequence[Program], program: Program | None, its_meaning: Program | None) -> list[Program]:
    resolve = build_pipeline(["functionalize"])
    completed = rewrite_classes(ranks, lambda each: resolve.run(turn_files_into_ports(each)))
    if program is None or its_meaning is None:
        return completed
    from ircli.verify.infer_shards import infer_shards, leaves_open

    completed = infer_shards(completed, its_meaning)
    if leaves_open(completed, its_meaning):  # the passes' choice is then only a claim, which the checks examine
        completed = infer_shards(completed, optimize(program, build_pipeline("default").shared_passes))
    return completed
