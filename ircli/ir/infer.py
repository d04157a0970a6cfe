"""Applies an op's declaration to operand types. Each distinct use is worked out once."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from ircli.ir import dtypes
from ircli.ir.attrs import Attrs
from ircli.ir.factors import Factors, Rule
from ircli.ir.graph import Block, Op, Value
from ircli.ir.opdef import OpDef
from ircli.ir.types import StackType, TensorType, Type, VectorType
from ircli.support.errors import IllFormed
from ircli.support.plugin_faults import PluginFault, wrong_result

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


def infer(
    kind: OpDef,
    operands: Sequence[Value],
    attrs: Attrs,
    declared: Sequence[Type] | None = None,
    regions: tuple[Block, ...] = (),
    rank: int | None = None,
) -> tuple[Attrs, tuple[Type, ...]]:
    """The canonical attributes and the flat result types of an op, or an error that says what is wrong.

    `declared` result types are held against the inferred ones; they may pack them as a vector.
    """
    try:
        if len(regions) != len(kind.regions):
            raise IllFormed(f"takes the regions {list(kind.regions)}, but has {len(regions)}")
        if not kind.variadic and any(type(value.type) is VectorType for value in operands):
            raise IllFormed("takes no vector", hint="take the vector apart with `unpack`")
        written = None if declared is None else flat_types(declared)
        rule = _apply if regions else _apply_once
        attrs, results = rule(
            kind,
            types_of(operands),
            attrs,
            written if kind.result_check else None,
            regions,
            rank if kind.communicates else None,
        )
        if written is not None and written != results:
            raise IllFormed(f"yields {_format_types(results)}, but is declared to yield {_format_types(written)}")
        if declared and not kind.variadic_results and type(declared[0]) is VectorType:
            raise IllFormed("yields no vector")
    except IllFormed as error:
        given = ", ".join(repr(value.type.bare) for value in operands[:8])
        if len(operands) > 8:
            given += ", ..."
        hint = error.hint or f"the op is {kind.signature}"
        raise IllFormed(f"{kind.name}({given}): {error.message}", error.location, hint) from None
    return attrs, results


def _format_types(types: Sequence[Type]) -> str:
    return ", ".join(map(repr, types)) or "nothing"


def _apply(
    kind: OpDef,
    operands: tuple[Type, ...],
    given: Attrs,
    declared: tuple[Type, ...] | None,
    regions: tuple[Block, ...],
    rank: int | None,
) -> tuple[Attrs, tuple[Type, ...]]:
    kind.check_operand_count(len(operands))
    if not kind.accepts_stacks and any(isinstance(operand, StackType) for operand in operands):
        raise IllFormed("takes no stack")
    attrs = kind.bind(given, operands[0].tensors[0].ndim if operands else 0)
    context: dict[str, object] = {"regions": regions} if regions else {}
    if kind.communicates:
        if rank is None:
            hint = "in a whole program, write a `reshard` and let the passes choose the communication"
            raise IllFormed("belongs in a rank program", hint=hint)
        context["rank"] = rank
    if kind.result_check:
        kind.result_check(declared or (), *operands, **attrs, **context)
        return attrs, declared or ()
    if kind.type_rule:
        found = kind.type_rule(*operands, **attrs, **context)
    elif kind.expansion:
        from ircli.ir.builder import trace

        found = [value.type for value in trace(kind, operands, attrs).yields]
    else:
        raise PluginFault(f"{kind} has no type rule and no decomposition", hint="give it one with `types`")
    results = found if isinstance(found, list | tuple) else [found]
    if not all(isinstance(t, TensorType | VectorType | StackType) for t in results):
        hint = "return a `TensorType(shape, dtype)`, or a list with one per result"
        raise wrong_result(kind.type_rule, f"the type rule of {kind} gave {found!r}", hint)
    return attrs, tuple(
        TensorType(t.shape, dtypes.concrete(t.dtype)) if isinstance(t, TensorType) else t.bare for t in results
    )


_apply_once = cache(_apply)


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
        message = f"the factor rule does not fit {kind}({_format_types(operands)}) : {_format_types(results)}: {error}"
        raise wrong_result(kind.factor_rule, message, _FACTORS) from None


def matmul_flops(op: Op) -> int:
    """2mnk over the matrix products of the op itself, at the shapes that it is written with."""
    if op.kind.flop_rule is None:
        return 0
    results = types_of(op.results)
    return int(op.kind.flop_rule(results[0] if len(results) == 1 else results, *types_of(op.operands), **op.attrs))
