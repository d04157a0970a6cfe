"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from math import prod
from string import ascii_letters

from ircli.ir import Factors, IllFormed, OpDef, Shape, Sym, TensorType
from ircli.ir.attrs import STRING
from ircli.ir.factors import Dim
from ircli.ops.creation import arange
from ircli.ops.elementwise import equal, numeric


@cache
def subscripts(equation: str, ndims: tuple[int, ...]) -> tuple[tuple[str, ...], str]:
    """The letters of each operand and of the result, with `...` and an implicit result written out."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ndims):
        raise IllFormed(f"{equation!r} describes {len(terms)} operands, not {len(ndims)}")
    spare = "".join(letter for letter in ascii_letters[::-1] if letter not in equation)
    hidden = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims)]
    batch = spare[: max(hidden)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", batch[len(batch) - n :], 1) for term, n in zip(terms, hidden)]
    result = result.replace("...", batch, 1)
    for term, ndim in zip(terms, ndims):
        if len(term) != ndim or not set(term) <= set(ascii_letters):
            raise IllFormed(f"{equation!r} needs one letter for each of an operand's {ndim} dimensions")
    if len(set(result)) != len(result) or not set(result) <= set("".join(terms)):
        raise IllFormed(f"the result of {equation!r} needs different letters, each from an operand")
    return tuple(terms), result


def _letters(equation: str, shapes: Sequence[Shape]) -> tuple[tuple[str, ...], str, dict[str, int]]:
    terms, result = subscripts(equation, tuple(map(len, shapes)))
    sizes: dict[str, int] = {}
    for term, shape in zip(terms, shapes):
        own: dict[str, int] = {}
        for letter, size in zip(term, shape):
            known = sizes.get(letter, 1)
            if own.setdefault(letter, size) != size or (1 not in (known, size) and known != size):
                raise IllFormed(f"dimensions that must agree have sizes {known} and {size}")
            sizes[letter] = known if size == 1 else size
    return terms, result, sizes


einsum = OpDef("einsum", "xs...", "A sum of products, in Einstein's notation.", {"equation": STRING})


@einsum.types
def _einsum_type(*xs: TensorType, equation: str) -> TensorType:
    _, result, sizes = _letters(equation, [x.shape for x in xs])
    return TensorType(tuple(sizes[letter] for letter in result), numeric(*(x.dtype for x in xs)))


@einsum.factors
def _einsum_factors(y: TensorType, *xs: TensorType, equation: str) -> Factors:
    terms, result, sizes = _letters(equation, [x.shape for x in xs])
    diagonal = {letter for term in terms for letter in term if term.count(letter) > 1}
    operands: list[list[Dim]] = [
        [letter if size == sizes[letter] else None for letter, size in zip(term, x.shape)] for term, x in zip(terms, xs)
    ]
    return Factors(operands, [result], [[index] for index in range(len(xs))], whole=diagonal)


@einsum.flops
def _einsum_flops(y: TensorType, *xs: TensorType, equation: str) -> int:
    """Operands are multiplied from left to right."""
    terms, result, sizes = _letters(equation, [x.shape for x in xs])
    flops, held = 0, set(terms[0])
    for index, term in enumerate(terms[1:], 2):
        held |= set(term)
        flops += 2 * prod(sizes[letter] for letter in held)
        held &= set(result + "".join(terms[index:]))
    return flops


@einsum.gradient
def _einsum_gradient(g: Sym, y: Sym, *xs: Sym, equation: str) -> list[Sym]:
    terms, result, sizes = _letters(equation, [x.shape for x in xs])
    gradients = []
    for index, (term, x) in enumerate(zip(terms, xs)):
        others = [(result, g), *(pair for other, pair in enumerate(zip(terms, xs)) if other != index)]
        given = {c: n for letters, other in others for c, n in zip(letters, other.shape) if n == sizes[c]}
        # A letter that x stretches is summed away; one that x alone has is broadcast back.
        kept = [c for c in dict.fromkeys(term) if c in given and x.shape[term.index(c)] == sizes[c]]
        spec = f"{','.join(letters for letters, _ in others)}->{''.join(kept)}"
        gradient = einsum(*(other for _, other in others), equation=spec)
        shape = [sizes[c] if c in kept and term.index(c) == dim else 1 for dim, c in enumerate(term)]
        gradients.append(_keep_diagonals(gradient.reshape(shape), term, x.shape).broadcast_to(x.shape))
    return gradients


def _keep_diagonals(g: Sym, term: str, shape: Shape) -> Sym:
    """Zero wherever two dimensions with one letter have different indices."""

    def index(dim: int) -> Sym:
        return g.builder.call(arange, size=shape[dim]).reshape([shape[dim]] + [1] * (len(shape) - dim - 1))

    for dim, letter in enumerate(term):
        if term.index(letter) != dim:
            g = g * equal(index(dim), index(term.index(letter)))
    return g


def matmul_equation(x_ndim: int, y_ndim: int) -> str:
    """NumPy's matmul as an einsum."""
    if not x_ndim or not y_ndim:
        raise IllFormed("takes no scalars", hint="use multiply")
    batch = "abcdefghopqrstuvwxyz"[: max(x_ndim, y_ndim, 2) - 2]
    rows, columns = "m" if x_ndim > 1 else "", "n" if y_ndim > 1 else ""
    return f"{(batch + rows + 'k')[-x_ndim:]},{(batch + 'k' + columns)[-y_ndim:]}->{batch}{rows}{columns}"


matmul = OpDef("matmul", "x, y", "The matrix product, with leading dimensions as a batch.")
matmul.factors(lambda z, x, y: _einsum_factors(z, x, y, equation=matmul_equation(x.ndim, y.ndim)))
matmul.flops(lambda z, x, y: _einsum_flops(z, x, y, equation=matmul_equation(x.ndim, y.ndim)))
matmul.gradient(lambda g, z, x, y: _einsum_gradient(g, z, x, y, equation=matmul_equation(x.ndim, y.ndim)))


@matmul.types
def _(x: TensorType, y: TensorType) -> TensorType:
    equation = matmul_equation(x.ndim, y.ndim)
    columns, rows = x.shape[-1], y.shape[max(y.ndim - 2, 0)]
    if columns != rows:
        hint = "the last size of x must equal the last but one of y; is an operand transposed?"
        raise IllFormed(f"x has {columns} columns, but y has {rows} rows", hint=hint)
    return _einsum_type(x, y, equation=equation)


_LINEAR = "...k,nk->...n"

linear: OpDef = OpDef(
    "linear",
    "x, weight, bias?",
    "x weight' + bias, with a weight of [out, in] and a bias of [out]. The bias is added once, after any reduction.",
    gives_way=True,
)
linear.flops(lambda y, x, weight, *bias: _einsum_flops(y, x, weight, equation=_LINEAR))


@linear.decomposition
def _(x: Sym, weight: Sym, *bias: Sym) -> Sym:
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise IllFormed("takes x of [..., in] and a weight of [out, in]", hint="for a weight of [in, out], use matmul")
    if any(each.shape != weight.shape[:1] for each in bias):
        raise IllFormed(f"the bias must have the shape [{weight.shape[0]}]")
    return linear(x, weight) + bias[0] if bias else einsum(x, weight, equation=_LINEAR)


@linear.factors
def _(y: TensorType, x: TensorType, weight: TensorType, *bias: TensorType) -> Factors:
    product = _einsum_factors(y, x, weight, equation=_LINEAR)
    # A partial result would hold the bias once in each term.
    return Factors([*product.operands, "n"], product.results, whole="k") if bias else product


@linear.gradient
def _(g: Sym, y: Sym, x: Sym, weight: Sym, *bias: Sym) -> list[Sym]:
    of_bias = [g.sum_to(each.shape) for each in bias]
    return [*_einsum_gradient(g.astype(numeric(x.dtype, weight.dtype)), y, x, weight, equation=_LINEAR), *of_bias]


def apply_linear(x: Sym, weight: Sym, bias: Sym | None) -> Sym:
    """As the frameworks have it, where a bias may be of any shape that broadcasts."""
    if bias and bias.shape == weight.shape[:1]:
        return linear(x, weight, bias)
    return linear(x, weight) + bias if bias else linear(x, weight)
