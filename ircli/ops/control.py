"""Branches, loops, stacks and in-place writes."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Block, Factors, IllFormed, OpDef, StackType, TensorType, Type, Value, VectorType
from ircli.ir.factors import every_dim


def _check_condition(condition: Type) -> None:
    if not isinstance(condition, TensorType) or condition.dtype != "bool" or condition.size != 1:
        raise IllFormed(f"the condition must be one truth value, not {condition}")


def _types(values: Sequence[Value]) -> list[Type]:
    for value in values:
        if isinstance(value.type, VectorType):
            raise IllFormed(f"the vector {value.name} cannot pass in or out of a region", hint="unpack it first")
    return [_check_concrete(value.type.bare) for value in values]


def _check_concrete(type_: Type) -> Type:
    if isinstance(type_, TensorType) and type_.dtype in ("int", "float"):
        raise IllFormed("a region cannot take or yield a bare number", hint="make a tensor of it with `full`")
    return type_


if_ = OpDef("if", "condition", "What the chosen branch yields.", regions=("then", "else"), variadic_results=True)


@if_.types
def _(condition: Type, regions: tuple[Block, Block]) -> list[Type]:
    _check_condition(condition)
    then, otherwise = (_types(region.yields) for region in regions)
    if then != otherwise:
        raise IllFormed(f"one branch yields {then} and the other {otherwise}", hint="both need the same types")
    if any(region.args for region in regions):
        raise IllFormed("a branch takes no arguments", hint="it reads outer values by name")
    return then


while_ = OpDef(
    "while",
    "condition, carried?...",
    "Runs `body` while the condition holds. The body takes the carried values as its arguments, and yields "
    "the next condition and then their next values. The results are their last values.",
    regions=("body",),
    variadic_results=True,
    accepts_stacks=True,
)


@while_.types
def _(condition: Type, *carried: Type, regions: tuple[Block]) -> list[Type]:
    _check_condition(condition)
    (body,) = regions
    if not body.yields:
        raise IllFormed("the body must yield the next condition first")
    _check_condition(body.yields[0].type)
    types = list(map(_check_concrete, carried))
    for role, values in (("takes", body.args), ("yields", body.yields[1:])):
        if _types(values) != types:
            raise IllFormed(f"carries {types}, but its body {role} {_types(values)}")
    return types


def _stack(stack: Type) -> StackType:
    if not isinstance(stack, StackType):
        raise IllFormed(f"needs a stack, not {stack}")
    return stack


stack_new = OpDef("stack_new", "", "An empty stack of the declared type.")
stack_new.factors(lambda element: Factors([], [every_dim(element.ndim)]))


@stack_new.declared
def _(results: tuple[Type, ...]) -> None:
    if len(results) != 1 or not isinstance(results[0], StackType):
        raise IllFormed("needs its type written out, such as stack<f32[4]>")


stack_push = OpDef("stack_push", "stack, x", "The stack with x on top.", accepts_stacks=True)
stack_push.factors(lambda after, before, x: Factors([every_dim(x.ndim)] * 2, [every_dim(x.ndim)]))


@stack_push.types
def _(stack: Type, x: Type) -> StackType:
    if _stack(stack).element is not x:
        raise IllFormed(f"a {stack} cannot hold a {x}")
    return _stack(stack)


stack_pop = OpDef("stack_pop", "stack", "The stack without its top, and the top.", accepts_stacks=True, may_trap=True)
stack_pop.types(lambda stack: [stack, _stack(stack).element])
stack_pop.factors(lambda results, x: Factors([every_dim(x.ndim)], [every_dim(x.ndim)] * 2))

assign_out_ = OpDef(
    "assign_out_",
    "value, target",
    "Writes `value` into the buffer of `target`: the result and later users of `target` see `value`.",
    writes=1,
)
assign_out_.gradient(lambda g, y, value, target: (g, None))


@assign_out_.types
def _(value: TensorType, target: TensorType) -> TensorType:
    if value is not target:
        raise IllFormed("value and target need the same shape and dtype", hint="reshape or cast the value first")
    return value
