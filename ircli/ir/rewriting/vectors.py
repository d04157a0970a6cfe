"""Taking vectors apart, so that a pass can treat their elements one by one."""

from __future__ import annotations

from ircli.ir.graph import Op, Value
from ircli.ir.program import Program
from ircli.ir.rewriting.rewriter import Rewriter
from ircli.ir.types import VectorType


def unpack_vectors(program: Program) -> Program:
    """The same program with every op reading and yielding the elements of its vectors directly."""
    for op in program.walk():
        if op.kind.variadic_results:
            several = op.kind.forwards and (op.kind.meshless or len(op.operands) > 1)
            if several or any(type(value.type) is VectorType for value in op.results):
                return _Unpacker(program).run()
    return program


class _Unpacker(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.elements: dict[Value, list[Value]] = {}

    def visit(self, op: Op) -> None:
        is_plain = not (op.kind.variadic_results or op.kind.meshless or op.kind.forwards)
        if is_plain and self.elements.keys().isdisjoint(op.operands):
            return self.keep(op)
        operands = [element for value in op.operands for element in self.elements.get(value, [value])]
        if op.kind.meshless:
            if type(op.results[0].type) is VectorType:
                self.elements[op.results[0]] = operands
            else:
                self.replace(op.results, operands)
            return
        results = [element for value in op.results for element in self._elements_of(value)]
        if op.kind.forwards:
            for operand, result in zip(operands, results):
                self.keep(op.replace(operands=(operand,), results=(result,), needs=None))
        else:
            self.keep(op.replace(operands=tuple(operands), results=tuple(results)))

    def _elements_of(self, value: Value) -> list[Value]:
        if type(value.type) is not VectorType:
            return [value]
        self.elements[value] = [self.builder.value(tensor, value.name) for tensor in value.type.tensors]
        return self.elements[value]
