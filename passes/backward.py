"""Adds the backward pass, in reverse mode: an output `<name>.grad` for each trained parameter.

`loss` names a scalar output or value; it defaults to the plan's `train.loss`, and without either the pass does
nothing. Needs a program without in-place writes. Each gradient op stands where its forward op does, and nothing
is emitted for what needs no gradient. A tied parameter gets the sum over its uses.

Before:
    program p {
      input x : f32[4]
      param w : f32[4]
      y = multiply(x, w)
      loss = sum(y)
      output loss
      plan train = {loss: "loss"}
    }
After:
    program p {
      input x : f32[4]
      param w : f32[4]
      y = multiply(x, w)
      loss = sum(y)
      loss.grad = full(shape=[], value=1)
      y.grad = broadcast_to(loss.grad, shape=[4])
      w.grad = multiply(y.grad, x)
      output loss
      output w.grad
    }
"""

from __future__ import annotations

from collections.abc import Sequence

from ircli.formats.plan.trained import GRADIENT_SUFFIX
from ircli.ir import Builder, Input, Op, Output, Program, Sym, Value
from ircli.ir.ports import PortKey
from ircli.ir.rewriting.gradients import is_differentiable
from ircli.ir.rewriting.rewriter import builder_for, live_ops
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.pipeline import LayerwisePass
from ircli.support.errors import InputError, suggest
from ircli.support.warning_policy import warn

from ._lib.preconditions import plan_location, require_pure_program


class Backward(LayerwisePass):
    name = "backward"
    loss: str | None = None

    def run(self, program: Program) -> Program:
        name = self.loss or program.plan.train.loss
        if name is None:
            return program
        require_pure_program(program)
        program = unpack_vectors(program)
        loss = _find_loss(program, name)
        trained = [entry for entry in program.inputs if entry.is_trained]
        if not trained:
            hint = "name the weights in the plan's `train.params`, or declare them as `params` without stop_gradient"
            raise InputError("there is no parameter to train", plan_location(program, "train"), hint)
        builder = builder_for(program)
        by_name = _differentiate(builder, program.ops, loss, trained)
        if unreached := {entry.name: entry for entry in trained if (entry.name, entry.shard) not in by_name}:
            message = f"the loss {name!r} does not depend on {', '.join(unreached)}"
            if not by_name:
                raise InputError(message, plan_location(program, "train"), "is there a stop_gradient on the way?")
            warn(
                "unreached-parameter",
                f"{message}, which training leaves unchanged",
                next(iter(unreached.values())).location,
            )
        outputs = list(program.outputs)
        if all(output.value is not loss for output in outputs):
            outputs.append(Output(name, loss))
        if taken := {key + GRADIENT_SUFFIX for key, _ in by_name} & {output.name for output in outputs}:
            raise InputError(f"there is an output {min(taken)!r} already", hint="run `backward` once, or rename it")
        outputs += [Output(key + GRADIENT_SUFFIX, g.value, shard=shard) for (key, shard), g in by_name.items()]
        ops = live_ops(builder.ops, {output.value for output in outputs})
        return program.replace(ops=ops, outputs=tuple(outputs), plan=program.plan.without_train("loss"))


def _differentiate(builder: Builder, ops: Sequence[Op], loss: Value, trained: Sequence[Input]) -> dict[PortKey, Sym]:
    """The gradient of each parameter that the loss depends on, summed over the inputs that are the same tensor."""
    from ._lib.autodiff import ReverseMode

    gradients = ReverseMode(builder, {entry.value for entry in trained}).loss_gradients(ops, loss)
    by_name: dict[PortKey, Sym] = {}
    for entry in trained:
        if (gradient := gradients.get(entry.value)) is not None:
            key = entry.name, entry.shard
            by_name[key] = by_name[key] + gradient if key in by_name else gradient
    return by_name


def _find_loss(program: Program, name: str) -> Value:
    named = {value.name: value for op in program.ops for value in op.results}
    named |= {output.name: output.value for output in program.outputs}
    where = plan_location(program, "train")
    if name not in named:
        raise InputError(f"there is no output or value {name!r} to take as the loss", where, suggest(name, named))
    loss = named[name]
    if not is_differentiable(loss) or loss.tensor.size != 1:
        hint = "reduce it with `mean` or `sum`"
        raise InputError(f"the loss {name!r} must be one float, but is a {loss.type.bare}", where, hint)
    return loss
