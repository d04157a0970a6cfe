"""Dynamic sizes. An export states them as sympy expressions, which `--shape` turns into numbers."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ircli.formats.options import ReadOptions
from ircli.formats.pytorch.archive import Json
from ircli.ir import Shape
from ircli.support.errors import InputError, Location


class NotKnown(Exception):
    """An expression hangs on a tensor's data, or has a form that is not known here."""


_LARGEST = 1 << 256  # far beyond any size, and still quick to compute with
_LONGEST = 20_000  # characters of an expression
_PATH = re.compile(r"\bL((?:\['\w+'\]|\[\d+\]|\.\w+)+)(?=\.size\(\))")


def _flatten_path(path: re.Match[str]) -> str:
    """A guard names a tensor inside an argument as `L['batch'][0]`, and the graph as `batch_0`."""
    name = "_".join(re.findall(r"\w+", path[1]))
    return f"L[{name.lower()!r}]"


def _power(base: Any, exponent: Any) -> Any:
    if abs(base) > 1 and abs(exponent) > 256:
        raise OverflowError("a power in a size is too large")
    return base**exponent


# Each under sympy's names for it, Python's, and those of Python's syntax tree.
_BY_NAMES: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow PowByNatural FloatPow pow": _power,
    "Integer TruncToInt int trunc": math.trunc,
    "Float ToFloat float sym_float": float,
    "Rational IntTrueDiv FloatTrueDiv Div": operator.truediv,
    "FloorDiv CleanDiv": operator.floordiv,
    "CeilDiv": lambda a, b: -(-a // b),
    "Mod PythonMod": operator.mod,
    "ModularIndexing": lambda a, b, c: a // b % c,
    "FloorToInt floor": math.floor,
    "CeilToInt ceiling ceil": math.ceil,
    "RoundToInt round": lambda x: round(x),
    "OpaqueUnaryFn_sqrt _sym_sqrt sqrt": math.sqrt,
    "Max max sym_max": max,
    "Min min sym_min": min,
    "Abs abs": abs,
    "USub": operator.neg,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Identity": lambda x: x,
    "Equality Eq": operator.eq,
    "Unequality NotEq": operator.ne,
    "LessThan LtE": operator.le,
    "StrictLessThan Lt": operator.lt,
    "GreaterThan GtE": operator.ge,
    "StrictGreaterThan Gt": operator.gt,
    "And": lambda *truths: all(truths),
    "Or": lambda *truths: any(truths),
    "Not": operator.not_,
}
_FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}


@cache
def _parse(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise NotKnown
    try:
        return ast.parse(text, mode="eval").body
    except (SyntaxError, MemoryError):  # the parser raises the latter for deep nesting
        raise NotKnown from None


def _symbols(text: str) -> set[str]:
    calls = (node for node in ast.walk(_parse(text)) if isinstance(node, ast.Call))
    return {ast.literal_eval(call.args[0]) for call in calls if getattr(call.func, "id", "") == "Symbol"}


def _value(node: ast.expr, known: Mapping[str, int]) -> Any:
    """Interprets the syntax tree, so that nothing in a file is ever executed."""

    def apply(name: str, *operands: ast.expr) -> Any:
        result = _FUNCTIONS[name](*(_value(operand, known) for operand in operands))
        if isinstance(result, int) and abs(result) > _LARGEST:
            raise OverflowError("a number in a size is too large")
        return result

    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return float(digits)
        case ast.Name("true" | "false" as truth):
            return truth == "true"
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if name in known:
            return known[name]
        case ast.Subscript() if ast.unparse(node) in known:
            return known[ast.unparse(node)]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands) if name in _FUNCTIONS:
            return apply(name, *operands)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op).__name__ in _FUNCTIONS:
            return apply(type(op).__name__, left, right)
        case ast.Compare(left, ops, others) if all(type(op).__name__ in _FUNCTIONS for op in ops):
            terms = [_value(term, known) for term in (left, *others)]
            return all(_FUNCTIONS[type(op).__name__](a, b) for a, op, b in zip(terms, ops, terms[1:]))
        case ast.UnaryOp(ast.USub() | ast.Not() as unary, operand):
            return apply(type(unary).__name__, operand)
        case ast.BoolOp(connective, operands):
            return apply(type(connective).__name__, *operands)
    raise NotKnown


class Sizes:
    """The value of each symbol, found from the shapes that are given for the inputs.

    `inputs` holds each input's sizes as the file states them. In a lenient read, the export's own example fills in.
    """

    def __init__(self, inputs: Mapping[str, list[Json]], options: ReadOptions, file: Location) -> None:
        self._known: dict[str, int] = {}
        self._values: dict[str, Any] = {}
        self._inputs, self._file = inputs, file
        options.check_shape_names(inputs, file)
        for name in options.dims:
            hint = "an export has no named sizes; fix a dynamic input with --shape"
            raise InputError(f"--dim {name}: the program has no such named size", file, hint)
        dynamic = [name for name, sizes in inputs.items() if any("as_expr" in size for size in sizes)]
        at_hand = {name: options.fallback_shapes[name] for name in dynamic if name in options.fallback_shapes}
        for name, shape in (*options.shapes.items(), *at_hand.items()):
            self._solve(inputs[name], shape)
        if options.omissions:
            free = {name: tuple(map(self._if_known, inputs[name])) for name in dynamic}
            for name, stated in free.items():
                if None in stated:
                    options.omissions.guess(name, stated)
                    self._solve(inputs[name], self._example(name))
        for name in dict.fromkeys([*dynamic, *options.shapes]):
            self._check(name, options.shapes.get(name))

    def of(self, size: Json) -> Any:
        """The number that a size, or a symbolic integer, float or truth value, stands for."""
        ((kind, content),) = size.items()
        if kind != "as_expr":
            return content
        text = content["expr_str"]
        if text not in self._values:
            self._values[text] = _value(_parse(text), self._known)
        return self._values[text]

    def shape(self, sizes: list[Json]) -> Shape:
        return tuple([size["as_int"] if "as_int" in size else int(self.of(size)) for size in sizes])

    def _if_known(self, size: Json) -> int | None:
        try:
            return int(self.of(size))
        except NotKnown:
            return None

    def _example(self, name: str) -> Shape:
        return tuple(size.get("as_expr", {}).get("hint", size)["as_int"] for size in self._inputs[name])

    def _solve(self, sizes: list[Json], shape: Shape) -> None:
        """An input's size is a constant, or a * symbol + b."""
        for size, given in zip(sizes, shape):
            text = size.get("as_expr", {}).get("expr_str", "0")
            try:
                for symbol in _symbols(text) - self._known.keys():
                    b, a_plus_b = (_value(_parse(text), {symbol: n}) for n in (0, 1))
                    self._known[symbol] = (given - b) // (a_plus_b - b)
            except NotKnown:
                raise InputError(f"cannot read the size {text!r} of an input", self._file) from None

    def _check(self, name: str, asked: Shape | None) -> None:
        sizes = self._inputs[name]
        stated = f"[{', '.join(str(size.get('as_int', '?')) for size in sizes)}]"
        try:
            shape = self.shape(sizes) if asked is None or len(asked) == len(sizes) else None
        except NotKnown:
            hint = f"fix it, for example with --shape {name}={','.join(map(str, self._example(name)))}"
            raise InputError(f"input {name!r} has the dynamic shape {stated}", self._file, hint) from None
        if asked not in (None, shape):
            fixed = stated if shape is None else list(shape)
            message = f"--shape gives {name} the shape {list(asked or ())}, but the export fixes {fixed}"
            hint = "only dynamic sizes can be set, and those that the export ties together must agree"
            raise InputError(message, self._file, hint)

    def check_assumptions(self, ranges: Mapping[str, Json], guards: list[str]) -> None:
        """The graph holds only for the sizes that its tracing assumed."""
        if all(self.shape(sizes) == self._example(name) for name, sizes in self._inputs.items()):
            return
        hint = "choose other sizes, or export the model again with an example of these"
        for symbol, size in self._known.items():
            low, high = (ranges.get(symbol, {}).get(end) for end in ("min_val", "max_val"))
            low = low if low and low > 2 else 0  # tracing assumes 2 or more, but PyTorch lets 0 and 1 through
            if size < low or (high is not None and size > high):
                message = f"a dynamic size is {size}, but the export holds from {low} to {high or 'any size'}"
                raise InputError(message, self._file, hint)
        shapes = {name: self.shape(sizes) for name, sizes in self._inputs.items()}
        known = {f"L[{name!r}].size()[{dim}]": n for name, shape in shapes.items() for dim, n in enumerate(shape)}
        for guard in guards:
            try:
                if not _value(_parse(_PATH.sub(_flatten_path, guard)), known):
                    raise InputError(f"these sizes break what the export assumes: {guard}", self._file, hint)
            except NotKnown:
                message = f"cannot check what the export assumes about sizes: {guard}"
                raise InputError(message, self._file, "export the model again with an example of these sizes") from None
