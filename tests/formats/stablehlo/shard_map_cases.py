"""Records shard_map programs with JAX's results, for test_shard_map.py. Run it where JAX is installed."""

import os
import sys
from functools import partial
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = Mesh(np.array(jax.devices()).reshape(2, 4), ("dp", "tp"))
RING = [(i, (i + 1) % 4) for i in range(4)]
CASES = {}


def manual(in_specs, out_specs, **options):
    return partial(jax.shard_map, mesh=MESH, in_specs=in_specs, out_specs=out_specs, **options)


def case(*shapes, name=None):
    def register(function):
        CASES[name or function.__name__] = function, shapes
        return function

    return register


def constrain(x, *axes):
    return lax.with_sharding_constraint(x, NamedSharding(MESH, P(*axes)))


@case((8, 16))
@manual(P("dp", "tp"), (P("dp"), P(None, "tp"), P(), P("dp", "tp"), P("tp", "dp"), P("dp")), check_vma=False)
def collectives(x):
    return (
        lax.psum(x, "tp") + lax.pmax(x, "tp") - lax.pmin(x, "tp"),
        lax.pmean(x, "dp") + lax.all_gather(x, "dp").prod(0),
        lax.all_gather(x, ("tp", "dp"), tiled=True),
        lax.psum_scatter(x, "tp", scatter_dimension=1, tiled=True) * lax.psum(1, "tp"),
        lax.all_to_all(x, "tp", 0, 1, tiled=True) + lax.all_to_all(x, "tp", 1, 0).reshape(1, 16),
        lax.pmax(x > 1, "tp"),
    )


@case((16, 8))
@manual(P(("tp", "dp")), (P(("dp", "tp")),) * 4, check_vma=False)
def groups_and_pairs(x):
    groups = [[3, 0], [1, 2]]
    return (
        lax.psum(x, "tp", axis_index_groups=groups) + lax.axis_index(("tp", "dp")),
        lax.all_gather(x, "tp", axis_index_groups=groups, tiled=True),
        lax.ppermute(x, "tp", [(0, 0), (1, 3)]) + lax.ppermute(x, "dp", [(1, 1)]),
        lax.ppermute(x, ("dp", "tp"), [(0, 5), (5, 2)])
        + lax.psum_scatter(x, ("tp", "dp"), scatter_dimension=1)[:, None],
    )


@manual((P("dp", "tp"), P(None, "tp")), P("dp", "tp"))
def _ring_matmul(x, w):
    def turn(carry, step):
        y, x = carry
        rows = lax.dynamic_slice_in_dim(w, (lax.axis_index("tp") - step) % 4 * x.shape[1], x.shape[1])
        return (y + x @ rows, lax.ppermute(x, "tp", RING)), None

    zeros = lax.pcast(jnp.zeros((x.shape[0], w.shape[1])), ("dp", "tp"), to="varying")
    return lax.scan(turn, (zeros, x), jnp.arange(4))[0][0]


@case((4, 8), (8, 8))
def gradient_of_a_scan(x, w):
    return jax.value_and_grad(lambda x, w: jnp.tanh(_ring_matmul(x, w)).sum(), (0, 1))(x, w)


@case((4, 8), (8, 8), (8, 4))
def some_axes(x, up, down):
    @manual((P("dp"), P(), P()), (P("dp"), P()), axis_names={"dp"})
    def body(x, up, down):
        y = jax.nn.softmax(x @ up * (1 + lax.axis_index("dp"))) @ down
        return y, lax.psum(jnp.cumsum(lax.ppermute(x @ up, "dp", [(0, 1), (1, 0)]), 1), "dp")

    return body(x, constrain(up, None, "tp"), constrain(down, "tp"))


@case((8, 8))
@manual(P("dp"), P("dp"), axis_names={"dp"})
def nested(x):
    inner = partial(jax.shard_map, in_specs=P(None, "tp"), out_specs=P(None, "tp"), axis_names={"tp"})
    return inner(lambda y: lax.psum(y, "tp") * lax.axis_index("tp"))(x) + lax.pmean(x, "dp")


@case((8, 8))
@manual(P("tp", "dp"), P("tp", "dp"))
def conditions_that_vary(x):
    own = lax.axis_index("tp")
    x = lax.cond(own == 1, lambda x: x + lax.psum(x, "dp"), jnp.sin, x)
    return lax.fori_loop(0, own, lambda _, x: x / 2 + lax.pmax(x, "dp"), x)


@case((8, 8))
def positions_inside_and_outside(x):
    """The two ranges are one op after `cse`, and only the outer one may be sharded."""
    y = manual(P("tp"), P("tp"))(lambda x: jnp.cumsum(x * jnp.arange(8.0), 1) + jnp.exp(jnp.arange(8.0)))(x)
    return y, constrain(jnp.exp(jnp.arange(8.0)), "tp")


@case((8, 4))
@manual(P("tp"), P(), check_vma=False)
def all_reduce_in_a_ring(x):
    total = x
    for _ in range(3):
        x = lax.ppermute(x, "tp", RING)
        total += x
    return total


@case((4, 4))
@jax.shard_map(mesh=Mesh(jax.devices()[:1], ("tp",)), in_specs=P("tp"), out_specs=P("tp"))
def one_device(x):
    moved = lax.ppermute(x, "tp", [(0, 0)]) * lax.all_to_all(x, "tp", 0, 1, tiled=True)
    return lax.psum(x, "tp") + lax.psum_scatter(lax.all_gather(moved, "tp"), "tp") + lax.axis_index("tp")


def record(folder):
    folder.mkdir(exist_ok=True)
    for name, (function, shapes) in CASES.items():
        args = [np.random.default_rng(i).standard_normal(shape, np.float32) for i, shape in enumerate(shapes)]
        results = {f"out{i}": np.asarray(y) for i, y in enumerate(jax.tree.leaves(jax.jit(function)(*args)))}
        text = np.frombuffer(jax.jit(function).lower(*args).as_text().encode(), np.uint8)
        np.savez_compressed(folder / name, text=text, **{f"arg{i}": x for i, x in enumerate(args)}, **results)


if __name__ == "__main__":
    record(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent / "shard_map")
