"""Makes a function of each task, and calls them for each micro-batch in the order of the schedule."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ircli.analysis.batch_rows import batch_rows, find_scatters
from ircli.analysis.schedules import Device, device_order, timeline
from ircli.ir import Mesh, Op, Origin, Program, Rewriter, Value
from ircli.ir.plan import Train
from ircli.ir.rewriting.rewriter import clone_ops
from ircli.ops.creation import full
from ircli.ops.elementwise import add
from ircli.ops.scheduling import call, function

from .._lib.preconditions import plan_location
from .micro_batches import join_rows, split_rows
from .tasks import Function, Step, Task, split_into_tasks
from .widening import widen_sums


class Scheduler(Rewriter):
    def __init__(self, program: Program, train: Train) -> None:
        self.where = plan_location(program, "train", "micro_batches")
        self.schedule, zero = train.schedule, train.zero.stage
        self.rows = batch_rows(program, zero >= 2, self.where)
        if (widened := widen_sums(program, self.rows)) is not program:
            program, self.rows = widened, batch_rows(widened, zero >= 2, self.where)
        super().__init__(program)
        self.micro_batches = split_rows(self.rows, train.micro_batches, self.where)
        self.tasks = split_into_tasks(self.rows, self.schedule == "zero-bubble")
        self.scatters: dict[Value, list[Op]] = {}  # the ops that scatter a sum once per group of micro-batches
        devices = self.devices().values()
        self.stages, self.saves_memory = len(devices), zero >= 2
        if zero == 2 and self.stages > 1 and any(len(device.forward) > 1 for device in devices):
            scattering, self.rows = self.rows, batch_rows(program, False, self.where)
            self.scatters = find_scatters(self.rows, scattering)
            self.tasks = split_into_tasks(self.rows, self.schedule == "zero-bubble")
        self.step = Step(program, self.rows, self.builder, zero == 3)
        self.calls: Counter[Task] = Counter()
        self.functions: dict[tuple[Task, int], tuple[str, Function]] = {}  # by micro-batch
        self.parts: list[dict[Value, Value]] = [{} for _ in self.micro_batches]  # what tasks and transfers have made
        self.slices: dict[tuple[Value, int, int], Value] = {}  # by dimension and micro-batch

    def run(self) -> Program:
        self.builder.ops += self.rows.early
        for value, op in self.rows.sums.items():
            total = self.scatters[value][-1].results[0] if value in self.scatters else value
            self.replace([total], [self.zeros(total, op)])
        self.define_functions()
        devices = self.devices()
        for starts, task, index in self.events(list(devices.values())):
            if starts:
                self.call(task, index, _chunk(task, devices[task.mesh]))
            else:
                self.send(task, index)
                if self.calls[task] % self.stages == 0 or self.calls[task] == len(self.micro_batches):
                    self.scatter(task, index)
        for value, dim in self.rows.joined.items():
            self.replace([value], [self.join(value, dim)])
        done = {op for ops in self.scatters.values() for op in ops}
        self.visit_all([op for op in self.rows.late if op not in done])
        return self.build_program()

    def devices(self) -> dict[Mesh | None, Device[Task]]:
        """The tasks of each mesh."""
        devices: dict[Mesh | None, Device[Task]] = {}
        for task in self.tasks:
            device = devices.setdefault(task.mesh, Device([], [], {}))
            if task not in device.weights.values():  # with no input gradient before them, weights' take its place
                (device.forward if task.kind == "forward" else device.backward).append(task)
            if task.weights and task.weights.ops:
                device.weights[task] = task.weights
        return devices

    def events(self, devices: Sequence[Device[Task]]) -> list[tuple[bool, Task, int]]:
        """Each task's start and end for each micro-batch, in order of time. At one time, the ends come first."""
        count = len(self.micro_batches)
        orders = [
            device_order(self.schedule, device, position, len(devices), count, self.saves_memory)
            for position, device in enumerate(devices)
        ]
        lengths = {task: 2 if task.kind == "backward" and not task.weights else 1 for task in self.tasks}
        runs = timeline(orders, {task: task.needs for task in self.tasks}, lengths)
        events = [(end, False, run) for _, end, run in runs] + [(start, True, run) for start, _, run in runs]
        return [(starts, *run) for _, starts, run in sorted(events, key=lambda event: event[:2])]

    def zeros(self, value: Value, op: Op) -> Value:
        builder = self.stand_at(op, "accumulates over the micro-batches")
        builder.stem = f"{value.name}.sum"
        return builder.emit(full, [], {"shape": value.shape, "value": 0, "dtype": value.dtype}, types=[value.type])[0]

    def define_functions(self) -> None:
        """Micro-batches of one size share a function, unless a random op needs to know which rows they are."""
        for number, task in enumerate(self.tasks):
            placed = any(op.kind.is_random for op in task.ops)
            variants: dict[object, tuple[str, Function]] = {}
            for index, rows in enumerate(self.micro_batches):
                key = rows if placed else rows.size
                if key not in variants:
                    name = f"{_task_name(task)}{number}" + (f"_{index}" if index else "")
                    variants[key] = name, Function(task, self.step, rows)
                    self.builder.origin = _origin(task)
                    self.builder.emit(function, [], {"name": name}, regions=(variants[key][1].body,))
                self.functions[task, index] = variants[key]

    def part(self, value: Value, dim: int | None, index: int) -> Value:
        """A micro-batch's part of a value: as a task made it, or sliced from the whole batch's."""
        if made := self.parts[index].get(value):
            return made
        assert dim is not None
        if (value, dim, index) not in self.slices:
            self.builder.origin, self.builder.stem = Origin(self.where, reason=f"micro-batch {index}"), value.name
            self.slices[value, dim, index] = self.micro_batches[index].take(self.builder, value, dim)
        return self.slices[value, dim, index]

    def join(self, value: Value, dim: int) -> Value:
        parts = [self.part(value, dim, index) for index in range(len(self.micro_batches))]
        self.builder.origin, self.builder.stem = Origin(self.where, reason="joins the micro-batches"), value.name
        return join_rows(self.builder, parts, value, dim, self.micro_batches[0].blocks)

    def call(self, task: Task, index: int, chunk: int) -> None:
        (name, made), builder = self.functions[task, index], self.builder
        if self.calls[task] % self.stages == 0:
            for value in filter(self.scatters.__contains__, made.sums):
                self.replace([value], [self.zeros(value, self.rows.sums[value])])
        self.calls[task] += 1
        parts, ending = self.parts[index], f".mb{index}"
        reads = [parts.get(value) or self.part(value, dim, index) for value, dim in made.reads]
        operands = (*reads, *map(self.current, made.sums))
        names = builder.names.fresh_all([value.name + ending for value in (*task.shared, *made.sums)])
        results = tuple(map(Value, names, [value.type for value in made.body.yields]))
        attrs = call.bind({"function": name, "task": _task_name(task), "micro_batch": index, "chunk": chunk}, 0)
        builder.origin = _origin(task)
        builder.ops.append(Op(call, operands, results, attrs, builder.origin))
        parts.update(zip(task.shared, results))
        self.replace(made.sums, results[len(task.shared) :])

    def send(self, task: Task, index: int) -> None:
        for op in task.sends:
            (value,), (result,), dim = op.operands, op.results, self.rows.body[op][0]
            moved = self.builder.value(
                self.micro_batches[index].of_type(result.tensor, dim), f"{result.name}.mb{index}"
            )
            self.builder.ops.append(op.replace(operands=(self.part(value, dim, index),), results=(moved,)))
            self.parts[index][result] = moved

    def scatter(self, task: Task, index: int) -> None:
        """Adds the sums of a group of micro-batches to the step's, so that only one chunk has whole gradients."""
        for value in filter(self.scatters.__contains__, self.functions[task, index][1].sums):
            ops, copies = self.scatters[value], {value: self.current(value)}
            self.builder.ops += clone_ops(ops, copies, self.builder)
            builder, (total,) = self.stand_at(ops[-1], "accumulates over the micro-batches"), ops[-1].results
            builder.stem = f"{total.name}.sum"
            self.replace([total], builder.emit(add, [self.current(total), copies[total]], types=[total.type]))


def _task_name(task: Task) -> str:
    return "input_gradient" if task.weights else task.kind


def _origin(task: Task) -> Origin:
    return Origin(task.ops[0].origin.location, phase="forward" if task.kind == "forward" else "backward")


def _chunk(task: Task, device: Device[Task]) -> int:
    """The backward pass meets a device's chunks in reverse."""
    if task.kind == "forward":
        return device.forward.index(task)
    owner = next(each for each in device.backward if task in (each, each.weights))
    return max(len(device.forward) - 1 - device.backward.index(owner), 0)
