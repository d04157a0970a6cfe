"""Runs passes, and makes rank programs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TypedDict, Unpack

from ircli.ir import Program
from ircli.pipeline import Observer, Pass, Pipeline, RankPass, Stage, parse_passes, read_pipeline
from ircli.support.errors import InputError, Location
from ircli.support.progress import report_progress

Passes = str | Path | Sequence[str | Pass]
"""A pipeline's name or file, or passes one by one, written as for `-p`."""


class Checking(TypedDict, total=False):
    """`verify_each` checks the IR after every pass, and `observer` is called with the `Stage` that each one leaves."""

    verify_each: bool
    observer: Observer | None


def build_pipeline(
    passes: Passes, verify_each: bool = False, observer: Observer | None = None, every_stage: bool = False
) -> Pipeline:
    if isinstance(passes, str | Path):
        steps = read_pipeline(passes)[1]
    else:
        steps = [step for entry in passes for step in (parse_passes(entry) if isinstance(entry, str) else [entry])]
    if not steps and (verify_each or observer):
        raise InputError("`verify_each` and `observer` can take no effect, since no pass runs", hint="leave them out")
    return Pipeline(steps, verify_each, observer, every_stage=every_stage)


def optimize(program: Program, passes: Passes, *, rank: int | None = None, **checking: Unpack[Checking]) -> Program:
    """The program after the passes. `rank` is for those that need one."""
    pipeline = build_pipeline(passes, **checking)
    if rank is not None and not any(isinstance(step, RankPass) for step in pipeline.passes):
        hint = "leave it out; `ircli partition --rank` writes the program of a rank"
        message = "--rank can take no effect, since no pass that needs a rank runs"
        raise InputError(message, Location(program.source) if program.source else None, hint)
    return pipeline.run(program, rank)


def meaning(program: Program) -> Program:
    """The one-device program that a program and its plan stand for."""
    shards: dict[str, object] = {}
    for entry in program.inputs if program.rank is None else ():
        if shards.setdefault(entry.name, entry.shard) != entry.shard:
            message = f"{entry.name} is split into parts already, so this program can only be partitioned"
            raise InputError(message, entry.location, "give the program and the plan that it was made from")
    # The verifier holds all else against this, so no layer of it is a copy.
    return Pipeline(read_pipeline("meaning")[1], shortens=False).run(program)


def partition(
    program: Program,
    ranks: Iterable[int] | None = None,
    *,
    distinct: bool = False,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> list[Program]:
    """The programs of the given ranks, by default of all.

    With `distinct`, those of the first rank of each class; each says which ranks it `stands_for`.
    """
    runs = run_for_ranks(program, build_pipeline(passes, **checking), ranks, distinct)
    return [stages[-1].program for stages in runs]


def partition_stages(
    program: Program,
    ranks: Iterable[int] | None = None,
    *,
    distinct: bool = False,
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> Iterator[list[Stage]]:
    """As `partition`, but for each rank in turn the program as every pass left it."""
    return run_for_ranks(program, build_pipeline(passes, every_stage=True, **checking), ranks, distinct)


def run_for_ranks(
    program: Program, pipeline: Pipeline, ranks: Iterable[int] | None, distinct: bool
) -> Iterator[list[Stage]]:
    if distinct and ranks is not None:
        raise InputError("`distinct` chooses the ranks itself", hint="leave out `ranks`")
    return (
        iter(_stages_of_classes(program, pipeline))
        if distinct
        else pipeline.run_for_ranks(_require_whole_program(program), ranks)
    )


def list_programs(program: Program | Sequence[Program]) -> list[Program]:
    programs = [program] if isinstance(program, Program) else list(program)
    if not programs:
        raise InputError("the list of rank programs is empty")
    return programs


def is_whole_program(programs: Sequence[Program]) -> bool:
    return len(programs) == 1 and programs[0].rank is None


def _stages_of_classes(program: Program, pipeline: Pipeline) -> list[list[Stage]]:
    from ircli.sharding.rank_classes import classes_of

    shared = pipeline.run_shared(_require_whole_program(program))
    stages = cache(lambda rank: pipeline.run_rest(shared, rank))
    with report_progress("classes"):
        classes = classes_of(shared[-1].program, lambda rank: stages(rank)[-1].program, pipeline.treats_ranks_alike)
    return [[*stages(rank)[:-1], stages(rank)[-1]._replace(program=each)] for rank, each in classes.items()]


def _require_whole_program(program: Program) -> Program:
    if program.rank is not None:
        hint = "give the whole program that it was made from"
        raise InputError(f"this is already the program of rank {program.rank}", Location(program.source), hint)
    return program
