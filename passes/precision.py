"""Carries out the plan's `train.precision`: matrix products in that dtype, with master weights in f32.

Runs before `backward`, and is part of the program's meaning. Trained parameters become f32, whatever they were,
and are read through one cast, so their gradients and optimizer state are f32 too. Every product that involves a
weight reads its operands in the low precision. Other ops follow their operands, but the program's own casts stay,
a cross entropy that was f32 stays so, and outputs, branches and loops keep their dtypes.

Before:
    program p {
      plan train = {precision: bf16}
      input x : f32[2, 4]
      param w : f32[4]
      y = matmul(x, w)
      output y
    }
After:
    program p {
      input x : f32[2, 4]
      param w : f32[4]
      x.1 = cast(x, dtype=bf16)
      w.1 = cast(w, dtype=bf16)
      y = matmul(x.1, w.1)
      y.1 = cast(y, dtype=f32)
      output y = y.1
    }
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.formats.plan.trained import updates_weights
from ircli.ir import IllFormed, Op, Program, Rewriter, TensorType, Value
from ircli.ir.builder import infer
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.contraction import linear
from ircli.ops.elementwise import cast
from ircli.ops.nn import cross_entropy
from ircli.pipeline import Pass

from ._lib.preconditions import no_effect_error, require_pure_program

_MASTER = "f32"


class Precision(Pass):
    name = "precision"

    def run(self, program: Program) -> Program:
        dtype = program.plan.train.precision
        if dtype is None:
            return program
        require_pure_program(program)
        if updates_weights(program):
            why = "the program updates its weights itself, so they cannot become master weights"
            raise no_effect_error(program, "train.precision", why, "give the key with the forward program")
        mixer = _Mixer(unpack_vectors(program), dtype)
        mixed = mixer.run()
        if not mixer.has_lowered:
            why = "no op outside a branch or a loop reads a trained parameter, or multiplies by a weight"
            raise no_effect_error(program, "train.precision", why, "name the weights in train.params")
        return mixed.replace(plan=program.plan.without_train("precision"))


class _Mixer(Rewriter):
    def __init__(self, program: Program, dtype: str) -> None:
        super().__init__(program)
        self.dtype = dtype
        self.masters: set[Value] = set()
        self.from_weights: set[Value] = set()
        self.has_lowered = False
        self.casts: dict[tuple[Value, str], Value] = {}

    def run(self) -> Program:
        program = self.program
        for entry in program.inputs:
            if entry.is_trained:
                self.masters.add(self.retype(entry.value, TensorType(entry.value.shape, _MASTER, entry.value.layout)))
        self.from_weights.update(entry.value for entry in program.inputs if entry.is_weight)
        self.visit_all(program.ops)
        inputs = tuple(entry._replace(value=self.current(entry.value)) for entry in program.inputs)
        outputs = tuple(o._replace(value=self.cast(self.current(o.value), o.value.dtype)) for o in program.outputs)
        return program.replace(inputs=inputs, ops=tuple(self.builder.ops), outputs=outputs)

    def cast(self, value: Value, dtype: str) -> Value:
        """The cast stands with the value, so that the narrower of the two is what may travel."""
        if not is_differentiable(value) or value.dtype == dtype:
            return value
        if (value, dtype) not in self.casts:
            self.builder.stem, self.builder.mesh = value.name, value.layout.mesh if value.layout else None
            (self.casts[value, dtype],) = self.builder.emit(cast, [value], {"dtype": dtype})
        return self.casts[value, dtype]

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self.stand_at(op)
            if not self.from_weights.isdisjoint(op.reads()):
                self.from_weights.update(op.results)
            if op.regions:
                self.keep_as_it_was(op)
                continue
            operands = [self.current(value) for value in op.operands]
            factors = op.operands[:2] if op.kind is linear else op.operands  # a bias is read as `add` would read it
            weighty = op.kind.flop_rule and not self.from_weights.isdisjoint(factors)
            lowered = [(weighty and i < len(factors)) or value in self.masters for i, value in enumerate(operands)]
            self.has_lowered |= any(lowered)
            operands = [self.cast(value, self.dtype) if low else value for value, low in zip(operands, lowered)]
            try:
                _, types = infer(op.kind, operands, op.attrs)
            except IllFormed:
                types = ()
            if op.kind is cross_entropy or len(types) != len(op.results) or op.kind.accepts_stacks:
                self.keep_as_it_was(op)
                continue
            laid_out = (type_.tensors[0].laid_out(old.layout) for type_, old in zip(types, op.results))
            self.keep(op.replace(operands=tuple(operands), results=tuple(map(self.retype, op.results, laid_out))))

    def keep_as_it_was(self, op: Op) -> None:
        """The op reads everything in the dtype that it had."""
        restored = Rewriter(Program(ops=(op,)))
        for value in op.reads():
            if is_differentiable(value):
                restored.replace([value], [self.cast(self.current(value), value.dtype)])
        self.builder.ops += restored.run().ops
