"""Turns the gradients that `backward` yields into one step of the plan's `train.optimizer`.

Without that key the pass does nothing. With `train.clip_norm`, gradients are first scaled so that their norm over
all parameters is at most that. The learning rate (`optimizer.lr`), the count of steps taken (`optimizer.step`) and
each parameter's state are inputs with initial values, so one step's output can feed the next. A random op, such as
dropout, draws a new mask at each step. The step yields the updates, what is saved, and of the other outputs the
single numbers, such as the loss.

Before:
    program p {
      input g : f32[4]
      param w : f32[4]
      output w.grad = g
      plan train = {optimizer: {kind: "sgd", lr: 0.5}}
    }
After:
    program p {
      input g : f32[4]
      param w : f32[4]
      param optimizer.step : i64[] init(0) stop_gradient
      param optimizer.lr : f32[] init(0.5) stop_gradient
      optimizer.next_step = add(optimizer.step, 1)
      w.new = sgd(w, g, optimizer.lr)
      update optimizer.step = optimizer.next_step
      update w = w.new
    }
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import starmap

from ircli.formats.plan.trained import GRADIENT_SUFFIX
from ircli.ir import (
    Input,
    Layout,
    Mesh,
    Number,
    Op,
    Origin,
    Output,
    Program,
    Rewriter,
    Shard,
    Sym,
    TensorType,
    Value,
    dtypes,
    plan,
)
from ircli.ir.ports import PortKey
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ir.rewriting.uses import first_reads
from ircli.ops.elementwise import equal, minimum, power, sqrt, square, where
from ircli.ops.nn import iteration_step
from ircli.ops.optimizers import adam, sgd
from ircli.ops.reduction import sum_
from ircli.ops.storage import PORT
from ircli.ops.structure import reshard
from ircli.pipeline import LayerwisePass
from ircli.support.errors import InputError

from ._lib.preconditions import no_effect_error, plan_location, require_pure_program


class Optimizer(LayerwisePass):
    name = "optimizer"

    def run(self, program: Program) -> Program:
        train = program.plan.train
        if train.optimizer is None:
            if train.clip_norm:
                why = "no optimizer applies the gradients"
                raise no_effect_error(program, "train.clip_norm", why, "add train.optimizer")
            return program
        if train.optimizer.dampening and not train.optimizer.momentum:
            raise no_effect_error(program, "train.optimizer.dampening", "there is no momentum", "add one above 0")
        require_pure_program(program)
        return _Step(program, train.optimizer).run()


class _Step(Rewriter):
    def __init__(self, program: Program, settings: plan.Optimizer) -> None:
        super().__init__(program)
        self.settings = settings
        self.origin = Origin(plan_location(program, "train"), phase="optimizer")
        self.inputs = {(entry.name, entry.shard): entry for entry in program.inputs}
        self.inputs |= {(e.name, e.shard): e for e in reversed(program.inputs) if not e.stop_gradient}
        self.copies: defaultdict[PortKey, dict[Mesh | None, Input]] = defaultdict(dict)  # the first on each mesh
        for entry in filter(lambda entry: entry.is_trained, program.inputs):
            layout = entry.value.layout
            self.copies[entry.name, entry.shard].setdefault(layout.mesh if layout else None, entry)
        self.state_types: dict[Value, TensorType] = {}  # laid out as the gradient is wanted, or as the parameter is
        self.added: list[Input] = []
        self.updates: list[Output] = []

    def run(self) -> Program:
        program = super().run()
        written = {output.name for output in program.outputs if output.update}
        outputs = {(output.name, output.shard): output for output in program.outputs if not output.update}
        gradients, unreached = [], []
        for entry in self.inputs.values():
            if not entry.is_trained:
                continue
            if output := outputs.pop((entry.name + GRADIENT_SUFFIX, entry.shard), None):
                gradients.append((entry, self.builder.sym(output.value)))
                self.state_types[entry.value] = entry.value.tensor.laid_out(output.layout or entry.value.layout)
            elif entry.name not in written:
                unreached.append(entry)
        self.require_trainable([entry for entry, _ in gradients], written)
        limit = program.plan.train.clip_norm
        self.apply(self.clip(gradients, limit) if limit else gradients)
        for entry in unreached:
            for copy in self.copies[entry.name, entry.shard].values():
                self.update(entry.name, self.builder.sym(copy.value), entry.shard)
        kept = [o for o in program.outputs if o.update or ((o.name, o.shard) in outputs and _outlives_the_step(o))]
        stepping = program.replace(
            inputs=(*map(self.set_planned_lr, program.inputs), *self.added),
            ops=tuple(self.builder.ops),
            outputs=(*kept, *self.updates),
            plan=program.plan.without_train("optimizer", "clip_norm"),
        )
        return remove_dead_ops(stepping)

    def set_planned_lr(self, entry: Input) -> Input:
        """The program may declare the learning rate, to give it a layout. The plan's is then its initial value."""
        if entry.name != "optimizer.lr" or "lr" not in self.settings.given:
            return entry
        if entry.init not in (None, self.settings.lr):
            why = f"the program declares optimizer.lr, which starts as {entry.init}"
            raise no_effect_error(self.program, "train.optimizer.lr", why, "remove that `init`")
        return entry._replace(init=self.settings.lr)

    def require_trainable(self, entries: Sequence[Input], written: Container[str]) -> None:
        if not entries:
            hint = "set train.loss, and run `backward` first"
            raise InputError("there are no gradients to apply", self.origin.location, hint)
        for entry in entries:
            if entry.name in written:
                hint = "mark it stop_gradient: true"
                raise InputError(f"{entry.name} is both trained and written by the program", entry.location, hint)

    def apply(self, gradients: Sequence[tuple[Input, Sym]]) -> None:
        """Counts the step, and updates each parameter and its state."""
        self.stand_apart("optimizer.next_step")
        step = self.steps_taken + 1
        self.update("optimizer.step", step)
        self.stand_apart("optimizer.power")
        betas = () if self.settings.kind == "sgd" else self.settings.betas
        powers = [power(float(beta), step.astype(self.scalar_dtype)) for beta in betas]
        for entry, gradient in (pair for each in gradients for pair in self.for_each_stage(*each)):
            self.stand_by(entry, "new")
            new = self.adam_step(entry, gradient, betas, powers) if betas else self.sgd_step(entry, gradient)
            self.update(entry.name, new, entry.shard)

    def for_each_stage(self, entry: Input, gradient: Sym) -> Iterator[tuple[Input, Sym]]:
        """Each stage updates its own copy of a tied weight from the one summed gradient, so the copies stay equal."""
        yield entry, gradient
        for copy in self.copies[entry.name, entry.shard].values():
            own, wanted = copy.value.layout, self.state_types[entry.value].layout
            if copy is not entry and own and wanted and own.mesh.root is wanted.mesh.root:
                type_ = self.state_types[copy.value] = copy.value.tensor.laid_out(Layout(own.mesh, wanted.dims))
                self.stand_by(copy, "grad")
                self.builder.origin = self.builder.origin.because(f"each stage updates its `{entry.name}`")
                yield copy, self.builder.sym(self.builder.emit(reshard, [gradient.value], types=[type_])[0])
            elif copy is not entry:
                self.state_types[copy.value] = copy.value.tensor
                yield copy, gradient

    def visit(self, op: Op) -> None:
        lacks_step = op.kind.operands[len(op.operands) :] == ("step?",)
        if lacks_step and (op.kind.is_random or op.kind is iteration_step):
            op = op.replace(operands=(*op.operands, self.steps_taken.value), needs=None)
        self.keep(op)

    def stand_by(self, entry: Input, role: str) -> None:
        """New ops go where the parameter is."""
        self.builder.origin = self.origin._replace(module=entry.name.rpartition(".")[0])
        self.builder.stem = f"{entry.value.name}.{role}"
        self.builder.mesh = entry.value.layout.mesh if entry.value.layout else None

    def stand_apart(self, stem: str) -> None:
        """New ops go wherever they are read."""
        self.builder.origin, self.builder.stem, self.builder.mesh = self.origin, stem, None

    def state(self, name: str, type_: TensorType, init: Number, shard: Shard | None = None) -> Sym:
        """A new input, or the program's own of that name: declaring it is how to give state a layout."""
        entry = self.inputs.pop((name, shard), None)  # a second copy of a tied weight gets state of its own
        if entry is None:
            entry = Input(
                name, self.builder.value(type_, name), True, True, init, shard=shard, location=self.origin.location
            )
            self.added.append(entry)
        elif entry.value.type.bare is not type_.bare:
            raise InputError(f"{name} is the optimizer's state, and must be a {type_.bare}", entry.location)
        return self.builder.sym(entry.value)

    def update(self, name: str, value: Sym, shard: Shard | None = None) -> None:
        self.updates.append(Output(name, value.value, update=True, shard=shard, location=self.origin.location))

    @cached_property
    def scalar_dtype(self) -> str:
        return dtypes.promote("f32", *(e.value.dtype for e in self.program.inputs if e.param and not e.stop_gradient))

    @cached_property
    def lr(self) -> Sym:
        return self.state("optimizer.lr", TensorType((), self.scalar_dtype), self.settings.lr)

    @cached_property
    def steps_taken(self) -> Sym:
        return self.state("optimizer.step", TensorType((), "i64"), 0)

    def clip(self, gradients: Sequence[tuple[Input, Sym]], limit: float) -> list[tuple[Input, Sym]]:
        """The squares are summed in the order in which the weights are used, so one number passes each stage.

        The parts of a fused weight come together first, so that the totals are those of the whole program.
        """
        used = first_reads(self.program.ops)
        parts = defaultdict[str, list[tuple[Input, Sym]]](list)
        for entry, gradient in sorted(gradients, key=lambda pair: used.get(pair[0].value, 0)):
            parts[entry.name].append((entry, gradient))
        total = None
        for own in parts.values():
            first, *others = starmap(self.sum_squares, own)
            squares = sum(others, first)
            total = squares if total is None else total + squares
        assert total is not None
        self.builder.origin, self.builder.stem = self.origin, "clip"
        scale = minimum(limit / (sqrt(total) + 1e-6), 1.0)
        scaled = []
        for entry, gradient in gradients:
            self.stand_by(entry, "clipped")
            scaled.append((entry, (gradient * scale).astype(gradient.dtype)))
        return scaled

    def sum_squares(self, entry: Input, gradient: Sym) -> Sym:
        self.stand_by(entry, "norm")
        return sum_(square(gradient.astype(self.scalar_dtype)))

    def sgd_step(self, entry: Input, gradient: Sym) -> Sym:
        param = self.builder.sym(entry.value)
        momentum, dampening = self.settings.momentum, self.settings.dampening
        if decay := self.settings.weight_decay:
            gradient = gradient + param * float(decay)
        if momentum:
            name = f"{entry.name}.momentum_buffer"
            buffer = self.state(name, self.state_types[entry.value], 0, entry.shard) * float(momentum)
            if dampening:  # the first step takes the whole gradient
                buffer = buffer + where(equal(self.steps_taken, 0), gradient, gradient * (1.0 - dampening))
            else:
                buffer = buffer + gradient
            self.update(name, buffer, entry.shard)
            gradient = gradient + buffer * float(momentum) if self.settings.nesterov else buffer
        return sgd(param, gradient, self.lr)

    def adam_step(self, entry: Input, gradient: Sym, betas: Sequence[float], powers: Sequence[Sym]) -> Sym:
        param = self.builder.sym(entry.value)
        decoupled = self.settings.kind == "adamw"
        decay = self.settings.weight_decay
        if decay is None:
            decay = 0.01 if decoupled else 0
        names = f"{entry.name}.exp_avg", f"{entry.name}.exp_avg_sq"
        new, *moments = adam.call(
            [
                param,
                gradient,
                *(self.state(name, self.state_types[entry.value], 0, entry.shard) for name in names),
                self.lr,
                *powers,
            ],
            beta1=betas[0],
            beta2=betas[1],
            eps=self.settings.eps,
            weight_decay=decay,
            decoupled=decoupled,
        )
        for name, moment in zip(names, moments):
            moment.value.name = self.builder.names.fresh(f"{name}.new")
            self.update(name, moment, entry.shard)
        return new


def _outlives_the_step(output: Output) -> bool:
    return output.value.tensor.size == 1 or output.name.startswith(PORT)
