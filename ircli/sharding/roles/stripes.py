"""Balances causal attention: the tokens are put in the order 0, n, 2n, ..., 1, n + 1, ..., so a shard is every n-th.

An op that may be sharded along the tokens, and does not depend on where its shard lies, takes them in any order. So
they are reordered only where they enter and leave such ops, which in a language model is as ids, labels and positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

from ircli.analysis.dimensions import Dataflow
from ircli.ir import Attrs, Axis, Layout, Op, OpDef, Program, Rewriter, TensorType, Type, Value, rule_of, trace
from ircli.ir.dtypes import WIDTH
from ircli.ir.op_rules import depends_on_place, types_of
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


def _spread(
    flow: Dataflow,
    seeds: Iterable[tuple[Value, int]],
    follow: Callable[[Op, Value, int], Striped | None],
    spreads: Callable[[Value], bool],
) -> dict[Op, Striped | None]:
    """The ops that some dimensions lead to. None marks those that need the plain order."""
    ops, left = dict[Op, Striped | None](), list(seeds)
    seen = set(left)
    while left:
        value, dim = left.pop()
        for op in filter(None, (flow.producers.get(value), *flow.users.get(value, ()))):
            if not ops.get(op):
                ops[op] = follow(op, value, dim)
                reached = [(x, at) for x, dims in zip(op.operands + op.results, ops[op] or ()) for at in dims]
                left += [each for each in reached if spreads(each[0]) and each not in seen]
                seen.update(reached)
    return ops


def _find_any_order(op: Op, value: Value, dim: int, is_told: bool = False) -> Striped | None:
    """The dimensions that go with one of the value, if the op takes them in any order or `is_told` their positions."""
    tensors = op.operands + op.results
    if op.regions or op.kind.effects or not all(type(x.type) is TensorType for x in tensors):
        return None
    if op.kind.is_reshard:
        return [(dim,), (dim,)] if len(tensors) == 2 else None
    rule, position = rule_of(op), tensors.index(value)
    labels = rule.operands + rule.results
    factors = labels[position][dim]
    if not factors and op.kind.expansion and not op.kind.selects:
        return _find_inside(op.kind, types_of(op.operands), op.attrs, position, dim)
    if len(factors) != 1 or factors[0] in rule.whole.union(rule.pinned, *rule.compound):
        return None
    if depends_on_place(op, factors[0]) and not is_told:
        return None
    return [tuple(at for at, each in enumerate(dims) if each == factors) for dims in labels]


@cache
def _find_inside(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, position: int, dim: int) -> Striped | None:
    inside = trace(kind, operands, attrs)
    tensors = inside.args + inside.yields
    orders: dict[Value, tuple[int, ...]] = {tensors[position]: (dim,)}
    for op, found in _spread(Dataflow(inside.ops), [(tensors[position], dim)], _find_any_order, lambda x: True).items():
        if found is None or any(orders.setdefault(x, own) != own for x, own in zip(op.operands + op.results, found)):
            return None
    return [orders.get(x, ()) for x in tensors]


class Stripes:
    """The ops that take their tokens in stripes: some attentions, and all that activations lead to from there."""

    def __init__(self, model: Model, attentions: Sequence[Op], axis: Axis) -> None:
        self.model, self.axis = model, axis
        seeds = [(op.results[0], len(op.results[0].shape) - 2) for op in attentions]
        reached = _spread(model.flow, seeds, self.follow, model.activations.__contains__)
        self.ops = {op: found for op, found in reached.items() if found}

    def follow(self, op: Op, value: Value, dim: int) -> Striped | None:
        if op.kind is not attention or not can_stripe(op, self.axis):
            return _find_any_order(op, value, dim, is_told=_counts_from_offset(op))
        rows = _find_any_order(op, op.results[0], len(op.results[0].shape) - 2, is_told=True) or ()
        found = [own if key is None else (*own, key) for own, key in zip(rows, key_dims(op))]
        return found if found and dim in found[(op.operands + op.results).index(value)] else None

    def list_reordered(self) -> Iterator[Value]:
        """The values that are made in one order and read in another."""
        program, wanted = self.model.program, dict[Value, set[tuple[int, ...]]]()
        for op in program.ops:
            for value, dims in zip(op.operands + op.results, self.ops[op]) if op in self.ops else ():
                wanted.setdefault(value, set()).add(dims)
            for value in () if op in self.ops else (*op.reads(), *op.results):
                wanted.setdefault(value, set()).add(())
        outputs = [] if program.plan.train.loss else [output.value for output in program.outputs]
        for value in (*self.model.inputs, *outputs):
            wanted.setdefault(value, set()).add(())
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
