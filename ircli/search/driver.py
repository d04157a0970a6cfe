"""Runs the search: explores, ranks, and has the best plan proved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from ircli.cost.cluster import Cluster
from ircli.report.cost.report import CostReport
from ircli.search.advice import advise_on_memory, explain_losers
from ircli.search.estimating import Estimate
from ircli.search.exploring import Explorer
from ircli.search.plans import Entry, Loser, Plans
from ircli.search.ranking import Finalist, find_finalists, list_fastest
from ircli.search.space import Keys, Space
from ircli.search.trainers import Job, Trainer
from ircli.support.errors import InputError, Location
from ircli.support.text import format_count
from ircli.verify import Verdict

_LISTED, _LISTED_FINALISTS = 8, 3


def search(
    space: Space,
    cluster: Cluster,
    limit: int,
    trainer: Trainer | None,
    cost: Callable[[Keys], CostReport],
    prove: Callable[[CostReport], Verdict],
) -> Plans:
    """`cost` takes a plan through the whole pipeline. Raises InputError if there is no plan at all."""
    explorer = Explorer(space, cluster, limit, needs_whole_axes=trainer is not None)
    explorer.run()
    estimates = explorer.estimates
    if not estimates:
        raise explorer.refusals[0] if explorer.refusals else _no_plan_error(space, trainer)
    plans = Plans(space.model.program.name, space.devices, cluster, limit, estimates)
    finalists, errors = find_finalists(space, estimates, limit, cost)
    fitting = [each for each in finalists if each.report.peak_memory_bytes <= limit]
    if errors and not finalists:
        raise errors[0]
    if not fitting:
        smallest = min(estimates, key=lambda each: (each.peak_memory, each.step_time))
        nearest = next((each for each in finalists if each.estimate.choice == smallest.choice), None)
        nearest = nearest or Finalist.of(smallest, cost(space.write_keys(smallest.choice)))
        if nearest.report.peak_memory_bytes > limit:
            entry = _make_entry(space, nearest.estimate, nearest)
            return plans._replace(nearest=entry, advice=advise_on_memory(explorer, entry, trainer))
        fitting = [nearest]

    best, verdict = _prove_first(fitting, prove)
    listed = fitting[fitting.index(best) :][:_LISTED_FINALISTS]
    costed = {each.estimate.choice for each in finalists}
    left = [each for each in estimates if each.peak_memory <= limit and each.choice not in costed]
    composed = islice(_list_best_on_meshes(left, [each.estimate for each in fitting]), _LISTED - len(listed))
    others = [_make_entry(space, each.estimate, each) for each in listed[1:]]
    others += [_make_entry(space, each, best) for each in composed]
    slower = sorted((each for each in others if each.step_time >= best.step_time), key=lambda each: each.step_time)
    entries = [_make_entry(space, best.estimate, best), *slower]
    settings = trainer and trainer.write(Job(best.estimate.choice, space.model, space.given.plan))
    passed_over = (_explain_passing_over(each, best) for each in fitting if each.step_time < best.step_time)
    losers = [*passed_over, *explain_losers(explorer, best.estimate, costed)]
    return plans._replace(entries=entries, losers=losers, report=best.report, verdict=verdict, settings=settings)


def _prove_first(fitting: Sequence[Finalist], prove: Callable[[CostReport], Verdict]) -> tuple[Finalist, Verdict]:
    """The first that is proved, or else the first."""
    verdicts = []
    for finalist in fitting:
        verdicts.append(prove(finalist.report))
        if verdicts[-1].ok:
            return finalist, verdicts[-1]
    return fitting[0], verdicts[0]


def _explain_passing_over(faster: Finalist, best: Finalist) -> Loser:
    why = "is not proved" if faster.is_quick_to_prove else "has too many classes of ranks to prove quickly"
    gain = 1 - faster.step_time / best.step_time
    return Loser("a shorter step", faster.estimate.choice, f"{gain:.1%} faster, but {why}")


def _list_best_on_meshes(estimates: Sequence[Estimate], listed: Sequence[Estimate]) -> Iterator[Estimate]:
    """The best plan on each mesh that none of those `listed` has."""
    meshes = defaultdict[tuple[int, ...], list[Estimate]](list)
    for each in sorted(estimates, key=lambda each: each.step_time):
        meshes[(*each.choice.degrees.values(),)].append(each)
    for each in listed:
        meshes.pop((*each.choice.degrees.values(),), None)
    return (next(list_fastest(found, 4)) for found in meshes.values())


def _make_entry(space: Space, estimate: Estimate, finalist: Finalist) -> Entry:
    """A plan that is not the finalist's has its composed time scaled as that one's turned out, so that they compare."""
    times, is_costed = finalist.report.estimate, estimate is finalist.estimate
    assert times is not None
    step_time = times.step_time * (1 if is_costed else estimate.step_time / finalist.estimate.step_time)
    memory = finalist.report.peak_memory_bytes if is_costed else estimate.peak_memory
    seconds = estimate.composer.split_time(estimate.choice, estimate.step_time)
    shares = {cause: each / estimate.step_time for cause, each in seconds.items()}
    keys = space.write_keys(estimate.choice)
    return Entry(estimate.choice, keys, step_time, memory, times.mfu * times.step_time / step_time, shares, is_costed)


def _no_plan_error(space: Space, trainer: Trainer | None) -> InputError:
    model = space.model
    sizes = f"{format_count(model.rows, 'row')} of {format_count(model.tokens, 'token')}"
    message = f"no plan{f' for {trainer.name}' if trainer else ''} uses {format_count(space.devices, 'device')}"
    hint = f"the batch has {sizes}, and the model {format_count(model.layers, 'repeated layer')}"
    if space.list_fixed():
        hint += f"; these are fixed: {', '.join(space.list_fixed())}"
    return InputError(message, Location(model.program.source), hint + (f"; {trainer.limits}" if trainer else ""))
