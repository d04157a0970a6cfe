"""Writes seeded random JAX programs, each with what XLA's partitioning of it receives and computes.

    python jax_random.py FOLDER FIRST COUNT

A program is a few blocks of a model with a head, as a forward pass or a step of SGD, on a mesh of two or three axes.
FOLDER gets `SEED.mlir` and `SEED.json`. A seed that is there already is not compiled again.
"""

import json
import os
import random
import sys
import tempfile
from math import prod
from pathlib import Path

from hlo_costs import count_costs

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8 --xla_backend_optimization_level=0"

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

MESHES = [{"dp": 2, "tp": 2}, {"dp": 2, "tp": 4}, {"dp": 4, "tp": 2}, *[{"dp": 2, "sp": 2, "tp": 2}] * 2]
# The axes of the batch and the tokens, and of a weight's outer and inner dimension.
SCHEMES = {
    "megatron": ("dp", "sp", None, "tp"),
    "sequence": ("dp", ("sp", "tp"), None, "tp"),
    "fsdp": (("dp", "sp", "tp"), None, ("dp", "sp", "tp"), None),
    "fsdp_tp": (("dp", "sp"), None, "dp", "tp"),
    "hsdp": (("dp", "sp"), None, "sp", "tp"),
    "context": ("dp", ("sp", "tp"), "dp", None),
}
BLOCKS = [
    *("mlp", "gated", "fused", "attention", "attention"),
    *("mixer", "experts", "convolution", "token_shift", "squeeze_excite"),
]


class Model:
    """Each block declares its weights, and returns a function of them and of x, which is [batch, tokens, width]."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        sizes = rng.choice(MESHES)
        self.mesh = Mesh(np.array(jax.devices()[: prod(sizes.values())]).reshape(*sizes.values()), tuple(sizes))
        self.scheme = rng.choice(list(SCHEMES))
        self.rows, self.tokens, self.outer, self.inner = SCHEMES[self.scheme]
        self.batch, self.length, self.width = rng.choice([8, 16]), rng.choice([16, 32, 64]), rng.choice([32, 64, 128])
        self.weights = []

    def on(self, *dims):
        named = [(axes,) if isinstance(axes, str) else axes or () for axes in dims]
        return NamedSharding(self.mesh, PartitionSpec(*(tuple(a for a in x if a in self.mesh.shape) for x in named)))

    def tensor(self, shape, *dims, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=self.on(*dims))

    def weight(self, shape, *dims):
        """One weight in ten is left replicated, as when a pattern misses it."""
        self.weights.append(self.tensor(shape, *(dims if self.rng.random() > 0.1 else ())))
        return len(self.weights) - 1

    def column(self, rows, columns):
        return self.weight((rows, columns), self.outer, self.inner)

    def row(self, rows, columns):
        return self.weight((rows, columns), self.inner, self.outer)

    def norm(self):
        gain, centred = self.weight((self.width,), self.rng.choice([None, self.outer])), self.rng.random() < 0.5

        def apply(w, x):
            x = x - x.mean(-1, keepdims=True) if centred else x
            return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[gain]

        return apply

    def mlp(self):
        wide = self.width * self.rng.choice([2, 4])
        up, bias, down = self.column(self.width, wide), self.weight((wide,), self.inner), self.row(wide, self.width)
        return lambda w, x: jax.nn.relu(x @ w[up] + w[bias]) @ w[down]

    def gated(self):
        gate, up = (self.column(self.width, 2 * self.width) for _ in range(2))
        down = self.row(2 * self.width, self.width)
        return lambda w, x: (jnp.tanh(x @ w[gate]) * (x @ w[up])) @ w[down]

    def fused(self):
        both, down = self.column(self.width, 4 * self.width), self.row(2 * self.width, self.width)
        interleaved = self.rng.random() < 0.5

        def apply(w, x):
            h = x @ w[both]
            gate, up = (h[..., ::2], h[..., 1::2]) if interleaved else jnp.split(h, 2, -1)
            return (jnp.tanh(gate) * up) @ w[down]

        return apply

    def attention(self):
        heads, size = self.rng.choice([2, 4, 8]), self.width // 8
        q, k, v = (self.column(self.width, count * size) for count in (8, heads, heads))
        out = self.row(self.width, self.width)

        def apply(w, x):
            queries = (x @ w[q]).reshape(*x.shape[:2], heads, -1, size)
            keys, values = ((x @ w[each]).reshape(*x.shape[:2], heads, size) for each in (k, v))
            scores = jnp.einsum("bskgd,btkd->bkgst", queries, keys)
            probs = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
            return jnp.einsum("bkgst,btkd->bskgd", probs, values).reshape(x.shape) @ w[out]

        return apply

    def mixer(self):
        up, down = self.column(self.length, 2 * self.length), self.row(2 * self.length, self.length)
        return lambda w, x: (jnp.tanh(x.swapaxes(1, 2) @ w[up]) @ w[down]).swapaxes(1, 2)

    def experts(self):
        router = self.weight((self.width, 8))
        up, down = (self.weight((8, self.width, self.width), self.inner, self.outer) for _ in range(2))

        def apply(w, x):
            h = jnp.tanh(jnp.einsum("bsd,edf->bsef", x, w[up])) * jax.nn.softmax(x @ w[router])[..., None]
            return jnp.einsum("bsef,efd->bsd", h, w[down])

        return apply

    def convolution(self):
        kernel = self.weight((self.rng.choice([3, 5]), self.width, self.width), None, self.outer, self.inner)
        numbers, dilation = ("NWC", "WIO", "NWC"), (self.rng.choice([1, 2]),)
        return lambda w, x: jax.lax.conv_general_dilated(x, w[kernel], (1,), "SAME", None, dilation, numbers)

    def token_shift(self):
        up, down = self.column(self.width, self.width), self.row(self.width, self.width)
        return lambda w, x: jnp.tanh((x + jnp.pad(x[:, :-1], ((0, 0), (1, 0), (0, 0)))) @ w[up]) @ w[down]

    def squeeze_excite(self):
        up, down = self.column(self.width, self.width // 2), self.row(self.width // 2, self.width)
        return lambda w, x: x * jnp.tanh(jnp.tanh(x.mean(1) @ w[up]) @ w[down])[:, None]

    def build(self):
        """The names of the parts, and the lowered program."""
        rng, rows, shape = self.rng, (self.rows, self.tokens), (self.batch, self.length)
        names = rng.choices(BLOCKS, k=rng.choice([1, 2, 2, 3]))
        blocks = [(self.norm() if rng.random() < 0.6 else None, getattr(self, name)()) for name in names]
        classes, head, trains = rng.choice([16, 256]), rng.choice(["none", "tokens", "pooled"]), rng.random() < 0.5
        table = self.row(classes, self.width) if rng.random() < 0.3 else None
        logits = None if head == "none" else self.column(self.width, classes)
        constrained = rng.random() < 0.4

        def forward(w, x):
            x = x if table is None else w[table][x]
            for norm, block in blocks:
                x = x + block(w, norm(w, x) if norm else x)
                x = jax.lax.with_sharding_constraint(x, self.on(*rows)) if constrained else x
            return x if head == "none" else (x.mean(1) if head == "pooled" else x) @ w[logits]

        def loss(w, x, labels):
            y = forward(w, x)
            if head == "none":
                return (y * y).mean()
            return -(jax.nn.log_softmax(y) * jax.nn.one_hot(labels, classes)).sum(-1).mean()

        def step(w, x, labels):
            value, gradients = jax.value_and_grad(loss)(w, x, labels)
            return value, [old - 0.1 * gradient for old, gradient in zip(w, gradients)]

        ids = self.tensor(shape, *rows, dtype=jnp.int32)
        x = self.tensor((*shape, self.width), *rows) if table is None else ids
        if trains:
            labels = self.tensor(shape[:1], self.rows, dtype=jnp.int32) if head == "pooled" else ids
            results = self.on(), [each.sharding for each in self.weights]
            lowered = jax.jit(step, out_shardings=results).lower(self.weights, x, labels)
        else:
            lowered = jax.jit(forward, out_shardings=self.on(*rows[: 1 if head == "pooled" else 2]))
            lowered = lowered.lower(self.weights, x)
        return ["step" if trains else "forward", self.scheme, *names, f"head={head}"], lowered


def partitioned_hlo(lowered):
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        return max(Path(folder).glob("*spmd-partitioning*.txt")).read_text()


def main():
    folder, first, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(first, first + count):
        figures = folder / f"{seed}.json"
        if not figures.exists():
            parts, lowered = Model(seed).build()
            figures.with_suffix(".mlir").write_text(lowered.as_text())
            figures.write_text(json.dumps({"parts": parts, **count_costs(partitioned_hlo(lowered))}))


if __name__ == "__main__":
    main()
