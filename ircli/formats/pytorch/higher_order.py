"""The operators that take graphs: `no_grad` and `autocast` blocks, `cond` and `while_loop`.

Each is given the translator, a function that runs a graph on operands, and then the node's own arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ircli.formats.pytorch.archive import Json
from ircli.formats.pytorch.aten import Tensor, Translator
from ircli.formats.pytorch.aten.translator import read_in_mode
from ircli.formats.unsupported import Unsupported
from ircli.ir import Block, IllFormed, OpDef, Value, dtypes
from ircli.ops.control import if_, while_

Run = Callable[[Json, Sequence[Any]], list[Any]]


def _grad_mode(translator: Translator, run: Run, enabled: bool, graph: Json, *operands: Any) -> list[Any]:
    with translator.mode(gradient=enabled):
        return run(graph, operands)


def _autocast(
    translator: Translator, run: Run, device: str, dtype: str, enabled: bool, cache: bool, graph: Json, *operands: Any
) -> list[Any]:
    """The results' own dtypes tell what autocast did to each call, so its settings are not needed."""
    with translator.mode(autocast=enabled or translator.autocast):
        return run(graph, operands)


def _values(translator: Translator, operands: Sequence[Any]) -> list[Value]:
    if not all(isinstance(operand, Tensor) for operand in operands):
        raise Unsupported("where it carries or yields something other than a tensor")
    return [read_in_mode(x.read(), translator.gradient).value for x in operands]


def _copy_tensors(translator: Translator, operands: Sequence[Any]) -> list[Any]:
    """Read before a region opens, since what is computed inside one is not visible after it."""
    return [translator.tensor(_values(translator, [x])[0], x.meta) if isinstance(x, Tensor) else x for x in operands]


def _run_pure(run: Run, graph: Json, operands: Sequence[Any]) -> list[Any]:
    results = run(graph, operands)
    if any(isinstance(operand, Tensor) and operand.written for operand in operands):
        raise Unsupported("where its body writes to an operand")
    return results


def _emit(translator: Translator, op: OpDef, operands: list[Value], regions: list[Block], like: list[Any]) -> list[Any]:
    try:
        values = translator.builder.emit(op, operands, regions=tuple(regions))
    except IllFormed as error:
        raise Unsupported(f"with these operands ({error.message})") from None
    return [translator.tensor(value, tensor.meta) for value, tensor in zip(values, like)]


def _cond(translator: Translator, run: Run, choice: Any, then: Json, otherwise: Json, operands: list[Any]) -> list[Any]:
    builder, operands = translator.builder, _copy_tensors(translator, operands)
    if not isinstance(choice, Tensor):
        return _run_pure(run, then if choice else otherwise, operands)
    place, condition, regions = (builder.origin, builder.stem), choice.read().astype("bool"), []
    for graph in (then, otherwise):
        with builder.region() as ops:
            results = _run_pure(run, graph, operands)
            yields = _values(translator, results)
        regions.append(Block(tuple(ops), tuple(yields)))
    builder.origin, builder.stem = place
    return _emit(translator, if_, [condition.value], regions, results)


def _while_loop(
    translator: Translator, run: Run, test: Json, body: Json, carried: list[Any], outer: list[Any]
) -> list[Any]:
    builder, starts = translator.builder, _values(translator, carried)
    place, outer = (builder.origin, builder.stem), _copy_tensors(translator, outer)

    def condition(state: list[Any]) -> Value:
        return (
            builder.sym(*_values(translator, _run_pure(run, test, [*_copy_tensors(translator, state), *outer])))
            .astype("bool")
            .value
        )

    first = condition(carried)
    args = [builder.value(value.type, value.name) for value in starts]
    with builder.region() as ops:
        state = [translator.tensor(arg, x.meta, dtypes.is_float(arg.dtype)) for arg, x in zip(args, carried)]
        state = _run_pure(run, body, [*state, *outer])
        yields = (condition(state), *_values(translator, state))
    builder.origin, builder.stem = place
    return _emit(translator, while_, [first, *starts], [Block(tuple(ops), yields, tuple(args))], carried)


HIGHER_ORDER: dict[str, Callable[..., list[Any]]] = {
    "higher_order::wrap_with_set_grad_enabled": _grad_mode,
    "higher_order::wrap_with_autocast": _autocast,
    "higher_order::cond": _cond,
    "higher_order::while_loop": _while_loop,
}
