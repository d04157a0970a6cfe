"""Matrix products, through BLAS."""

from __future__ import annotations

from math import prod

import numpy as np

from ircli.ops import contraction as ops
from ircli.runtime.arrays import Array, promote_arrays
from ircli.runtime.kernels import kernel

Operand = tuple[str, Array]


@kernel(ops.matmul)
def matmul(x: Array, y: Array) -> Array:
    x, y = promote_arrays(x, y)
    if x.ndim > 2 and y.ndim == 2:  # one large product is quicker than a batch of small ones
        return np.asarray(x.reshape(prod(x.shape[:-1]), x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return np.asarray(x @ y)


@kernel(ops.einsum)
def einsum(*xs: Array, equation: str) -> Array:
    """Multiplies from left to right, each step as one batched matrix product."""
    subscripts, result = ops.subscripts(equation, tuple(x.ndim for x in xs))
    terms = [_squeeze(term) for term in zip(subscripts, promote_arrays(*xs))]
    sizes = {letter: size for letters, x in terms for letter, size in zip(letters, x.shape)}
    held = terms[0]
    for done, term in enumerate(terms[1:], 2):
        held = _product(held, term, result + "".join(letters for letters, _ in terms[done:]), sizes)
    return _arrange(held, [letter for letter in result if letter in sizes]).reshape([sizes.get(c, 1) for c in result])


def _squeeze(term: Operand) -> Operand:
    """Dropping the dimensions of size 1 leaves nothing to broadcast."""
    letters, x = term
    return "".join(letter for letter, size in zip(letters, x.shape) if size != 1), x.squeeze()


def _arrange(term: Operand, wanted: list[str]) -> Array:
    """The `wanted` dimensions in order: diagonals are taken, and other dimensions summed."""
    letters, x = term
    return np.asarray(np.einsum(f"{letters}->{''.join(wanted)}", x))


def _product(left: Operand, right: Operand, needed: str, sizes: dict[str, int]) -> Operand:
    shared = [letter for letter in dict.fromkeys(left[0]) if letter in right[0]]
    batch = [letter for letter in shared if letter in needed]
    inner = [letter for letter in shared if letter not in needed]
    rows, columns = ([c for c in dict.fromkeys(term[0]) if c in needed and c not in shared] for term in (left, right))

    def matrices(term: Operand, first: list[str], second: list[str]) -> Array:
        shape = [prod(sizes[letter] for letter in group) for group in (batch, first, second)]
        return _arrange(term, batch + first + second).reshape(shape)

    letters = "".join(batch + rows + columns)
    product = matrices(left, rows, inner) @ matrices(right, inner, columns)
    return letters, product.reshape([sizes[letter] for letter in letters])
