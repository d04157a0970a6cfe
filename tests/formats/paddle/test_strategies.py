"""A step under each option of `dist.Strategy` is Paddle's eager step. `record_strategies.py` writes both.

With `-s`, the first test prints the differences that the table in docs/paddle.md gives.
"""

import json
import lzma
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import ircli
from ircli.formats import ReadOptions, paddle
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.support.errors import InputError

FIXTURES = Path(__file__).parent / "fixtures"
CASES = {
    prefix + name: case
    for prefix in ("", "beta_")
    for name, case in json.loads(lzma.decompress((FIXTURES / f"{prefix}strategies.json.xz").read_bytes())).items()
}
AS_PLAIN = ["gradient_merge", "fused_passes", "mp_overlap", "dp_optimization"]
UNLIKE_EAGER = ["amp_o1_f16_static_scale", "pipeline_shared_params"]
READ = [name for name in CASES if name not in (*AS_PLAIN, "sharding_tensor_fusion")]
SCALE = 1024.0
STATE = {"learning_rate_0": [0.125], "loss_scaling_0": [SCALE], "num_good_steps_0": [5], "num_bad_steps_0": [1]}


@cache
def load(name, form="printed"):
    return paddle.read(CASES[name][form], f"{name}.pir", ReadOptions())


@cache
def ranks_of(name):
    return ircli.partition(load(name))


def eager_name(name):
    """A master weight, or the copy of a tied one, starts as its parameter."""
    return re.sub(r"_fp32_master_\d+|^shared_", "", name)


def inputs_of(name, **changed):
    given = STATE | CASES[name]["inputs"] | changed
    return {
        entry.name: np.reshape(given[eager_name(entry.name)], entry.value.shape).astype(numpy_dtype(entry.value.dtype))
        for entry in load(name).inputs
    }


def difference(name, got):
    """The largest distance of a result from the eager one, as a part of what the eager step changes in it."""
    case = CASES[name]
    assert case["expected"].keys() <= set(map(eager_name, got))
    masters = {eager_name(key): tensor for key, tensor in got.items() if re.search(r"_master_\d+$", key)}
    distances = []
    for key, tensor in got.items():
        if key in masters:
            np.testing.assert_array_equal(tensor, masters[key].astype(tensor.dtype))
        elif expected := case["expected"].get(eager_name(key)):
            change = np.subtract(expected, case["inputs"].get(eager_name(key), 0))
            distances.append(np.linalg.norm(tensor.astype("f8").ravel() - expected) / np.linalg.norm(change))
    return np.max(distances)


def tolerance(name):
    """The eager step is in f32, so under AMP the difference is the rounding of the halves."""
    text = CASES[name]["printed"]
    return 0.05 if "xbf16" in text else 0.01 if "xf16" in text else 1e-4


@pytest.mark.parametrize("name", [name for name in READ if name not in UNLIKE_EAGER])
def test_the_step_is_the_eager_one(name):
    inputs = inputs_of(name)
    worst = np.max([difference(name, ircli.run(program, inputs)) for program in (load(name), ranks_of(name))])
    print(f"{name}: {worst:.1e}")
    assert worst < tolerance(name)


@pytest.mark.parametrize("name", READ)
def test_the_ranks_are_proved(name):
    verdict = ircli.verify_ranks(ranks_of(name), load(name), checks=["structure", "comm", "proof"])
    assert verdict.checks["proof"] == "passed"
    assert verdict.ok


@pytest.mark.parametrize("name", READ)
def test_json_holds_the_printed_program(name):
    def outline(program):
        ports = [(entry.name, entry.param, entry.stop_gradient, repr(entry.value.type)) for entry in program.inputs]
        ops = [(op.kind, op.origin.phase, repr(op.needs), [repr(x.type) for x in op.results]) for op in program.ops]
        return ports, ops

    assert outline(load(name, "json")) == outline(load(name))


@pytest.mark.parametrize("name", AS_PLAIN)
def test_an_option_that_acts_after_the_partition_leaves_the_plain_dump(name):
    assert CASES[name]["printed"] == CASES["plain"]["printed"]


def test_a_static_loss_scale_gives_the_eager_step_only_if_it_is_one():
    """Paddle unscales the gradients of a loss that it has not scaled."""
    name = "amp_o1_f16_static_scale"
    assert difference(name, ircli.run(ranks_of(name), inputs_of(name, loss_scaling_0=[1]))) < 0.01
    assert difference(name, ircli.run(ranks_of(name), inputs_of(name))) > 0.5


def test_the_copies_of_a_tied_weight_get_the_two_terms_of_its_gradient():
    """Paddle adds the terms only after the partition. Adam's first moment is linear in them."""
    name, moment = "pipeline_shared_params", "embedding_0.w_0.dist_moment1_0"
    inputs = inputs_of(name)
    got = ircli.run(ranks_of(name), inputs)
    total = got[moment] + got[f"shared_{moment}"] - 0.9 * inputs[moment]
    np.testing.assert_allclose(total.ravel(), CASES[name]["expected"][moment], atol=1e-6)


def test_tensor_fusion_is_unsupported(tmp_path):
    (tmp_path / "p.pir").write_text(CASES["sharding_tensor_fusion"]["printed"])
    with pytest.raises(InputError, match=r"(?s)keyword argument: 2 times.*view_slice: 8 times.*unsupported"):
        ircli.load(tmp_path / "p.pir")


def test_recomputed_ops_reach_the_ranks():
    def products(name):
        return sum(op.kind.flop_rule is not None for op in ranks_of(name)[0].ops)

    assert products("recompute") > products("recompute_refined") == products("plain")


@pytest.mark.parametrize("name", ["amp_o1_f16", "amp_o2_f16_master_grad", "pipeline_amp", "beta_together"])
@pytest.mark.parametrize("shard", [0, 1])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(name, shard):
    # A large bias of one hidden unit, whose outgoing weights are 0, shows only in the gradient of those weights.
    inputs = inputs_of(name, loss_scaling_0=[32768])
    assert ircli.run(load(name), inputs)["num_good_steps_0"] == 6
    for key in inputs:
        if eager_name(key) == "linear_2.b_0.dist":
            inputs[key][6 * shard] = 30000
        if eager_name(key) == "linear_3.w_0.dist":
            inputs[key][6 * shard] = 0
    for program in (load(name), ranks_of(name)):
        got = ircli.run(program, inputs)
        assert np.isfinite(got.pop("loss_0"))
        assert (got.pop("num_good_steps_0"), got.pop("num_bad_steps_0")) == (0, 0)
        assert got.pop("loss_scaling_0") == pytest.approx(32768 * 0.8)
        assert len(got) >= 70
        for key, tensor in got.items():
            np.testing.assert_array_equal(tensor, inputs[key], err_msg=key)


def test_ranks_that_keep_an_overflow_to_themselves_are_not_proved(tmp_path):
    name = "amp_o1_f16_sgd"
    for rank in ranks_of(name):
        text, count = re.subn(r"all_reduce\((\S+), .*?\) : i64", r"identity(\1) : i64", ircli.write(rank, "text"))
        assert count
        (tmp_path / f"rank{rank.rank}.ir").write_text(text)
    ranks, inputs = ircli.load_all(tmp_path), inputs_of(name)
    assert not ircli.verify_ranks(ranks, load(name), checks=["proof"]).ok
    inputs["linear_2.b_0.dist"][0], inputs["linear_3.w_0.dist"][0] = 30000, 0
    with pytest.raises(ircli.IrcliError, match="differ"):
        ircli.run(ranks, inputs)
