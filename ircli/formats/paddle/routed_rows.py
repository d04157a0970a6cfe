"""A `global_scatter` yields rows of padding that Paddle's lacks. No op may let them reach a real row."""

from typing import NamedTuple

from ircli.ir import Literal, Op, Program, Value
from ircli.ir.op_rules import rule_of
from ircli.ops.routing import global_gather, global_scatter
from ircli.support.errors import InputError

_KEEP_ROWS = ("all_reduce", "broadcast", "wait", "combine", "unpack")


class _Padding(NamedTuple):
    dim: int
    zero: bool


def check_padding_is_unseen(program: Program) -> None:
    padded: dict[Value, _Padding] = {}
    for op in program.walk():
        if op.kind is global_scatter and padded.keys().isdisjoint(op.operands):
            padded[op.results[0]] = _Padding(0, True)
        elif op.kind is not global_gather and not padded.keys().isdisjoint(op.operands):
            padded.update(_propagate_padding(op, padded))
    for op in program.walk():
        if any(value in padded for block in op.regions for value in block.yields):
            raise _refusal(op)


def _propagate_padding(op: Op, padded: dict[Value, _Padding]) -> dict[Value, _Padding]:
    """The padding of the results. An op may work row by row, or sum over rows of which the padding adds zero."""
    given = {index: padded[value] for index, value in enumerate(op.operands) if value in padded}
    zeros = {index for index, padding in given.items() if padding.zero}
    zeros |= {index for index, value in enumerate(op.operands) if isinstance(value, Literal) and not value.number}
    if op.kind.name in _KEEP_ROWS:
        return dict.fromkeys(op.results, min(given.values())._replace(zero=len(zeros) == len(op.operands)))
    if op.regions or not op.results:
        raise _refusal(op)
    return _follow_factors(op, given, zeros)


def _follow_factors(op: Op, given: dict[int, _Padding], zeros: set[int]) -> dict[Value, _Padding]:
    rule = rule_of(op)
    rows, *others = {rule.operands[index][padding.dim] for index, padding in given.items()}
    zero = any(zeros.issuperset(group) for group in rule.linear)
    if rows and not others and rule.whole.isdisjoint(rows):
        if all(rows in dims for dims in rule.results):
            return {value: _Padding(dims.index(rows), zero) for value, dims in zip(op.results, rule.results)}
        if zero and rule.reduction == "sum" and rule.reduced.issuperset(rows):
            return {}
    raise _refusal(op)


def _refusal(op: Op) -> InputError:
    message = f"ircli does not read a {op.kind.name} across the rows that a global_scatter has brought"
    hint = "their number is known only at run time; do this after the global_gather"
    return InputError(message, op.origin.location, hint)
