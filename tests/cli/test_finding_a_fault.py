"""What the commands say leads to the mistake, also where many layers come from one source line."""

import json
import re
from pathlib import Path

import pytest
from helpers import SAMPLES

LAYER = """param up{n} : f32[4, 8@tp]
param down{n} : f32[8@tp, 4]
a{n} = matmul(h{n}, up{n}) | from model.py:7 in layers.{n}
b{n} = matmul(a{n}, down{n}) | from model.py:8 in layers.{n}
h{m} = tanh(b{n}) | from model.py:9 in layers.{n}
"""
TRAIN = ("--set", "train.loss=loss")


@pytest.fixture(autouse=True)
def ranks(cli):
    layers = "".join(LAYER.format(n=n, m=n + 1) for n in range(4))
    Path("p.ir").write_text(f"program p mesh(tp=2) {{\ninput h0 : f32[2, 4]\n{layers}loss = sum(h4)\noutput loss\n}}\n")
    cli("partition", "p.ir", *TRAIN, "--all-ranks", "-o", "ranks")


def take_out(origin, *ranks):
    """Returns the line of the all-reduce."""
    for rank in ranks:
        file = Path(f"ranks/rank{rank}.ir")
        lines = file.read_text().splitlines(keepends=True)
        (index,) = [index for index, line in enumerate(lines) if "all_reduce" in line and origin in line]
        lines[index] = re.sub(r"all_reduce\(([^,]*),[^)]*\)", r"identity(\1)", lines[index])
        file.write_text("".join(lines))
    return index + 1


def test_a_hang_at_the_end_names_the_earlier_collective_that_one_rank_lacks(cli):
    line = take_out("in layers.1 why", 1)
    hint = "rank 1 has 6 of rank 0's 7 collectives over [0, 1]; the first that it lacks is all_reduce over [0, 1]"
    assert f"{hint} (ranks/rank0.ir:{line}, from model.py:8)" in cli("verify", "ranks", exits=1).err


def test_a_sum_left_pending_in_the_backward_pass_names_its_layer_and_its_line(cli):
    line = take_out("in layers.3 phase backward", 0, 1)
    told = cli("verify", "p.ir", "ranks", *TRAIN, exits=1).err
    assert f"at ranks/rank0.ir:{line - 1}, in the backward phase of layers.3" in told
    assert told.count("[wrong-value] output") == 4 and "and more of [wrong-value]" in told
    assert cli("verify", "p.ir", "ranks", *TRAIN, "--json", exits=1).out.count('"wrong-value"') == 6


def test_a_forgotten_plan_is_suspected(cli):
    assert "give the --plan and --set" in cli("verify", "p.ir", "ranks", exits=1).err


def test_an_export_that_is_run_without_its_weights_says_where_they_are(cli):
    export = Path(__file__).parents[1] / "formats/pytorch/fixtures/tied.pt2"
    assert f"weights come with --inputs {export}" in cli("run", export, exits=2).err


@pytest.mark.parametrize("count", [1, 2])
def test_the_timeline_explains_its_lower_case(cli, count):
    told = cli("report", "p.ir", *TRAIN, "--set", f"train.micro_batches={count}").out
    assert ("odd micro-batches in lower case" in told) == (count > 1)


def test_ranks_in_step_wait_for_no_time(cli):
    Path("graphs.yaml").write_text("base: h100\ndevice: {launch: 0}")
    report = json.loads(cli("report", SAMPLES / "transformer.ir", "--cluster", "graphs.yaml", "--json").out)
    assert report["estimate"]["seconds"]["waiting"] == 0
