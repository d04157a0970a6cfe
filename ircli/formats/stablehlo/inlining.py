"""Runs the functions and regions of a module on values, which inlines them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from ircli.formats.stablehlo.lazy import LazyBuilder
from ircli.formats.stablehlo.shardings import Shardings
from ircli.formats.stablehlo.syntax import Function, Module, Operation, Region, Written
from ircli.ir import IllFormed, Layout, Origin, Sym
from ircli.ops.structure import reshard
from ircli.support.errors import Location, suggest

_CALLS = frozenset({"callee", "decomposition"})  # the attributes that name a function


class Inliner(ABC):
    """Keeps the names that are in scope, and holds values against their written types."""

    def __init__(self, module: Module, file: str, mesh: Mapping[str, int]) -> None:
        self.module, self.file = module, file
        self.guessing = False  # whether shapes may be wrong, so that an op's failure says nothing of the file
        self.builder = LazyBuilder()
        self.shardings = Shardings(module.meshes, mesh, file)
        self.scope: dict[str, Sym] = {}
        self.caller: Origin | None = None
        self.calling: list[Function] = []
        self.manual: tuple[str, ...] = ()  # the axes of the manual computations that are being read
        self.mapping = False  # whether scalar code is being applied to each element of tensors

    @abstractmethod
    def convert(self, op: Operation) -> None:
        """Emits one op, and defines its results."""

    def function(self, name: object) -> Function:
        if name not in self.module.functions:
            raise IllFormed(f"there is no function @{name}", hint=suggest(name, self.module.functions))
        return self.module.functions[str(name)]

    def call(self, name: object, args: Sequence[Sym]) -> list[Sym]:
        function = self.function(name)
        if any(function is active for active in self.calling):
            raise IllFormed(f"@{name} calls itself, so it cannot be inlined")
        outer = self.scope, self.caller
        origin = self.builder.origin
        self.scope, self.caller = {}, origin if self.module.locs else None
        self.calling.append(function)
        try:
            return self.run(function, args)
        finally:
            self.scope, self.caller = outer
            self.calling.pop()

    def run(self, function: Function, args: Sequence[Sym]) -> list[Sym]:
        self.check("argument", args, [port.type for port in function.args])
        results = self.inline(function.body, args)
        self.check("result", results, [port.type for port in function.results])
        return results

    def inline(self, region: Region, args: Sequence[Sym] = ()) -> list[Sym]:
        """Emits the ops of a region, and returns what it yields."""
        if len(args) != len(region.args):
            raise IllFormed(f"its region takes {len(region.args)} arguments, where {len(args)} are given")
        builder, scope = self.builder, self.scope
        visible, outer = len(scope), (builder.origin, builder.stem)
        try:
            self.define(region.args, args)
            for op in region.ops[:-1]:
                self.convert(op)
            return self.operands(region.ops[-1])
        finally:
            while len(scope) > visible:
                scope.popitem()
            builder.origin, builder.stem = outer

    def map_region(self, region: Region, args: Sequence[Sym]) -> list[Sym]:
        """Applies a region on scalars to each element of tensors of one shape."""
        outer = self.scope, self.mapping
        self.scope, self.mapping = self.captures(region), True
        try:
            return [y.broadcast_to(args[0].shape) for y in self.inline(region, args)]
        finally:
            self.scope, self.mapping = outer

    def captures(self, region: Region) -> dict[str, Sym]:
        return {name: self.scope[name] for name in region.captures() if name in self.scope}

    def define(self, names: Sequence[str], values: Sequence[Sym]) -> None:
        for name, value in zip(names, values):
            if name in self.scope:
                raise IllFormed(f"{name} is defined twice")
            self.scope[name] = value

    def operands(self, op: Operation) -> list[Sym]:
        try:
            operands = [self.scope[name] for name in op.operands]
            self.check("operand", operands, op.operand_types)
        except KeyError as error:
            raise IllFormed(f"{error.args[0]} is not defined here", Location(self.file, op.line)) from None
        except IllFormed as error:
            raise error.at(Location(self.file, op.line)) from None
        return operands

    def check(self, role: str, values: Sequence[Sym], types: Sequence[Written]) -> None:
        if len(values) != len(types):
            raise IllFormed(f"there are {len(values)} {role}s, where {len(types)} are declared")
        for index, (x, written) in enumerate(zip(values, types)):
            type_ = x.type.bare
            if type_ is written.static or not written.dtype or self.guessing:
                continue
            if not written.admits(type_.reshaped(()) if self.mapping else type_):
                raise IllFormed(f"{role} {index} is a {type_}, but is declared a {written}")

    def constrain(self, x: Sym, layout: Layout | None) -> Sym:
        if layout is None:
            return x
        return self.builder.sym(self.builder.emit(reshard, [x.value], types=[x.type.laid_out(layout)])[0])


def inlined_size(module: Module, body: Region) -> int:
    """How many ops a body stands for. Functions that each call the next one twice would never end inlining.

    A call of a function that is missing, or that is being called already, is left for the inliner to refuse.
    """
    sizes: dict[str, int] = {}

    def of_region(region: Region) -> int:
        return len(region.ops) + sum([inside(op) for op in region.ops if op.regions or not _CALLS.isdisjoint(op.attrs)])

    def inside(op: Operation) -> int:
        inner = list(map(of_region, op.regions))
        if op.name == "stablehlo.while":  # its condition is built before the loop, and again in it
            inner += inner[:1]
        callee = op.attrs.get("callee") or op.attrs.get("decomposition")
        if isinstance(callee, str) and callee in module.functions:
            if callee not in sizes:
                sizes[callee] = 0
                sizes[callee] = of_region(module.functions[callee].body)
            inner.append(sizes[callee])
        return sum(inner)

    return of_region(body)
