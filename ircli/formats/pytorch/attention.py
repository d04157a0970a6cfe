"""Takes from attention what an export spells out and a fused kernel never holds: causal masks and repeated heads."""

from __future__ import annotations

from functools import reduce

from ircli.analysis.affine_values import Affine, AffineValues, conjuncts
from ircli.ir import Literal, Op, Program, Rewriter, Shape, Sym, Value
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ops.attention import attention
from ircli.ops.elementwise import cast, logical_and
from ircli.ops.shape import broadcast_to, reshape


def simplify_attention(program: Program) -> Program:
    if all(op.kind is not attention for op in program.walk()):
        return program
    return remove_dead_ops(_Simplifier(program).run())


class _Simplifier(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        ops = list(program.walk())
        self.producers = {value: op for op in ops for value in op.results}
        self.conditions = AffineValues(ops).conditions

    def visit(self, op: Op) -> None:
        if op.kind is not attention or not all(value.tensor.size for value in op.operands):
            return self.keep(op)
        builder, attrs = self.stand_at(op), dict(op.attrs)
        q, k, v, *masks = op.operands
        keys, values = self.find_shared_heads(k), self.find_shared_heads(v)
        if keys and values and keys[1][-3] == values[1][-3]:
            k, v = (builder.sym(x).reshape(shape).astype(y.dtype).value for (x, shape), y in ((keys, k), (values, v)))
        if masks and masks[0].dtype == "bool" and not attrs["causal"]:
            parts = self.split_mask(masks[0])
            scores = (*q.shape[:-1], k.shape[-2])
            bands = {part: band for part in parts if (band := self.find_band(part, scores)) is not None}
            earliest = max((low for each in bands.values() for low in each[0]), default=None)
            latest = min((high for each in bands.values() for high in each[1]), default=None)
            if latest is None or latest < 0 or (earliest is not None and earliest > latest):
                bands = {part: band for part, band in bands.items() if band == ([], [])}
            else:
                attrs |= {
                    "causal": True,
                    "offset": latest,
                    "window": None if earliest is None else latest - earliest + 1,
                }
            if bands:
                rest: list[Sym] = [builder.sym(part) for part in parts if part not in bands]
                masks = [reduce(logical_and, rest).value] if rest else []
        self.keep(op.replace(operands=(q, k, v, *masks), attrs=attention.bind(attrs, len(q.shape))))

    def find_shared_heads(self, x: Value) -> tuple[Value, Shape] | None:
        """If x has each head several times in a row: a value with each once, and the shape to give that."""
        batch, rest = x.shape[:-3], x.shape[-2:]
        widening = self.producers.get(x)  # f16 is read as f32
        repeated = self.look_through_reshapes(widening.operands[0] if widening and widening.kind is cast else x)
        op = self.producers.get(repeated)
        if (
            op is None
            or op.kind is not broadcast_to
            or repeated.shape[: len(batch)] + repeated.shape[-2:] != batch + rest
        ):
            return None
        heads = repeated.shape[len(batch) : -2]
        if not heads or op.operands[0].shape != (*batch, *heads[:-1], 1, *rest):
            return None
        return self.look_through_reshapes(op.operands[0]), (*batch, x.shape[-3] // heads[-1], *rest)

    def look_through_reshapes(self, x: Value) -> Value:
        while (op := self.producers.get(x)) and op.kind is reshape:
            x = op.operands[0]
        return x

    def split_mask(self, mask: Value) -> list[Value]:
        """Tensors that broadcast to the mask, and are all true just where it is."""
        found, left = {}, [mask]
        while left:
            if (x := left.pop()) not in found:
                parts = conjuncts(self.producers[x]) if x in self.producers else ()
                found[x] = not parts or any(isinstance(part, Literal) for part in parts)
                left += () if found[x] else parts
        return [x for x, is_leaf in found.items() if is_leaf]

    def find_band(self, mask: Value, scores: Shape) -> tuple[list[int], list[int]] | None:
        """Lower and upper bounds of key - query, if the mask says nothing else."""
        if mask not in self.conditions:
            return None
        conditions: list[Affine] = [each.broadcast(len(scores)) for each in self.conditions[mask]]
        batch = (0,) * (len(scores) - 2)
        lower = [-each.base for each in conditions if each.slopes == (*batch, -1, 1)]
        upper = [each.base for each in conditions if each.slopes == (*batch, 1, -1)]
        return (lower, upper) if len(lower) + len(upper) == len(conditions) else None
