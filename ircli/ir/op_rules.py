"""An op's factor rule and flops at the types that it has. Each distinct use is worked out once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from ircli.ir import dtypes
from ircli.ir.attrs import Attrs
from ircli.ir.factors import Factors, Rule
from ircli.ir.graph import Op, Value
from ircli.ir.opdef import OpDef, Site
from ircli.ir.signatures import once_per_signature
from ircli.ir.types import Type, VectorType
from ircli.support.plugin_faults import wrong_result

_FACTORS = 'that of a matrix product is `Factors(["ik", "kj"], ["ij"])`'


def flat_types(types: Iterable[Type]) -> tuple[Type, ...]:
    """The types without layouts, with each vector replaced by its elements."""
    flat: list[Type] = []
    for type_ in types:
        if type(type_) is VectorType:
            flat += type_.bare.tensors
        else:
            flat.append(type_.bare)
    return tuple(flat)


def types_of(values: Iterable[Value]) -> tuple[Type, ...]:
    return flat_types([value.type for value in values])


def format_types(types: Sequence[Type]) -> str:
    return ", ".join(map(repr, types)) or "nothing"


@once_per_signature
def rule_of(op: Op) -> Rule:
    """The factor rule of an op on tensors. An op that declares none needs everything replicated."""
    operands = tuple([value.type.bare for value in op.operands])
    return _rule(op.kind, operands, tuple([value.type.bare for value in op.results]), op.attrs)


@cache
def _rule(kind: OpDef, operands: tuple[Type, ...], results: tuple[Type, ...], attrs: Attrs) -> Rule:
    ins, outs = [t.tensors[0] for t in operands], [t.tensors[0] for t in results]
    if kind.factor_rule:
        factors = kind.factor_rule(outs[0] if len(outs) == 1 and not kind.variadic_results else outs, *ins, **attrs)
        if not isinstance(factors, Factors):
            raise wrong_result(kind.factor_rule, f"the factor rule of {kind} gave {factors!r}", _FACTORS)
    else:
        factors = Factors([[None] * t.ndim for t in ins], [[None] * t.ndim for t in outs])
    # Integers wrap round, so a sum of them has to be complete before it takes on another dtype.
    widened = {i for i, t in enumerate(ins) if t.dtype in dtypes.WIDTH and not dtypes.is_float(t.dtype)}
    widened -= {i for i in widened if outs and ins[i].dtype == outs[0].dtype}
    factors = factors._replace(linear=[group for group in factors.linear if widened.isdisjoint(group)])
    try:
        return Rule(factors, [t.shape for t in ins], [t.shape for t in outs])
    except ValueError as error:
        message = f"the factor rule does not fit {kind}({format_types(operands)}) : {format_types(results)}: {error}"
        raise wrong_result(kind.factor_rule, message, _FACTORS) from None


def depends_on_place(op: Op, factor: int) -> bool:
    """Whether a shard's attributes tell where it lies along a factor that is a whole dimension."""
    rule, local_rule, count = rule_of(op), op.kind.local_rule, len(op.operands)
    if local_rule is None:
        return False
    shapes = tuple(value.shape for value in op.operands + op.results)

    def attrs_at(index: int) -> object:
        boxes = tuple(
            tuple((index, index + 1) if factors == (factor,) else (0, size) for factors, size in zip(dims, shape))
            for dims, shape in zip(rule.operands + rule.results, shapes)
        )
        return local_rule(Site(shapes[:count], boxes[:count], boxes[count:]), **op.attrs)

    return any(attrs_at(index) != attrs_at(0) for index in (1, rule.sizes[factor] - 1))


@once_per_signature
def matmul_flops(op: Op) -> int:
    """2mnk over the matrix products of the op itself, at the shapes that it is written with."""
    if op.kind.flop_rule is None:
        return 0
    results = types_of(op.results)
    return int(op.kind.flop_rule(results[0] if len(results) == 1 else results, *types_of(op.operands), **op.attrs))
