"""Sizes that are written as expressions of named sizes, such as `4 * hidden`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Container, Mapping

from ircli.support.errors import IllFormed
from ircli.support.limits import MAX_EXPRESSION, WHOLE_NUMBERS

_NAME = re.compile(r"(?<![\w.])[^\W\d][\w.]*")
_is_arithmetic = re.compile(r"[0-9 ()+*/-]+").fullmatch
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv}
_HINT = "a size is made of integers and named sizes, with + - * / and brackets"


class Expression(str):
    """The text of a size, where writers must tell it from a name that needs quotes."""


def names_in_size(text: str, dims: Container[str] = ()) -> list[str]:
    """A key of `dims` is one name, whatever characters it has."""
    return [text] if text in dims else _NAME.findall(text)


def is_size(text: str, dims: Container[str]) -> bool:
    """Whether text in an attribute is meant as a size: it names one, or is arithmetic on numbers."""
    return any(name in dims for name in names_in_size(text, dims)) or bool(_is_arithmetic(text))


def substitute_sizes(text: str, numbers: Mapping[str, int]) -> str:
    """The expression in its canonical spacing, with numbers in place of some names."""
    text = _NAME.sub(lambda name: str(numbers.get(name[0], name[0])), "".join(text.split()))
    return re.sub(r"(?<=[\w)])[-+*/]", r" \g<0> ", text)


def evaluate_size(text: str, value_of: Callable[[str], int]) -> int:
    if len(text) > MAX_EXPRESSION:
        raise IllFormed(f"a size is longer than the limit of {MAX_EXPRESSION} characters", hint="name parts in `dims`")
    numbers = _NAME.sub(lambda name: f" {value_of(name[0])} ", text).strip()

    def evaluate(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.UnaryOp(ast.USub(), operand):
                return -evaluate(operand)
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                a, b = evaluate(left), evaluate(right)
                if isinstance(sign, ast.Div) and (b == 0 or a % b):
                    raise IllFormed(f"the division {a} / {b} in {text!r} is not exact", hint="change one of its sizes")
                return int(_OPERATORS[type(sign)](a, b))
        raise SyntaxError

    try:
        size = evaluate(ast.parse(numbers if _is_arithmetic(numbers) else "", mode="eval").body)
    except SyntaxError:
        raise IllFormed(f"{text!r} is no size", hint=_HINT) from None
    if size not in WHOLE_NUMBERS:
        raise IllFormed(f"the size {text!r} is too large", hint="integers are signed, and have 64 bits")
    return size
