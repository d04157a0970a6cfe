"""`verify PROG` names the pass that makes a program wrong, wherever it stands, and says what it changed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from ircli.pipeline import read_pipeline

MODEL = """\
dims: {batch: 4, length: 4, head: 4}
mesh: {dp: 2, tp: 2}
inputs:
  x: {shape: [batch, 2, length, head], shard: [dp, null, null, null]}
modules:
  attn:
    in: [x]
    params:
      up: {shape: [head, 2 * head], shard: [null, tp]}
      down: {shape: [2 * head, head], shard: [tp, null]}
    ops:
      - a = attention(x, x, x, causal=true)
      - y = tanh(matmul(silu(matmul(a, up)), down))
    yield: [y]
  layer: {in: [x], ops: [y = use attn(x)], yield: [y]}
ops:
  - h = use layer(x) as layers repeat 3
  - loss = mean(h)
outputs: [loss]
"""
PLUGIN = Path(__file__).with_name("faulty_passes.py")
DEFAULT = [step.name for step in read_pipeline("default")[1]]
CAUSAL = "changed `causal` from true to false in layers.1.attn (model.yaml:12)"
TRAIN = ("--set", "train={loss: loss, micro_batches: 2, optimizer: {kind: sgd}}")


def in_place_of(built_in, *passes):
    at = DEFAULT.index(built_in)
    return [*DEFAULT[:at], *passes, *DEFAULT[at + 1 :]]


@pytest.fixture
def verify(tmp_path):
    (tmp_path / "model.yaml").write_text(MODEL)

    def run(passes, *options, exits=1, plugin=PLUGIN):
        listed = [word for name in passes for word in ("-p", name)]
        command = [sys.executable, "-m", "ircli", "verify", "model.yaml", "--json", "--load", plugin, *listed, *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == exits, done.stderr
        return {finding["pass"] for finding in json.loads(done.stdout or "{}").get("findings", ())}, done.stderr

    return run


@pytest.mark.parametrize("after", [None, "backward", "propagate", "lower-reshards", "schedule", "merge-inputs", "dce"])
def test_a_pass_is_named_wherever_it_stands(verify, after):
    at = DEFAULT.index(after) + 1 if after else 0
    named, told = verify(["harmless", *DEFAULT[:at], "fuse-attn", *DEFAULT[at:], "harmless"], *TRAIN)
    assert named == {"fuse-attn"}
    assert f"`fuse-attn` {CAUSAL}." in told


@pytest.mark.parametrize(
    ("passes", "name", "change"),
    [
        (["default", "on-one-rank"], "on-one-rank", f"{CAUSAL} on rank 1."),
        ([*DEFAULT[:13], "on-one-rank", *DEFAULT[13:]], "on-one-rank", f"{CAUSAL} on rank 1."),
        (["default", "drop-on-rank", "harmless"], "drop-on-rank", "removed all_reduce in layers.1.attn"),
        (["rebuild:becomes=gelu", "fuse-attn", "default"], "rebuild", "replaced silu with gelu in layers.1.attn"),
        (["rebuild:becomes=nothing", "default"], "rebuild", "removed silu in layers.1.attn (model.yaml:13)."),
        (["halve", "default"], "halve", "added multiply with 0.5 in layers.1.attn (model.yaml:13)."),
        (in_place_of("to-local", "derived-to-local:wrong=true"), "derived-to-local", f"{CAUSAL}."),
        ([*DEFAULT[:7], "cse:wrong=true", *DEFAULT[8:]], "cse", CAUSAL),
        (
            [*DEFAULT[:11], "rebuild:kind=silu,becomes=relu", *DEFAULT[11:]],
            "rebuild",
            "replaced silu with relu in layers.1.attn (model.yaml:13).",
        ),
    ],
)
def test_what_it_changed_is_told(verify, passes, name, change):
    named, told = verify(passes)
    assert named == {name}
    assert f"`{name}` {change}" in told


@pytest.mark.parametrize("innocent", ["derived-to-local", "own-to-local"])
def test_a_later_pass_that_cannot_be_left_out_is_not_named(verify, innocent):
    assert verify(["fuse-attn", *in_place_of("to-local", innocent)])[0] == {"fuse-attn"}


def test_a_pass_that_fails_in_the_search_alone_leaves_the_verdict_as_it_is(verify):
    assert verify(["fuse-attn", *in_place_of("to-local", "fussy", "own-to-local")], exits=1)[0] == {None}


def test_a_write_that_is_moved_before_a_read_is_told(verify, tmp_path):
    ops = "ops: [y = exp(w), 'assign_out_(x, w)']"
    (tmp_path / "model.yaml").write_text(f"inputs: {{x: 'f32[4]'}}\nparams: {{w: 'f32[4]'}}\n{ops}\noutputs: [y]")
    assert "`write-early` moved assign_out_ before exp at model.yaml:3." in verify(["write-early", "default"])[1]


def test_the_proof_alone_finds_it_in_a_program_that_is_too_large_to_run(verify):
    sizes = ("--dim", "batch=4096,length=65536,head=8192", "--mesh", "dp=64,tp=8")
    named, told = verify(["harmless", "fuse-attn", "harmless", "default"], *sizes, exits=3)
    assert named == {"fuse-attn"}
    assert f"`fuse-attn` {CAUSAL}" in told and "numeric    skipped" in told
    assert "model.yaml:12: in layers.1.attn: [other-attribute]" in told


def test_a_fault_of_the_pipeline_itself_is_blamed_on_no_pass(verify):
    assert verify(["harmless", "dce"])[0] == {None}


def test_a_built_in_pass_that_can_be_left_out_is_named_too(verify, tmp_path):
    faulty = PLUGIN.read_text()
    patch = "from ircli.passes.dce import DeadCodeElimination as D\nD.run = lambda self, program: look_ahead(program)\n"
    (tmp_path / "patch.py").write_text(faulty + patch)
    assert verify(["default"], plugin="patch.py")[0] == {"dce"}


@pytest.mark.parametrize("written", ["in-place", "in-place:field=true"])
def test_a_pass_cannot_change_the_program_that_its_result_is_held_against(verify, written):
    assert "the pass changed the program that it was given" in verify([written, "default"], exits=2)[1]


def test_a_wrong_attribute_in_a_plain_dict_is_told(verify):
    assert "attention has no attribute 'casual'" in verify(["misspell", "default"], exits=2)[1]
