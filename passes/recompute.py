"""Carries out the plan's `train.recompute`: the backward pass computes a module's inner values again.

Runs after `backward`. For each call of an outermost module that matches, the ops whose values the backward pass
reads are repeated just before it first needs one, so only what enters and leaves the module is kept. A repeated
dropout has the same mask. No result changes. `full` does so for each repeated layer. `selective` repeats no product
with a weight, no look-up and no fused attention, and each other op of a layer only when its value is read.

Before:
    program p {
      plan train = {recompute: [block]}
      input x : f32[4]
      h = exp(x) | in block
      y = sin(h) | in block
      g = cos(h) | in block phase backward
      output y, g
    }
After:
    program p {
      input x : f32[4]
      h = exp(x)
      y = sin(h)
      h.1 = exp(x)
      g = cos(h.1)
      output y
      output g
    }
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from ircli.formats.plan.patterns import recompute_policies
from ircli.ir import Op, Program, Rewriter, Value, walk
from ircli.ir.rewriting.rewriter import clone_ops, live_ops, remove_dead_ops
from ircli.ir.rewriting.uses import last_reads
from ircli.pipeline import LayerwisePass

from ._lib.preconditions import no_effect_error, require_pure_program
from ._lib.repeating import repeat_on_demand


class Recompute(LayerwisePass):
    name = "recompute"

    def treats_layers_alike(self, program: Program) -> bool:
        """A pattern may name some layers only."""
        entries = program.plan.train.recompute
        return recompute_policies(program, entries).issuperset(entries)

    def run(self, program: Program) -> Program:
        entries = program.plan.train.recompute
        if not entries:
            return program
        require_pure_program(program)
        if all(op.origin.phase != "backward" for op in program.ops):
            why, hint = "the program has no backward pass", "set train.loss, and run `backward` first"
            raise no_effect_error(program, "train.recompute", why, hint)
        from ircli.analysis.activations import Activations
        from ircli.analysis.layers import find_layers
        from ircli.formats.plan.modules import ModuleCalls

        policies = recompute_policies(program, entries)
        forward = program.replace(ops=tuple(op for op in program.ops if op.origin.phase == "forward"))
        calls = ModuleCalls(forward.ops).find(*(entry for entry in entries if entry not in policies))
        spans = [span for _, span in calls]
        layers = [layer.ops for layer in find_layers(forward)] if policies else []
        if "full" in policies:
            if not layers:
                raise no_effect_error(program, "train.recompute", "no layer is repeated", "name the modules instead")
            spans += layers
        if spans:
            program = _Repeater(program, _inner_ops(forward.ops, spans)).run()
        if "selective" in policies:
            activations = Activations(forward).values
            inner = _inner_ops(forward.ops, layers or [range(len(forward.ops))])
            cheap = [op for ops in inner for op in ops if _is_cheap(op, activations)]
            program = repeat_on_demand(program, cheap, "recompute")
        return remove_dead_ops(program).replace(plan=program.plan.without_train("recompute"))


def _inner_ops(forward: Sequence[Op], spans: Iterable[range]) -> Iterator[list[Op]]:
    """For each span, the ops whose results the forward pass reads only there."""
    last_read = last_reads(forward)
    for span in spans:
        yield [op for op in forward[span.start : span.stop] if all(last_read.get(v, 0) < span.stop for v in op.results)]


def _is_cheap(op: Op, activations: Container[Value]) -> bool:
    """Of the products, only those of two activations: the inside of an attention that is spelt out."""
    if not op.results or op.results[0] not in activations or op.kind.looks_up:
        return False
    if any(inner.kind.flop_rule for inner in walk([op])):
        return len(op.operands) == 2 and not op.regions and all(value in activations for value in op.operands)
    return True


class _Repeater(Rewriter):
    def __init__(self, program: Program, groups: Iterable[list[Op]]) -> None:
        super().__init__(program)
        self.read_later = {value for op in program.ops if op.origin.phase != "forward" for value in op.reads()}
        self.producers = {value: ops for ops in groups for op in ops for value in op.results}

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.origin.phase == "backward":
                for value in op.reads():
                    if value in self.producers and value not in self.replaced:
                        self.repeat(self.producers[value])
            super().visit_all([op])

    def repeat(self, ops: list[Op]) -> None:
        wanted = {value for op in ops for value in op.results if value in self.read_later}
        self.builder.ops += clone_ops(live_ops(ops, wanted), self.replaced, self.builder, "recompute")
