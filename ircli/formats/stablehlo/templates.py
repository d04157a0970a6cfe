"""Lowers an op once for each way in which it is used, and copies the result for the other layers.

Of an operand, a lowering sees its type, whether it is a number or a broadcast, and the kind of op that made it. It may
look through one reshape. One that finds out more, such as the elements of a table, is not copied.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ircli.formats.stablehlo.lazy import LazyBuilder, Repeated
from ircli.ir import Literal, Op, Sym, TensorType, Value
from ircli.ops.shape import reshape

Lower = Callable[[], Sequence[Sym]]


class _Template(NamedTuple):
    """`results` have a type if they are repeated. `lower` keeps alive what the key knows by its `id`."""

    args: Sequence[Value]
    ops: Sequence[Op]
    results: Sequence[tuple[Value, TensorType | None]]
    lower: Lower


class Templates:
    def __init__(self, builder: LazyBuilder) -> None:
        self.builder = builder
        self.known: dict[Hashable, _Template] = {}

    def stamp(self, use: Hashable, operands: Sequence[Sym], lower: Lower) -> Sequence[Sym]:
        """What `lower` gives. It must be the same function of its `operands` wherever the `use` is the same."""
        builder, producers = self.builder, self.builder.producers
        args: list[Value] = []
        key = [use]
        for x in operands:
            if type(x) not in (Sym, Repeated):
                return lower()
            value, repeated = _take_apart(x)
            op = producers.get(value)
            args.append(value)
            key += repeated, value.name if type(value) is Literal else value.type, op and op.kind, args.index(value)
            if op and op.kind is reshape:
                args.append(source := op.operands[0])
                key += source.type, (made := producers.get(source)) and made.kind, args.index(source)
        if (template := self.known.get(tuple(key))) is None:
            return self._record(tuple(key), operands, args, lower)
        copies = dict(zip(template.args, args))
        for op in template.ops:
            results = tuple([builder.value(value.type) for value in op.results])
            made = Op(op.kind, tuple(map(copies.get, op.operands, op.operands)), results, op.attrs, builder.origin)
            builder.ops.append(made)
            for old, new in zip(op.results, results):
                copies[old], producers[new] = new, made
        return [
            Repeated(builder, copies.get(value, value), type_) if type_ else Sym(builder, copies.get(value, value))
            for value, type_ in template.results
        ]

    def _record(self, key: Hashable, operands: Sequence[Sym], args: Sequence[Value], lower: Lower) -> Sequence[Sym]:
        builder = self.builder
        first, first_found = len(builder.ops), len(builder.found)
        built = lower()
        ops, found = builder.ops[first:], builder.found[first_found:]
        if any(op.regions or op.needs or op.origin is not builder.origin for op in ops):
            return built
        if any(type(x) not in (Sym, Repeated) for x in built):
            return built
        cores, results = {_take_apart(x)[0] for x in operands}, [*map(_take_apart, built)]
        own = {*args, *(value for op in ops for value in op.results)}
        read = [*(value for op in ops for value in op.operands), *(value for value, _ in results)]
        saw_no_more = all(op in ops or (op.kind is reshape and op.results[0] in cores) for op in found)
        if saw_no_more and all(value in own or type(value) is Literal for value in read):
            self.known[key] = _Template(args, ops, results, lower)
        return built


def _take_apart(x: Sym) -> tuple[Value, TensorType | None]:
    return (x.core, x.full_type) if isinstance(x, Repeated) else (x.value, None)
