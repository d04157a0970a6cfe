"""Counts the random programs on which ircli's busiest rank receives or computes more than XLA's.

    python benchmarks/random_beside_xla.py --jax PYTHON FOLDER [--first SEED] [--count N]

FOLDER keeps the programs and XLA's figures, so `--jax` is needed only for seeds that it lacks.
"""

import argparse
import json
import subprocess
import warnings
from pathlib import Path
from statistics import geometric_mean

import ircli

FIGURES = ("recv_bytes", "matmul_flops")


def compare(program: Path) -> tuple[float, ...]:
    """ircli's figures as multiples of XLA's."""
    theirs = json.loads(program.with_suffix(".json").read_text())
    ours = ircli.report_cost(ircli.load(program)).to_json()
    ratios = tuple(max(ours[name], 1) / max(round(theirs[name]), 1) for name in FIGURES)
    if max(ratios) > 1:
        print(f"seed {program.stem}: bytes {ratios[0]:.3f}, flops {ratios[1]:.3f}:", *theirs["parts"], flush=True)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jax", metavar="PYTHON", help="an interpreter that has JAX")
    parser.add_argument("--first", type=int, default=2000)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    if options.jax:
        peer = Path(__file__).parent / "peers" / "jax_random.py"
        subprocess.run([options.jax, peer, options.folder, str(options.first), str(options.count)], check=True)
    warnings.simplefilter("ignore")
    rows = [compare(options.folder / f"{seed}.mlir") for seed in range(options.first, options.first + options.count)]
    for name, ratios in zip(FIGURES, zip(*rows)):
        more = f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)} are above XLA's"
        print(f"{name}: {more}; worst {max(ratios):.3f}, geometric mean {geometric_mean(ratios):.3f}")
    beaten = [row for row in rows if max(row) > 1 and min(row) >= 1]
    print(f"{len(beaten)} are above in one and not below in the other; worst {max(map(max, beaten), default=1):.3f}")


if __name__ == "__main__":
    main()
