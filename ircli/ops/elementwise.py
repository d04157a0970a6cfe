"""Ops that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

from ircli.ir import Factors, IllFormed, Number, Op, OpDef, Operand, Shape, Sym, TensorType, dtypes
from ircli.ir.attrs import DTYPE
from ircli.ir.factors import broadcast_dims, every_dim
from ircli.ir.rewriting.folding import Elements, fold_pointwise
from ircli.ir.signatures import once_per_signature

Gradient = Callable[..., Sym | Sequence[Sym | None] | None]


def broadcast(*shapes: Shape) -> Shape:
    result = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = {shape[dim] for shape in shapes if len(shape) >= -dim} - {1}
        if len(sizes) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            hint = "counted from the right, sizes must be equal or 1"
            raise IllFormed(f"shapes {listed} do not broadcast", hint=hint)
        result.append(sizes.pop() if sizes else 1)
    return tuple(result)


def pointwise_factors(
    result: TensorType, operands: Sequence[TensorType], linear: Sequence[Sequence[int]] = ()
) -> Factors:
    return Factors([broadcast_dims(x.shape, result.shape) for x in operands], [every_dim(result.ndim)], linear)


# How a result's dtype follows from the operands'.


def numeric(*given: str) -> str:
    dtype = dtypes.promote(*given)
    if dtype == "bool":
        raise IllFormed("does not work on truth values", hint="cast them to a number first")
    return dtype


def floating(*given: str) -> str:
    dtype = dtypes.promote(*given)
    return dtype if dtypes.is_float(dtype) else "f32"


def integral(*given: str) -> str:
    dtype = dtypes.promote(*given)
    if dtypes.is_float(dtype):
        raise IllFormed("works on integers and truth values only")
    return dtype


def truth(*given: str) -> str:
    return "bool"


@once_per_signature
def literal_dtype(op: Op) -> str:
    """The dtype that a float literal takes on as an operand of `op`.

    Beside halves it keeps the precision of f32, as in PyTorch, unless it is compared with them or stands in for one.
    """
    return _literal_dtype(op.kind, [tensor for value in (*op.results, *op.operands) for tensor in value.type.tensors])


def _literal_dtype(kind: OpDef, tensors: Sequence[TensorType]) -> str:
    common = dtypes.promote(*(tensor.dtype for tensor in tensors))
    is_rounded = tensors[0].dtype == "bool" or kind in (where, maximum, minimum)
    return "f32" if common in dtypes.HALVES and not is_rounded else common


def _declare_fold(op: OpDef, function: Callable[..., Number]) -> None:
    @op.fold
    def _(y: TensorType, *xs: Elements, **attrs: object) -> list[Number] | None:
        return fold_pointwise(function, y, xs, _literal_dtype(op, [y, *(x.type for x in xs)]))


def _no_gradient(g: Sym, y: Sym, *operands: Sym) -> list[None]:
    return [None] * len(operands)


def elementwise(
    name: str,
    operands: str,
    doc: str,
    dtype: Callable[..., str],
    gradient: Gradient | None = _no_gradient,
    linear: Sequence[Sequence[int]] = (),
    is_view: bool = False,
    fold: Callable[..., Number] | None = None,
) -> OpDef:
    """Declares an elementwise op. Its gradient is zero unless given; None leaves it to a decomposition.

    `fold` computes one element from Python's numbers.
    """
    op = OpDef(name, operands, doc, is_pointwise=True, is_view=is_view)
    op.types(lambda *xs: TensorType(broadcast(*(x.shape for x in xs)), dtype(*(x.dtype for x in xs))))
    op.factors(lambda y, *xs: pointwise_factors(y, xs, linear))
    op.gradient_rule = gradient
    if fold:
        _declare_fold(op, fold)
    return op


def _composite(name: str, doc: str, rule: Callable[[Sym], Sym], gradient: Gradient | None = None) -> OpDef:
    op = elementwise(name, "x", doc, floating, gradient)
    # The inside works in f32 at least, where a cube neither wraps round nor overflows a half.
    op.decomposition(lambda x: rule(x.astype(dtypes.promote(x.dtype, "f32"))).astype(floating(x.dtype)))
    return op


def _keep_nan(choose: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    return lambda x, y: y if y != y else choose(x, y)


def _keep_sign(round_: Callable[[Number], int]) -> Callable[[Number], Number]:
    return lambda x: math.copysign(round_(x), x) if isinstance(x, float) else x


def _sign(x: Number) -> Number:
    if x != x:
        return x
    return int(x > 0) - int(x < 0)


_SLOPE_OF_ERF = 2 / math.sqrt(math.pi)  # at zero
_X, _TOGETHER, _EITHER = [[0]], [[0, 1]], [[0], [1]]

add = elementwise("add", "x, y", "x + y.", dtypes.promote, lambda g, z, x, y: (g, g), _TOGETHER, fold=operator.add)
subtract = elementwise("subtract", "x, y", "x - y.", numeric, lambda g, z, x, y: (g, -g), _TOGETHER, fold=operator.sub)
multiply = elementwise(
    "multiply", "x, y", "x * y.", dtypes.promote, lambda g, z, x, y: (g * y, g * x), _EITHER, fold=operator.mul
)
divide = elementwise(
    "divide", "x, y", "x / y, as floats.", floating, lambda g, z, x, y: (g / y, -g * z / y), _X, fold=operator.truediv
)
floor_divide = elementwise("floor_divide", "x, y", "x / y, rounded down.", numeric, fold=operator.floordiv)
remainder = elementwise(
    "remainder",
    "x, y",
    "x % y, with the sign of y.",
    numeric,
    lambda g, z, x, y: (g, -g * floor_divide(x, y)),
    fold=operator.mod,
)
maximum = elementwise("maximum", "x, y", "The larger of x and y.", dtypes.promote, fold=_keep_nan(max))
minimum = elementwise("minimum", "x, y", "The smaller of x and y.", dtypes.promote, fold=_keep_nan(min))
power = elementwise("power", "x, y", "x to the power of y.", numeric)
arctan2 = elementwise(
    "arctan2",
    "y, x",
    "The angle of the point (x, y).",
    floating,
    lambda g, z, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
)


def _route_to_winner(g: Sym, first_wins: Sym, tie: Sym) -> tuple[Sym, Sym]:
    """A tie splits the gradient evenly, as in PyTorch and JAX."""
    split = where(tie, g * 0.5, g)
    return where(first_wins, split, 0.0), where(logical_or(logical_not(first_wins), tie), split, 0.0)


maximum.gradient(lambda g, z, x, y: _route_to_winner(g, x >= y, equal(x, y)))
minimum.gradient(lambda g, z, x, y: _route_to_winner(g, x <= y, equal(x, y)))


@power.gradient
def _(g: Sym, z: Sym, x: Sym, y: Sym) -> tuple[Sym | None, Sym | None]:
    exponent = y.number
    if exponent is not None:
        return (g * exponent * (x if exponent == 2 else x ** (exponent - 1)) if exponent else None), None
    # 0 ** 0 and 0 ** y are flat, where the general formulas give 0 * inf.
    return g * y * x ** where(equal(y, 0), 1, y - 1), g * z * log(where(equal(x, 0), 1, x).astype(z.dtype))


greater = elementwise("greater", "x, y", "x > y.", truth, fold=operator.gt)
greater_equal = elementwise("greater_equal", "x, y", "x >= y.", truth, fold=operator.ge)
less = elementwise("less", "x, y", "x < y.", truth, fold=operator.lt)
less_equal = elementwise("less_equal", "x, y", "x <= y.", truth, fold=operator.le)
equal: OpDef = elementwise("equal", "x, y", "x == y.", truth, fold=operator.eq)
not_equal = elementwise("not_equal", "x, y", "x != y.", truth, fold=operator.ne)
logical_and = elementwise("logical_and", "x, y", "Whether both are true.", truth, fold=lambda x, y: x and y)
logical_or = elementwise("logical_or", "x, y", "Whether either is true.", truth, fold=lambda x, y: x or y)
logical_xor = elementwise(
    "logical_xor", "x, y", "Whether exactly one is true.", truth, fold=lambda x, y: (not x) != (not y)
)
logical_not = elementwise("logical_not", "x", "Whether x is false.", truth, fold=operator.not_)
bitwise_and = elementwise("bitwise_and", "x, y", "x & y.", integral)
bitwise_or = elementwise("bitwise_or", "x, y", "x | y.", integral)
bitwise_xor = elementwise("bitwise_xor", "x, y", "x ^ y.", integral)
invert = elementwise("invert", "x", "~x.", integral)

where: OpDef = elementwise(
    "where",
    "condition, x, y",
    "x where the condition holds, and y elsewhere.",
    lambda condition, x, y: dtypes.promote(x, y),
    lambda g, z, condition, x, y: (None, where(condition, g, 0.0), where(condition, 0.0, g)),
    [[1, 2]],
    fold=lambda condition, x, y: x if condition else y,
)

identity = elementwise(
    "identity", "x", "x itself.", dtypes.promote, lambda g, y, x: g, _X, is_view=True, fold=lambda x: x
)
stop_gradient = elementwise(
    "stop_gradient", "x", "x, with no gradient.", dtypes.promote, linear=_X, is_view=True, fold=lambda x: x
)
negative = elementwise("negative", "x", "-x.", numeric, lambda g, y, x: -g, _X, fold=operator.neg)
abs_ = elementwise("abs", "x", "|x|.", numeric, lambda g, y, x: g * sign(x), fold=abs)
sign: OpDef = elementwise("sign", "x", "-1, 0 or 1.", numeric, fold=_sign)
floor = elementwise("floor", "x", "x rounded down.", numeric, fold=_keep_sign(math.floor))
ceil = elementwise("ceil", "x", "x rounded up.", numeric, fold=_keep_sign(math.ceil))
round_ = elementwise("round", "x", "x rounded to the nearest integer; halves go to the even one.", numeric)
square = elementwise("square", "x", "x * x.", numeric, lambda g, y, x: g * x * 2.0)
sqrt = elementwise("sqrt", "x", "The square root.", floating, lambda g, y, x: g * 0.5 / y, fold=math.sqrt)
rsqrt = elementwise("rsqrt", "x", "1 / sqrt(x).", floating, lambda g, y, x: g * (y * y * y * -0.5))
exp = elementwise("exp", "x", "e to the power of x.", floating, lambda g, y, x: g * y)
expm1 = elementwise("expm1", "x", "exp(x) - 1.", floating, lambda g, y, x: g * (y + 1.0))
log = elementwise("log", "x", "The natural logarithm.", floating, lambda g, y, x: g / x)
log1p = elementwise("log1p", "x", "log(1 + x).", floating, lambda g, y, x: g / (x + 1.0))
sin = elementwise("sin", "x", "The sine.", floating, lambda g, y, x: g * cos(x))
cos: OpDef = elementwise("cos", "x", "The cosine.", floating, lambda g, y, x: g * -sin(x))
tanh = elementwise("tanh", "x", "The hyperbolic tangent.", floating, lambda g, y, x: g * (1.0 - y * y))
sigmoid = elementwise("sigmoid", "x", "1 / (1 + exp(-x)).", floating, lambda g, y, x: g * (y * (1.0 - y)))
erf = elementwise("erf", "x", "The error function.", floating, lambda g, y, x: g * (exp(-(x * x)) * _SLOPE_OF_ERF))
erfc = elementwise("erfc", "x", "1 - erf(x).", floating, lambda g, y, x: g * (exp(-(x * x)) * -_SLOPE_OF_ERF))
erfinv = elementwise("erfinv", "x", "The inverse of erf.", floating, lambda g, y, x: g * (exp(y * y) / _SLOPE_OF_ERF))

relu = elementwise("relu", "x", "maximum(x, 0).", numeric, lambda g, y, x: where(y > 0, g, 0.0))
relu.decomposition(lambda x: maximum(x, 0))
gelu = _composite(
    "gelu",
    "x times the normal distribution at x: the erf form.",
    lambda x: x * ((erf(x * 0.5**0.5) + 1.0) * 0.5),
)
gelu_tanh = _composite(
    "gelu_tanh",
    "The tanh approximation of gelu.",
    lambda x: x * ((tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0) * 0.5),
)
silu = _composite("silu", "x * sigmoid(x).", lambda x: x * sigmoid(x))


@gelu.gradient
def _(g: Sym, y: Sym, x: Sym) -> Sym:
    return g * ((erf(x * 0.5**0.5) + 1.0) * 0.5 + x * exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


@silu.gradient
def _(g: Sym, y: Sym, x: Sym) -> Sym:
    weight = sigmoid(x)
    return g * (weight * (x * (1.0 - weight) + 1.0))


cast = OpDef(
    "cast",
    "x",
    "x in another dtype. Floats become integers by rounding towards zero.",
    {"dtype": DTYPE},
    is_pointwise=True,
)
cast.types(lambda x, dtype: TensorType(x.shape, dtype))
cast.gradient(lambda g, y, x, dtype: g)
_declare_fold(cast, lambda x: x)


@cast.factors
def _(y: TensorType, x: TensorType, dtype: str) -> Factors:
    # Narrowing each term of a partial sum would round more often than the program asks.
    widens = dtypes.is_float(x.dtype) and dtypes.promote(x.dtype, dtype) == dtype
    return pointwise_factors(y, [x], _X if widens else ())


def clip(x: Sym, low: Operand, high: Operand) -> Sym:
    return minimum(maximum(x, low), high)


for _symmetric in (add, multiply, maximum, minimum, equal, not_equal, logical_and, logical_or, logical_xor):
    _symmetric.commutes = True
