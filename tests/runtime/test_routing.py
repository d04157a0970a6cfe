"""global_scatter and global_gather."""

import numpy as np
import pytest
from helpers import SAMPLES
from spelling import alike

import ircli
from ircli.support.errors import InputError

ROWS = np.arange(1.0, 6)
COUNTS = {"local0": [2, 1, 1, 1], "global0": [2, 1, 1, 1], "local1": [1, 1, 2, 1], "global1": [1, 1, 2, 1]}


def routing(op, capacity):
    body = "input x{0} : f64[5]; input local{0} : i64[4]; input global{0} : i64[4]; "
    body += f"y{{0}} = {op}(x{{0}}, local{{0}}, global{{0}}, group=[0, 1], capacity={capacity}); output y{{0}}"
    return alike(2, body.format)


def run(programs, **changes):
    given = {"x0": ROWS, "x1": 10 * ROWS, **COUNTS, **changes}
    return {name: x.tolist() for name, x in ircli.run(programs, {k: np.array(v) for k, v in given.items()}).items()}


def test_rows_arrive_by_expert_and_then_by_sender_and_go_back():
    """The counts and the order are those of the example in Paddle's manual."""
    routed = run(routing("global_scatter", 6))
    assert routed == {"y0": [1, 2, 10, 3, 20, 0], "y1": [4, 30, 40, 5, 50, 0]}
    returned = run(routing("global_gather", 5), x0=routed["y0"][:5], x1=routed["y1"][:5])
    assert returned == {"y0": [1, 2, 3, 4, 5], "y1": [10, 20, 30, 40, 50]}


@pytest.mark.parametrize(
    ("capacity", "changes", "told"),
    [
        (4, {}, "do not fit 4 rows"),
        (9, {"local0": [3, 1, 1, 1]}, "do not fit 5 rows"),
        (9, {"local0": [2, 1, 1, -1]}, "do not fit"),
        (9, {"global1": [2, 0, 2, 1]}, r"rank 1 expects \[2, 0\] rows from rank 0, which sends \[1, 1\]"),
    ],
)
def test_counts_that_cannot_be_followed(capacity, changes, told):
    with pytest.raises(InputError, match=f"rank0.ir:5: .*{told}"):
        run(routing("global_scatter", capacity), **changes)


def test_the_mixture_of_experts_sample():
    whole, programs = ircli.load(SAMPLES / "experts" / "whole.ir"), ircli.load_all(SAMPLES / "experts" / "ranks")
    checks = ircli.verify_ranks(programs, whole).checks
    assert (checks["comm"], checks["numeric"]) == ("passed", "passed")
