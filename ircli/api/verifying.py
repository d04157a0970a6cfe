"""Checks rank programs, and records and checks those of a script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ircli.api.completing import resolve_ranks
from ircli.api.partitioning import Checking, Passes, build_pipeline, meaning, partition
from ircli.ir import Program
from ircli.ir.rank_classes import SMALL_WORLD
from ircli.pipeline import Pass
from ircli.support.errors import InputError, NoMeaning

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from ircli.capture import Capture
    from ircli.capture.observations import Watch
    from ircli.verify import Verdict


def verify_program(
    program: Program,
    *,
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    assume: Sequence[str] = (),
    passes: Passes = "default",
    **checking: Unpack[Checking],
) -> Verdict:
    """Partitions a whole program, and checks the result. A large world costs no more than its classes of ranks.

    If the verdict is not `ok`, its findings name the first pass after which the program is wrong.
    """

    def make_ranks(steps: Sequence[Pass], **checking: Unpack[Checking]) -> list[Program]:
        return partition(program, distinct=program.count_ranks() > SMALL_WORLD, passes=steps, **checking)

    from ircli.verify.replication import NOT_REPLICATED

    steps = build_pipeline(passes).passes
    check = partial(verify_ranks, program=program, checks=checks, inputs=inputs, assume=assume)
    verdict = check(ranks := make_ranks(steps, **checking))
    if verdict.ok or not verdict.has_meaning or any(each.code == NOT_REPLICATED for each in verdict.findings):
        return verdict  # the program's own fault, if any
    from ircli.api.blame import blame_pass
    from ircli.cost.traffic import is_local

    # No pass is at fault if the pipeline stops short of rank programs.
    return blame_pass(verdict, program, steps, make_ranks, check) if all(map(is_local, ranks)) else verdict


def verify_ranks(
    ranks: Sequence[Program],
    program: Program | None = None,
    *,
    checks: Sequence[str] | None = None,
    inputs: Mapping[str, NDArray[Any]] | None = None,
    assume: Sequence[str] = (),
) -> Verdict:
    """Checks that rank programs cannot hang and, given the whole `program`, that they compute what it does."""
    from ircli.verify import verify
    from ircli.verify.comm.races import find_early_writes

    if inputs and program is None:
        message = "inputs can take no effect, since there is no whole program to compare with"
        raise InputError(message, hint="give the whole program too, or leave the inputs out")
    if assume and (program is None or "proof" not in (checks or ["proof"])):
        raise InputError("a condition can take no effect, since nothing is proved", hint="give the whole program too")
    try:
        its_meaning = program and meaning(program)
    except NoMeaning:
        alone = verify_ranks(ranks)
        if alone.exit_code != 1:
            raise
        return alone
    resolved = resolve_ranks(ranks, program, its_meaning)
    return verify(its_meaning, resolved, checks, inputs, races=find_early_writes(ranks), source=program, assume=assume)


def capture_script(
    script: str | Path,
    arguments: Sequence[str] = (),
    *,
    world: int,
    module: bool = False,
    steps: int | None = None,
    fake: bool = False,
    ranks: Iterable[int] | None = None,
    framework: str | None = None,
    timeout: float = 600.0,
    quiet: bool = False,
) -> Capture:
    """Runs a training script once per rank, and records what each does. The keywords are `ircli capture`'s options.

    With `module`, `script` is a module's name.
    A script that hangs raises nothing: the result says where its ranks are `stuck`.
    """
    from ircli.capture import record

    options: dict[str, Any] = {"ranks": ranks, "fake": fake, "framework": framework, "timeout": timeout}
    return record(str(script), arguments, world, module=module, steps=steps, quiet=quiet, **options)


def check_script(
    script: str | Path,
    arguments: Sequence[str] = (),
    *,
    world: int,
    reference: Sequence[str] | None = None,
    module: bool = False,
    steps: int | None = None,
    output: str | Path | None = None,
    timeout: float = 600.0,
    quiet: bool = False,
) -> Verdict:
    """Holds a training script on `world` ranks against itself on one. The keywords are `ircli check`'s options."""
    from ircli import check
    from ircli.capture import record

    def run(ranks: int, steps: int | None, watch: Watch, is_shown: bool) -> Capture:
        given = reference if ranks == 1 and reference is not None else arguments
        options: dict[str, Any] = {"ranks": None, "fake": False, "framework": None, "timeout": timeout, "watch": watch}
        return record(str(script), given, ranks, module=module, steps=steps, quiet=quiet or not is_shown, **options)

    checked = check.check_script(run, partial(verify_ranks, checks=["structure", "comm"]), world, steps, bool(output))
    if output:
        checked.save(output)
    return checked.verdict
