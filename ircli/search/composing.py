"""The time and the memory of a plan, composed from the summary of its parts."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, reduce
from itertools import groupby, pairwise
from typing import NamedTuple

from ircli.analysis.schedules import Device, count_warm_up, device_order, timeline
from ircli.cost.cluster import Cluster
from ircli.cost.durations import link_rates
from ircli.ir import Mesh
from ircli.ir.mesh import positions_along
from ircli.search.choices import Choice
from ircli.search.model import SHARED, ShortModel, Starts
from ircli.search.summaries import AFTER, BACKWARD, BEFORE, FORWARD, NORM, SLOTS, UPDATE, WEIGHTS, Summary

DATA, BUBBLE, OPTIMIZER = "traffic of weights and gradients", "pipeline bubble", "optimizer"
_SIMULATED_GROUPS = 3  # of micro-batches; each later group takes as long as the last of these

Parts = tuple[int, ...]


class Cost(NamedTuple):
    """`data` are the seconds of collectives on weights, whose largest buffers in one part take `buffers`."""

    seconds: float = 0
    data: float = 0
    buffers: float = 0
    kept: float = 0
    peak: float = 0

    def then(self, other: Cost, times: int = 1) -> Cost:
        peak = self.kept + other.peak + max(other.kept, 0) * (times - 1)
        return Cost(
            self.seconds + other.seconds * times,
            self.data + other.data * times,
            max(self.buffers, other.buffers),
            self.kept + other.kept * times,
            max(self.peak, peak),
        )


class _Stage(NamedTuple):
    """The seconds of each chunk's tasks, and of what the stage does once. All of that but the optimizer is `work`.

    With `is_inside`, `first` is part of the first forward task, and `last` of the last backward one.
    """

    tasks: list[tuple[float, float, float]]
    first: float
    last: float
    is_inside: bool
    work: float
    norm: float
    update: float


class Composer:
    """For the plans that have one summary and one mesh. `axes` has the name of each role's axis."""

    def __init__(
        self, model: ShortModel, summary: Summary, mesh: Mesh, axes: Mapping[str, str], cluster: Cluster
    ) -> None:
        self.model, self.summary, self.mesh, self.axes, self.cluster = model, summary, mesh, axes, cluster
        self.size = mesh.sizes[axes["dp"]]
        self._link = cache(self._measure_link)
        self.costs = {key: self._price(*key) for key in summary.work}
        self._chunk, self._resident = cache(self._add_up), cache(self._count_resident)
        self._stage = cache(self._time_stage)

    def _price(self, part: int, slot: int) -> Cost:
        work, data, buffers = self.summary.work[part, slot], 0.0, 0.0
        for axes, nbytes, buffer in work.collectives:
            members, latency, bandwidth = self._link(axes)
            if members > 1:
                data, buffers = data + latency + nbytes * (members - 1) / members / bandwidth, buffers + buffer
        return Cost(sum(work.seconds.values()), data, buffers, work.kept.at(self.size), work.peak.at(self.size))

    def _measure_link(self, axes: tuple[str, ...]) -> tuple[int, float, float]:
        group = tuple(positions_along(0, map(self.mesh.axis, axes)))
        return len(group), *link_rates(self.cluster, group, True)

    def _add_up(self, parts: Parts) -> list[Cost]:
        """For each slot."""
        runs = [(part, len([*run])) for part, run in groupby((SHARED, *parts))]
        costs = []
        for slot in SLOTS:
            total = Cost()
            for part, times in reversed(runs) if slot in (BACKWARD, WEIGHTS, AFTER) else runs:
                total = total.then(self.costs.get((part, slot), Cost()), times)
            costs.append(total)
        return costs

    def _count_resident(self, parts: Parts) -> float:
        """An input that several parts read, as a tied weight is, is held once."""
        counts = Counter((SHARED, *parts))
        return sum(
            size.at(self.size) * (min if len(readers) > 1 else max)(1, held)
            for size, readers in self.summary.inputs
            if (held := sum(counts[part] for part in readers))
        )

    def time_units(self) -> list[float]:
        """What a micro-batch takes in each."""
        slots = FORWARD, BACKWARD, WEIGHTS
        return [sum(self.costs.get((unit.part, slot), Cost()).seconds for slot in slots) for unit in self.model.units]

    def _list_stages(self, choice: Choice) -> list[_Stage]:
        key = choice.micro_batches, choice.overlap, _count_scatters(choice)
        return [self._stage(chunks, *key) for chunks in _deal_chunks(self.model, choice.pp, choice.starts)]

    def _time_stage(self, chunks: tuple[Parts, ...], count: int, overlaps: bool, scatters: int) -> _Stage:
        once, tasks = self._chunk(sum(chunks, ())), []
        for parts in chunks:
            forward, backward, weights = costs = self._chunk(parts)[FORWARD:AFTER]
            scattering = (backward.data + weights.data) * scatters / count
            if scatters:
                costs = [forward, backward._replace(data=0), weights._replace(data=0)]
            f, b, w = (_overlap(cost, len(parts)) if overlaps else cost.seconds + cost.data for cost in costs)
            tasks.append((f, b, w + scattering) if w else (f, b + scattering, w))
        first, last = (cost.seconds + cost.data for cost in (once[BEFORE], once[AFTER]))
        is_inside = overlaps and len(chunks) == 1
        if is_inside:
            (f, b, w), steps = tasks[0], len(chunks[0])
            first = _overlap(once[BEFORE]._replace(seconds=once[BEFORE].seconds + f), steps) - f
            last = _overlap(once[AFTER]._replace(seconds=once[AFTER].seconds + (w or b)), steps) - (w or b)
        elif overlaps:
            first, last = (_overlap(once[slot], len(chunks)) for slot in (BEFORE, AFTER))
        norm, update = (once[slot].seconds + once[slot].data for slot in (NORM, UPDATE))
        return _Stage(tasks, first, last, is_inside, first + count * sum(map(sum, tasks)) + last, norm, update)

    def _time_transfer(self, choice: Choice) -> float:
        """Replicas along the tensor axis each send a share."""
        if choice.pp == 1:
            return 0
        axis = self.mesh.axis(self.axes["pp"])
        latency, bandwidth = link_rates(self.cluster, (0, axis.stride * (axis.size - 1)), False)
        return latency + self.summary.edge / (1 if choice.sequence else choice.tp) / bandwidth

    def bound_time(self, choice: Choice) -> float:
        """Each stage waits for the first micro-batch, works, and leaves the last to drain. Other waits are left out."""
        stages, delay, count = self._list_stages(choice), self._time_transfer(choice), choice.micro_batches
        longest = filling = 0.0
        for stage in stages:
            longest = max(longest, filling + stage.work)
            forward, backward, weights = stage.tasks[0]
            filling += forward + max(backward - weights, 0) + 2 * delay + (stage.first if stage.is_inside else 0)
        trips = 1 if choice.schedule == "gpipe" or choice.chunks > 1 else -(-count // choice.pp)
        round_trip = sum(f + b + 2 * delay for stage in stages for f, b, _ in stage.tasks) - 2 * delay
        return max(longest, stages[0].first + trips * round_trip + stages[0].last) + _time_optimizer(stages)

    def simulate_time(self, choice: Choice) -> float:
        """By the schedule's own order of tasks."""
        stages, count, group = self._list_stages(choice), choice.micro_batches, choice.pp
        if group == 1:
            return self.bound_time(choice)
        skipped = max(count // group - _SIMULATED_GROUPS, 0)
        length = self._simulate(choice, stages, count - skipped * group)
        if skipped:
            length += skipped * (length - self._simulate(choice, stages, count - (skipped + 1) * group))
        return length + _time_optimizer(stages)

    def _simulate(self, choice: Choice, stages: Sequence[_Stage], count: int) -> float:
        """A task is its slot and its chunk, counted through the model. BEFORE and AFTER go by their stage."""
        pp, last = choice.pp, choice.pp * choice.chunks - 1
        lengths: dict[tuple[int, int], float] = {}
        needs: dict[tuple[int, int], list[tuple[int, int]]] = {}
        for chunk in range(last + 1):
            for slot, length in enumerate(stages[chunk % pp].tasks[chunk // pp], FORWARD):
                lengths[slot, chunk] = length
            needs[FORWARD, chunk] = [(FORWARD, chunk - 1)] if chunk else []
            needs[BACKWARD, chunk] = [(BACKWARD, chunk + 1)] if chunk < last else []
            needs[WEIGHTS, chunk] = []
        orders = []
        for position, stage in enumerate(stages):
            own = range(position, last + 1, pp)
            split = {(BACKWARD, chunk): (WEIGHTS, chunk) for chunk in own if choice.schedule == "zero-bubble"}
            device = Device([(FORWARD, chunk) for chunk in own], [(BACKWARD, chunk) for chunk in own[::-1]], split)
            *order, final = device_order(choice.schedule, device, position, pp, count, choice.zero >= 2)
            before, after = (BEFORE, position), (AFTER, position)
            lengths[before], lengths[after] = stage.first, stage.last
            needs[before], needs[after] = (needs[order[0][0]], needs[final[0]]) if stage.is_inside else ([], [])
            ending = [(after, final[1]), final] if stage.is_inside else [final, (after, 0)]
            orders.append([(before, 0), *order, *ending])
        return max(end for _, end, _ in timeline(orders, needs, lengths, self._time_transfer(choice)))

    def count_memory(self, choice: Choice) -> int:
        """The peak of the fullest stage."""
        stages = enumerate(_deal_chunks(self.model, choice.pp, choice.starts))
        return round(max(self._count_stage_memory(choice, chunks, position) for position, chunks in stages))

    def _count_stage_memory(self, choice: Choice, chunks: tuple[Parts, ...], position: int) -> float:
        parts, count, group = sum(chunks, ()), choice.micro_batches, min(choice.pp, choice.micro_batches)
        once, costs = self._chunk(parts), [*map(self._chunk, chunks)]
        warm_up = count_warm_up(choice.schedule, position, choice.pp, len(chunks), count, choice.zero >= 2)
        runs = min(warm_up + 1, count * len(chunks))
        rounds, rest = divmod(runs, group * len(chunks))
        in_flight = [rounds * group + min(max(rest - index * group, 0), group) for index in range(len(chunks))]
        held = sum(times * cost[FORWARD].kept for times, cost in zip(in_flight, costs))
        if choice.schedule == "zero-bubble" and count > 1:
            deferred = min(position, count * len(chunks) - runs)
            held += deferred * max(max(cost[FORWARD].kept + cost[BACKWARD].kept, 0) for cost in costs)
        working = max(
            max(forward.peak - forward.kept, backward.then(weights).peak)
            + choice.overlap * max(backward.buffers, weights.buffers)
            for _, forward, backward, weights, *_ in costs
        )
        if _count_scatters(choice):  # one chunk's gradients are whole
            working += max(map(self._count_gradients, chunks))
        left = once[FORWARD].kept + once[BACKWARD].kept if count == 1 else 0
        ending = reduce(Cost.then, once[AFTER:], Cost(kept=left))
        return self._resident(parts) + max(once[BEFORE].peak, once[BEFORE].kept + max(held + working, ending.peak))

    def _count_gradients(self, parts: Parts) -> float:
        return sum(self.costs.get((part, slot), Cost()).buffers for part in parts for slot in (BACKWARD, WEIGHTS))

    def split_time(self, choice: Choice, step_time: float) -> dict[str, float]:
        """What the step of the busiest stage is spent on."""
        stages = self._list_stages(choice)
        stage, chunks = max(zip(stages, _deal_chunks(self.model, choice.pp, choice.starts)), key=lambda x: x[0].work)
        seconds = defaultdict[str, float](float)
        for part, times in Counter(part for parts in chunks for part in (SHARED, *parts)).items():
            for slot in (slot for slot in range(NORM) if (part, slot) in self.costs):
                for cause, each in self.summary.work[part, slot].seconds.items():
                    seconds[cause] += each * times * (choice.micro_batches if FORWARD <= slot <= WEIGHTS else 1)
        seconds[DATA] = max(stage.work - sum(seconds.values()), 0)
        seconds[OPTIMIZER] = _time_optimizer(stages)
        seconds[BUBBLE] = max(step_time - sum(seconds.values()), 0) if choice.pp > 1 else 0
        return {cause: each for cause, each in seconds.items() if each}


def _overlap(cost: Cost, layers: int) -> float:
    """The longer of the two hides the shorter, but for about half a layer's share at one end."""
    return max(cost.seconds, cost.data) + min(cost.seconds, cost.data) / (2 * layers)


def _count_scatters(choice: Choice) -> int:
    """With ZeRO 2, chunks scatter their gradients once per group of micro-batches, and not in each call."""
    is_grouped = choice.zero == 2 and choice.pp > 1 and choice.chunks > 1 and choice.micro_batches > 1
    return -(-choice.micro_batches // choice.pp) if is_grouped else 0


def _time_optimizer(stages: Iterable[_Stage]) -> float:
    norms, updates = zip(*((stage.norm, stage.update) for stage in stages))
    return float(sum(norms) + max(updates))


@cache
def _deal_chunks(model: ShortModel, stages: int, starts: Starts) -> list[tuple[Parts, ...]]:
    """The parts of each chunk of each stage."""
    parts = tuple(unit.part for unit in model.units)
    chunks = [parts[start:stop] for start, stop in pairwise((0, *starts, len(parts)))]
    return [tuple(chunks[position::stages]) for position in range(stages)]
