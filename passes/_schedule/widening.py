"""Has the gradient of a master weight accumulated in f32, also where its cast comes only after other ops."""

from __future__ import annotations

from collections.abc import Iterable

from ircli.ir import Op, Program, Rewriter, TensorType, Value, dtypes
from ircli.ir.rewriting.uses import users_of
from ircli.ops.elementwise import add, cast
from ircli.ops.indexing import segment_sum
from ircli.ops.reduction import sum_


def widen_sums(program: Program, sums: Iterable[Value]) -> Program:
    """A half-precision sum that is only added up and moved on its way to a cast to f32 is cast at once."""
    users, outputs = users_of(program.ops), {output.value for output in program.outputs}

    def leads_to_cast(value: Value) -> bool:
        while len(users[value]) == 1 and value not in outputs:
            (op,) = users[value]
            if op.kind is cast or not _passes_on(op):
                return op.kind is cast and op.results[0].dtype == "f32"
            (value,) = op.results
        return False

    narrow = {value for value in sums if value.dtype in dtypes.HALVES and leads_to_cast(value)}
    return _Widener(program, narrow).run() if narrow else program


def _passes_on(op: Op) -> bool:
    kind = op.kind
    return len(op.results) == 1 and (kind in (add, sum_, segment_sum) or kind.is_reshard or kind.is_view)


class _Widener(Rewriter):
    def __init__(self, program: Program, narrow: set[Value]) -> None:
        super().__init__(program)
        self.narrow = narrow
        self.wide: set[Value] = set()

    def visit(self, op: Op) -> None:
        if not self.wide.isdisjoint(op.operands):
            if op.kind is cast:
                return self.replace(op.results, op.operands)
            op = op.replace(results=[self.retype(value, _wide(value)) for value in op.results])
            self.wide.update(op.results)
        self.keep(op)
        for value in filter(self.narrow.__contains__, op.results):
            builder = self.stand_at(op, "gradients are accumulated in f32")
            wide = builder.emit(cast, [value], {"dtype": "f32"}, types=[_wide(value)])
            self.replace([value], wide)
            self.wide.update(wide)


def _wide(value: Value) -> TensorType:
    return TensorType(value.shape, "f32", value.layout)
