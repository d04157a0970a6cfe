"""Costs all plans of a variant from one run of the passes on the short model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ircli.cost.cluster import Cluster
from ircli.ir import Layout, Mesh, Op, Program, Rewriter, with_layout
from ircli.ir.layout import OPEN
from ircli.ir.plan import Plan
from ircli.search.choices import Choice
from ircli.search.composing import Composer
from ircli.search.space import Keys, Space
from ircli.search.summaries import Summary, summarise
from ircli.sharding.balancing import split_evenly
from ircli.support.warning_policy import CODES, handle_warnings

_MOST_MICRO_BATCHES = 8  # in a summary's step


class Estimate(NamedTuple):
    """Until it `is_simulated`, the time leaves out some of a pipeline's waits."""

    choice: Choice
    step_time: float
    peak_memory: int
    composer: Composer
    is_simulated: bool = False

    def simulate(self) -> Estimate:
        return self._replace(step_time=self.composer.simulate_time(self.choice), is_simulated=True)


def summarise_variant(space: Space, choices: Sequence[Choice], cluster: Cluster) -> Summary:
    """Raises InputError if the passes refuse the variant. Few micro-batches are quicker, so it gets more ranks."""
    choice = min(choices, key=lambda each: each.micro_batches)
    count = choice.micro_batches
    fewer = next((each for each in range(_MOST_MICRO_BATCHES, 1, -1) if count % each == 0), count)
    alone = choice._replace(pp=1, chunks=1, starts=(), are_named=False, overlap=False)
    keys = space.write_keys(alone._replace(dp=choice.dp * count // fewer, micro_batches=fewer))
    del keys["stages"]
    with handle_warnings(accept=CODES):
        return summarise(with_plan(space.model.short, keys), space.axes["dp"], cluster)


def estimate_choices(space: Space, choices: Sequence[Choice], summary: Summary, cluster: Cluster) -> Iterator[Estimate]:
    """Each choice also with chunks that are balanced by the summary's times, where a plan can name them."""
    model = space.model
    composers = cache(lambda mesh: Composer(model, summary, mesh, space.axes, cluster))
    places = [0, *sorted(model.modules), len(model.units)]

    @cache
    def balance(composer: Composer, count: int) -> tuple[int, ...]:
        totals = [0, *accumulate(round(seconds * 1e9) for seconds in composer.time_units())]
        return tuple(places[index] for index in split_evenly([totals[unit] for unit in places], count))

    for choice in choices:
        composer, alternatives = composers(_find_mesh(*space.mesh(choice).items())), [choice]
        count = choice.pp * choice.chunks
        if 1 < choice.pp <= count < len(places) and not space.is_fixed("stages", "starts"):
            named = choice._replace(starts=balance(composer, count), are_named=True)
            alternatives += [named] if named.starts != choice.starts and space.allows(named) else []
        for each in alternatives:
            yield Estimate(each, composer.bound_time(each), composer.count_memory(each), composer)


@cache
def _find_mesh(*sizes: tuple[str, int]) -> Mesh:
    return Mesh.of(dict(sizes))


def with_plan(program: Program, keys: Keys) -> Program:
    """A program that has had its `shard` and `train.params` applied, on the plan's mesh and with its other keys."""
    stages = {key: value for key, value in keys.get("stages", {}).items() if value is not None}
    plan = Plan.of(keys | ({"stages": stages} if stages else {}))
    plan = plan.without("dims", "mesh", "shard").without_train("params")
    return on_mesh(program, keys["mesh"]).replace(plan=plan)


def on_mesh(program: Program, sizes: Mapping[str, int]) -> Program:
    """Its layouts go by the names of their axes."""
    return _Resizer(program, _find_mesh(*sizes.items())).run()


class _Resizer(Rewriter):
    def __init__(self, program: Program, mesh: Mesh) -> None:
        super().__init__(program)
        self.mesh = mesh
        for value in program.values():
            if value.layout:
                self.retype(value, with_layout(value.type, self.move(value.layout)))

    def move(self, layout: Layout | None) -> Layout | None:
        if layout is None:
            return None
        dims = layout.dims and [OPEN if axes is None else [*map(str, axes)] for axes in layout.dims]
        return Layout.parse(self.mesh, dims, {str(axis): kind for axis, kind in layout.partial})

    def run(self) -> Program:
        program = super().run()
        inputs = tuple(entry.with_value(self.current(entry.value)) for entry in program.inputs)
        outputs = tuple(output._replace(layout=self.move(output.layout)) for output in program.outputs)
        return program.replace(inputs=inputs, outputs=outputs, mesh=self.mesh)

    def visit(self, op: Op) -> None:
        self.keep(op.replace(results=[*map(self.current, op.results)], needs=op.needs and [*map(self.move, op.needs)]))
