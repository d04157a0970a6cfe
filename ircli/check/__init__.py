"""Checks a training script on several ranks against the same script on one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ircli.capture import Capture
from ircli.capture.observations import Feed, Observation, Watch
from ircli.check.adapting import adapt
from ircli.check.functions import Functions, build_functions
from ircli.check.judging import Judge
from ircli.check.model import list_holders
from ircli.check.proving import prove
from ircli.check.replicas import find_drift
from ircli.check.runs import Arrays, Rank, Runs
from ircli.formats import parse_program, write
from ircli.formats.rank_folders import write_ranks
from ircli.formats.tensors import save_tensors
from ircli.ir import Program
from ircli.support.errors import CheckFailed, InputError
from ircli.support.files import write_together
from ircli.support.limits import available_memory
from ircli.verify.verdict import Finding, Outcome, Verdict

COMPARED_STEPS, PROVED_STEPS = 16, 2  # unless the user says how many
WHOLE_FILE, INPUTS_FILE = "program.ir", "inputs.npz"
_BYTES_PER_PARAMETER = 100  # in each process: it, its gradient and Adam's moments, their shadows, and copies to compare

Record = Callable[
    [int, int | None, Watch, bool], Capture
]  # by the world, the steps, what to observe, and if it is the first


class ScriptCheck(NamedTuple):
    """A verdict, with what the ranks did. If both runs could be compared, they are also `functions`."""

    verdict: Verdict
    files: Mapping[str, str]
    functions: Functions | None = None

    def save(self, folder: str | Path) -> None:
        files = self.files
        if self.functions:
            files = {f"rank{each.rank}.ir": write(each) for each in self.functions.ranks}
            files[WHOLE_FILE] = write(self.functions.whole)
        with write_together(apart=True):
            write_ranks(folder, files)
            if self.functions:
                save_tensors(Path(folder, INPUTS_FILE), self.functions.inputs)


def _read_ranks(capture: Capture) -> list[Rank]:
    programs = [parse_program(text, name) for name, text in capture.files.items()]
    return [Rank(each, capture.observations.get(each.rank or 0, Observation())) for each in programs]


def check_script(
    record: Record, check_ranks: Callable[[Sequence[Program]], Verdict], world: int, steps: int | None, keeps: bool
) -> ScriptCheck:
    """With `keeps`, the functions are made even if no proof needs them."""
    if world < 2:
        raise InputError("there is nothing to compare one rank with", hint="give --world 2 or more")
    with TemporaryDirectory(prefix="ircli_") as folder:
        watch = Watch(folder, steps or COMPARED_STEPS, available_memory() // (_BYTES_PER_PARAMETER * (world + 1)))
        capture = record(world, steps, watch, True)
        ranks = _read_ranks(capture)
        verdict = check_ranks([rank.program for rank in ranks])._replace(
            has_meaning=True, named=None, is_of_script=True
        )
        outcomes = dict(verdict.outcomes)
        if capture.stuck and verdict.exit_code != 1:
            where = "".join(f"\n  rank {rank} {how}" for rank, how in capture.stuck.items())
            outcomes["comm"] = Outcome(
                "failed", (Finding("deadlock", f"the script hangs:{where}", tuple(capture.stuck)),)
            )
        if any(outcome.status == "failed" for outcome in outcomes.values()):
            skipped = Outcome("skipped", notes=("an earlier check failed",))
            return ScriptCheck(
                verdict._replace(outcomes=outcomes | {"proof": skipped, "numeric": skipped}), capture.files
            )

        numeric, judge = _compare(record, watch, ranks)
        if numeric.status == "passed" and not capture.is_distributed:
            numeric = Outcome(
                "undecided", (Finding("not-comparable", "the run was not distributed: no rank communicates"),)
            )
        functions = None
        if judge and (numeric.status == "passed" or (keeps and numeric.status == "failed")):
            functions = build_functions(judge, judge.steps if steps else min(judge.steps, PROVED_STEPS))
        proof = Outcome("skipped", notes=("the numbers must agree first",))
        if functions and numeric.status == "passed":
            proof = prove(functions)
        return ScriptCheck(
            verdict._replace(outcomes=outcomes | {"proof": proof, "numeric": numeric}), capture.files, functions
        )


def _compare(record: Record, watch: Watch, ranks: list[Rank]) -> tuple[Outcome, Judge | None]:
    # One step more shows whether one rank would go on where the ranks have ended.
    steps = min(max(rank.observed.steps for rank in ranks) + 1, watch.steps)

    def run_on_one_rank(feed: Feed) -> Runs:
        (reference,) = _read_ranks(record(1, steps, watch._replace(feed=feed), False))
        return Runs(reference, ranks, Arrays(watch.folder))

    try:
        judge = Judge(run_on_one_rank(Feed()))
    except (InputError, CheckFailed) as error:
        hint = (
            error.hint
            or 'let it take its degrees of parallelism from the world, or give others with --reference "ARGS"'
        )
        finding = Finding(
            "not-comparable", f"the script does not run on one rank: {error.message}", (), error.location, hint
        )
        return Outcome("undecided", (finding,)), None
    outcome, obstacle = judge.judge()
    if obstacle and (adaptation := adapt(judge.runs, judge.model, judge.holders, obstacle == "weights", judge.steps)):
        try:
            adapted = Judge(run_on_one_rank(adaptation.feed), adaptation)
        except (InputError, CheckFailed):
            return outcome, judge
        again, obstacle = adapted.judge()
        if not obstacle:
            first = outcome.findings if again.status == "undecided" else ()
            outcome = again._replace(findings=(*first, *again.findings), notes=(*adaptation.notes, *again.notes))
            judge = adapted
    if outcome.status == "passed" and (drift := _try_dropout(record, watch, judge)):
        return Outcome("failed", (drift,)), judge
    return outcome, judge


def _try_dropout(record: Record, watch: Watch, judge: Judge) -> Finding | None:
    """Ranks that drop out equal values with different generators run again with dropout, to see if replicas part."""
    states: dict[str, set[str]] = {}
    for rank in judge.runs.ranks:
        for operand, state in rank.observed.dropouts.items():
            states.setdefault(operand, set()).add(state)
    if all(len(each) == 1 for each in states.values()):
        return None
    ranks = _read_ranks(record(len(judge.runs.ranks), 1, watch._replace(keeps_dropout=True), False))
    holders = [holder for rank in ranks for holder in list_holders(rank)]
    cause = "the ranks drop out a replicated tensor with different random numbers"
    return find_drift(judge.runs._replace(ranks=ranks), judge.model, holders, cause)
