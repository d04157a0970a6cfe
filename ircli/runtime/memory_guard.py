"""How much memory a simulation would take, so that one that cannot fit is never begun."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from math import prod

from ircli.comm.async_ops import body_of
from ircli.ir import Attrs, Block, Op, OpDef, Program, TensorType, Type, Value, trace
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.uses import last_uses
from ircli.ops.contraction import einsum, subscripts
from ircli.support.errors import InputError, Location
from ircli.support.limits import available_memory
from ircli.support.units import format_bytes

_Measure = Callable[[TensorType], int]


def _as_declared(tensor: TensorType) -> int:
    return tensor.nbytes


def _in_f64(tensor: TensorType) -> int:
    return 8 * tensor.size


def require_memory_to_run(programs: Sequence[Program]) -> None:
    """Ranks hold their values all at once, and may share their inputs."""
    bodies = list(map(body_of, programs))
    needed = max(_bytes(body.args, _as_declared) for body in bodies) + sum(_peak(body, _as_declared) for body in bodies)
    if needed > (limit := available_memory()):
        message = f"running this would take about {format_bytes(needed)}, and there are {format_bytes(limit)}"
        hint = "make the sizes smaller with --dim or --shape; `ircli verify` and `ircli report` need no tensors"
        raise InputError(message, Location(programs[0].source), hint)


def memory_to_compare(meaning: Program, ranks: Sequence[Program]) -> int:
    """Both sides run in f64. Inputs and results are held several times over, and kernels need room to work."""
    body = body_of(meaning)
    single = _peak(body, _in_f64)
    working = single + max(single, sum(_peak(body_of(program), _in_f64) for program in ranks))
    return 3 * _bytes(body.args, _in_f64) + 4 * _bytes(body.yields, _in_f64) + working


def _bytes(values: Iterable[Value], measure: _Measure) -> int:
    return sum(measure(tensor) for value in values for tensor in value.type.tensors)


def _peak(block: Block, measure: _Measure) -> int:
    """The most bytes alive at once, without the arguments. A stack counts as one of its tensors."""
    alive = peak = 0
    args = set(block.args)
    for op, dying in zip(block.ops, last_uses(block)):
        inside = max((_peak(region, measure) for region in op.regions), default=0)
        if op.kind.expansion:
            inside = _peak_within(op.kind, types_of(op.operands), op.attrs, measure)
        elif op.kind is einsum and len(op.operands) > 2:
            inside = _intermediate_bytes(op, measure)
        alive += _bytes(op.results, measure)
        peak = max(peak, alive + inside)
        alive -= _bytes((value for value in dying if value not in args), measure)
    return peak


def _intermediate_bytes(op: Op, measure: _Measure) -> int:
    """The kernel multiplies from left to right, and keeps each dimension until its last operand."""
    terms, result = subscripts(op.attrs["equation"], tuple(len(value.shape) for value in op.operands))
    sizes = dict(sorted(pair for term, value in zip(terms, op.operands) for pair in zip(term, value.shape)))
    kept = (set("".join(terms[:done])) & set("".join([*terms[done:], result])) for done in range(2, len(terms)))
    most = max(prod(sizes[letter] for letter in letters) for letters in kept)
    return 2 * most * measure(TensorType((), op.results[0].dtype))  # a step holds its operand and its result


@cache
def _peak_within(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, measure: _Measure) -> int:
    return _peak(trace(kind, operands, attrs), measure)
