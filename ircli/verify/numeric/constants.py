"""The numbers that are written in programs. Those that only one side has say where the two may differ."""

from __future__ import annotations

import math
import random
from collections.abc import Iterator, Mapping, Sequence

from ircli.ir import Attrs, Block, Literal, Number, Op, Program, dtypes

_F32_DIGITS = dtypes.FLOAT_FORMATS["f32"].digits


def _written_constants(op: Op) -> Iterator[Number]:
    yield from (value.number for value in op.operands if isinstance(value, Literal))
    yield from (number for name, number in op.attrs.items() if type(number) is float or name in ("value", "offset"))


def constants_of(programs: Sequence[Program]) -> set[Number]:
    numbers = (number for program in programs for op in program.walk() for number in _written_constants(op))
    return {abs(number) for number in numbers if type(number) in (int, float) and math.isfinite(number)}


def narrowest_digits(program: Program) -> int:
    """The binary digits of the least precise float in a program."""
    used = {tensor.dtype for value in program.values() for tensor in value.type.tensors}
    return min((each.digits for dtype, each in dtypes.FLOAT_FORMATS.items() if dtype in used), default=_F32_DIGITS)


def nudge_constants(program: Program, nudges: Mapping[Number, float], digits: int) -> Program:
    """The program with those constants moved by so many units in their last place.

    That is the last place of an f32, or of the constant's own dtype where that has no fewer than `digits`.
    """

    def nudge(number: Number, own_digits: int) -> Number:
        nudge = nudges.get(abs(number), 0) if type(number) is float else 0
        return number * (1 + math.ldexp(nudge, 1 - own_digits)) if nudge else number

    def rewrite(op: Op) -> Op:
        own = dtypes.FLOAT_FORMATS.get(op.attrs.get("dtype", ""))
        own_digits = own.digits if own and digits <= own.digits < _F32_DIGITS else _F32_DIGITS
        operands = [Literal(nudge(x.number, _F32_DIGITS)) if isinstance(x, Literal) else x for x in op.operands]
        attrs = {name: nudge(value, own_digits) if type(value) is float else value for name, value in op.attrs.items()}
        return op.replace(operands=tuple(operands), attrs=Attrs(attrs), regions=tuple(map(block, op.regions)))

    def block(region: Block) -> Block:
        return region._replace(ops=tuple(map(rewrite, region.ops)))

    return program.replace(ops=tuple(map(rewrite, program.ops)))


def _is_round(number: Number) -> bool:
    return float(number).is_integer() or math.ldexp(math.frexp(number)[0], 4).is_integer()


def random_nudges(constants: set[Number], seed: int) -> dict[Number, float]:
    """Up or down, for each constant that may be the rounding of another number. An integer is none, nor is 1/4."""
    rng = random.Random(seed)
    return {number: rng.choice((-1.0, 1.0)) for number in sorted(constants) if not _is_round(number)}
