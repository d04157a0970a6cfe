"""Splits the per-micro-batch ops of a step into tasks, and makes a function of each."""

from __future__ import annotations

from collections.abc import Hashable

from ircli.analysis.batch_rows import (
    BatchRows,
    Dims,
    crosses_meshes,
    depends_on_position,
    row_dims,
    sharding_axes,
    site_of,
)
from ircli.ir import Block, Builder, Literal, Mesh, Op, Program, Value
from ircli.ir.attrs import freeze
from ircli.ir.signatures import signature_of
from ircli.ops.creation import arange
from ircli.ops.elementwise import add
from ircli.ops.nn import dropout
from ircli.ops.scheduling import mesh_dropout
from ircli.support.errors import InputError

from .micro_batches import Rows

_LONGEST_REMAKE = 100  # ops in a row; what lies behind them is sliced instead


class Task:
    """What the ranks of one mesh do in one go for a micro-batch. `sends` are the transfers that follow it."""

    def __init__(self, kind: str, mesh: Mesh | None) -> None:
        self.kind, self.mesh = kind, mesh
        self.ops: list[Op] = []
        self.sends: list[Op] = []
        self.needs: dict[Task, None] = {}
        self.shared: list[Value] = []  # what other tasks and transfers read, and the step yields
        self.weights: Task | None = None


def split_into_tasks(rows: BatchRows, splits_backward: bool) -> list[Task]:
    """A task is a run of ops, in program order, on one mesh and in one direction."""
    sorter = _Sorter(splits_backward)
    for op, dims in rows.body.items():
        sorter.add(op, dims)
    for value in filter(sorter.producer.__contains__, rows.joined):
        sorter.producer[value].shared.append(value)
    for task in sorter.tasks:
        task.shared = list(dict.fromkeys(task.shared))
        task.needs = {other: None for other in task.needs if other.ops}
    return [task for task in sorter.tasks if task.ops]


class _Sorter:
    def __init__(self, splits_backward: bool) -> None:
        self.splits_backward = splits_backward
        self.tasks: list[Task] = []
        self.current: Task | None = None
        self.producer: dict[Value, Task] = {}
        self.sender: dict[Value, Task] = {}  # of what a transfer brings

    def add(self, op: Op, dims: Dims) -> None:
        producer, task = self.producer, None
        if crosses_meshes(op) and (sender := producer.get(op.operands[0]) or self.sender.get(op.operands[0])):
            sender.sends.append(op)
            self.sender[op.results[0]] = sender
        else:
            task = self.task_for(op, dims)
            task.ops.append(op)
            for value in op.results:
                producer[value] = task
        for value in op.operands:
            source = producer.get(value) or self.sender.get(value, task)
            if source and source is not task:
                if task:
                    task.needs[source] = None
                if value in producer:
                    source.shared.append(value)

    def task_for(self, op: Op, dims: Dims) -> Task:
        """What finishes a sum, or prepares a value for another mesh, stays with the task that made the value."""
        current, producer = self.current, self.producer.get(op.operands[0])
        elsewhere = current is None or current.mesh is not op.mesh
        if producer and (dims.count(None) == len(dims) or (op.kind.is_reshard and elsewhere)):
            return producer
        kind = "forward" if op.origin.phase == "forward" else "backward"
        if current is None or elsewhere or (current.kind != kind and not op.kind.is_reshard):
            self.tasks.append(current := Task(kind, op.mesh))
            self.current = current
            if self.splits_backward and kind == "backward":
                self.tasks.append(weights := Task("weight_gradient", op.mesh))
                current.weights, weights.needs[current] = weights, None
        return current.weights if current.weights and all(dim is None for dim in dims[len(op.operands) :]) else current


Read = tuple[Value, int | None]  # a value of the whole batch, and the dimension of its rows


class Function:
    """A task's body for micro-batches of one size. It takes its `reads` and then the running `sums`.

    It yields what other tasks read, and then the sums with this micro-batch added.
    """

    def __init__(self, task: Task, step: Step, rows: Rows) -> None:
        self.step, self.rows, self.builder = step, rows, step.builder
        self.reads: dict[Read, Value] = {}
        self.made: dict[Value, Value] = {}  # by the task's own ops
        self.remade: dict[Read, Value] = {}
        self.sums: list[Value] = []
        self.alike: dict[Hashable, Op] = {}
        totals: list[Value] = []
        added: list[Value] = []
        with self.builder.region() as ops:
            for op in task.ops:
                for value, part in zip(op.results, self.emit(op, step.rows.body[op], 0)):
                    self.made[value] = part
                    if value in step.rows.sums:
                        self.sums.append(value)
                        totals.append(self.builder.value(value.type, f"{value.name}.sum"))
                        self.builder.origin = op.origin.because("accumulates over the micro-batches")
                        self.builder.stem = totals[-1].name
                        added += self.builder.emit(add, [totals[-1], part], types=[value.type])
        yields = (*(self.made[value] for value in task.shared), *added)
        self.body = Block(tuple(ops), yields, (*self.reads.values(), *totals))

    def emit(self, op: Op, dims: Dims, depth: int) -> tuple[Value, ...]:
        made, fresh = self.made, self.builder.names.fresh
        operands = tuple([made.get(value) or self.read(value, dim, depth) for value, dim in zip(op.operands, dims)])
        key = op.signature or signature_of(op), dims
        if (first := self.alike.get(key)) is None:
            first = self.alike[key] = self.resize(op, dims, operands)
        results = tuple([Value(fresh(value.name), part.type) for value, part in zip(op.results, first.results)])
        self.builder.ops.append(first.copy(operands, results, op.origin))
        return results

    def resize(self, op: Op, dims: Dims, operands: tuple[Value, ...]) -> Op:
        """The op on the rows of one micro-batch."""
        kind, attrs, rows, outs = op.kind, op.attrs, self.rows, dims[len(op.operands) :]
        if kind.is_random and outs[0] is not None:
            if kind is not dropout:  # a mask by position needs a form like mesh.dropout
                hint = "set train.micro_batches=1, or decompose the op into a dropout"
                raise InputError(f"micro-batches cannot pass through the random op {kind.name}", op.location, hint)
            site = site_of(op, dims, rows.start, rows.stop, rows.batch)
            where = {"offset": tuple(start for start, _ in site.results[0]), "within": site.shapes[0]}
            kind = mesh_dropout if rows.blocks > 1 else dropout
            attrs = kind.bind(attrs | where, 0)
        elif kind.local_rule and any(dim is not None for dim in dims):
            changes = kind.local_rule(site_of(op, dims, 0, rows.size, rows.batch), **attrs)
            attrs = kind.bind(freeze(attrs | changes), len((op.operands or op.results)[0].shape))
        results = tuple([Value(value.name, rows.of_type(value.tensor, dim)) for value, dim in zip(op.results, outs)])
        resized = Op(kind, operands, results, attrs, op.origin)
        signature_of(resized)
        return resized

    def read(self, value: Value, dim: int | None, depth: int) -> Value:
        """Of a value that this task has not made: one that is remade here, an argument, or the value from outside."""
        if (key := (value, dim)) in self.remade:
            return self.remade[key]
        producer, dims = self.step.remake(value, dim) if depth < _LONGEST_REMAKE else (None, ())
        if producer:
            results = zip(producer.results, dims[len(producer.operands) :])
            self.remade.update(zip(results, self.emit(producer, dims, depth + 1)))
            return self.remade[key]
        if dim is None:
            return value
        if key not in self.reads:
            self.reads[key] = self.builder.value(self.rows.of_type(value.tensor, dim), value.name)
        return self.reads[key]


class Step:
    """What all functions of one step share."""

    def __init__(self, program: Program, rows: BatchRows, builder: Builder, regathers: bool) -> None:
        self.rows, self.builder = rows, builder
        self.producers = {value: op for op in rows.early for value in op.results}
        self.views: set[Value] = set()  # of parameters that ZeRO 3 gathers anew for each task
        params = {entry.value for entry in program.inputs if entry.param and regathers}
        for op in rows.early:
            if len(op.operands) == 1 and (op.operands[0] in params or op.operands[0] in self.views):
                self.views.update(() if op.regions or crosses_meshes(op) else op.results)
        # An op in blocks numbers them. The proof knows those numbers only once it has met the op, so they stay with it.
        self.numbers: set[Value] = set()
        in_parts = {op.origin for op in rows.body if op.origin.reason} if arange in program.kinds() else set()
        for op in rows.early:
            operands = [value for value in op.operands if not isinstance(value, Literal)]
            if op.origin in in_parts and (self.numbers.issuperset(operands) if operands else op.kind is arange):
                self.numbers.update(() if crosses_meshes(op) else op.results)

    def remake(self, value: Value, dim: int | None) -> tuple[Op | None, Dims]:
        """The op that a task repeats on its own rows, to spare keeping the value for the whole batch."""
        if (op := self.producers.get(value)) is None:
            return None, ()
        if dim is None:
            is_remade = value in self.views or value in self.numbers
            return (op, (None,) * len(op.operands + op.results)) if is_remade else (None, ())
        batch = self.rows.batch
        dims = None if op.kind.is_reshard else row_dims(op, len(op.operands) + op.results.index(value), dim, batch)
        if dims is None or depends_on_position(op, dims, batch):
            return None, ()
        axes = {sharding_axes(x, own) for x, own in zip(op.operands + op.results, dims) if own is not None}
        return (op, dims) if len(axes) == 1 else (None, ())
