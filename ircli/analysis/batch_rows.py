"""Follows the rows of the batch through a lowered program, to find what can be done micro-batch by micro-batch."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NoReturn

from ircli.analysis.activations import Activations
from ircli.analysis.dimensions import Dataflow, find_batch, link_by_rule
from ircli.ir import Op, Program, Site, Value, rule_of
from ircli.ir.boxes import full_box
from ircli.ir.dtypes import WIDTH
from ircli.ir.layout import Axes
from ircli.ir.rewriting.uses import users_of
from ircli.ir.signatures import signature_of
from ircli.ops.elementwise import cast
from ircli.ops.expert_parallel import TRAVEL
from ircli.ops.nn import dropout
from ircli.ops.structure import mesh_reduce_scatter
from ircli.support.errors import InputError, Location

Dims = tuple[int | None, ...]  # for each operand and then each result, the dimension that holds the rows


def crosses_meshes(op: Op) -> bool:
    return op.kind.is_reshard and op.operands[0].layout is not None and op.operands[0].layout.mesh is not op.mesh


def sharding_axes(value: Value, dim: int) -> Axes:
    return value.layout.dim_axes[dim] if value.layout else ()


def row_dims(op: Op, position: int, dim: int, batch: int) -> Dims | None:
    """Where an op has the rows, given that its operand or result number `position` has them along `dim`.

    None if it mixes rows other than by summing over them.
    """
    if op.kind.is_reshard:
        return dim, dim
    if op.regions or op.kind.accepts_stacks:
        return None
    rule = rule_of(op)
    link = link_by_rule(rule, position, dim)
    if link is None or link.size % batch or (link.reduces and rule.reduction != "sum"):
        return None
    return link.dims


def site_of(op: Op, dims: Dims, start: int, stop: int, of: int) -> Site:
    """The op's site if the batch had only the rows from `start` to `stop` out of `of`."""
    boxes = []
    for value, dim in zip(op.operands + op.results, dims):
        box = list(full_box(value.shape))
        if dim is not None:
            box[dim] = (value.shape[dim] * start // of, value.shape[dim] * stop // of)
        boxes.append(tuple(box))
    inputs = len(op.operands)
    return Site(tuple(value.shape for value in op.operands), tuple(boxes[:inputs]), tuple(boxes[inputs:]))


def depends_on_position(op: Op, dims: Dims, batch: int) -> bool:
    rule = op.kind.local_rule
    return rule is not None and len({repr(rule(site_of(op, dims, i, i + 1, batch), **op.attrs)) for i in (0, 1)}) > 1


def batch_rows(program: Program, scatters: bool, where: Location) -> BatchRows:
    forward = program.replace(ops=tuple(op for op in program.ops if op.origin.phase == "forward"))
    found = find_batch(forward, Dataflow(forward.ops), Activations(forward, program))
    data = {entry.value for entry in program.inputs if not entry.param}
    batched = {value: dim for value, dim in found.items() if value in data}
    rows = BatchRows(program, batched, scatters) if batched else None
    if rows is None or not rows.body:
        message = "no input has rows that meet a weight, so there is nothing to split into micro-batches"
        raise InputError(message, where, "the batch is in `inputs`, not `params`")
    return rows


class BatchRows:
    """Sorts the ops of a step into three parts.

    `early` ops need no weight or no row: they run once, and a micro-batch takes or remakes its rows of them.
    `body` ops run per micro-batch. Their `sums` over the rows are accumulated, the rows that the step yields are
    `joined` along their dimension, and `late` ops then run once.
    """

    def __init__(self, program: Program, batched: Mapping[Value, int], scatters: bool) -> None:
        self.batch = next(value.shape[dim] for value, dim in batched.items())
        self.early: list[Op] = []
        self.body: dict[Op, Dims] = {}
        self.late: list[Op] = []
        self.sums: dict[Value, Op] = {}
        self.joined: dict[Value, int] = {}
        self._rows = dict(batched)
        self._heavy = {entry.value for entry in program.inputs if entry.is_weight}
        self._totals: dict[Value, Op] = {}  # what follows from a sum, with the op that made the sum
        self.users = users_of(program.ops)
        self._outputs = {output.value for output in program.outputs}
        self._scatters = scatters
        self._dims: dict[Hashable, Dims | None] = {}  # of ops that are alike
        for op in program.ops:
            if op not in self.body:
                self._sort(op)
        for output in program.outputs:
            if self.per_micro_batch(output.value):
                self.joined[output.value] = self._rows[output.value]

    def per_micro_batch(self, value: Value) -> bool:
        return value in self._rows and value in self._heavy

    def _sort(self, op: Op) -> None:
        reads, rows = op.reads(), self._rows
        if not self._totals.keys().isdisjoint(reads):
            return self._add_late(op, reads)
        with_rows = tuple(map(rows.get, reads))
        has_rows = with_rows.count(None) < len(reads)
        heavy = not self._heavy.isdisjoint(reads) or (has_rows and (op.kind.flop_rule or op.kind in TRAVEL))
        if heavy:
            self._heavy.update(op.results)
        if op.kind.is_reshard and self._moves_yielded_rows(op):
            self.joined[op.operands[0]], self._totals[op.results[0]] = self._rows[op.operands[0]], op
            return self.late.append(op)
        if op.regions and has_rows and heavy:
            hint = "set train.micro_batches=1"
            raise InputError(f"micro-batches cannot pass through this `{op.kind.name}`", op.location, hint)
        if (key := (op.signature or signature_of(op), with_rows)) not in self._dims:
            self._dims[key] = self._row_dims(op, [(i, dim) for i, dim in enumerate(with_rows) if dim is not None])
        if (dims := self._dims[key]) is None:
            if any(map(self.per_micro_batch, reads)):
                self._refuse(op, "it neither keeps them apart, as the major part of a dimension, nor sums over them")
            return self.early.append(op)
        if heavy:
            self.body[op] = dims
        else:
            self.early.append(op)
        for value, dim in zip(op.results, dims[len(op.operands) :]):
            if dim is not None:
                rows[value] = dim
            elif heavy:
                total = self._follow_sum(value)
                self.sums[total], self._totals[total] = op, op

    def _moves_yielded_rows(self, op: Op) -> bool:
        """Rows that change ranks only to be yielded do so once, and each rank can still split its own."""
        if not self._only_yields(op) or not self.per_micro_batch(value := op.operands[0]):
            return False
        return sharding_axes(value, self._rows[value]) != sharding_axes(op.results[0], self._rows[value])

    def _only_yields(self, op: Op) -> bool:
        return op.kind.is_reshard and all(map(self._only_yields, self.users[op.results[0]]))

    def _row_dims(self, op: Op, with_rows: Sequence[tuple[int, int]]) -> Dims | None:
        """Where the op has the rows, if that suits all operands that have any, and it treats every row alike."""
        dims = row_dims(op, *with_rows[0], self.batch) if with_rows and not op.regions else None
        if dims is None or any(dims[index] != dim for index, dim in with_rows):
            return None
        return None if op.kind is not dropout and depends_on_position(op, dims, self.batch) else dims

    def _add_late(self, op: Op, reads: Sequence[Value]) -> None:
        """The op reads what follows from a sum."""
        source = next(filter(None, map(self._totals.get, reads)))
        if not self._rows.keys().isdisjoint(reads) and any(map(self.per_micro_batch, reads)):
            self._refuse(source, f"{op.kind.name} needs its result for the full batch")
        for value in op.results:
            self._totals[value] = source
        self.late.append(op)

    def _follow_sum(self, value: Value) -> Value:
        """A sum is widened, and with ZeRO 2 scattered, in each micro-batch: what is accumulated is the result."""
        chain: list[Op] = []
        length, last = 0, value
        while len(self.users[last]) == 1 and last not in self._outputs and _is_linear_step(op := self.users[last][0]):
            chain.append(op)
            widens = op.kind is cast and WIDTH[op.results[0].dtype] > WIDTH[last.dtype]
            if widens or (self._scatters and op.kind is mesh_reduce_scatter):
                length = len(chain)
            if op.kind.is_reshard and not self._scatters:
                break
            last = op.results[0]
        self.body.update((op, (None, None)) for op in chain[:length])
        self._heavy.update(op.results[0] for op in chain[:length])
        return chain[length - 1].results[0] if length else value

    def _refuse(self, op: Op, why: str) -> NoReturn:
        module = f" in {op.origin.module}" if op.origin.module else ""
        part = f" ({op.origin.reason})" if op.origin.reason else ""
        message = f"{op.kind.name}{module}{part} couples the rows of the batch: {why}"
        raise InputError(message, op.location, "it needs the full batch; set train.micro_batches=1")


def find_scatters(unscattered: BatchRows, scattered: BatchRows) -> dict[Value, list[Op]]:
    """For each sum that ZeRO 2 scatters, the ops that lead to what it then accumulates."""
    following = {op.operands[0]: op for op in unscattered.late if op in scattered.body}
    found: dict[Value, list[Op]] = {}
    for value in filter(following.__contains__, unscattered.sums):
        ops = found[value] = [following[value]]
        while ops[-1].results[0] in following:
            ops.append(following[ops[-1].results[0]])
    return found


def _is_linear_step(op: Op) -> bool:
    if len(op.operands) != 1 or len(op.results) != 1 or op.regions or crosses_meshes(op):
        return False
    return op.attrs.get("reduce", "sum") == "sum" if op.kind.is_reshard else (0,) in rule_of(op).linear
