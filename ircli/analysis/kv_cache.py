"""Finds the KV cache of a step: inputs that are written by position, read by a product, and yielded again."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ircli.analysis.functions import Functions
from ircli.ir import Op, OpDef, Program, Value, dtypes
from ircli.ops.elementwise import cast, divide, multiply, where
from ircli.ops.indexing import update_slice
from ircli.ops.scheduling import call, function
from ircli.ops.shape import concat

_WRITES = (update_slice, concat, where)


class KVCache(NamedTuple):
    """`written` has the results of the writes to the `inputs`, and those results in other forms."""

    inputs: frozenset[Value] = frozenset()
    written: frozenset[Value] = frozenset()


def find_kv_cache(program: Program) -> KVCache:
    """For a whole program without in-place writes, or for a rank program. A training step has none."""
    if program.plan.train.loss or any(op.origin.phase in ("backward", "optimizer") for op in program.ops):
        return KVCache()
    if not _may_yield_write(program):
        return KVCache()
    tracer = _Tracer(program)
    tracer.follow(program.ops)
    inputs = tracer.read & _sources(tracer.written, (output.value for output in program.outputs))
    return KVCache(frozenset(inputs), frozenset(value for value, own in tracer.written.items() if own <= inputs))


def _may_yield_write(program: Program) -> bool:
    """A quick look back from the outputs, which spares a dump that does not mark its phases the tracing."""
    shown = {output.value for output in program.outputs}
    for op in reversed(program.ops):
        if not shown.isdisjoint(op.results):
            if op.regions or op.kind is call or op.kind in _WRITES:
                return True
            shown.update(op.operands[:1] if _shows_operand(op.kind) else ())
    return False


def _shows_operand(kind: OpDef) -> bool:
    return kind.is_view or kind.is_reshard or kind.communicates or kind.looks_up or kind is cast


_Sources = dict[Value, frozenset[Value]]


def _sources(table: _Sources, values: Iterable[Value]) -> frozenset[Value]:
    return frozenset(source for value in values for source in table.get(value, ()))


class _Tracer:
    def __init__(self, program: Program) -> None:
        self.functions = Functions(program)
        self.shown: _Sources = {entry.value: frozenset([entry.value]) for entry in program.inputs}  # perhaps scaled
        self.written: _Sources = {}  # the inputs that a value shows after a write
        self.computed: set[Value] = set()  # from a product, unlike positions and masks
        self.read: set[Value] = set()  # the inputs that a product reads

    def follow(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.kind is call or (op.regions and op.kind is not function):
                skipped = 1 if op.loops else 0  # a loop's condition
                for body in op.regions or [self.functions.body(op)]:
                    self.bind(body.args, op.operands[skipped:])
                    self.follow(body.ops)
                    self.bind(op.results, body.yields[skipped:])
            elif op.results:
                self.visit(op)

    def bind(self, names: Sequence[Value], values: Sequence[Value]) -> None:
        for name, value in zip(names, values):
            self.pass_on([value], [name])
            self.computed.update([name] if value in self.computed else ())

    def pass_on(self, operands: Sequence[Value], results: Sequence[Value]) -> None:
        for table in (self.shown, self.written):
            if not table.keys().isdisjoint(operands):
                table.update(dict.fromkeys(results, _sources(table, operands)))

    def visit(self, op: Op) -> None:
        kind, operands, result = op.kind, op.operands, op.results[0]
        is_received = kind.communicates and not operands and dtypes.is_float(result.dtype)
        if kind.flop_rule or is_received or not self.computed.isdisjoint(operands):
            self.computed.update(op.results)
        if kind.flop_rule:
            self.read |= _sources(self.shown, operands)
        elif kind in _WRITES:
            self.visit_write(op)
        elif _shows_operand(kind):
            self.pass_on(operands[:1], op.results)
        elif kind in (multiply, divide) and operands[0] in self.shown and operands[0].shape == result.shape:
            self.shown[result] = self.shown[operands[0]]

    def visit_write(self, op: Op) -> None:
        """A `where` writes under a mask of positions, as a scatter does, and `update_slice` along a sharded axis."""
        (result,), parts = op.results, op.operands
        if op.kind is where:
            mask, *sides = parts
            if mask in self.computed or not mask.shape:
                return
            parts = tuple(side for side in sides if side in self.computed or side.shape == result.shape)
        elif op.kind is update_slice:
            parts = parts[:2]
        old = [part for part in parts if part not in self.computed or part in self.written]
        self.pass_on(old, op.results)
        if len(old) < len(parts) and result in self.shown:
            self.written[result] = self.shown[result]
