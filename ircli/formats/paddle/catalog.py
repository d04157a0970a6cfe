"""Finds the rule of a Paddle op by its name. Gradient and in-place forms follow from the plain op."""

from __future__ import annotations

from functools import cache

import ircli.formats.paddle.rules  # noqa: F401  (declares the ops)
from ircli.formats.paddle.gradients import GradientRule
from ircli.formats.paddle.registry import DECLARED, Rule


@cache
def find_rule(name: str) -> Rule | None:
    if name in DECLARED:
        return DECLARED[name]
    if name.endswith("_"):
        # Which operand an in-place gradient op overwrites differs from op to op.
        plain = None if name.endswith("_grad_") else DECLARED.get(name[:-1])
        return plain and Rule(plain.build, plain.ignores, {0: 0})
    forward = DECLARED.get(name.removesuffix("_grad"))
    return GradientRule(forward, forward.grad) if forward and forward.grad else None
