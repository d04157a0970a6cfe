"""A forward program, with what the roles need to know of it."""

from __future__ import annotations

from functools import cached_property

from ircli.analysis.activations import Activations
from ircli.analysis.dimensions import Dataflow, find_batch, find_tokens
from ircli.ir import Op, Program, Value


class Model:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.activations = Activations(program)
        self.flow = Dataflow(program.ops)
        self.inputs = {entry.value: entry for entry in program.inputs}

    @cached_property
    def batch(self) -> dict[Value, int]:
        return find_batch(self.program, self.flow, self.activations)

    @cached_property
    def tokens(self) -> dict[Value, int]:
        return find_tokens(self.program, self.flow, self.activations, self.batch)

    @cached_property
    def entries(self) -> list[Value]:
        """The inputs that meet a weight, such as the ids of the tokens or an image, and the KV cache."""
        activations = self.activations
        reaching = {value for op in self.program.ops if activations.weight_read_by(op) for value in op.operands}
        for op in reversed(self.program.ops):
            if any(value in reaching and value not in activations for value in op.results):
                reaching.update(op.reads())
        data = [value for value in self.inputs if value in activations.data]
        met = [value for value in data if value in reaching and value not in activations.kv_cache.inputs]
        return met + [value for value in data if value in activations.kv_cache.inputs] if met else data

    @cached_property
    def products(self) -> dict[Op, Value]:
        """The products of an activation, or of data, with a weight, each with the operand that is the weight."""
        found = ((op, self.activations.weight_read_by(op)) for op in self.program.ops if op.kind.flop_rule)
        return {op: weight for op, weight in found if weight is not None}
