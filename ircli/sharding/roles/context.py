"""Context parallelism: each attention gathers keys and values, or trades tokens for heads, whichever receives less."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ircli.ir import Axis, Layout, Op, Program, Rewriter, Value, rule_of
from ircli.ir.dtypes import WIDTH
from ircli.ir.layout import Axes
from ircli.ir.mesh import count_shards
from ircli.ops.attention import attention
from ircli.ops.structure import reshard, reshard_with_gradient
from ircli.sharding.axes import is_free
from ircli.sharding.propagation.strategies import settle
from ircli.sharding.reshard.routes import route
from ircli.sharding.roles.model import Model
from ircli.sharding.roles.stripes import Stripes, can_stripe

_Dims = tuple[Axes, ...]  # of the heads, the tokens and the features


class _Choice(NamedTuple):
    """The bytes that a rank receives either way, and how q, k and v lie before and after a trade."""

    gather: float
    trade: float
    before: Sequence[_Dims]
    after: Sequence[_Dims]


def lay_out_attention(program: Program, axis: Axis) -> Program:
    """The tokens are sharded over `axis`. A gather is left to the layout search, which finds it by itself."""
    if all(op.kind is not attention for op in program.ops):
        return program
    model = Model(program)
    sharded = [op for op in program.ops if op.kind is attention and _has_tokens(model, op.operands[0])]
    choices = {op: _compare(model, op, axis) for op in sharded}
    trading = {op for op, choice in choices.items() if choice.trade <= choice.gather}
    unbalanced = [op for op in sharded if op not in trading and _is_unbalanced(op, axis)]
    trading.update(op for op in unbalanced if not can_stripe(op, axis) and choices[op].trade < inf)
    striped = [op for op in unbalanced if can_stripe(op, axis)]
    stripes = Stripes(model, striped, axis)
    if sum(choices[op].trade - choices[op].gather for op in striped) <= stripes.count_bytes():
        trading.update(striped)
    else:
        program = stripes.apply()
    return _Trader(program, {op.results[0]: choices[op] for op in trading}, axis).run()


def _has_tokens(model: Model, x: Value) -> bool:
    return model.tokens.get(x) == len(x.shape) - 2


def _is_unbalanced(op: Op, axis: Axis) -> bool:
    """Under a window that fits in a shard, all ranks but the first have equal work."""
    return op.attrs["causal"] and (op.attrs["window"] or inf) * axis.size > op.operands[0].shape[-2]


def _compare(model: Model, op: Op, axis: Axis) -> _Choice:
    mesh, train, (q, k, v) = model.program.mesh, model.program.plan.train, op.operands[:3]
    batch = ((),) * (len(q.shape) - 3)

    def lay_out(heads: Axes) -> list[_Dims]:
        layout = Layout(mesh, (*batch, heads, (), ()))
        needs = settle(rule_of(op), mesh, (), (layout, *[None] * len(op.operands[1:])), (layout,)).needs
        return [need.dim_axes[-3:] for need in needs[:3]]

    def count_bytes(x: Value, source: _Dims, target: _Dims) -> float:
        nbytes = route(x.tensor.bare, Layout(mesh, batch + source), (Layout(mesh, batch + target),)).nbytes
        return nbytes * WIDTH[train.precision or x.dtype] / WIDTH[x.dtype]

    heads = _head_axes(model, q, axis)
    gathered, after = lay_out(heads), lay_out((*heads, axis))
    before = [(dims[0], (axis,) if _has_tokens(model, x) else (), ()) for x, dims in zip((q, k, v), gathered)]
    gather = sum(map(count_bytes, (k, v), before[1:], gathered[1:]))
    trade = sum(map(count_bytes, (q, k, v), before, after)) + count_bytes(op.results[0], after[0], before[0])
    if q.shape[-3] % (shards := count_shards(gathered[0][0]) * axis.size) or count_shards(after[0][0]) < shards:
        trade = inf
    if train.loss:  # the gradients go back, and what is not kept comes again
        gather *= 2 + bool(train.recompute or axis.name in train.regather)
        trade *= 2 + bool(train.recompute)
    return _Choice(gather, trade, before, after)


def _head_axes(model: Model, q: Value, context: Axis) -> Axes:
    """The axes that shard the heads already, by a role or by `shard`."""
    reach = model.flow.follow([(q, len(q.shape) - 3)], model.activations.__contains__)
    found = (x.layout.dim_axes[dim] for x, dim in reach.dims.items() if x.layout and x.layout.dims)
    return max((axes for axes in found if is_free(context, axes)), key=count_shards, default=())


class _Trader(Rewriter):
    """The gradients of q, k and v trade back at once, or the products before them would be left partial."""

    def __init__(self, program: Program, choices: dict[Value, _Choice], axis: Axis) -> None:
        super().__init__(program)
        self.choices, self.reason = choices, f"attention trades tokens for heads over {axis}"

    def visit(self, op: Op) -> None:
        if op.kind is not attention or op.results[0] not in self.choices:
            return self.keep(op)
        builder, choice, operands = self.stand_at(op, self.reason), self.choices[op.results[0]], list(op.operands)
        for kind, layouts in ((reshard_with_gradient, choice.before), (reshard, choice.after)):
            for index, (x, dims) in enumerate(zip(op.operands, layouts)):
                builder.stem = x.name
                layout = Layout(op.mesh or self.program.mesh, (*[None] * (len(x.shape) - 3), *dims))
                (operands[index],) = builder.emit(kind, [operands[index]], types=[x.tensor.laid_out(layout)])
        self.keep(op.replace(operands=operands))
