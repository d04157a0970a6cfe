"""Carries out the plan's `train.zero` as a choice of layouts. Nothing is flattened, and no result changes.

Runs between `backward` and `optimizer`. Each gradient is wanted sharded over the ZeRO axes as well, along one
dimension, so it is reduce-scattered, and the optimizer's state takes that layout. At stage 2 `schedule` does that
after each micro-batch. At stage 3 the parameter itself is sharded so: it is gathered just before its first use, and
again for the backward pass, and so is a frozen weight. A master weight that is read only through a cast is sharded at
every stage.

Before:
    program p mesh(dp=2, tp=2) {
      plan train = {zero: {stage: 3, axis: dp}}
      param w : f32[4, 8@tp]
      g = exp(w)
      output w.grad = g
    }
After:
    program p mesh(dp=2, tp=2) {
      plan train = {zero: {stage: 3, axis: [dp]}}
      param w : f32[4@dp, 8@tp]
      w.1 = identity(w) : f32[4@dp, 8@tp]
      w.2 = reshard(w.1) : f32[4, 8@tp]
      g = exp(w.2)
      w.grad = reshard(g) : f32[4@dp, 8@tp]
      output w.grad : f32[4@dp, 8@tp]
    }
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ircli.formats.plan.trained import GRADIENT_SUFFIX
from ircli.ir import Attrs, Input, Layout, Op, Origin, Program, Rewriter, Shape, Value
from ircli.ir.mesh import count_shards
from ircli.ir.rewriting.uses import users_of
from ircli.ops.elementwise import cast, identity
from ircli.ops.structure import reshard
from ircli.pipeline import LayerwisePass
from ircli.sharding.axes import is_free

from ._lib.preconditions import no_effect_error, require_pure_program
from ._lib.repeating import repeat_on_demand

_REASON = "ZeRO keeps a"  # stored programs are known by these words


class Zero(LayerwisePass):
    name = "zero"

    def run(self, program: Program) -> Program:
        zero = program.plan.train.zero
        if not zero.stage:
            return program
        require_pure_program(program)
        return _Sharder(_repeat_forms(program) if zero.stage == 3 else program, zero.stage, zero.axis).run()


def _repeat_forms(program: Program) -> Program:
    """The backward pass makes its own transposes and views of a weight: the forward ones would keep it gathered."""
    forms = {entry.value for entry in program.inputs if entry.is_weight}
    weights, ops = set(forms), []
    for op in program.ops:
        if op.origin.phase == "forward" and len(op.operands) == 1 and op.operands[0] in forms:
            if op.kind is cast and op.operands[0] in weights:
                forms.update(op.results)  # it is made anew with each gather
            elif op.kind is cast or op.kind.is_view:
                forms.update(op.results)
                ops.append(op)
    return repeat_on_demand(program, ops, "backward")


def require_carried_out(program: Program) -> None:
    """For when layouts are chosen. The key stays in the plan for `schedule`, so only the ops show what `zero` did."""
    train = program.plan.train
    if not train.zero.stage or train.loss is not None:
        return
    reasons = [op.origin.reason for op in program.ops if op.origin.reason]
    closed = all(value.layout and value.layout.closed for op in program.ops for value in op.results)
    if any(reason.startswith(_REASON) for reason in reasons) or (reasons and closed):
        return
    params = [entry.value for entry in program.inputs if entry.is_trained]
    if not params or any(_layouts(w.layout or Layout(program.mesh), w.shape, train.zero.axis) for w in params):
        hint = "it needs train.loss, and the pass `zero` between `backward` and `optimizer`"
        raise no_effect_error(program, "train.zero", "no gradient has been sharded", hint)


class _Layouts(NamedTuple):
    """A parameter as it is computed with, and as ZeRO keeps it."""

    used: Layout
    kept: Layout


def _layouts(layout: Layout, shape: Shape, names: Sequence[str]) -> _Layouts | None:
    """The ZeRO axes shard a dimension evenly if there is one; by preference one that nothing else shards."""
    axes = tuple(a for name in names for a in layout.mesh.axes if a.name == name and is_free(a, layout.axes))
    if count_shards(axes) == 1 or not shape:
        return None
    dims, shard = layout.dims or (None,) * len(shape), layout.largest_shard(shape)
    even = [dim for dim, size in enumerate(shard) if size % count_shards(axes) == 0]
    dim = min(even, key=lambda dim: bool(dims[dim])) if even else shard.index(max(shard))
    own = dims[dim] or ()
    return _Layouts(*(Layout(layout.mesh, (*dims[:dim], each, *dims[dim + 1 :])) for each in (own, own + axes)))


def _are_one_cast(ops: Sequence[Op]) -> bool:
    return {(op.kind, op.attrs) for op in ops} == {(cast, ops[0].attrs)} if ops else False


class _Sharder(Rewriter):
    def __init__(self, program: Program, stage: int, axes: Sequence[str]) -> None:
        super().__init__(program)
        self.stage = stage
        outputs = {output.name for output in program.outputs}
        users = users_of(program.ops)
        trains = any(entry.name + GRADIENT_SUFFIX in outputs for entry in program.inputs)

        def is_frozen(entry: Input) -> bool:
            return entry.is_weight and entry.stop_gradient and entry.name not in outputs and bool(users[entry.value])

        self.layouts = {
            entry.value: layouts
            for entry in program.inputs
            if (entry.name + GRADIENT_SUFFIX in outputs or (stage == 3 and trains and is_frozen(entry)))
            and (layouts := _layouts(entry.value.layout or Layout(program.mesh), entry.value.shape, axes))
        }
        self.casts = {weight: users[weight][0] for weight in self.layouts if _are_one_cast(users[weight])}
        self.sharded = {weight for weight in self.layouts if stage == 3 or weight in self.casts}
        # What the program computes with, for each parameter that is kept sharded.
        self.owners = {weight: weight for weight in self.sharded - self.casts.keys()}
        self.owners |= {op.results[0]: weight for weight in self.casts for op in users[weight]}
        self.params: dict[Value, Value] = {}
        self.gathered: dict[tuple[Value, bool], Value] = {}

    def run(self) -> Program:
        program = self.program
        for weight, (used, kept) in self.layouts.items():
            self.params[weight] = self.retype(weight, weight.tensor.laid_out(kept if weight in self.sharded else used))
        self.visit_all(program.ops)
        wanted = {
            (e.name + GRADIENT_SUFFIX, e.shard): self.layouts[e.value].kept
            for e in reversed(program.inputs)  # a tied weight's gradient is summed where its first copy is
            if e.value in self.layouts
        }
        outputs, origins = [], {value: op.origin for op in program.ops for value in op.results}
        for output in program.outputs:
            value, layout = self.current(output.value), wanted.get((output.name, output.shard))
            if layout:
                origin = origins.get(output.value, Origin(output.location))
                self.builder.origin = origin.because(f"{_REASON} shard of each gradient")
                self.builder.stem = output.name
                (value,) = self.builder.emit(reshard, [value], types=[value.tensor.laid_out(layout)])
            outputs.append(output._replace(value=value, layout=layout or output.layout))
        inputs = tuple(entry.with_value(self.params.get(entry.value, entry.value)) for entry in program.inputs)
        return program.replace(inputs=inputs, ops=tuple(self.builder.ops), outputs=tuple(outputs))

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            if op.results and op.results[0] in self.owners:
                continue  # the cast is made where the weight is gathered
            for value in op.reads():
                if value in self.owners:
                    self.replace([value], [self.gather(self.owners[value], op)])
            super().visit_all([op])

    def gather(self, weight: Value, user: Op) -> Value:
        """Each gather starts from a value of its own, so that no later pass shares one between the two passes."""
        key = (weight, self.stage == 3 and user.origin.phase != "forward")
        if key not in self.gathered:
            used, kept = self.layouts[weight]
            builder = self.stand_at(user, f"{_REASON} shard of `{weight.name}`")
            builder.stem = weight.name
            first = self.casts.get(weight)
            type_ = (first.results[0] if first else weight).tensor
            kind, attrs = (cast, first.attrs) if first else (identity, Attrs())
            shard = builder.emit(kind, [self.params[weight]], attrs, types=[type_.laid_out(kept)])
            (self.gathered[key],) = builder.emit(reshard, shard, types=[type_.laid_out(used)])
        return self.gathered[key]
