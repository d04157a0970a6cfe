"""Takes tuples apart: a value of a tuple type becomes one value for each tensor in it, depth first.

`tuple` and `get_tuple_element` stay, since they may have shardings, but only pass their operands on.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache

from ircli.formats.stablehlo.scanner import Scanner
from ircli.formats.stablehlo.shardings.attributes import split_by_value
from ircli.formats.stablehlo.syntax import Function, Module, Operation, Port, Region, Written
from ircli.ir import IllFormed
from ircli.support.errors import InputError, Location


def flatten_tuples(module: Module, file: str) -> Module:
    def flatten(function: Function) -> Function:
        try:
            body = _flatten_region(function.body, [port.type for port in function.args], file)
            return Function(_flatten_ports(function.args), _flatten_ports(function.results), body, function.line)
        except InputError as error:
            raise error.at(Location(file, function.line)) from None

    return module._replace(functions={name: flatten(function) for name, function in module.functions.items()})


@cache
def _elements(type_: Written) -> tuple[Written, ...] | None:
    """None for a type that is no tuple."""
    if not type_.element.startswith("tuple<"):
        return None
    scanner = Scanner(type_.element.removeprefix("tuple<"), "")
    try:
        return tuple(scanner.take_list(scanner.type, ">"))
    except InputError:
        raise IllFormed(f"{type_.element[:60]} does not list types") from None


def _leaves(types: Iterable[Written]) -> tuple[Written, ...]:
    leaves: list[Written] = []
    for type_ in types:
        elements = _elements(type_)
        leaves += [type_] if elements is None else _leaves(elements)
    return tuple(leaves)


def _leaf_names(names: Sequence[str], types: Sequence[Written]) -> tuple[str, ...]:
    """`types` may stop short."""
    flat: list[str] = []
    for name, type_ in zip(names, types):
        flat += [name] if _elements(type_) is None else [f"{name}#[{i}]" for i in range(len(_leaves([type_])))]
    return (*flat, *names[len(types) :])


def _flatten_ports(ports: Sequence[Port]) -> tuple[Port, ...]:
    flat: list[Port] = []
    for port in ports:
        leaves = _leaves([port.type])
        flat += [port] if leaves == (port.type,) else map(Port, leaves, split_by_value(port.attrs, len(leaves)))
    return tuple(flat)


def _flatten_region(region: Region, arg_types: Sequence[Written], file: str) -> Region:
    ops = []
    for op in region.ops:
        try:
            ops.append(_flatten_op(op, file))
        except IllFormed as error:
            raise error.at(Location(file, op.line)) from None
    return Region(_leaf_names(region.args, arg_types), tuple(ops))


def _flatten_op(op: Operation, file: str) -> Operation:
    types, attrs = op.operand_types, op.attrs
    if op.name == "stablehlo.tuple" and op.result_types and set(types) == set(op.result_types):
        types = _elements(op.result_types[0]) or ()  # the short form gives only the result's type
    operands, operand_types = _leaf_names(op.operands, types), _leaves(types)
    if op.name == "stablehlo.get_tuple_element":
        elements, index = (types and _elements(types[0])) or (), attrs.get("index")
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        if not isinstance(index, int) or not 0 <= index < len(elements):
            raise IllFormed(f"{op.name}: its operand is no tuple with an element {index}")
        span = slice(len(_leaves(elements[:index])), len(_leaves(elements[: index + 1])))
        operands, operand_types = operands[span], operand_types[span]
    return op._replace(
        results=_leaf_names(op.results, op.result_types),
        operands=operands,
        operand_types=operand_types,
        result_types=_leaves(op.result_types),
        regions=tuple(_flatten_region(region, types, file) for region in op.regions),
    )
