"""Stacks, in-place writes and a capture's marks, for every backend. Branches and loops are the interpreter's own."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from ircli.comm.backends import RULES
from ircli.ops import control as ops
from ircli.ops.collectives import misuse
from ircli.ops.device import MARKS
from ircli.runtime.arrays import Array
from ircli.runtime.kernels import ANY, kernel
from ircli.support.errors import InputError, RankFault


class Stack(NamedTuple):
    """A persistent stack: a push shares all that lies below. None is the empty one."""

    below: Stack | None
    top: Array


kernel(ops.stack_new, ANY)(lambda: None)
kernel(ops.stack_push, ANY)(Stack)
kernel(ops.assign_out_, ANY)(lambda value, target: value)


@kernel(ops.stack_pop, ANY)
def stack_pop(stack: Stack | None) -> list[Stack | Array | None]:
    if stack is None:
        raise InputError("stack_pop meets an empty stack")
    return [stack.below, stack.top]


for _mark in MARKS:
    kernel(_mark, ANY)(lambda **attrs: [])


@kernel(misuse, ANY)
def fail_on_misuse(rule: str, how: str) -> NoReturn:
    raise RankFault("backend-rule", how, [], None, str(RULES.get(rule, rule)))
