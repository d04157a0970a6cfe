"""What each part of the short model costs a rank. It is read off the rank program that the real passes make.

That program has a data axis of its own. What depends on the size of the axis, the shards that ZeRO keeps and the
collectives on weights, is kept apart, so that one summary serves every size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from ircli.analysis.aliasing import nbytes
from ircli.comm.received_bytes import received_bytes
from ircli.cost.cluster import Cluster
from ircli.cost.durations import Durations
from ircli.cost.even_routing import at_even_routing
from ircli.cost.flops import flops_of
from ircli.cost.memory import memory_of
from ircli.ir import Mesh, Op, Program, Rewriter, TensorType, Value
from ircli.ir.rewriting.calls import inline_calls
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops.collectives import partners
from ircli.ops.creation import full
from ircli.ops.elementwise import identity
from ircli.ops.scheduling import call, function
from ircli.pipeline import Pipeline, Stage, read_pipeline
from ircli.search.model import SHARED, part_of

# When in a step an op runs. The three in the middle come once per micro-batch. Each stage's NORM waits for the last's.
SLOTS = BEFORE, FORWARD, BACKWARD, WEIGHTS, AFTER, NORM, UPDATE = range(7)
_TASKS = {"forward": FORWARD, "backward": BACKWARD, "input_gradient": BACKWARD, "weight_gradient": WEIGHTS}

PRODUCTS, RECOMPUTATION, OTHER_OPS = "matrix products", "recomputation", "other ops"


class Bytes(NamedTuple):
    """With a data axis of size n, `fixed` + `sharded` / n."""

    fixed: float = 0
    sharded: float = 0

    def at(self, size: int) -> float:
        return self.fixed + self.sharded / size


class Collective(NamedTuple):
    """On weights or their gradients. Each of n members receives (n - 1) / n of `nbytes`, and holds `buffer`."""

    axes: tuple[str, ...]
    nbytes: float
    buffer: int


class Work(NamedTuple):
    """That of one part in one slot. It leaves `kept` more bytes than it finds, and has at most `peak` more."""

    seconds: defaultdict[str, float]
    collectives: list[Collective]
    kept: Bytes
    peak: Bytes


class Summary(NamedTuple):
    """`inputs` has the size of each, and the parts that read it. `edge` is what one layer hands to the next.

    With `splits_axis`, some axis shards a tensor only in part, as where there are more ranks than heads.
    """

    work: dict[tuple[int, int], Work]
    inputs: list[tuple[Bytes, set[int]]]
    edge: int
    splits_axis: bool


def summarise(program: Program, data_axis: str, cluster: Cluster) -> Summary:
    """`program` is the short model, with a plan that has no stages and no overlap."""
    pipeline = Pipeline(read_pipeline("default")[1])
    *shared, last = pipeline.run_shared(program)
    lowered = _keep_one_micro_batch(last.program)
    local = at_even_routing(pipeline.run_rest([*shared, Stage(last.name, lowered)], 0)[-1].program)
    return _Reader(lowered, _hold_weights(local), data_axis).read(cluster)


def _keep_one_micro_batch(program: Program) -> Program:
    """Without calls. Each op has its slot in place of its origin's `step`."""
    tasks = {op.attrs["function"]: _TASKS[op.attrs["task"]] for op in program.ops if op.kind is call}
    firsts: dict[tuple[str, int], Op] = {}
    rewriter = Rewriter(program)
    for op in program.ops:
        if op.kind is function:
            (body,) = op.regions
            inside = tuple(_in_slot(inner, tasks[op.attrs["name"]]) for inner in body.ops)
            rewriter.keep(op.replace(regions=[body._replace(ops=inside)]))
        elif op.kind is call and op.attrs["micro_batch"]:
            rewriter.replace(op.results, firsts[op.attrs["task"], op.attrs["chunk"]].results)
        else:
            if op.kind is call:
                firsts[op.attrs["task"], op.attrs["chunk"]] = op
            rewriter.visit_all([_in_slot(op, _find_slot(op, bool(tasks), bool(firsts)))])
    flat = remove_dead_ops(inline_calls(rewriter.build_program()))
    reducing = [index for index, op in enumerate(flat.ops) if op.origin.step == UPDATE and _is_norm(op)]
    ends = max(reducing, default=-1)
    ops = (_in_slot(op, NORM) if op.origin.step == UPDATE and i <= ends else op for i, op in enumerate(flat.ops))
    return flat.replace(ops=tuple(ops))


def _find_slot(op: Op, has_calls: bool, is_after_call: bool) -> int:
    if op.origin.phase == "optimizer":
        return UPDATE
    if has_calls:
        return AFTER if is_after_call else BEFORE
    return FORWARD if op.origin.phase == "forward" else BACKWARD


def _in_slot(op: Op, slot: int) -> Op:
    return op.replace(origin=op.origin._replace(step=slot))


def _is_norm(op: Op) -> bool:
    return len(op.operands) == 1 and bool(op.operands[0].shape) and not op.results[0].shape


def _hold_weights(local: Program) -> Program:
    """What is made before the first micro-batch is needed until the last, but for the sums, which each passes on."""
    read = {value for op in local.ops if FORWARD <= op.origin.step <= WEIGHTS for value in op.operands}
    holds = [
        Op(identity, (value,), (Value(value.name, value.type),), identity.bind({}, 0), op.origin._replace(step=AFTER))
        for op in local.ops
        if op.origin.step == BEFORE and op.kind is not full
        for value in filter(read.__contains__, op.results)
    ]
    end = 1 + max((index for index, op in enumerate(local.ops) if op.origin.step <= WEIGHTS), default=0)
    return local.replace(ops=(*local.ops[:end], *holds, *local.ops[end:]))


class _Reader:
    def __init__(self, lowered: Program, local: Program, data_axis: str) -> None:
        self.mesh, self.local, self.data_axis = lowered.mesh, local, data_axis
        types = {value.name: value.type for value in lowered.values() if isinstance(value.type, TensorType)}
        shapes = {tuple(sorted(entry.value.shape)) for entry in lowered.inputs if entry.param}
        self.of_weights = {name for name, type_ in types.items() if tuple(sorted(type_.shape)) in shapes}
        sharded = {name for name in self.of_weights if data_axis in _list_sharding_axes(types[name])}
        self.sharded = {value for value in local.values() if value.name in sharded}
        layouts = lowered.layouts()
        self.splits_axis = any(axis.size != axis.full_size for layout in layouts for axis in layout.axes)
        self.parts = dict(self.assign_parts())

    def assign_parts(self) -> Iterator[tuple[Op, int]]:
        """The optimizer's ops go with the gradients that they read."""
        parts: dict[Value, int] = {}
        for op in self.local.ops:
            if (part := part_of(op)) is None:
                known = [value for value in op.operands if parts.get(value, SHARED) != SHARED]
                part = parts[max(reversed(known), key=lambda value: bool(value.shape))] if known else SHARED
            parts.update(dict.fromkeys(op.results, part))
            yield op, part

    def read(self, cluster: Cluster) -> Summary:
        ops, work = self.local.ops, dict[tuple[int, int], Work]()
        durations = Durations(self.local, cluster)
        slots = ([*run] for _, run in groupby(ops, lambda op: op.origin.step))
        times = [seconds for run in slots for seconds in durations.along(run)]
        for op, seconds, (kept, peak) in zip(ops, times, self.follow_memory(), strict=True):
            key = self.parts[op], op.origin.step
            done = work.get(key) or Work(defaultdict(float), [], Bytes(), Bytes())
            if collective := self.find_collective(op):
                done.collectives.append(collective)
            else:
                done.seconds[self.find_cause(op)] += seconds
            highest = max(done.peak, _add(done.kept, peak), key=lambda each: each.at(self.size))
            work[key] = done._replace(kept=_add(done.kept, kept), peak=highest)
        return Summary(work, self.list_inputs(), self.measure_edge(), self.splits_axis)

    @property
    def size(self) -> int:
        return self.mesh.sizes[self.data_axis]

    def follow_memory(self) -> Iterator[tuple[Bytes, Bytes]]:
        """What each op keeps, and its peak. They are measured twice, the second time with the shards doubled."""
        plain, doubled = (_list_changes(each) for each in (self.local, _Doubler(self.local, self.sharded).run()))
        for once, twice in zip(plain, doubled):
            kept, peak = (Bytes(2 * a - b, (b - a) * self.size) for a, b in zip(once, twice))
            yield kept, peak

    def list_inputs(self) -> list[tuple[Bytes, set[int]]]:
        readers: defaultdict[Value, set[int]] = defaultdict(set)
        for op in self.local.ops:
            for value in op.reads():
                readers[value].add(self.parts[op])
        values = [entry.value for entry in self.local.inputs]
        sizes = (Bytes(0, nbytes(x) * self.size) if x in self.sharded else Bytes(nbytes(x)) for x in values)
        return [(size, readers[value]) for size, value in zip(sizes, values)]

    def measure_edge(self) -> int:
        forward = [op for op in self.local.ops if op.origin.step == FORWARD and self.parts[op] != SHARED]
        makers = {value: self.parts[op] for op in forward for value in op.results}
        crossing = {x for op in forward for x in op.operands if makers.get(x, self.parts[op]) != self.parts[op]}
        return max(map(nbytes, crossing), default=0)

    def find_collective(self, op: Op) -> Collective | None:
        """Those that can run beside compute: on weights and their gradients, and all over the data axis."""
        if not op.kind.is_collective:
            return None
        group = op.attrs["group"]
        axes = _list_spanned_axes(self.mesh, group)
        if self.data_axis not in axes and not any(value.name in self.of_weights for value in op.results):
            return None
        received = float(received_bytes(op, 0) or 0) * len(group) / (len(group) - 1)
        return Collective(axes, received, max(nbytes(*op.operands), nbytes(*op.results)))

    def find_cause(self, op: Op) -> str:
        if op.kind.communicates and (axes := _list_spanned_axes(self.mesh, (0, *partners(op)))):
            return f"traffic over {axes[0]}"
        if op.origin.phase == "recompute":
            return RECOMPUTATION
        return PRODUCTS if flops_of(op) else OTHER_OPS


def _add(first: Bytes, second: Bytes) -> Bytes:
    return Bytes(first.fixed + second.fixed, first.sharded + second.sharded)


def _list_sharding_axes(tensor: TensorType) -> list[str]:
    return [axis.name for axes in tensor.layout.dim_axes for axis in axes] if tensor.layout else []


@cache
def _list_spanned_axes(mesh: Mesh, ranks: Sequence[int]) -> tuple[str, ...]:
    return tuple(axis.name for axis in mesh.all_axes if any(map(axis.coordinate, ranks)))


def _list_changes(program: Program) -> Iterator[tuple[int, int]]:
    memory = memory_of(program)
    before = sum(memory.inputs)
    for level in memory.levels:
        yield sum(level.after) - before, sum(level.highest) - before
        before = sum(level.after)


class _Doubler(Rewriter):
    """Only for following memory: attributes keep their sizes."""

    def __init__(self, program: Program, values: Collection[Value]) -> None:
        super().__init__(program)
        for value in values:
            self.retype(value, value.tensor.reshaped((2, *value.shape)))

    def run(self) -> Program:
        inputs = tuple(entry.with_value(self.current(entry.value)) for entry in self.program.inputs)
        return super().run().replace(inputs=inputs)

    def visit(self, op: Op) -> None:
        self.keep(op.replace(results=tuple(map(self.current, op.results))))
