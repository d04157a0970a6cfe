"""The `numeric` check of a script: whether its runs agree and, if they do not, whether that is a fault."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ircli.check.adapting import Adaptation
from ircli.check.batches import Rows, all_repeat_the_work, compare_rows, find_mixed_rows, find_own_data
from ircli.check.comparing import TOLERANCES, Comparison, Difference, Unchanged
from ircli.check.describing import describe_relation, list_some
from ircli.check.explaining import Explainer
from ircli.check.locating import narrow
from ircli.check.model import list_holders
from ircli.check.relating import Locator, build_model
from ircli.check.replicas import find_drift, find_unequal_start
from ircli.check.runs import Runs
from ircli.check.starting import find_wrong_shard, lacks_only_constants
from ircli.support.errors import Location
from ircli.support.text import format_count, name_ranks
from ircli.verify.verdict import Finding, Outcome

_SAME_BATCH = 'give one rank the whole batch, as with --reference "--batch-size {}"'


class Judgement(NamedTuple):
    """An `obstacle` is what keeps the runs from being compared, if repeating one of them may remove it."""

    outcome: Outcome
    obstacle: str = ""


def _undecided(
    message: str, location: Location | None = None, hint: str | None = None, obstacle: str = ""
) -> Judgement:
    return Judgement(Outcome("undecided", (Finding("not-comparable", message, (), location, hint),)), obstacle)


def _failed(finding: Finding) -> Judgement:
    return Judgement(Outcome("failed", (finding,)))


class Judge:
    def __init__(self, runs: Runs, adaptation: Adaptation | None = None) -> None:
        self.runs, self._adaptation = runs, adaptation
        self.model = build_model(runs.reference, runs.arrays)
        self.holders = [holder for rank in runs.ranks for holder in list_holders(rank)]
        self._counts = max(rank.observed.steps for rank in runs.ranks), runs.reference.observed.steps
        self.steps = min(self._counts)
        for holder in self.holders if adaptation else ():
            assert adaptation is not None
            name, place = adaptation.places.get((holder.rank, holder.name, holder.is_updated), ("", None))
            if (
                (entry := self.model.by_name.get(name))
                and place is not None
                and np.array_equal(
                    narrow(self.model.initial[entry.span][place]), narrow(runs.arrays.load(holder.first).ravel())
                )
            ):
                holder.indices = place + entry.start
                holder.entry = entry if holder.first.placement else None
        self.locator = Locator(self.model, runs.arrays, self.holders)
        self.locator.locate(self.holders)

    def judge(self) -> Judgement:
        if not self.steps or not self.model.entries:
            hint = "the script must run a backward pass, and then update its parameters"
            return _undecided("no training step was seen, so there is nothing to compare", hint=hint)
        judgement = self._judge_start()
        if judgement.outcome.status == "undecided" and (drift := find_drift(self.runs, self.model, self.holders)):
            return _failed(drift)
        return judgement

    def _judge_start(self) -> Judgement:
        """The steps are compared if the ranks start from the one-rank run's weights."""
        model = self.model
        lost = [each for each in self.holders if each.indices is None]
        is_held = ~np.isnan(model.gather([(each, each.first) for each in self.holders]))
        missing = np.flatnonzero(model.list_used() & ~is_held)
        holes = [entry for entry, _ in model.split(missing)]
        if not lost and not holes:
            return self._judge_steps()
        if finding := find_unequal_start(self.runs, model, self.holders):
            return _failed(finding)
        if lacks_only_constants(model, self.holders, missing):
            if (judgement := self._judge_steps()).outcome.status != "passed":
                return judgement
        elif (
            not lost and not self._adaptation and (finding := find_wrong_shard(self.runs, self.holders, holes, is_held))
        ):
            return _failed(finding)
        names = list(dict.fromkeys([entry.name for entry in holes] or [each.name for each in lost]))
        message = f"the ranks do not start from the weights that one rank does: see {list_some(names)}"
        return _undecided(
            message, hint="seed all ranks alike and slice whole weights, or load a checkpoint", obstacle="weights"
        )

    def _judge_steps(self) -> Judgement:
        comparison = Comparison(self.runs, self.model, self.holders)
        with np.errstate(all="ignore"):
            found = comparison.run(self.steps)
            if isinstance(found, Difference):
                return self._judge_difference(found, comparison.without_guesses(found))
        if found:
            return self._judge_unchanged(found)
        if all_repeat_the_work(self.runs) and not self._reads_shards():
            rows, ranks = compare_rows(self.runs, 1), tuple(rank.number for rank in self.runs.ranks)
            message = (
                f"in step 1, all ranks take the same {format_count(rows.wanted, 'row')}, and each does all the work"
            )
            hint = "give each rank its own rows, as a DistributedSampler does"
            return _failed(Finding("wrong-rows", message, ranks, rows.location, hint, step=1))
        if not comparison.steps:
            return _undecided("no step gave a gradient that is finite and not zero, so nothing was compared")
        if len(set(self._counts)) > 1:
            ours, theirs = self._counts
            message = (
                f"the ranks take {format_count(ours, 'step')}, and one rank takes {'more' if theirs > ours else theirs}"
            )
            return _undecided(message, hint=f"those that both take agree: compare only them with --steps {self.steps}")
        return Judgement(Outcome("passed", notes=tuple(self._list_notes(comparison))))

    def _reads_shards(self) -> bool:
        """Ranks that share out a table or a stage divide the work, though they may all do every matmul."""
        readers = [each for each in self.holders if not each.is_updated]
        wanted = ~np.isnan(
            self.model.gather([(each, each.first) for each in self.model.holders if not each.is_updated])
        )
        read = ~np.isnan(self.model.gather([(each, each.first) for each in readers if each.rank == 0]))
        return bool((wanted & ~read).any())

    def _judge_difference(self, difference: Difference, sure: Difference) -> Judgement:
        is_of_data = difference.kind in ("gradient", "update")
        rows = compare_rows(self.runs, difference.step) if is_of_data else Rows("same")
        fed = self._adaptation.feed.draws if self._adaptation else {}
        if rows.relation == "more":
            message = f"the batch grows with the world: in step {difference.step} the ranks take {rows.taken} rows, "
            message += f"and one rank takes {rows.wanted}"
            return _undecided(message, rows.location, _SAME_BATCH.format(rows.taken), "data")
        if is_of_data and (leaf := find_own_data(self.runs, difference.step, rows, fed)):
            what = "draw their own random numbers" if leaf.key else "read their own data"
            hint = "make the whole batch alike on all ranks, and let each take its rows"
            return _undecided(f"the ranks {what} here, which one rank does not have", leaf.location, hint, "data")
        finding = Explainer(self.runs, self.model, sure if sure.list_wrong() else difference).explain()
        if rows.relation != "same":
            how = "take overlapping rows" if rows.relation == "overlapping" else "take other rows of the same data"
            message = f"in step {difference.step}, the ranks {how}: they miss {rows.missed} of the {rows.wanted} "
            message += f"that one rank takes, and {finding.tensor} differs"
            finding = finding._replace(
                code="wrong-rows", message=message, location=rows.location or finding.location, hint=None
            )
        elif len(rows.takers) > 1 and (mixed := find_mixed_rows(self.runs, difference.step)):
            message = f"in step {difference.step}, {name_ranks(mixed)} add up their activations, but take different "
            message += f"rows, and {finding.tensor} differs"
            hint = f"all ranks of {self.runs.name_group(mixed)} need the same rows"
            finding = finding._replace(
                code="wrong-rows", message=message, location=rows.location or finding.location, hint=hint
            )
        if self._adaptation and not self._adaptation.is_sure:
            hint = "this is a fault if the runs were rightly made alike: do that in the script, or with --reference"
            return Judgement(Outcome("undecided", (finding._replace(hint=hint),)))
        if not sure.list_wrong():
            hint = f"it is only a guess which part of {finding.tensor} each rank holds: give it random initial values"
            return Judgement(Outcome("undecided", (finding._replace(hint=hint),)))
        return _failed(finding)

    def _judge_unchanged(self, unchanged: Unchanged) -> Judgement:
        step, names = unchanged.step, [entry.name for entry in unchanged.entries]
        message = f"in step {step}, no rank is seen to update all of {list_some(names)}"
        for each in self.holders:
            after, load = each.after(step), self.runs.arrays.load
            unplaced = slice(None) if each.indices is None or each.is_guess else each.indices < 0
            if after and (load(after) != load(each.first)).ravel()[unplaced].any():
                return _undecided(message, hint=f"some elements of {each.name} could not be told apart")
        ops = [op for op in self.runs.ranks[0].program.ops if op.origin.step == step and op.origin.phase == "optimizer"]
        location, ranks = ops[0].origin.location if ops else None, tuple(rank.number for rank in self.runs.ranks)
        return _failed(Finding("wrong-value", message, ranks, location, step=step, tensor=names[0]))

    def _list_notes(self, comparison: Comparison) -> Iterator[str]:
        observed = [rank.observed for rank in (self.runs.reference, *self.runs.ranks)]
        what = "gradients and new parameters" if comparison.compares_gradients else "new parameters"
        yield f"{what} agree over {format_count(comparison.steps, 'step')}"
        if comparison.steps == 1:
            yield "zero biases and stale copies may show only in a second step"
        if not comparison.compares_gradients:
            yield "the gradients were not compared, since no torch.optim optimizer got them"
        if comparison.excuses_gradients:
            yield "the optimizers get other gradients than on one rank, and make up for that"
        halves = ", also where the script asks for 16 bits" if any(each.has_halves for each in observed) else ""
        dropout = ", and without dropout" if any(each.has_dropout for each in observed) else ""
        yield f"both runs computed in f64{halves}{dropout}"
        if comparison.tolerance > TOLERANCES["f64"]:
            rounded = sorted({name for each in observed for name in each.rounded})
            yield f"a difference of {comparison.tolerance:.2%} was allowed for {list_some(rounded)}"
        yield from describe_relation(self.model, self.holders, len(self.runs.ranks))
