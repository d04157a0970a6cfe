"""How a Paddle op is declared: a function that builds it from ircli's ops.

The function's signature is Paddle's. Its positional parameters are the operands and its keyword parameters the
attributes. Annotations say how each is passed:

- `Sym` and `list[Sym]`: a tensor, or a vector of them.
- `int`, `float`, `bool`, `str`, `Number`, `Ints`, `Numbers`, `DType`: a plain value. An operand must be a constant.
- `Operand`: a number where that is known, and otherwise a scalar tensor.
- `Builder`: for an op that has no tensor to build on. `Seed`: a number that differs from op to op.
- `Ring`: the communicator behind a ring id. Only a rank dump has one, so `Ring | None` serves for both kinds.
"""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from keyword import iskeyword
from typing import Any, NamedTuple, TypeVar

from ircli.formats.paddle.folding import Constant
from ircli.formats.paddle.parsing.dump import DumpType
from ircli.formats.paddle.process_groups import RANK_DUMP_HINT, RankContext
from ircli.formats.unsupported import Unsupported
from ircli.ir import Builder, IllFormed, Sym, dtypes
from ircli.ir.attrs import AXIS, as_tuple
from ircli.support.errors import InputError

Ints = tuple[int, ...]
DType = str | None  # None is Paddle's `Undefined`
Seed = int
Argument = Sym | list[Sym] | None
Built = Sym | Sequence[Sym | None] | None  # a result; None is one that only Paddle's own kernels can use

F = TypeVar("F", bound=Callable[..., Any])


class NotConstant(Unsupported):
    """A shape, an axis or a hyperparameter is not fixed when the program is read."""


class Call(NamedTuple):
    """One use of a Paddle op."""

    builder: Builder
    operands: Sequence[Argument]
    attrs: Mapping[str, Any]
    types: Sequence[DumpType]
    seed: int
    context: RankContext | None


class Rule:
    """A Paddle op. `writes` maps each result that is made in place to the operand that it overwrites.

    `grad` lists the operands of the op's `*_grad` form, as `gradients.GradientRule` reads them.
    """

    def __init__(
        self, build: Callable[..., Any], ignores: Collection[str], writes: Mapping[int, int], grad: str | None = None
    ) -> None:
        self.build = build
        self.ignores = ignores
        self.writes = writes
        self.grad = grad

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.build).parameters

    @cached_property
    def operands(self) -> list[str]:
        return [n for n, p in self.parameters.items() if p.kind != p.KEYWORD_ONLY and p.annotation != "Builder"]

    @cached_property
    def unread(self) -> set[int]:
        """The positions of the operands whose names start with `_`."""
        return {index for index, name in enumerate(self.operands) if name.startswith("_")}

    @cached_property
    def seeded(self) -> bool:
        return any(parameter.annotation == "Seed" for parameter in self.parameters.values())

    def apply(self, call: Call) -> list[Built]:
        """Builds the op. A function returns a tuple for several results, and a list for one vector."""
        return self.apply_by_name(call, self.name_operands(call))

    def name_operands(self, call: Call) -> dict[str, Argument]:
        if len(call.operands) > len(self.operands):
            self.name_attributes(call, ())  # unknown ones show another version's op, and not a damaged one
            raise IllFormed(f"takes {len(self.operands)} operands, not {len(call.operands)}")
        return dict(zip(self.operands, call.operands))

    def name_attributes(self, call: Call, operands: Collection[str]) -> dict[str, Any]:
        attrs = {f"{name}_" if iskeyword(name) else name: value for name, value in call.attrs.items()}
        refuse_attributes(n for n in attrs if n not in self.ignores and (n in operands or n not in self.parameters))
        return attrs

    def apply_by_name(self, call: Call, operands: Mapping[str, Argument]) -> list[Built]:
        attrs = self.name_attributes(call, operands)
        arguments = {name: self._argument(call, name, operands.get(name, attrs.get(name))) for name in self.parameters}
        try:
            built = self.build(**arguments)
        except (ArithmeticError, IndexError, ValueError):
            # Rules unpack shapes and lists of attributes as Paddle defines them; a damaged dump fails there.
            raise IllFormed("its attributes do not fit each other or its operands") from None
        return list(built) if isinstance(built, tuple) else [built]

    def _argument(self, call: Call, name: str, given: Any) -> Any:
        parameter = self.parameters[name]
        kind = parameter.annotation.removesuffix(" | None")
        required = kind == parameter.annotation
        if name.startswith("_"):
            return None
        if kind in ("Builder", "Seed"):
            return call.builder if kind == "Builder" else call.seed
        if kind == "Ring":
            if call.context is None and required:
                raise InputError("belongs in the dump of one rank", hint=RANK_DUMP_HINT)
            return call.context and call.context.ring(_convert_argument(name, "int", 0 if given is None else given))
        if given is not None:
            return _convert_argument(name, kind, given)
        if parameter.default is not parameter.empty:
            return parameter.default
        if required:
            raise IllFormed(f"its {'operand' if name in self.operands else 'attribute'} {name!r} is missing")
        return None


def _convert_argument(name: str, kind: str, given: Any) -> Any:
    if kind in ("Sym", "list[Sym]"):
        if not isinstance(given, Sym if kind == "Sym" else list):
            raise IllFormed(f"its operand {name!r} must be a {'tensor' if kind == 'Sym' else 'vector'}")
        return given
    if kind == "Operand" and type(given) is Sym:
        return given.reshape(())
    if isinstance(given, Sym | list):
        parts = given if isinstance(given, list) else [given]
        constants = [part for part in parts if isinstance(part, Constant)]
        if len(constants) < len(parts):
            raise NotConstant(f"with an operand {name!r} that is only known at run time")
        given = tuple(number for part in constants for number in part.numbers)
    try:
        if kind in ("Ints", "Numbers"):
            return tuple(_convert_plain("int" if kind == "Ints" else "Number", entry) for entry in as_tuple(given))
        (entry,) = as_tuple(given)
        return _convert_plain(kind, entry)
    except (ValueError, OverflowError):
        raise IllFormed(f"{given!r} is no value for its {name!r}") from None


def _convert_plain(kind: str, value: Any) -> Any:
    if kind == "DType" and isinstance(value, str):
        return None if value.startswith("Undefined") else parse_dtype(value)
    if (kind, type(value)) in (("str", str), ("bool", bool)):
        return value
    if kind in ("float", "Number", "Operand") and isinstance(value, int | float):
        return float(value) if kind == "float" else value
    if kind == "int" and isinstance(value, int | float) and value == int(value):
        return int(value)
    raise ValueError


def parse_dtype(name: str) -> str:
    try:
        return dtypes.parse(name)
    except InputError:
        raise Unsupported(f"with the type {name}") from None


DECLARED: dict[str, Rule] = {}


def lowers(
    names: str, grad: str | None = None, ignores: str = "", writes: Mapping[int, int] | None = None
) -> Callable[[F], F]:
    """Declares the Paddle ops `names`. `ignores` lists attributes that cannot change the result."""

    def declare(build: F) -> F:
        DECLARED.update(dict.fromkeys(names.split(), Rule(build, ignores.split(), writes or {}, grad)))
        return build

    return declare


def require(condition: object, what: str) -> None:
    """Refuses a use of an op that ircli cannot reproduce exactly."""
    if not condition:
        raise Unsupported(f"with {what}")


def refuse_attributes(names: Iterable[str]) -> None:
    """An attribute that ircli does not know might change a value."""
    unknown = sorted(names)
    require(not unknown, f"the unknown attribute{'s' * (len(unknown) > 1)} {', '.join(map(repr, unknown))}")


def dim_of(axis: int, ndim: int) -> int:
    """An axis, counted from the front."""
    return int(AXIS.convert(axis, ndim))
