"""Which values share memory. The report predicts by these rules, and the simulator measures by them."""

from __future__ import annotations

from ircli.ir import Op, Program, Value
from ircli.ops.elementwise import cast


def viewed_operands(op: Op) -> tuple[Value, ...]:
    """The operands whose memory the results share, and keep alive. There are none if the results are new tensors."""
    kind = op.kind
    if kind.writes is not None:
        return (op.operands[kind.writes],)
    if kind.is_view or kind.forwards or (kind is cast and op.operands[0].dtype == op.results[0].dtype):
        return op.operands
    return ()


def buffer_owners(program: Program) -> dict[Value, Value]:
    """The first value in the buffer of each input, and of each result of a write or a reshard."""
    first: dict[object, Value] = {}  # copies of one outside tensor share its buffer
    found = {entry.value: first.setdefault((entry.name, entry.shard), entry.value) for entry in program.inputs}
    for op in program.walk():
        if op.kind.writes is not None or op.kind.is_reshard:
            source = op.operands[op.kind.writes or 0]
            found[op.results[0]] = found.get(source, source)
    return found


def written_in_place(program: Program) -> set[Value]:
    """The values that take the place of the inputs which they update."""
    values = {output.value for output in program.outputs if output.update}
    for op in reversed(program.ops):
        if op.results and op.results[0] in values:
            values.update(value for value in viewed_operands(op) if nbytes(value) == nbytes(op.results[0]))
    return values


def nbytes(*values: Value) -> int:
    return sum(tensor.nbytes for value in values for tensor in value.type.tensors)
