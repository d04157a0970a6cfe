"""Paddle's `*_grad` ops, derived from their forward ops and ircli's gradient rules."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.formats.paddle.parsing.dump import Declared, DumpType
from ircli.formats.paddle.registry import Argument, Built, Call, Rule
from ircli.ir import Builder, IllFormed, Op, Sym, TensorType, Value
from ircli.ir.rewriting.gradients import Gradients, accumulate, pull_back_ops


class GradientRule(Rule):
    """Builds the forward op again and pulls the gradients back through it. What is left unread is dropped later.

    `signature` reads like `"x, weight, out, g -> weight"`. Its operands are the forward op's own by their names,
    the forward results `out`, `out1`, ..., their gradients `g`, `g1`, ..., and `_` for anything else. Its results
    name the operands whose gradients they are; by default the first ones.
    """

    def __init__(self, forward: Rule, signature: str) -> None:
        super().__init__(forward.build, forward.ignores, writes={})
        operands, _, results = signature.partition(" -> ")
        self.forward = forward
        self.operands = operands.split(", ")
        self.results = results.split(", ") if results else forward.operands

    def apply(self, call: Call) -> list[Built]:
        named, builder = self.name_operands(call), call.builder
        wanted = {name: type_ for name, type_ in zip(self.results, call.types) if type_ is not None}
        operands = {name: named[name] for name in self.forward.operands if name in named}
        for name in self.forward.operands:
            if name not in self.operands and self.forward.parameters[name].annotation == "Sym":
                operands[name] = _make_placeholder(call, wanted.get(name), named.get("g"))
            elif name in wanted:
                operands[name] = _hide_constants(operands.get(name))
        first = len(builder.ops)
        results = self.forward.apply_by_name(call, operands)
        gradients = _pull_back_results(builder, builder.ops[first:], results, named)

        def gradient_of(x: Sym) -> Sym:
            return gradients.get(x.value) or x.full_like(0)

        sources = [operands.get(name) if name in wanted else None for name in self.results[: len(call.types)]]
        return [[*map(gradient_of, x)] if isinstance(x, list) else x and gradient_of(x) for x in sources]


def _pull_back_results(builder: Builder, ops: list[Op], results: list[Built], named: dict[str, Argument]) -> Gradients:
    """The gradients of what `ops` read. Their rules take the forward results that the dump has kept."""
    gradients: Gradients = {}
    kept: dict[Value, Value] = {}
    for index, result in enumerate(results):
        suffix = str(index or "")
        kept.update((own.value, out.value) for own, out in _pair_tensors(result, named.get("out" + suffix)))
        for own, g in _pair_tensors(result, named.get("g" + suffix)):
            accumulate(gradients, own.value, g)
    pull_back_ops(builder, ops, gradients, kept)
    return gradients


def _hide_constants(operand: Argument) -> Argument:
    """The operand without its known elements: folded into a number, it would get no gradient."""
    if isinstance(operand, list):
        return [Sym(x.builder, x.value) for x in operand]
    return operand and Sym(operand.builder, operand.value)


def _make_placeholder(call: Call, declared: DumpType, g: Argument) -> Sym:
    """For a forward operand that the gradient does not depend on: its type, with no value behind it."""
    if not isinstance(g, Sym):
        raise IllFormed("its incoming gradient is missing")
    shape = g.shape
    if isinstance(declared, Declared):
        shape = tuple(g.shape[dim] if size < 0 else size for dim, size in enumerate(declared.shape))
    return call.builder.sym(call.builder.value(TensorType(shape, g.dtype)))


def _pair_tensors(result: Built, given: Argument) -> Sequence[tuple[Sym, Sym]]:
    """Each tensor of a forward result with what the op is given for it."""
    if result is None or given is None:
        return []
    own, others = ([x] if isinstance(x, Sym) else x for x in (result, given))
    pairs = [(x, y) for x, y in zip(own, others, strict=True) if x and y]
    for x, y in pairs:
        if x.shape != y.shape:
            raise IllFormed(f"its forward op yields a {x.type.bare}, but it is given a {y.type.bare} for that")
    return pairs
