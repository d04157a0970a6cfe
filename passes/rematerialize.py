"""Keeps of a norm, an activation or a loss what a fused kernel keeps: its input and its statistics.

Runs after `lower-reshards`, so it changes no layout and adds no communication. A kernel is a run of pointwise ops and
views on one tensor, however it is spelt; what they broadcast, such as a mean, are its statistics. If that keeps fewer
bytes, the backward pass computes the kernel's inner values again. What it multiplies or sends stays kept.

Before:
    program p {
      input x : f32[4] whole
      s = sigmoid(x) : f32[4] whole
      y = multiply(x, s) : f32[4] whole
      g = subtract(s, x) : f32[4] whole | phase backward
      output y, g
    }
After:
    program p {
      input x : f32[4] whole
      s = sigmoid(x) : f32[4] whole
      y = multiply(x, s) : f32[4] whole
      s.1 = sigmoid(x) : f32[4] whole
      g = subtract(s.1, x) : f32[4] whole
      output y
      output g
    }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ircli.analysis.aliasing import viewed_operands
from ircli.ir import Literal, Op, Program, TensorType, Value
from ircli.ir.signatures import once_per_signature
from ircli.pipeline import LayerwisePass

from ._lib.preconditions import require_lowered
from ._lib.repeating import repeat_on_demand


class Rematerialize(LayerwisePass):
    name = "rematerialize"

    def run(self, program: Program) -> Program:
        if program.first_write() or all(op.origin.phase != "backward" for op in program.ops):
            return program
        require_lowered(program)
        kernels = _Kernels(program)
        chosen = {op for ops in kernels.by_input.values() for op in kernels.worth_repeating(ops)}
        ops = [op for op in program.ops if op in chosen]
        return repeat_on_demand(program, ops, "backward", "computed again, as a fused kernel would")


class _Kernels:
    def __init__(self, program: Program) -> None:
        from ircli.analysis.activations import Activations

        weights = Activations(program).weights
        self.by_input: defaultdict[tuple[Value, str], list[Op]] = defaultdict(list)
        self.owners: dict[Value, Value] = {}  # whose memory a view shows
        inputs: dict[tuple[Value, str], Value] = {}  # the kernel's input, for each value of a kernel
        for op in program.ops:
            if viewed := viewed_operands(op):
                self.owners.update(dict.fromkeys(op.results, self.owner(viewed[0])))
            phase = op.origin.phase
            if phase in ("forward", "recompute") and _can_fuse(op) and weights.keys().isdisjoint(op.operands):
                sources = {inputs.get((value, phase), value) for value in _full_size_operands(op)}
                if len(sources) == 1:
                    (source,) = sources
                    inputs.update(((value, phase), source) for value in op.results)
                    self.by_input[source, phase].append(op)
        self.read = {value for op in program.ops if op.origin.phase == "backward" for value in op.reads()}
        inner = {value for value, _ in inputs}
        stay = {*_needed_in_memory(program), *(value for value in self.read if self.owner(value) not in inner)}
        self.kept = set(map(self.owner, stay))

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def worth_repeating(self, kernel: Sequence[Op]) -> list[Op]:
        made = (value for op in kernel for value in op.results)
        wanted = {value for value in made if value in self.read and self.owner(value) not in self.kept}
        spared, ops = self.extra_bytes(wanted), []
        for op in reversed(kernel):
            if any(value in wanted and self.owner(value) not in self.kept for value in op.results):
                ops.append(op)
                wanted.difference_update(op.results)
                wanted.update(op.operands)
        return ops if self.extra_bytes(wanted) < spared else []

    def extra_bytes(self, values: Iterable[Value]) -> int:
        """What it takes to keep these too. All lie on one mesh, and their global sizes stand for the shards'."""
        owners = {self.owner(value) for value in values if not isinstance(value, Literal)}
        return sum(value.tensor.nbytes for value in owners - self.kept)


@once_per_signature
def _can_fuse(op: Op) -> bool:
    kind = op.kind
    tensors = all(isinstance(value.type, TensorType) for value in op.operands + op.results)
    return tensors and not kind.effects and (kind.is_pointwise or kind.is_view or kind.is_random)


def _full_size_operands(op: Op) -> Iterable[Value]:
    size = op.results[0].tensor.size
    return (value for value in op.operands if not isinstance(value, Literal) and value.tensor.size >= size)


def _needed_in_memory(program: Program) -> set[Value]:
    """Inputs and outputs, and what a later phase reads other than inside a kernel."""
    needed = {port.value for port in program.inputs} | {port.value for port in program.outputs}
    phases = {value: op.origin.phase for op in program.ops for value in op.results}
    for op in program.ops:
        kind, phase = op.kind, op.origin.phase
        if phase != "backward":
            needed.update(value for value in op.reads() if phases.get(value) != phase)
        elif kind.flop_rule or kind.is_reshard or kind.effects or op.regions:
            needed.update(op.reads())
    return needed
