"""AMP's dynamic loss scaling. One flag says whether any gradient has overflowed, on any rank."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from ircli.formats.paddle.registry import lowers, require
from ircli.ir import Operand, Sym
from ircli.ops import elementwise as ew
from ircli.ops.lib.elementwise import PREDICATES
from ircli.ops.nn import upcast_half
from ircli.ops.reduction import sum_

_is_finite = PREDICATES["isfinite"]


@contextmanager
def _on_mesh_of(x: Sym) -> Iterator[None]:
    """These ops span all pipeline stages, but each gradient stays on its own."""
    builder, layout = x.builder, x.value.layout
    outer, builder.mesh = builder.mesh, layout.mesh if layout else builder.mesh
    yield
    builder.mesh = outer


@lowers("check_finite_and_unscale_", writes={0: 0})
def _check_finite_and_unscale(xs: list[Sym], scale: Sym) -> tuple[list[Sym], Sym]:
    """Overflows are counted, since partial counts add up: a stage needs one all-reduce, not one per gradient."""
    require(xs, "an empty vector")
    inverse, unscaled = 1.0 / scale.reshape(()), []
    counts: dict[object, Sym] = {}  # by mesh
    for x in xs:
        with _on_mesh_of(x):
            unscaled.append((upcast_half(x) * inverse).astype(x.dtype))
            count, mesh = sum_(ew.logical_not(_is_finite(unscaled[-1]))), x.builder.mesh
            counts[mesh] = counts[mesh] + count if mesh in counts else count
    return unscaled, (reduce(ew.add, counts.values()) > 0).reshape([1])


@lowers("update_loss_scaling_", writes={0: 0, 1: 2, 2: 3, 3: 4})
def _update_loss_scaling(
    xs: list[Sym],
    found_infinite: Sym,
    scale: Sym,
    good_steps: Sym,
    bad_steps: Sym,
    stop_update: Operand,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> tuple[list[Sym], Sym, Sym, Sym]:
    """An overflow zeroes the gradients. A run of bad steps shrinks the scale, and one of good steps grows it."""
    found, gradients = found_infinite.reshape(()), []
    for x in xs:
        with _on_mesh_of(x):
            gradients.append(ew.where(found, 0.0, x))
    if not isinstance(stop_update, Sym) and stop_update:
        return gradients, scale, good_steps, bad_steps
    good, bad = ew.where(found, 0, good_steps + 1), ew.where(found, bad_steps + 1, 0)
    grows = ew.logical_and(ew.logical_not(found), ew.equal(good, incr_every_n_steps))
    shrinks = ew.logical_and(found, ew.equal(bad, decr_every_n_nan_or_inf))
    larger, smaller = scale * incr_ratio, ew.maximum(scale * decr_ratio, 1.0)
    new_scale = ew.where(shrinks, smaller, ew.where(ew.logical_and(grows, _is_finite(larger)), larger, scale))
    state = [new_scale, ew.where(grows, 0, good), ew.where(shrinks, 0, bad)]
    if isinstance(stop_update, Sym):
        state = [ew.where(stop_update, old, new) for old, new in zip((scale, good_steps, bad_steps), state)]
    return gradients, state[0], state[1], state[2]
