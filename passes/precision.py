"""Carries out the plan's `train.precision` or `serve.precision`: matrix products in that dtype.

Runs before `backward`, and is part of the program's meaning. With `train.precision`, trained parameters become f32
master weights, whatever they were, and are read through one cast, so their gradients and optimizer state are f32 too.
With `serve.precision`, the weights and the KV cache are held in the dtype itself. Every product that involves a
weight reads its operands in the low precision. Other ops follow their operands, but the program's own casts stay,
a cross entropy that was f32 stays so, and branches, loops and outputs other than the cache keep their dtypes.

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

from collections.abc import Collection, Iterable, Mapping

from ircli.formats.plan.trained import has_gradients, updates_weights
from ircli.ir import IllFormed, Op, Program, Rewriter, TensorType, Value
from ircli.ir.builder import infer
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.contraction import linear
from ircli.ops.elementwise import cast
from ircli.ops.nn import cross_entropy
from ircli.pipeline import LayerwisePass

from ._lib.preconditions import no_effect_error, require_pure_program

_MASTER = "f32"


class Precision(LayerwisePass):
    name = "precision"

    def run(self, program: Program) -> Program:
        if dtype := program.plan.serve.precision:
            require_pure_program(program)
            return _for_serving(unpack_vectors(program), dtype).replace(plan=program.plan.without("serve"))
        if dtype := program.plan.train.precision:
            require_pure_program(program)
            return _for_training(unpack_vectors(program), dtype).replace(plan=program.plan.without_train("precision"))
        return program


def _for_training(program: Program, dtype: str) -> Program:
    if updates_weights(program):
        why = "the program updates its weights itself, so they cannot become master weights"
        raise no_effect_error(program, "train.precision", why, "give the key with the forward program")
    masters = {entry.value: _MASTER for entry in program.inputs if entry.is_trained}
    return _Mixer(program, dtype, masters).mix("train.precision")


def _for_serving(program: Program, dtype: str) -> Program:
    """A frozen matrix that no product or look-up reads, such as a table of angles, keeps its dtype."""
    from ircli.analysis.activations import Activations

    key, train = "serve.precision", program.plan.train
    if train.loss or has_gradients(program):
        raise no_effect_error(program, key, "the program trains", "use train.precision, which keeps master weights")
    if train.precision:
        raise no_effect_error(program, key, "train.precision keeps master weights in f32", "give one of the two")
    activations = Activations(program)
    cache = activations.kv_cache
    read: set[Value] = set()
    for op in reversed(program.ops):
        is_form = len(op.operands) == 1 and not read.isdisjoint(op.results)
        if op.kind.flop_rule or op.kind.looks_up or is_form:
            read.update(op.operands)
    weights = (entry for entry in program.inputs if entry.value in activations.weights)
    names = {entry.name for entry in weights if entry.is_trained or entry.value in read}
    if updated := next((output.name for output in program.outputs if output.update and output.name in names), None):
        raise no_effect_error(program, key, f"the program updates its weight {updated}", "leave the key out")
    names.update(entry.name for entry in program.inputs if entry.value in cache.inputs)
    held = {entry.value: dtype for entry in program.inputs if entry.name in names and is_differentiable(entry.value)}
    return _Mixer(program, dtype, held, cache.written if cache.inputs <= held.keys() else ()).mix(key)


class _Mixer(Rewriter):
    """Some inputs are `held` in another dtype than they were. `cache` is the KV cache as it is after a write."""

    def __init__(self, program: Program, dtype: str, held: Mapping[Value, str], cache: Collection[Value] = ()) -> None:
        super().__init__(program)
        self.dtype, self.held, self.cache = dtype, held, cache
        self.retyped: set[Value] = set()
        self.from_weights = {entry.value for entry in program.inputs if entry.is_weight or entry.value in held}
        self.has_lowered = False
        self.casts: dict[tuple[Value, str], Value] = {}

    def mix(self, key: str) -> Program:
        program = self.program
        for value in (entry.value for entry in program.inputs if entry.value in self.held):
            self.retyped.add(self.retype(value, TensorType(value.shape, self.held[value], value.layout)))
        self.visit_all(program.ops)
        if not self.has_lowered:
            why = "no op outside a branch or a loop reads a trained parameter, or multiplies by a weight"
            raise no_effect_error(program, key, why, "name the weights in train.params")
        inputs = tuple(entry.with_value(self.current(entry.value)) for entry in program.inputs)
        outputs = tuple(output.with_value(self.yielded(output.value)) for output in program.outputs)
        return program.replace(inputs=inputs, ops=tuple(self.builder.ops), outputs=outputs)

    def yielded(self, value: Value) -> Value:
        return self.cast(self.current(value), self.dtype if value in self.cache else value.dtype)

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
            is_low = weighty or any(value in self.cache for value in op.results)
            lowered = [(is_low and i < len(factors)) or value in self.retyped for i, value in enumerate(operands)]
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
