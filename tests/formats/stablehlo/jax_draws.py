"""Seeded draws from the general forms of gather, scatter, convolution and windows. Needs JAX."""

import numpy as np
from jax import lax
from jax_cases import real, whole, with_gradient


def some(rng, dims):
    return [int(dim) for dim in rng.permutation(dims)[: rng.integers(len(dims) + 1)]]


def addressed(rng):
    """An operand, indices, and dimension numbers and window sizes that fit them."""
    shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    batching = sorted(some(rng, range(len(shape)))[: rng.integers(3)])[: len(shape) - 1]
    others = [dim for dim in range(len(shape)) if dim not in batching]
    started, collapsed = some(rng, others) or others[:1], sorted(some(rng, others))
    sizes = [1 if dim in batching + collapsed else int(rng.integers(1, size + 1)) for dim, size in enumerate(shape)]
    points = [*batching, *range(-int(rng.integers(3)), 0)]
    points = rng.permutation(points).tolist()
    counts = [shape[dim] if dim >= 0 else int(rng.integers(1, 4)) for dim in points]
    window = len(others) - len(collapsed)
    offset = sorted(rng.permutation(len(points) + window)[:window].tolist())
    numbers = map(tuple, (offset, collapsed, started, batching, [points.index(dim) for dim in batching]))
    return real(rng, *shape), whole(rng, -1, 4, *counts, len(started)), tuple(numbers), sizes


def drawn_gather(rng):
    x, indices, numbers, sizes = addressed(rng)
    numbers = lax.GatherDimensionNumbers(*numbers)
    return with_gradient(lambda x, i: lax.gather(x, i, numbers, sizes, mode="clip")), x, indices


def drawn_scatter(rng):
    x, indices, numbers, sizes = addressed(rng)
    update = real(rng, *lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), sizes).shape)
    numbers = lax.ScatterDimensionNumbers(*numbers)
    scatters = (lax.scatter, lax.scatter_add, lax.scatter_mul, lax.scatter_max)
    return (lambda *args: [scatter(*args, numbers, mode="drop") for scatter in scatters]), x, indices, update


def drawn_convolution(rng):
    space = "HWD"[: rng.integers(4)]
    groups = [(1, 1), (2, 1), (1, 2)][rng.integers(3)]
    orders = ["".join(rng.permutation(list(letters + space))) for letters in ("NC", "OI", "NC")]
    x_sizes = {"N": 2 * groups[1], "C": 3 * groups[0], **{dim: rng.integers(5, 7) for dim in space}}
    w_sizes = {"O": 4, "I": 3, **{dim: rng.integers(1, 3) for dim in space}}
    stride, spread, dilation = rng.integers(1, 3, (3, len(space))).tolist()
    padding = rng.integers(-1, 3, (len(space), 2)).tolist()

    def f(x, w):
        return lax.conv_general_dilated(x, w, stride, padding, spread, dilation, tuple(orders), *groups)

    x, w = (real(rng, *map(sizes.get, order), scale=0.5) for sizes, order in zip((x_sizes, w_sizes), orders))
    return with_gradient(f, (0, 1)), x, w


def drawn_window(rng):
    ndim = rng.integers(1, 5)
    moving = rng.random(ndim) < 0.6
    size, stride, spread, dilation = np.where(moving, rng.integers(1, 3, (4, ndim)), 1).tolist()
    padding = (rng.integers(0, 2, (ndim, 2)) * moving[:, None]).tolist()

    def f(x):
        total = lax.reduce_window(x, 0.0, lax.add, size, stride, padding, spread, dilation)
        return total, with_gradient(lambda x: lax.reduce_window(x, -np.inf, lax.max, size, stride, "SAME"))(x)

    return f, real(rng, *rng.integers(3, 5, ndim))


DRAWS = {draw.__name__: draw for draw in (drawn_gather, drawn_scatter, drawn_convolution, drawn_window)}
