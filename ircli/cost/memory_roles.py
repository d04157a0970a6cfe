"""What a tensor of a rank program is for. The role only splits the peak of memory; it never changes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence, Set

from ircli.analysis.aliasing import viewed_operands
from ircli.analysis.functions import Functions
from ircli.analysis.kv_cache import find_kv_cache
from ircli.ir import Input, Literal, Op, Program, Value
from ircli.ops.elementwise import add, cast, divide, multiply
from ircli.ops.scheduling import call

ROLES = ("params", "gradients", "optimizer", "kv_cache", "activations")
PARAMS, GRADIENTS, OPTIMIZER, KV_CACHE, ACTIVATIONS = ROLES


def by_role(split: Sequence[int]) -> dict[str, int]:
    """Only a step that has a KV cache lists it."""
    return {role: nbytes for role, nbytes in zip(ROLES, split) if nbytes or role != KV_CACHE}


class Roles:
    """A gradient is what the optimizer reads, from the moment that it has its shape: its terms and sums count too."""

    def __init__(self, program: Program, functions: Functions) -> None:
        self._functions = functions
        self._kv_cache = find_kv_cache(program)
        self._read_by_model: set[Value] = set()
        self._read_by_optimizer: set[Value] = set()
        for op in program.walk():
            (self._read_by_optimizer if op.origin.phase == "optimizer" else self._read_by_model).update(op.operands)
        stepped = {value for op in program.walk() if op.origin.phase == "optimizer" for value in op.results}
        self._gradients = self._read_by_optimizer - stepped
        self._gradients.update(output.value for output in program.outputs if output.name.endswith(".grad"))
        self._trace_back(program.ops)

    @property
    def marked(self) -> tuple[Collection[Value], ...]:
        """The results whose role depends on more than their op and its operands."""
        return self._gradients, self._kv_cache.written

    def of_input(self, entry: Input) -> str:
        if entry.value in self._kv_cache.inputs:
            return KV_CACHE
        trained = entry.param and not entry.stop_gradient
        for_optimizer = entry.value in self._read_by_optimizer and entry.value not in self._read_by_model
        if entry.name.startswith("optimizer.") or (for_optimizer and not trained):
            return OPTIMIZER
        return PARAMS if entry.param else ACTIVATIONS

    def of_result(self, op: Op, result: Value, operands: Set[str]) -> str:
        """`operands` are the roles of the tensors that the op reads."""
        if op.origin.phase == "optimizer":
            return GRADIENTS if GRADIENTS in operands and _passes_on(op) else OPTIMIZER
        if result in self._kv_cache.written:
            return KV_CACHE
        if PARAMS in operands and len(operands) == 1:
            return PARAMS
        return GRADIENTS if result in self._gradients else ACTIVATIONS

    def _trace_back(self, ops: Sequence[Op]) -> None:
        found = self._gradients
        for op in reversed(ops):
            if found.isdisjoint(op.results):
                continue
            if op.kind is call:
                body = self._functions.body(op)
                if new := {inner for inner, outer in zip(body.yields, op.results) if outer in found} - found:
                    found |= new
                    self._trace_back(body.ops)
                found.update([outer for inner, outer in zip(body.args, op.operands) if inner in found])
            elif _passes_on(op):
                least = 0 if op.kind.communicates else op.results[0].type.tensors[0].size
                tensors = (value for value in op.operands if not isinstance(value, Literal))
                found.update(value for value in tensors if value.type.tensors[0].size >= least)


def _passes_on(op: Op) -> bool:
    """Whether the op only adds up, scales, converts or moves what it is given."""
    return op.kind in (add, multiply, divide, cast) or op.kind.communicates or bool(viewed_operands(op))
