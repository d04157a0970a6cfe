"""Brings rank programs, whoever made them, into the form that is run and checked."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from ircli.api.partitioning import build_pipeline, meaning, optimize
from ircli.ir import Program
from ircli.ir.calls import inlined
from ircli.ir.classes import expanded, rewritten
from ircli.ops.storage import files_as_ports
from ircli.pipeline import RankPass, read_pipeline

if TYPE_CHECKING:
    pass


def complete_ranks(ranks: Sequence[Program], program: Program | None = None) -> list[Program]:
    """Rank programs, whoever made them, with calls inlined, writes resolved, and files as inputs and outputs.

    An input or output that names no piece takes the one that the whole `program` gives it. Raises CheckFailed if a
    write races with communication.
    """
    from ircli.runtime.races import early_writes

    for fault in early_writes(ranks):
        raise fault
    return resolve_ranks([*map(inlined, expanded(ranks))], program, program and meaning(program))


def resolve_ranks(ranks: Sequence[Program], program: Program | None, its_meaning: Program | None) -> list[Program]:
    resolve = build_pipeline(["functionalize"])
    completed = rewritten(ranks, lambda each: resolve.run(files_as_ports(each)))
    if program is None or its_meaning is None:
        return completed
    from ircli.verify.foreign import leaves_open, with_pieces

    completed = with_pieces(completed, its_meaning)
    if leaves_open(completed, its_meaning):  # the passes' choice is then only a claim, which the checks examine
        shared = takewhile(lambda step: not isinstance(step, RankPass), read_pipeline("default")[1])
        completed = with_pieces(completed, optimize(program, list(shared)))
    return completed
