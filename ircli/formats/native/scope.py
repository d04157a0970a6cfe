"""The value names that a program, or one instance of a module, can see."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ircli.formats.native.draft import Reference, Statement, written_names
from ircli.ir import IllFormed, Literal, Names, Origin, Type, Value
from ircli.support.documents.scalars import parse_number
from ircli.support.errors import Location, suggest


class Scope:
    """`path` is that of the instance, and empty for the program, whose own names `names` has reserved.

    `results` has the names that the instance's user gives to the values that it yields, none of which is in a region.
    """

    def __init__(
        self, names: Names, dims: Container[str], ops: Sequence[Statement], path: str, results: Mapping[str, str]
    ) -> None:
        self.names, self.dims, self.ops, self.path = names, dims, ops, path
        self.results = dict(results)
        self.visible: dict[str, Value] = {}  # in order of definition, so leaving a region pops its names
        self.defined: dict[str, Location | None] = {}
        self.making: Sequence[str] = ()
        self.instances: dict[str, Location] = {}
        self.open_regions = 0

    def qualify(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path and name else self.path or name

    def locate(self, origin: Origin) -> Origin:
        """The origin of a line of the module, in this instance."""
        if not self.path:
            return origin
        location, written_at = (
            place and place._replace(instance=self.path) for place in (origin.location, origin.written_at)
        )
        return origin._replace(location=location, written_at=written_at, module=self.qualify(origin.module))

    @contextmanager
    def region(self) -> Iterator[None]:
        """The names that are defined in it end with it."""
        outer = len(self.visible)
        self.open_regions += 1
        yield
        self.open_regions -= 1
        while len(self.visible) > outer:
            self.visible.popitem()

    def allocate(self, name: str) -> str:
        """The name in the flat program. One that has served in a region that has ended gets a number."""
        if name in self.results and not self.open_regions:
            return self.results.pop(name)
        return self.names.fresh(self.qualify(name)) if self.path or name in self.defined else name

    def define(self, name: str, type_: Type, location: Location | None) -> Value:
        return self.bind(name, Value(self.allocate(name), type_), location)

    def bind(self, name: str, value: Value, location: Location | None) -> Value:
        if name in self.visible:
            first = self.defined[name]
            hint = f"it is first defined on line {first.line if first else 0}; values do not change, so use a new name"
            raise IllFormed(f"{name!r} is defined twice", location, hint)
        self.visible[name], self.defined[name] = value, location
        return value

    def read(self, reference: Reference) -> Value:
        if not isinstance(reference, str):
            return Literal(reference)
        if reference not in self.visible:
            raise IllFormed(f"{reference!r} is not defined", hint=self._why_undefined(reference))
        return self.visible[reference]

    def _why_undefined(self, name: str) -> str:
        if name in self.defined:
            return "it is defined inside a region; `yield` it to use it outside"
        if name in self.making:
            return "an op cannot read its own result; give the result another name"
        if name in written_names(self.ops):
            return "it is defined later; move that op before this one"
        if name in self.dims:
            return "a named size is no value; make a tensor of it with `full`"
        if name.lstrip("+-").lower() in ("inf", "nan", "infinity"):
            return "YAML writes these numbers .inf, -.inf and .nan"
        if parse_number(name) is not name:
            return "an operand in quotes is a name; write a number with digits alone"
        near = suggest(name, list(self.visible)[-2000:])
        return f"a module sees only its own operands, parameters and results; {near}" if self.path else near
