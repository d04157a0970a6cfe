"""Sorts the values of a forward program: weights, what is made of weights alone, and activations."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.analysis.kv_cache import find_kv_cache
from ircli.ir import Input, Literal, Op, Program, Value, dtypes, walk


class Activations:
    """An activation comes of a product with a weight, or of looking data up in one. Masks and positions are none.

    `weights` maps each value that is one weight in another form, such as its cast or transpose, to that input.
    In a program without parameters, the float matrices that products read second stand in for them.
    The KV cache is `data`, even where it is a parameter.
    """

    def __init__(self, program: Program, step: Program | None = None) -> None:
        """The program may be the forward part of a `step`."""
        self.kv_cache = find_kv_cache(step or program)
        others = [entry for entry in program.inputs if entry.value not in self.kv_cache.inputs]
        self.weights = {entry.value: entry.value for entry in others if entry.is_weight} or _guess(others, program.ops)
        self.data = {entry.value for entry in others if not entry.param and entry.value not in self.weights}
        self.data |= self.kv_cache.inputs
        self.values: set[Value] = set()
        self.from_data = from_data = set(self.data)
        weights, values = self.weights, self.values
        for op in program.ops:
            reads = op.reads()
            meets_weight = not weights.keys().isdisjoint(reads)
            if meets_weight and (weight := _only_tensor(reads)) and len(op.results) == 1:
                weights[op.results[0]] = weights[weight]
            elif not from_data.isdisjoint(reads):
                from_data.update(op.results)
                if not values.isdisjoint(reads) or (meets_weight and _multiplies_or_looks_up(op)):
                    values.update(op.results)

    def __contains__(self, value: Value) -> bool:
        return value in self.values

    def weight_read_by(self, op: Op) -> Value | None:
        """The first operand that is a weight, if the op makes an activation."""
        if op.results and op.results[0] in self.values:
            return next((value for value in op.operands if value in self.weights), None)
        return None


def _only_tensor(values: Sequence[Value]) -> Value | None:
    tensors = [value for value in values if type(value) is not Literal]
    return tensors[0] if len(tensors) == 1 else None


def _multiplies_or_looks_up(op: Op) -> bool:
    return any(inner.kind.flop_rule or inner.kind.looks_up for inner in walk([op]))


def _guess(inputs: Sequence[Input], ops: Sequence[Op]) -> dict[Value, Value]:
    source = {entry.value: entry.value for entry in inputs if dtypes.is_float(entry.value.type.tensors[0].dtype)}
    found = []
    for op in ops:
        if len(op.operands) == len(op.results) == 1 and op.operands[0] in source:
            source[op.results[0]] = source[op.operands[0]]
        elif op.kind.flop_rule:
            found.append(op.operands[1])
        elif op.kind.looks_up:
            found.append(op.operands[0])
    return {source[value]: source[value] for value in found if value in source and len(source[value].shape) > 1}
