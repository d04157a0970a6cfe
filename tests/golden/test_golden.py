"""What the samples partition to, byte for byte: a change that is only meant to be faster must leave these alone.

After a deliberate change, run this file as a script and review the difference.
"""

from pathlib import Path

import pytest
from helpers import SAMPLES

import ircli

FOLDER = Path(__file__).parent
SCHEDULED = ["train.micro_batches=2", "train.zero={stage: 3, axis: dp}", "train.precision=bf16"]
CASES = {
    "transformer": ("transformer.ir", {}),
    "paddle": ("paddle_mlp.pir", {}),
    "jax": ("jax_mlp.mlir", {}),
    "scheduled": ("prog.yaml", {"plan": SAMPLES / "train.yaml", "settings": SCHEDULED}),
}


def loaded(name):
    return ircli.load(SAMPLES / CASES[name][0], **CASES[name][1])


def classes(name):
    return "".join(ircli.write(rank, origins=False) for rank in ircli.partition(loaded(name), distinct=True))


@pytest.mark.parametrize("name", CASES)
def test_the_partition_is_the_golden_one_and_that_is_proved(name):
    assert classes(name) == (FOLDER / f"{name}.ir").read_text()
    assert ircli.verify_ranks(ircli.load_all(FOLDER / f"{name}.ir"), loaded(name)).checks["proof"] == "passed"


if __name__ == "__main__":
    for case in CASES:
        (FOLDER / f"{case}.ir").write_text(classes(case))
