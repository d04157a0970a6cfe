"""Building ops, and inferring their types. A composite's types are those of the ops that it builds."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from ircli.ir import dtypes
from ircli.ir.attrs import Attrs, freeze
from ircli.ir.graph import Block, Literal, Op, Origin, Value
from ircli.ir.layout import Layout
from ircli.ir.mesh import Mesh
from ircli.ir.op_rules import flat_types, format_types, types_of
from ircli.ir.opdef import OpDef
from ircli.ir.sym import Operand, Sym
from ircli.ir.types import StackType, TensorType, Type, VectorType, with_layout
from ircli.support.errors import IllFormed
from ircli.support.limits import MAX_NESTING
from ircli.support.plugin_faults import PluginFault, wrong_result
from ircli.support.text import format_count

_NO_ATTRS = Attrs()


def stem_of(name: str) -> str:
    """`h` for `h.2`."""
    stem, dot, number = name.rpartition(".")
    return stem if dot and number.isdigit() else name


class Names:
    """Hands out value names that are not yet taken. `taken` is read only when a name is first needed."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._unread = taken
        self._given = frozenset[str]()
        self._made: set[str] = set()
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        """`wanted` if it is free, and otherwise its stem with the next free number: `h.1`, `h.2`."""
        if self._unread:
            self._given, self._unread = frozenset(self._unread), ()
        name, given, made = wanted, self._given, self._made
        if name in made or name in given:
            stem = stem_of(wanted)
            count = self._counts.get(stem, 0) + 1
            while (name := f"{stem}.{count}") in given or name in made:
                count += 1
            self._counts[stem] = count
        made.add(name)
        return name

    def fresh_all(self, wanted: Sequence[str]) -> Sequence[str]:
        names = set(wanted)
        are_free = not self._unread and self._made.isdisjoint(names) and self._given.isdisjoint(names)
        if not are_free or len(names) < len(wanted):
            return list(map(self.fresh, wanted))
        self._made |= names
        return wanted


class Builder:
    """Appends checked ops to `ops`.

    New ops take `origin`, their results are named after `stem`, and `mesh`, if set, places them.
    """

    def __init__(self, names: Names | None = None, rank: int | None = None) -> None:
        self.names = names or Names()
        self.rank = rank
        self.ops: list[Op] = []
        self.origin = Origin()
        self.stem = "v"
        self.mesh: Mesh | None = None
        self._depth = 0
        self._inferred: dict[Hashable, tuple[Attrs, Sequence[Type]]] = {}

    def value(self, type_: Type, name: str | None = None) -> Value:
        """A new value, with a free name like `name`."""
        return Value(self.names.fresh(name or self.stem), type_)

    def emit(
        self,
        kind: OpDef,
        operands: Sequence[Value],
        attrs: Mapping[str, Any] | None = None,
        *,
        types: Sequence[Type] | None = None,
        names: Sequence[str] | None = None,
        regions: tuple[Block, ...] = (),
        needs: tuple[Layout | None, ...] | None = None,
    ) -> tuple[Value, ...]:
        """Adds an op and returns its results.

        `types` declares the results, layouts included. `names` are used as they are, so they must be free;
        one name for several results packs them as a vector.
        """
        # Text tells 1 from 1.0 and True, and is quicker to compare than attributes are to freeze.
        written = attrs if type(attrs) is Attrs or not attrs else repr(attrs)
        declared = None if types is None else tuple(types)
        key = kind, written or None, declared, self.mesh, self.rank, *[value.type for value in operands]
        if regions:  # the key does not hold them
            bound, types = self._infer(kind, operands, attrs, declared, regions)
        elif found := self._inferred.get(key):
            bound, types = found
        else:
            bound, types = self._inferred[key] = self._infer(kind, operands, attrs, declared, regions)
        if kind.variadic_results and declared is None and not regions and names and len(names) == 1 != len(types):
            types = [VectorType(tuple(type_.tensors[0] for type_ in types))]
        if names is None:
            results = tuple(map(self.value, types))
        elif len(names) == len(types):
            results = tuple(map(Value, names, types))
        else:
            message = f"{kind.name} has {format_count(len(types), 'result')} here, not {len(names)}"
            raise IllFormed(message, self.origin.place, "give one name per result")
        self.append(Op(kind, tuple(operands), results, bound, self.origin, regions, needs))
        return results

    def append(self, op: Op) -> None:
        """Takes each op that `emit` has made."""
        self.ops.append(op)

    def _infer(
        self,
        kind: OpDef,
        operands: Sequence[Value],
        attrs: Mapping[str, Any] | None,
        declared: Sequence[Type] | None,
        regions: tuple[Block, ...],
    ) -> tuple[Attrs, Sequence[Type]]:
        given = attrs if isinstance(attrs, Attrs) else freeze(attrs or _NO_ATTRS)
        try:
            bound, inferred = infer(kind, operands, given, declared, regions, self.rank)
        except IllFormed as error:
            raise error.at(self.origin.place) from None
        if declared is not None:
            return bound, declared
        return bound, [with_layout(type_, Layout(self.mesh)) for type_ in inferred] if self.mesh else inferred

    def sym(self, operand: Operand | Value) -> Sym:
        if isinstance(operand, Sym):
            return operand
        return Sym(self, operand if isinstance(operand, Value) else Literal(operand))

    def call(self, kind: OpDef, *operands: Operand, **attrs: Any) -> Sym:
        (result,) = self.call_many(kind, *operands, **attrs)
        return result

    def call_many(self, kind: OpDef, *operands: Operand, **attrs: Any) -> list[Sym]:
        values = [x.value if isinstance(x, Sym) else Literal(x) for x in operands]
        return [Sym(self, value) for value in self.emit(kind, values, attrs)]

    @contextmanager
    def region(self) -> Iterator[list[Op]]:
        """Within the `with`, ops go to the list that it yields."""
        if self._depth == MAX_NESTING:
            raise IllFormed(f"regions are nested more than {MAX_NESTING} deep", self.origin.place)
        outer, self.ops = self.ops, []
        self._depth += 1
        try:
            yield self.ops
        finally:
            self.ops = outer
            self._depth -= 1

    def expand(self, kind: OpDef, operands: Sequence[Value], attrs: Attrs) -> list[Value]:
        """Emits the decomposition of a composite, and returns what stands for its results."""
        assert kind.expansion is not None
        built = kind.expansion(*map(self.sym, operands), **attrs)
        results = built if isinstance(built, list | tuple) else [built]
        if not all(isinstance(result, Sym) for result in results):
            message = f"the decomposition of {kind} gave a {type(built).__name__}"
            raise wrong_result(kind.expansion, message, "return the tensor that it builds, or a list of them")
        return [result.value for result in results]


@cache
def trace(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs) -> Block:
    """One level of a composite's decomposition, as a block whose arguments stand for the operands."""
    builder = Builder()
    args = tuple(builder.value(type_) for type_ in operands)
    yields = builder.expand(kind, args, attrs)
    return Block(tuple(builder.ops), tuple(yields), args)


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
            raise IllFormed(f"yields {format_types(results)}, but is declared to yield {format_types(written)}")
        if declared and not kind.variadic_results and type(declared[0]) is VectorType:
            raise IllFormed("yields no vector")
    except IllFormed as error:
        given = ", ".join(repr(value.type.bare) for value in operands[:8])
        if len(operands) > 8:
            given += ", ..."
        hint = error.hint or f"the op is {kind.signature}"
        raise IllFormed(f"{kind.name}({given}): {error.message}", error.location, hint) from None
    return attrs, results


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
