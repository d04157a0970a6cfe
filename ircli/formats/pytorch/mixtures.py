"""Takes the sort out of a mixture of experts, which couples all rows of the batch though no result depends on it.

transformers sorts the tokens by expert, works on each row, and puts the rows back. Ops that work row by row commute
with a permutation, so they may as well work on the rows as they were. Then the batch gets its own dimension back, so
that the sequences and their tokens can be sharded apart. Whatever is not of this form stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.analysis.dimensions import Dataflow
from ircli.analysis.routed_rows import find_row_operands
from ircli.formats.pytorch.aten.sorted_runs import index_limit
from ircli.ir import Literal, Number, Op, OpDef, Program, Rewriter, Shape, Value
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops import reduction, shape
from ircli.ops.contraction import linear
from ircli.ops.elementwise import floor_divide, less, where
from ircli.ops.experts import gather_matmul
from ircli.ops.indexing import argsort, embedding, segment_sum, top_k
from ircli.ops.lib.shapes import repeat_elements
from ircli.ops.nn import softmax

# Beside pointwise ops, those that take more leading dimensions with no other change than to `axis` or `shape`.
_TAKE_A_BATCH = {linear, softmax, top_k, reduction.sum_, gather_matmul, embedding}
_TAKE_A_BATCH |= {shape.reshape, shape.broadcast_to, shape.split, shape.slice_}


def simplify_mixtures(program: Program) -> Program:
    if not any(op.kind is gather_matmul for op in program.ops):
        return program
    return remove_dead_ops(_Unflattener(remove_dead_ops(_Unsorter(program).run())).run())


class _Unsorter(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.producers = Dataflow(program.ops).producers
        self.unsorted: dict[tuple[Value, Value], Value] = {}  # by the order that it was in

    def made_by(self, value: Value, kind: OpDef) -> Op | None:
        op = self.producers.get(value)
        return op if op and op.kind is kind and op.attrs.get("offset") is None else None

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.kind is segment_sum and self.undoes_sort(op):
                x, order = op.operands
                for inner in self.program.ops:  # in order, so that no chain is followed by recursion
                    if inner is op:
                        break
                    if inner.results and inner.results[0].shape[:1] == order.shape:
                        self.unsort(inner, order)
                if (x, order) in self.unsorted:
                    self.replace(op.results, [self.unsorted[x, order]])
                    continue
            super().visit_all([op])

    def undoes_sort(self, op: Op) -> bool:
        order = op.operands[1]
        fits = order.shape == (op.attrs["size"],) and op.attrs["offset"] is None
        return fits and self.made_by(order, argsort) is not None

    def unsort(self, op: Op, order: Value) -> None:
        """Notes what the op's results were before the sort, if they are rows in that order."""
        builder, found = self.stand_at(op), None
        ids = self.without_wrap(op.operands[-1]) if op.kind.looks_up and op.attrs["offset"] is None else None
        first = builder.sym(self.current(op.operands[0])) if op.operands else None
        if first and ids is order and first.shape[:1] == order.shape and (op.kind is embedding or first.ndim == 1):
            found = [first.value]
        elif first and ids and op.kind is embedding and (count := self.repeats(ids, order, first.shape[0])):
            found = [repeat_elements(first, count, 0).value]
        else:
            operands = [*op.operands[:-1], ids] if ids else op.operands
            value = next((x for x in operands if (x, order) in self.unsorted), None)
            has_rows = value and find_row_operands(op.replace(operands=operands), value, order.shape)
            if has_rows and all(has == ((x, order) in self.unsorted) for x, has in zip(operands, has_rows)):
                before = [self.unsorted.get((x, order)) or self.current(x) for x in operands]
                found = list(builder.emit(op.kind, before, op.attrs))
        self.unsorted.update(((result, order), value) for result, value in zip(op.results, found or ()))

    def repeats(self, ids: Value, order: Value, rows: int) -> int:
        """k, if the ids are `order // k`, and so name each of the rows k times."""
        op = self.made_by(ids, floor_divide)
        count = op and op.operands[0] is order and _number(op.operands[1])
        return count if type(count) is int and count * rows == order.shape[0] else 0

    def without_wrap(self, ids: Value) -> Value:
        """An index that is never negative needs no `where(i < 0, i + n, i)`."""
        choice = self.made_by(ids, where)
        test = choice and self.made_by(choice.operands[0], less)
        if not choice or not test or test.operands[0] is not choice.operands[2] or _number(test.operands[1]) != 0:
            return ids
        return test.operands[0] if index_limit(test.operands[0], self.producers.get) else ids


class _Unflattener(Rewriter):
    """Follows [batch * tokens, ...] from where a mixture's input is flattened, as [batch, tokens, ...]."""

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        flow = Dataflow(program.ops)
        self.starts: set[Op] = set()
        for product in (op for op in program.ops if op.kind is gather_matmul):
            op = flow.producers.get(product.operands[0])
            while op and len(op.operands) == 1:
                before = flow.producers.get(op.operands[0])
                if _flattens_batch(op) and not (before and before.kind is shape.broadcast_to):  # a token's copies
                    self.starts.add(op)
                    break
                op = before
        self.batched: dict[Value, Value] = {}

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            made = (self.current(op.operands[0]),) if op in self.starts else self.with_batch(op)
            if made is None:
                super().visit_all([op])
                continue
            for result, value in zip(op.results, made):
                self.replace([result], [self.stand_at(op).sym(value).reshape(result.shape).value])
                if value.shape != result.shape:
                    self.batched[result] = value

    def with_batch(self, op: Op) -> tuple[Value, ...] | None:
        value = next((x for x in op.operands if x in self.batched), None)
        if value is None or not (op.kind.is_pointwise or op.kind in _TAKE_A_BATCH):
            return None
        builder, attrs, batch = self.stand_at(op), dict(op.attrs), self.batched[value].shape[0]
        if op.kind is shape.reshape:
            wanted = op.results[0].shape
            if wanted and wanted[0] != batch and wanted[0] % batch == 0:
                wanted = _with_batch(wanted, batch)
            return (builder.sym(self.batched[value]).reshape(wanted).value,)
        has_rows = find_row_operands(op, value, value.shape[:1])
        if (
            has_rows is None
            or (op.kind in (embedding, gather_matmul) and has_rows[-2])
            or (any(has_rows[1:]) and op.kind is linear)
        ):
            return None
        if "axis" in attrs:
            axis = attrs["axis"]
            attrs["axis"] = tuple(each + 1 for each in axis) if isinstance(axis, tuple) else axis + 1
        if "shape" in attrs:
            attrs["shape"] = _with_batch(op.results[0].shape, batch)
        operands = [
            builder.sym(self.batched.get(x) or self.current(x)).reshape(_with_batch(x.shape, batch)).value
            if has
            else self.current(x)
            for x, has in zip(op.operands, has_rows)
        ]
        return builder.emit(op.kind, operands, attrs)


def _flattens_batch(op: Op) -> bool:
    before = op.operands[0].shape if op.kind is shape.reshape else ()
    return len(before) == 3 and min(before) > 1 and op.results[0].shape == (before[0] * before[1], before[2])


def _with_batch(flat: Shape, batch: int) -> Shape:
    return (batch, flat[0] // batch, *flat[1:])


def _number(value: Value) -> Number | None:
    return value.number if isinstance(value, Literal) else None
