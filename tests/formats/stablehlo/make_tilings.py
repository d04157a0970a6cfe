"""Writes random shardings as JAX prints them without Shardy, and which indices JAX gives each device.

python tests/formats/stablehlo/make_tilings.py [--out DIR] [--draws N]; IRCLI_JAX_FIXTURES names DIR to the tests.
"""

import argparse
import json
import os
import random
import re
from math import prod
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=24"

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

SIZE = 48
GRIDS = [(2,), (2, 2), (2, 3), (3, 2), (4, 2), (2, 2, 2), (2, 1, 4), (2, 3, 2), (4, 4), (2, 2, 2, 2), (3, 2, 4), (6, 4)]


def draw(rng):
    """The arguments of one function, which share a mesh."""
    grid = rng.choice(GRIDS)
    names, devices = "abcd"[: len(grid)], jax.devices()[: prod(grid)]
    mesh, shardings = Mesh(np.array(devices).reshape(grid), tuple(names)), []
    for _ in range(3):
        dims = [[] for _ in range(rng.randint(1, 3))]
        for name in rng.sample(names, rng.randint(1, len(names))):
            rng.choice(dims).append(name)
        shardings.append((NamedSharding(mesh, PartitionSpec(*map(tuple, dims))), (SIZE,) * len(dims)))
    args = [jax.ShapeDtypeStruct(shape, "f4", sharding=sharding) for sharding, shape in shardings]
    text = jax.jit(lambda *xs: 0, keep_unused=True).lower(*args).as_text()
    maps = [sharding.devices_indices_map(shape) for sharding, shape in shardings]
    return {
        "shardings": re.findall(r'mhlo.sharding = "(.*?)"', text)[: len(args)],
        "boxes": [[[part.indices(SIZE)[:2] for part in held[device]] for device in devices] for held in maps],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parent / "fixtures")
    parser.add_argument("--draws", type=int, default=40)
    options = parser.parse_args()
    jax.config.update("jax_use_shardy_partitioner", False)
    lines = [json.dumps(draw(random.Random(seed)), separators=(",", ":")) for seed in range(options.draws)]
    (options.out / "tilings.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
