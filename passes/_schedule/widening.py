"""Has the gradient of a master weight accumulated in f32, also where its cast comes only after other ops."""

from __future__ import annotations

from ircli.analysis.batch_rows import BatchRows
from ircli.ir import Op, Program, Rewriter, TensorType, Value, dtypes
from ircli.ops.elementwise import add, cast


def widen_sums(program: Program, rows: BatchRows) -> Program:
    """A half-precision sum that only leads to a cast to f32 is cast at once. It stays f32 while it is added and moved.

    Any other op on the way reads it as it was, which a partial value cannot be made again.
    """
    users, outputs = rows.users, {output.value for output in program.outputs}

    def leads_to_cast(value: Value) -> bool:
        is_wide = True
        while len(users[value]) == 1 and len(users[value][0].results) == 1 and value not in outputs:
            (op,) = users[value]
            if op.kind is cast:
                return op.results[0].dtype == "f32"
            if op.regions or (is_wide and not _passes_on(op) and value.layout and value.layout.partial):
                return False
            is_wide &= _passes_on(op)
            (value,) = op.results
        return False

    narrow = {value for value in rows.sums if value.dtype in dtypes.HALVES and leads_to_cast(value)}
    return _Widener(program, narrow).run() if narrow else program


def _passes_on(op: Op) -> bool:
    return op.kind is add or op.kind.is_reshard or op.kind.is_view


class _Widener(Rewriter):
    def __init__(self, program: Program, narrow: set[Value]) -> None:
        super().__init__(program)
        self.narrow = narrow
        self.wide: dict[Value, str] = {}  # with the dtype that it had

    def visit(self, op: Op) -> None:
        self.stand_at(op, "gradients are accumulated in f32")
        if not self.wide.keys().isdisjoint(op.operands):
            if op.kind is cast:
                del self.wide[op.operands[0]]  # those that read the cast want it in f32
                return self.replace(op.results, op.operands)
            if _passes_on(op):
                (result,) = op.results
                op = op.replace(results=[self.retype(result, _in_dtype(result, "f32"))])
                self.wide[op.results[0]] = result.dtype
            else:
                op = op.replace(operands=[self.cast(x, self.wide[x]) if x in self.wide else x for x in op.operands])
        self.keep(op)
        for value in filter(self.narrow.__contains__, op.results):
            self.replace([value], [wide := self.cast(value, "f32")])
            self.wide[wide] = value.dtype

    def cast(self, value: Value, dtype: str) -> Value:
        return self.builder.emit(cast, [value], {"dtype": dtype}, types=[_in_dtype(value, dtype)])[0]


def _in_dtype(value: Value, dtype: str) -> TensorType:
    return TensorType(value.shape, dtype, value.layout)
