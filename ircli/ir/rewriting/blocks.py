"""An op in blocks: other ops that compute it, and can shard a dimension which it cannot."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from ircli.ir.attrs import Attrs
from ircli.ir.builder import Builder
from ircli.ir.graph import Block, Op, Value
from ircli.ir.opdef import OpDef
from ircli.ir.rewriting.rewriter import adopt_results
from ircli.ir.types import Type


@cache
def trace_blocks(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, along: int, count: int) -> Block | None:
    """The op on `count` blocks of its first operand's dimension `along`, if it has such a form."""
    builder = Builder()
    args = tuple(builder.value(type_) for type_ in operands)
    yields = _build(builder, kind, args, attrs, along, count) if all(value.tensor.size for value in args) else []
    return Block(tuple(builder.ops), tuple(yields), args) if yields else None


def cut_into_blocks(op: Op, along: int, count: int, builder: Builder) -> list[Op]:
    """Ops that define the very results of an op that has such a form."""
    builder.origin = op.origin._replace(reason=op.origin.reason or f"part of {op.kind.name}, in {count} blocks")
    builder.stem = op.results[0].name
    with builder.region() as ops:
        return adopt_results(ops, _build(builder, op.kind, op.operands, op.attrs, along, count), op.results, builder)


def _build(
    builder: Builder, kind: OpDef, operands: Sequence[Value], attrs: Attrs, along: int, count: int
) -> list[Value]:
    assert kind.block_rule is not None
    return [result.value for result in kind.block_rule(along, count, *map(builder.sym, operands), **attrs) or ()]
