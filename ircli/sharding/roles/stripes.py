"""Balances causal attention: the tokens are put in the order 0, n, 2n, ..., 1, n + 1, ..., so a shard is every n-th.

An op that may be sharded along the tokens, and does not depend on where its shard lies, takes them in any order. So
they are reordered only where they enter and leave such ops, which in a language model is as ids, labels and positions.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ircli.ir import Axis, Layout, Op, Program, Rewriter, Site, TensorType, Value, rule_of
from ircli.ir.boxes import full_box, with_span
from ircli.ir.dtypes import WIDTH
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops.attention import attention, is_causal_self_attention, key_dims, rotary
from ircli.ops.creation import arange
from ircli.ops.shape import reshape
from ircli.sharding.roles.model import Model

Striped = list[tuple[int, ...]]  # for each operand and then each result, the dimensions in that order


def can_stripe(op: Op, axis: Axis) -> bool:
    """A mask of floats may be learned, and its gradient is taken in the plain order."""
    is_plain = is_causal_self_attention(op) and all(mask.dtype == "bool" for mask in op.operands[3:])
    return is_plain and op.operands[0].shape[-2] % axis.size == 0


class Stripes:
    """The ops that take their tokens in stripes: some attentions, and all that activations lead to from there."""

    def __init__(self, model: Model, attentions: Sequence[Op], axis: Axis) -> None:
        self.model, self.axis = model, axis
        self.ops: dict[Op, Striped] = {}
        left = [(op.results[0], len(op.results[0].shape) - 2) for op in attentions]
        seen = set(left)
        while left:
            value, dim = left.pop()
            for op in filter(None, (model.flow.producers.get(value), *model.flow.users[value])):
                if op not in self.ops and (found := self.follow(op, value, dim)):
                    self.ops[op] = found
                    reached = [(x, at) for x, dims in zip(op.operands + op.results, found) for at in dims]
                    left += [each for each in reached if each[0] in model.activations and each not in seen]
                    seen.update(reached)

    def follow(self, op: Op, value: Value, dim: int) -> Striped | None:
        """None if the op needs that dimension of the value in the plain order."""
        tensors = op.operands + op.results
        if op.regions or op.kind.effects or not all(type(x.type) is TensorType for x in tensors):
            return None
        if op.kind.is_reshard:
            return [(dim,), (dim,)] if len(tensors) == 2 else None
        rule, position = rule_of(op), tensors.index(value)
        labels = rule.operands + rule.results
        if op.kind is attention and can_stripe(op, self.axis):
            rows = [[at for at, each in enumerate(dims) if each == labels[0][-2]] for dims in labels]
            found = [(*own, *([] if key is None else [key])) for own, key in zip(rows, key_dims(op))]
            return found if dim in found[position] else None
        if len(factors := labels[position][dim]) != 1 or factors[0] in rule.whole | rule.pinned.keys():
            return None
        if any(factors[0] in each for each in rule.compound):
            return None
        found = [tuple(at for at, each in enumerate(dims) if each == factors) for dims in labels]
        return found if _counts_from_offset(op) or not _depends_on_position(op, found) else None

    def list_reordered(self) -> Iterator[Value]:
        """The values that are made in one order and read in another."""
        program, wanted = self.model.program, dict[Value, set[tuple[int, ...]]]()
        for op in program.ops:
            for value, dims in zip(op.operands + op.results, self.ops[op]) if op in self.ops else ():
                wanted.setdefault(value, set()).add(dims)
            for value in () if op in self.ops else (*op.reads(), *op.results):
                wanted.setdefault(value, set()).add(())
        ports = [*program.inputs, *(() if program.plan.train.loss else program.outputs)]
        for port in ports:
            wanted.setdefault(port.value, set()).add(())
        return (value for value, orders in wanted.items() if len(orders) > 1)

    def count_bytes(self) -> float:
        """What a rank receives as tokens are reordered. It computes positions and tables for itself."""
        activations, train, ranks = self.model.activations, self.model.program.plan.train, self.axis.size
        moved = (x for x in self.list_reordered() if x in activations.from_data)
        sizes = (x.tensor.size * WIDTH[x.dtype] * (2 if train.loss and x in activations else 1) for x in moved)
        return sum(sizes) * (ranks - 1) / ranks**2

    def apply(self) -> Program:
        """The ops that stay keep their results."""
        old = {value for op in self.model.program.walk() for value in op.results}
        return remove_dead_ops(_Striper(self).run(), lambda op: bool(op.results) and old.isdisjoint(op.results))


def _counts_from_offset(op: Op) -> bool:
    """Such an op can be told its positions instead."""
    return op.kind is rotary and len(op.operands) == 1


def _depends_on_position(op: Op, striped: Striped) -> bool:
    if op.kind.local_rule is None:
        return False

    def attrs_at(index: int) -> object:
        boxes, count = [full_box(x.shape) for x in op.operands + op.results], len(op.operands)
        for position, dims in enumerate(striped):
            for dim in dims:
                boxes[position] = with_span(boxes[position], dim, (index, index + 1))
        site = Site(tuple(x.shape for x in op.operands), tuple(boxes[:count]), tuple(boxes[count:]))
        return op.kind.local_rule and op.kind.local_rule(site, **op.attrs)

    return attrs_at(0) != attrs_at(1)


class _Striper(Rewriter):
    """Each result is put back in the plain order at once. Where nothing reads that, it is dropped afterwards."""

    def __init__(self, stripes: Stripes) -> None:
        super().__init__(stripes.model.program)
        self.ops, self.axis = {op.results: dims for op, dims in stripes.ops.items()}, stripes.axis
        self.from_data = set(stripes.model.activations.from_data)
        self.striped: dict[tuple[Value, tuple[int, ...]], Value] = {}
        self.positions: dict[tuple[int, int], Value] = {}

    def visit(self, op: Op) -> None:
        if op.results not in self.ops:
            return self.keep(op)
        self.stand_at(op, f"causal work is balanced over {self.axis}")
        dims, attrs = self.ops[op.results], dict(op.attrs)
        operands = [
            self.stripe(x, own, is_mask=op.kind is attention and i > 2)
            for i, (x, own) in enumerate(zip(op.operands, dims))
        ]
        has_rows = bool(operands) and len(operands[0].shape) - 2 in dims[0]
        if op.kind is attention and attrs["causal"] and has_rows:
            attrs["stripes"] = self.axis.size
        elif _counts_from_offset(op) and has_rows:
            size, offset = key = operands[0].shape[-2], attrs["offset"]
            if key not in self.positions:
                self.positions[key] = self.builder.call(arange, size=size, offset=offset).value
            operands.append(self.stripe(self.positions[key], (0,)))
            attrs["offset"] = 0
        self.keep(op.replace(operands=operands, attrs=attrs))
        for y, own in zip(op.results, dims[len(op.operands) :]):
            plain = self.reorder(y, own, back=True, is_sharded=True)
            self.replace([y], [plain])
            self.striped[plain, own] = y
            self.from_data.add(plain)

    def stripe(self, x: Value, dims: tuple[int, ...], is_mask: bool = False) -> Value:
        if (x, dims) not in self.striped:
            self.striped[x, dims] = self.reorder(x, dims, back=False, is_sharded=x in self.from_data and not is_mask)
        return self.striped[x, dims]

    def reorder(self, value: Value, dims: tuple[int, ...], back: bool, is_sharded: bool) -> Value:
        builder, x, shape = self.builder, self.builder.sym(value), value.shape
        builder.stem = value.name
        for dim in dims:
            sizes = (shape[dim] // self.axis.size, self.axis.size)[:: -1 if back else 1]
            x = x.reshape((*shape[:dim], *sizes, *shape[dim + 1 :]))
            x = x.transpose((*range(dim), dim + 1, dim, *range(dim + 2, x.ndim)))
            layout = Layout(self.program.mesh, tuple((self.axis,) if at == dim else None for at in range(len(shape))))
            type_ = value.tensor.laid_out(layout if is_sharded else None)
            x = builder.sym(builder.emit(reshape, [x.value], {"shape": shape}, types=[type_])[0])
        return x.value
