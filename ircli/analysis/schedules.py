"""The order in which the stages of a pipeline work through the micro-batches."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")  # a task of a stage; it is run once per micro-batch
Run = tuple[T, int]


class Device(NamedTuple, Generic[T]):
    """The tasks of the ranks of one mesh, each list in the order in which one micro-batch meets them."""

    forward: list[T]
    backward: list[T]
    weights: dict[T, T]  # for a backward task that leaves the weights' gradients to another


def device_order(
    schedule: str, device: Device[T], position: int, stages: int, micro_batches: int, saves_memory: bool
) -> list[Run[T]]:
    """gpipe runs all forward tasks first. The others warm up, and then alternate forward and backward.

    With several chunks, micro-batches go through each in groups of as many as there are stages. Weight gradients
    lag by as many runs as there are stages before this one, which leaves them to fill the waits at the end.
    """
    groups = [range(first, min(first + stages, micro_batches)) for first in range(0, micro_batches, stages)]
    forward, backward = (
        [(task, index) for group in groups for task in tasks for index in group]
        for tasks in (device.forward, device.backward)
    )
    warm_up = count_warm_up(schedule, position, stages, len(device.forward), micro_batches, saves_memory)
    order, deferred = forward[:warm_up], []
    for step, (task, index) in enumerate(backward, warm_up):
        order += [*forward[step : step + 1], (task, index)]
        if task in device.weights:
            deferred.append((device.weights[task], index))
        if len(deferred) > position:
            order.append(deferred.pop(0))
    return order + forward[warm_up + len(backward) :] + deferred


def count_warm_up(
    schedule: str, position: int, stages: int, chunks: int, micro_batches: int, saves_memory: bool
) -> int:
    """The forward runs of a device before it begins to alternate.

    Megatron warms interleaved stages up for longer than the bubble needs, which hides the transfers. A step that
    `saves_memory` does not.
    """
    later = stages - position - 1
    if schedule == "gpipe":
        return chunks * micro_batches
    return later if chunks <= 1 else (1 if saves_memory else 2) * later + (chunks - 1) * stages


def timeline(
    orders: Sequence[Sequence[Run[T]]], needs: Mapping[T, Collection[T]], length: Mapping[T, float], delay: float = 0
) -> list[tuple[float, float, Run[T]]]:
    """The start and the end of every run, if each device keeps its order and waits for the tasks that one `needs`.

    What it needs arrives after a `delay`. Where all devices would wait for each other, the run that is nearest its
    turn and can start goes ahead.
    """
    queues = [list(order) for order in orders]
    free, ends, runs = [0.0] * len(queues), dict[Run[T], float](), []

    def is_ready(run: Run[T]) -> bool:
        return all((task, run[1]) in ends for task in needs[run[0]])

    def start(device: int, place: int) -> None:
        task, index = run = queues[device].pop(place)
        begin = max([free[device], *(ends[other, index] + delay for other in needs[task])])
        free[device] = ends[run] = begin + length[task]
        runs.append((begin, ends[run], run))

    while any(queues):
        before = len(runs)
        for device, queue in enumerate(queues):
            while queue and is_ready(queue[0]):
                start(device, 0)
        if len(runs) == before:
            waiting = (
                (place, device)
                for device, queue in enumerate(queues)
                for place, run in enumerate(queue)
                if is_ready(run)
            )
            start(*reversed(min(waiting)))
    return runs
