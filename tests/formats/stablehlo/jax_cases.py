"""The JAX functions behind the fixtures. Each case returns a function and its arguments. Needs JAX."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

CASES = {}
MESH = Mesh(np.array(jax.devices()).reshape(2, 4), ("dp", "tp"))
ODD = np.float32([-np.inf, -2.5, -1.5, -0.5, -0.0, 0.0, 0.49999997, 0.5, 1.5, 3.0, np.inf, np.nan])


def case(function):
    CASES[function.__name__] = function
    return function


def real(rng, *shape, scale=1.0):
    return (rng.normal(size=shape) * scale).astype("f4")


def whole(rng, low, high, *shape, dtype="i4"):
    return rng.integers(low, high, shape).astype(dtype)


def on(x, *axes):
    return jax.device_put(x, NamedSharding(MESH, P(*axes)))


def constrain(x, *axes):
    return lax.with_sharding_constraint(x, NamedSharding(MESH, P(*axes)))


def with_gradient(function, argnums=0):
    def both(*args):
        return function(*args), jax.grad(lambda *args: jnp.sin(function(*args)).sum(), argnums)(*args)

    return both


@case
def functions(rng):
    def f(x, unit, large):
        names = "abs ceil floor cos sin tan tanh exp expm1 exp2 cbrt sign square arctan arcsinh sinh cosh negative"
        anywhere = [getattr(jnp, name)(x) for name in names.split()]
        within = [jnp.arcsin(unit), jnp.arccos(unit), jnp.arctanh(unit), jnp.log1p(unit), lax.erf_inv(unit)]
        above = [jnp.arccosh(large), jnp.arcsinh(-large), jnp.log(large), jnp.sqrt(large), lax.rsqrt(large)]
        special = [lax.erf(x), jnp.log(lax.erfc(x * 2)), lax.logistic(x), jax.nn.gelu(x, approximate=False)]
        binary = [jnp.arctan2(x, unit), large**unit, jnp.fmod(x, unit), x % unit, jnp.logaddexp(x, unit)]
        return anywhere, within, above, special, binary, lax.clamp(-0.5, x, unit + 1)

    return f, real(rng, 8), rng.uniform(-0.99, 0.99, 8).astype("f4"), np.float32(10.0 ** np.arange(0, 32, 4))


@case
def odd_floats(rng):
    def f(x, y):
        compared = [x < y, x <= y, x == y, x != y, jnp.isfinite(x), jnp.isinf(x), jnp.isnan(x), jnp.signbit(x)]
        rounded = [lax.round(x), jnp.round(x), jnp.trunc(x), lax.reduce_precision(x / 3, 8, 7)]
        halved = lax.reduce_precision(x * 4.1e-5, 5, 10) * 1e5
        neighbours = [lax.bitcast_convert_type(jnp.nextafter(x[:-1], to), "i4") for to in (-7.0, 3.0)]
        return (
            compared,
            rounded,
            halved,
            neighbours,
            jnp.maximum(x, y),
            lax.rem(x, y),
            jnp.nan_to_num(x),
            jnp.copysign(y, x),
        )

    return f, ODD, np.roll(ODD, 1)


@case
def integers(rng):
    def f(x, y, u, v):
        divided = [lax.div(x, y), lax.rem(x, y), x // y, x % y, lax.div(x, 3), lax.rem(x, -3), lax.div(u, v), u % v]
        shifts = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        shifted = [shift(a, b) for shift in shifts for a, b in ((x, y), (u, v), (x.astype("i1"), y.astype("i1")))]
        counted = [count(a) for count in (lax.clz, lax.population_count) for a in (x, u)]
        logic = [x & y, x | y, x ^ y, ~x, (x > 0) ^ (y > 0), ~(x > 0) + (y > 0), u * v - 7, y**3]
        return divided, shifted, counted, logic, x.astype("u1"), u.astype("f4"), x.astype("u2").astype("i4")

    x = np.int32([7, -7, 7, -7, 0, 5, -(2**31), 2**31 - 1, -9, 6, -1, 100])
    y = np.int32([2, 2, -2, -2, 3, 0, -1, 31, 32, 33, 1, 7])
    return f, x, y, x.astype("u4"), y.astype("u4")


@case
def constants(rng):
    tables = [real(rng, 2, 3), real(rng, 11, 10), whole(rng, -9, 9, 101, dtype="i1"), real(rng, 120) > 0, ODD]
    tables += [real(rng, 101).astype(jnp.bfloat16), real(rng, 3).astype("f2"), np.uint32([2**32 - 1, 1])]

    def f(x):
        chosen = [jnp.where(x > 0, jnp.asarray(1, dtype), jnp.asarray(2, dtype)) for dtype in ("i4", "f2", "u1")]
        return [jnp.asarray(table) for table in tables], chosen, jnp.full((2, 2), -np.inf), jnp.eye(3), x[:0]

    return f, real(rng, 4)


@case
def saturating(rng):
    edges = [-3e38, -(2.0**31), -32769, -129, -128.5, 127.5, 128, 255.5, 256, 65536, 2147483520, 2.0**31, 2.0**32]
    targets = ("i1", "i2", "i4", "u1", "u4")

    def f(x):
        narrow = [x.astype(source).astype(target) for source in ("f4", "f2", jnp.bfloat16) for target in targets]
        known = [(-jnp.float32(number)).astype(target) for number in (-3e9, 300, np.nan) for target in targets]
        product = lax.dot(x[:, None], jnp.ones((1, 1)), preferred_element_type="i4")
        return narrow, known, product, x.astype("u2").astype("i4"), (-jnp.int32(2**31 - 1)).astype("f2")

    return f, np.float32([*ODD, *edges])


@case
def empties(rng):
    def f(x, none, w, i):
        spread = [lax.conv_general_dilated(none[None], w, [1], [(2, 2)], [step]) for step in (1, 2)]
        cut = lax.conv_general_dilated(x[None, :1, :1], w, [1], [(-2, 4)])
        pooled = jax.grad(lambda x: lax.reduce_window(x, -np.inf, lax.max, (1, 5), (1, 1), "VALID").sum())(x)
        return spread, cut, pooled, lax.dynamic_update_slice(x, none, (i, i)), none.sum(1), none @ none.T

    return f, real(rng, 2, 4), real(rng, 1, 0), real(rng, 1, 1, 2), np.int32(1)


@case
def odd_windows(rng):
    def pooled(x, init, extreme, padding):
        return lax.reduce_window(x, init, extreme, (1, 3), (1, 2), padding).sum()

    def f(odd, x):
        extremes = ((-np.inf, lax.max), (np.inf, lax.min))
        gradients = [jax.grad(pooled)(odd, *extreme, padding) for extreme in extremes for padding in ("VALID", "SAME")]
        return gradients, [lax.reduce_window(x, 5.0, add, (2,), (1,), [(2, 2)], (2,)) for add in (lax.add, lax.mul)]

    return f, rng.choice(np.float32([np.nan, 1, 2, -np.inf, np.inf, 0]), (20, 7)), real(rng, 5)


@case
def signed_zeros(rng):
    def f(x):
        zeros = [lax.sign(x), lax.round(x), lax.cbrt(x), lax.asinh(x), lax.rem(x, 0.5), lax.reduce_precision(x, 5, 10)]
        return [1 / zero for zero in zeros], lax.pow(x, 0.5)

    return f, ODD


@case
def halves(rng):
    def f(x, w):
        x, w = x.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
        ints = jnp.dot((x * 8).astype("i1"), (w * 8).astype("i1"), preferred_element_type="i4")
        return jnp.dot(x, w, preferred_element_type="f4"), ints, jnp.dot(x > 0, w > 1)

    return f, real(rng, 4, 8), real(rng, 8, 4)


@case
def shapes(rng):
    def f(x, fill):
        pads = [lax.pad(x, value, [(1, -1, 0), (-2, 3, 1), (0, 0, 2)]) for value in (0.0, 1.5, fill)]
        stretched = lax.broadcast_in_dim(x[:, :1, 0], (3, 4, 2, 5), (1, 2))
        moved = [x.transpose(2, 0, 1), stretched.transpose(3, 1, 0, 2) + 1, stretched.reshape(12, 10), x[::-1, 1::2]]
        joined = [jnp.concatenate([x, x[:, :0], x], 1), jnp.roll(x, 1, 2), jnp.tile(x[0], (2, 2)), jnp.tril(x)]
        return pads, moved, joined, jnp.einsum("abc,dbc->bda", x, x), jnp.outer(x[0, 0], x[1, :, 0])

    return f, real(rng, 4, 6, 2), real(rng)


@case
def reductions(rng):
    def f(x, n, odd):
        plain = [x.sum((0, 2)), x.max(1), x.min(), x.prod(2), (x > 0).any(1), (x > -1).all(0), x.sum(0, initial=3)]
        found = [jnp.argmax(x, 1), jnp.argmin(n, 0), jnp.argmax(n), jnp.argmax(odd), jnp.argmax(x > 0, 2)]
        own = [lax.reduce(n, 0, lax.bitwise_xor, (0, 1)), lax.reduce(x, -np.inf, jnp.logaddexp, (1,))]
        pair = lax.reduce((x, x * 2), (0.0, np.inf), lambda a, b: (a[0] + b[0], jnp.minimum(a[1], b[1])), (1, 2))
        return plain, found, own, pair, lax.reduce(x, 0.5, lax.max, (0,)), x[:, :0].sum(1), x.var(1)

    return f, real(rng, 4, 7, 3), whole(rng, 0, 3, 6, 5), ODD


@case
def running(rng):
    def f(x):
        sums = [jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True), jnp.cumsum(x > 0)]
        return sums, jnp.cumprod(x, 1), lax.cummax(x, 0), lax.cumlogsumexp(x, 1)

    return f, real(rng, 4, 6)


@case
def pooling(rng):
    def largest(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")

    def f(x):
        total = partial(lax.reduce_window, init_value=0.0, computation=lax.add, window_dimensions=(1, 2, 3, 1))
        spread = total(x, window_strides=(1, 1, 2, 1), padding="VALID", base_dilation=(1, 2, 1, 1))
        average = with_gradient(partial(total, window_strides=(1, 2, 1, 1), padding="SAME"))(x)
        least = with_gradient(lambda x: lax.reduce_window(x, np.inf, lax.min, (2, 1, 1, 2), (1,) * 4, "VALID"))(x)
        return with_gradient(largest)(jnp.round(x)), spread, average, least

    return f, real(rng, 2, 6, 5, 2)


@case
def convolutions(rng):
    def f(x, w, depthwise):
        conv = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
        grouped = partial(conv, window_strides=(2, 1), padding="SAME", feature_group_count=2)
        dilated = partial(conv, window_strides=(1, 2), padding=[(2, -1), (0, 3)], feature_group_count=4)
        dilated = partial(dilated, lhs_dilation=(2, 1), rhs_dilation=(1, 2))
        line = lax.conv(x[:, 0], w[0].T.repeat(2, 1)[:, :3].repeat(2, 1)[:, :5], (1,), "VALID")
        return with_gradient(grouped, (0, 1))(x, w), with_gradient(dilated, (0, 1))(x, depthwise), line

    return f, real(rng, 2, 6, 5, 4), real(rng, 3, 2, 2, 6), real(rng, 2, 2, 1, 4)


@case
def sorting(rng):
    def f(x, n, odd):
        by_two = lax.sort((n, -x, x), dimension=0, num_keys=2)
        largest = [lax.top_k(x, 2), lax.top_k(n, 3), lax.top_k(odd, 12)[1], lax.approx_max_k(x, 2)]
        ordered = [jnp.sort(x, 0), jnp.argsort(n, 1), jnp.argsort(n, descending=True), jnp.argsort(odd[::-1])]
        return by_two, largest, ordered, jnp.searchsorted(odd, x[0]), jax.grad(lambda x: jnp.sort(x)[0, 1])(x)

    return f, real(rng, 4, 6), whole(rng, 0, 3, 4, 6), ODD


@case
def slices(rng):
    def f(x, i, update):
        starts = [(i[0], i[1], 0), (i[2], 1, i[1]), (1, 9, 0)]
        taken = [lax.dynamic_slice(x, start, (1, 3, 4)) for start in starts]
        placed = [lax.dynamic_update_slice(x, update, start) for start in starts]
        return taken, placed, jax.vmap(lambda row, at: lax.dynamic_slice(row, (at, 1), (2, 2)))(x[:3], i)

    return f, real(rng, 4, 6, 4), np.int32([2, 77, -30]), real(rng, 1, 2, 4)


@case
def gathers(rng):
    def f(x, i, j):
        taken = [x[i], x[:, i], x[i, :, j], x[i, j, 1:3], jnp.take(x, i * 3, 1), x[1:, i[0, 0]], (x > 0)[i]]
        along = with_gradient(lambda x: jnp.take_along_axis(x, j[..., None] % 4, 2))(x[:2, :3])
        return taken, along, jax.vmap(lambda row: row[i])(x), jax.vmap(lambda row, at: row[at])(x[:2], j)

    return f, real(rng, 4, 6, 4), whole(rng, -5, 6, 2, 3), whole(rng, -4, 7, 2, 3)


@case
def scatters(rng):
    def f(x, i, j, u):
        at = x.at[i]
        combined = [at.add(u), at.subtract(u), at.mul(u), at.max(u), at.min(u), at.set(u), (x > 0).at[i].max(u > 1)]
        placed = [x.at[i, j].set(u[:, 0]), x.at[:, 1:3].add(1.0), x.at[2, :4].set(u[0, :4]), x.at[j, 1].mul(2.0)]
        batched = [jax.vmap(lambda row, u: row.at[j].set(u))(x, u[:4, :5]), jax.vmap(lambda r, k: r.at[k].add(1))(u, j)]
        return combined, placed, batched, jax.ops.segment_sum(u, j, 3), jnp.bincount(j, length=4)

    return f, real(rng, 4, 6), np.int32([1, 3, 1, 9, -1]), np.int32([0, 2, 0, 5, 7]), real(rng, 5, 6)


@case
def control(rng):
    def f(x, w, index):
        def step(h, w):
            return lax.cond(h.sum() > 0, jnp.tanh, lambda h: h * 0.5, h @ w), h.max()

        doubled = lax.while_loop(
            lambda c: abs(c[0]).sum() < 99, lambda c: (c[0] * 2, c[1] + 1, c[3], c[2]), (x, 0, 1, 2)
        )
        branches = [jnp.sin, jnp.cos, lambda x: jnp.zeros_like(x)]
        switched = [lax.switch(index + shift, branches, x) for shift in (-1, 0, 5)]
        never = lax.fori_loop(index, 0, lambda i, x: x + i, x)
        return with_gradient(lambda w: lax.scan(step, x, w, reverse=True)[0])(w), doubled, switched, never

    return f, real(rng, 4, 4), real(rng, 3, 4, 4), np.int32(1)


@case
def random_numbers(rng):
    def f(seed, x):
        first, second = jax.random.split(jax.random.wrap_key_data(seed))
        return jax.random.normal(first, x.shape), jnp.where(jax.random.bernoulli(second, 0.7, x.shape), x, 0)

    return f, np.uint32([3, 2**32 - 5]), real(rng, 4, 6)


@case
def composite(rng):
    @partial(lax.composite, name="example.scaled")
    def scaled(x, by):
        return x * by

    return (lambda x: scaled(x, by=3.0) + 1), real(rng, 4)


@case
def attention_step(rng):
    def loss(w, tokens):
        x = w["embed"][tokens]
        with jax.named_scope("block"):
            h = constrain(x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5), "dp", "tp")
            q, k = (h @ w["q"]).reshape(4, 8, 4, 4), (h @ w["k"]).reshape(4, 8, 2, 4)
            with jax.named_scope("attention"):
                h = jax.nn.dot_product_attention(q, k, k, is_causal=True)
        logits = jax.checkpoint(lambda h: jax.nn.silu(h.reshape(x.shape)) @ w["embed"].T)(h)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), jnp.roll(tokens, 1, 1)[..., None], -1).mean()

    w = {"embed": on(real(rng, 12, 16), "tp"), "q": on(real(rng, 16, 16, scale=0.2), "dp", "tp")}
    w["k"] = on(real(rng, 16, 8, scale=0.2), None, "tp")
    return jax.value_and_grad(loss), w, on(whole(rng, 0, 12, 4, 8), "dp")


@case
def experts_step(rng):
    def loss(w, x):
        gates, chosen = lax.top_k(jax.nn.softmax(x @ w["router"]), 2)
        sent = jax.nn.one_hot(chosen.ravel(), 4, dtype="i4")
        slot = ((jnp.cumsum(sent, 0) - 1) * sent).sum(1)
        queues = jnp.zeros((4, 5, 8)).at[chosen.ravel(), slot].add(x.repeat(2, 0), mode="drop")
        done = jnp.einsum("ecd,edf->ecf", constrain(queues, "tp", P.UNCONSTRAINED), w["experts"])
        y = done.at[chosen.ravel(), slot].get(mode="fill", fill_value=0).reshape(8, 2, 8)
        return jnp.square((y * gates[..., None]).sum(1)).mean()

    w = {"router": on(real(rng, 8, 4)), "experts": on(real(rng, 4, 8, 8), "tp")}
    return jax.value_and_grad(loss), w, on(real(rng, 8, 8), ("dp", "tp"))


@case
def unreduced(rng):
    mesh = jax.make_mesh((2, 4), ("dp", "tp"))

    def f(x, w):
        terms = jnp.einsum("ab,bc->ac", x, w, out_sharding=NamedSharding(mesh, P("dp", None, unreduced={"tp"})))
        return jax.reshard(terms + terms, NamedSharding(mesh, P("dp", "tp")))

    x, w = (jax.device_put(real(rng, 8, 8), NamedSharding(mesh, spec)) for spec in (P("dp", "tp"), P("tp")))
    return f, x, w


@case
def exported(rng):
    """Dimension 0 of x is symbolic."""

    def f(x, i):
        n = x.shape[0]
        moved = [x.reshape(-1), x[1:], x[::2], lax.pad(x, 0.0, [(n, 1, 0), (0, 0, 0)]), x.at[i].add(1.0), x[i]]
        windows = [jnp.cumsum(x, 0), lax.dynamic_slice(x, (i, 1), (n - 1, 2)), lax.top_k(x.T, n - 1), lax.top_k(x, 2)]
        line = lax.conv(x.T[None], jnp.ones((2, 6, 3)), (2,), "SAME")
        ordered = [jnp.argmax(x, 0), jnp.sort(x, 0), lax.cumlogsumexp(x, 0), lax.erf(x), jnp.arcsin(jnp.tanh(x))]
        noise = jax.random.uniform(jax.random.key(i), x.shape)
        return (jax.nn.softmax(x) + jnp.arange(n)[:, None]).mean(), moved, windows, ordered, line, noise

    return f, real(rng, 5, 6), np.int32(3)
