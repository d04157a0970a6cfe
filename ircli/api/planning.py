"""Searches for the best plan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from ircli.api.ignored import refuse_idle_sizes
from ircli.api.partitioning import build_pipeline, optimize, partition
from ircli.api.reading import Reading, how_to_read
from ircli.api.reporting import report_cost
from ircli.api.verifying import verify_ranks
from ircli.formats.options import ReadOptions
from ircli.formats.plan.apply import add_plan_options, apply_plan, read_on_mesh
from ircli.formats.plan.overrides import Overrides, Setting
from ircli.ir import Program
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.support.errors import InputError, Location
from ircli.support.limits import MAX_RANKS
from ircli.support.progress import report_progress

if TYPE_CHECKING:
    from ircli.report.cost.report import CostReport
    from ircli.search.plans import Plans
    from ircli.search.space import Given, Keys
    from ircli.verify import Verdict

_DEFAULT_STEP = {"optimizer": {"kind": "adamw"}, "clip_norm": 1.0, "precision": "bf16"}


def search_plans(
    path: str | Path,
    *,
    devices: int,
    cluster: str | Path | None = None,
    max_memory: int | None = None,
    trainer: str | None = None,
    **reading: Unpack[Reading],
) -> Plans:
    """The best plans for a training step of the program on so many devices. The keywords are `ircli plan`'s options.

    What `plan`, `settings` and `mesh` fix is kept. If no plan fits, nothing is raised: the result says so.
    """
    from ircli.cost.cluster import read_cluster
    from ircli.search.driver import search
    from ircli.search.estimating import with_plan
    from ircli.search.model import ShortModel
    from ircli.search.space import Space
    from ircli.search.trainers import Job, find_trainer

    if not 1 <= devices <= MAX_RANKS:
        raise InputError(f"the number of devices must be from 1 to {MAX_RANKS}, not {devices}")
    if max_memory is not None and max_memory <= 0:
        raise InputError(f"the limit of memory must be above 0, not {max_memory}")
    machines, target = read_cluster(cluster), find_trainer(trainer) if trainer else None
    with report_progress("read"):
        program, given = _read_model(path, *how_to_read(**reading))
    model = ShortModel(unpack_vectors(optimize(program, ["functionalize"])))
    space = Space(model, given, devices, lambda choice: not target or target.can_run(Job(choice, model, given.plan)))

    def cost(keys: Keys) -> CostReport:
        return report_cost(with_plan(program, keys), cluster=cluster)

    return search(space, machines, max_memory or machines.usable_memory, target, cost, _prove)


def _prove(report: CostReport) -> Verdict:
    """The passes that all ranks share have run for the report."""
    assert report.origins
    ranks = partition(report.origins.lowered, distinct=True, passes=build_pipeline("default").rank_passes)
    return verify_ranks(ranks, report.origins.source, checks=["structure", "comm", "proof"])


def _read_model(path: str | Path, overrides: Overrides, options: ReadOptions) -> tuple[Program, Given]:
    """The program, on a mesh with an axis for every role, and with the keys that take effect as it is read."""
    from ircli.search.estimating import on_mesh
    from ircli.search.space import Given

    options = add_plan_options(options, overrides)
    program, *others = read_on_mesh(path, overrides, options)
    where = Location(program.source)
    if others or program.rank is not None:
        raise InputError("these are rank programs, whose plan is settled", where, "give the whole program")
    refuse_idle_sizes([program], options)
    if any(layout.mesh is not program.mesh for layout in program.layouts()):
        hint = "give it without `at` and without meshes that list their ranks"
        raise InputError("the program places its values itself, so its mesh cannot be resized", where, hint)
    if program.plan.serve.given or overrides.merge().serve.given:
        raise InputError("the search is for training steps, and the plan has `serve`", where, "leave that key out")
    if overrides.merge(program.plan).train.loss is None:
        if not program.outputs:
            raise InputError("the program has no output to take as the loss", where)
        step = {"loss": program.outputs[0].name} | _DEFAULT_STEP
        lacking = (
            Setting(("train", key), value, where) for key, value in step.items() if key not in program.plan.train.given
        )
        overrides = overrides._replace(settings=(*lacking, *overrides.settings))
    plan = overrides.merge(program.plan)
    plan = plan.replace(dims=options.dims) if options.dims else plan
    fixed = {path for setting in overrides.settings for path in _list_paths(setting.path, setting.value)}
    fixed = {path for path in fixed if path[0] != "mesh"} | {("mesh", axis) for axis in options.mesh}
    given = Given(plan, program.mesh.sizes, fixed)
    program = on_mesh(program, dict.fromkeys(given.axes.values(), 1) | program.mesh.sizes)
    return apply_plan(program.replace(plan=given.complete_plan())), given


def _list_paths(path: tuple[str, ...], value: Any) -> Iterator[tuple[str, ...]]:
    """A null for `train.zero` fixes its stage too."""
    yield path
    if value is None and path == ("train", "zero"):
        yield (*path, "stage")
    for key, entry in value.items() if isinstance(value, Mapping) else ():
        yield from _list_paths((*path, key), entry)
