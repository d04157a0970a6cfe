"""`ircli plan`, held against `report` and `verify`, and against trying every plan."""

import json
from itertools import product
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from helpers import SAMPLES

import ircli

LLAMA = SAMPLES / "llama.yaml"
DIMS = {"vocab": 4096, "hidden": 2048, "ffn": 8192, "heads": 16, "kv_heads": 4, "layers": 6, "length": 2048, "batch": 8}
MODEL = [LLAMA, "--dim", ",".join(f"{name}={size}" for name, size in DIMS.items()), "--set", "train.precision=bf16"]
MIXTURE = """program mixture {
    input x : f32[8, 16, 64]
    param router : f32[4, 64]
    param experts : f32[4, 64, 64]
    gates, chosen = top_k(softmax(linear(x, router)), k=1)
    y = gather_matmul(x, experts, reshape(chosen, shape=[8, 16]))
    loss = mean(square(multiply(y, gates)))
    output loss
}"""
FUSED = """program fused mesh(dp=2, tp=2) {
    input x : f32[4, 4, 8]
    param scale : f32[8]
    param qkv : f32[8, 24]
    param out : f32[8, 8]
    a, b, c = split(matmul(rms_norm(x, scale), qkv), sections=3, axis=2)
    q = transpose(reshape(a, shape=[4, 4, 2, 4]), axes=[0, 2, 1, 3])
    k = transpose(reshape(b, shape=[4, 4, 2, 4]), axes=[0, 2, 1, 3])
    v = transpose(reshape(c, shape=[4, 4, 2, 4]), axes=[0, 2, 1, 3])
    y = matmul(reshape(transpose(attention(q, k, v), axes=[0, 2, 1, 3]), shape=[4, 4, 8]), out)
    loss = mean(square(add(x, y)))
    output loss
    plan parallel = {data: dp, tensor: tp, sequence: true}
    plan train = {loss: loss, optimizer: {kind: adamw}, clip_norm: 1.0, zero: {stage: 1, axis: dp}}
}"""


def search(run, *options, exits=0):
    return run("plan", *MODEL, "--json", *options, exits=exits).json


def report(run, plan, *options):
    Path("other.yaml").write_text(json.dumps(plan))
    return run("report", LLAMA, "--plan", "other.yaml", "--json", *options).json


def test_the_best_plan_has_the_figures_of_its_report_and_the_others_nearly(run):
    Path("cluster.yaml").write_text("{base: h100, device: {launch: 0}}")  # or so small a job would wait for the host
    found = search(run, "--devices", 8, "--max-memory", "3GiB", "--cluster", "cluster.yaml", "-o", "best.yaml")
    best, *others = found["plans"]
    assert found["proved"] and yaml.safe_load(Path("best.yaml").read_text()) == best["plan"]
    assert best["peak_memory_bytes"] <= 3 << 30 and len(others) >= 3
    run("verify", LLAMA, "--plan", "best.yaml", "--checks", "structure,comm,proof")
    for entry in found["plans"]:
        real = report(run, entry["plan"], "--cluster", "cluster.yaml")
        assert real["world"] == 8 and entry["step_time_s"] >= best["step_time_s"]
        for key in ("step_time_s", "peak_memory_bytes"):
            assert entry[key] == pytest.approx(real[key], rel=1e-9 if entry["costed_in_full"] else 0.12)


def test_no_plain_plan_that_fits_is_faster(run):
    (best, *_), fitting = search(run, "--devices", 4, "--max-memory", "4GiB")["plans"], []
    for (pp, dp, tp), count, zero in product([(1, 4, 1), (1, 2, 2), (1, 1, 4), (2, 2, 1)], (1, 2), (1, 3)):
        sizes = ["--mesh", f"pp={pp},dp={dp},tp={tp}", "--set", f"train.micro_batches={count}"]
        real = run("report", *MODEL, *sizes, "--set", f"train.zero.stage={zero}", "--json").json
        fitting += [real["step_time_s"]] * (real["peak_memory_bytes"] <= 4 << 30)
    assert 0 < len(fitting) < 16 and best["step_time_s"] <= 1.01 * min(fitting)


def test_what_is_fixed_is_kept(run):
    Path("fixed.yaml").write_text("train: {recompute: [full], zero: {stage: 3}}")
    options = ["--plan", "fixed.yaml", "--mesh", "tp=2", "--set", "train.micro_batches=2"]
    plans = [entry["plan"] for entry in search(run, "--devices", 8, *options)["plans"]]
    kept = {(x["mesh"]["tp"], *x["train"]["recompute"], x["train"]["zero"]["stage"]) for x in plans}
    assert kept == {(2, "full", 3)} and {x["train"]["micro_batches"] for x in plans} == {2}
    assert len({str(x["mesh"]) for x in plans}) > 1


def test_if_nothing_fits_each_piece_of_advice_works_and_nothing_is_written(run):
    few = "--mesh", "pp=1,cp=1", "--set", "train.recompute=[]", "--set", "train.zero.stage=3"
    found = search(run, *few, "--devices", 2, "--max-memory", "2GiB", "-o", "best.yaml", exits=1)
    nearest = found["nearest"]
    assert found["plans"] == [] and not Path("best.yaml").exists()
    assert report(run, nearest["plan"])["peak_memory_bytes"] == nearest["peak_memory_bytes"] > 2 << 30
    memory, devices = (advice.split()[-2:] for advice in found["advice"][:2])
    assert search(run, *few, "--devices", 2, *memory)["proved"]
    assert search(run, *few, "--max-memory", "2GiB", *devices)["proved"]


def test_experts_get_an_axis(run):
    Path("mixture.ir").write_text(MIXTURE)
    found = run("plan", "mixture.ir", "--devices", 4, "--json").json
    assert found["proved"] and {entry["plan"]["mesh"]["ep"] for entry in found["plans"]} == {1, 2, 4}


def test_the_page_plots_the_plans_and_keeps_a_name_as_text(run):
    Path("odd.yaml").write_text(LLAMA.read_text().replace("name: llama", "name: <b>&"))
    shown = run("plan", "odd.yaml", "--devices", 2, "--html", "plans.html").out
    page = Path("plans.html").read_text()
    plot = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + 6])
    assert "limited by" in shown and "<b>" not in page and "&lt;b&gt;&amp;" in page
    assert [dot.get("class") for dot in plot.iter("circle")].count("best") == 1 < len([*plot.iter("circle")])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([LLAMA, "--devices", 6, "--mesh", "tp=4"], "no plan uses 6 devices"),
        ([SAMPLES / "prog.yaml", "--devices", 8], "places its values itself"),
        ([LLAMA, "--devices", 4, "--mesh", "pp=2", "--for", "deepspeed"], "has no pipeline"),
        ([LLAMA, "--dim", "hidden=24,heads=3,kv_heads=3", "--devices=2", "--mesh=tp=2", "--for=megatron"], "no plan"),
        ([LLAMA, "--devices", 4, "--set", "serve.precision=bf16"], "serve"),
    ],
)
def test_refusals(run, arguments, message):
    assert message in run("plan", *arguments, exits=2).err


def test_a_gradient_that_is_accumulated_in_f32_is_clipped_in_f32():
    """Here the sum over tp comes between a norm's gradient and its cast, and nothing between that and its square."""
    settings = ["train.precision=bf16", "train.zero=null", "parallel={tensor: tp, sequence: true}"]
    assert ircli.verify_program(ircli.load(LLAMA, mesh={"pp": 1, "dp": 1}, settings=settings)).ok


def test_the_norm_of_a_fused_weights_gradient_is_proved():
    program = ircli.parse(FUSED)
    assert [entry.name for entry in ircli.partition(program)[0].inputs].count("qkv") == 3
    assert ircli.verify_program(program).checks["proof"] == "passed"
