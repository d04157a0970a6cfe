import subprocess
from pathlib import Path

import pytest

import ircli

ROUND = """
device: {memory: 1GiB, memory_bandwidth: 1e30, flops: {f32: 1000, bf16: 4000}}
node: {devices: 2, bandwidth: 100}
network: {bandwidth: 10}
"""


@pytest.fixture
def timed(cli):
    """The report on a cluster with round figures, whose memory takes no time."""

    def timed(*arguments, cluster=ROUND):
        Path("round.yaml").write_text(cluster)
        result = cli("report", *arguments, "--cluster", "round.yaml", "--json")
        assert result.code == 0, result.err
        return result.json

    return timed


def scheduled(schedule, p, m, v=1):
    settings = [f"train.schedule={schedule}", f"train.micro_batches={m}", f"stages.chunks={v}"]
    return ["--mesh", f"pp={p}", *(word for setting in settings for word in ("--set", setting))]


GRID = [(p, m) for p in (1, 2, 3, 4) for m in (1, 2, 3, 4, 6, 8)]


@pytest.mark.parametrize(
    ("schedule", "p", "m", "v", "expected"),
    [(name, p, m, 1, (p - 1) / (m + p - 1)) for name in ("gpipe", "1f1b") for p, m in GRID]
    + [("interleaved", p, m, v, (p - 1) / (v * m + p - 1)) for p, m in GRID for v in (2, 3) if p > 1 and m % p == 0]
    + [("interleaved", 3, 1, 2, 2 / 3)]
    + [("zero-bubble", p, m, 1, (p - 1) / (3 * m + p - 1)) for p, m in GRID if m >= p],
)
def test_the_bubble_is_that_of_the_formula(cli, model, schedule, p, m, v, expected):
    assert cli("report", model(p * v), *scheduled(schedule, p, m, v), "--json").json["bubble"] == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("p", "m", "v"), [(2, 4, 2), (3, 6, 3), (4, 8, 3)])
def test_zero_2_shortens_the_warm_up_and_keeps_the_bubble(cli, model, p, m, v):
    plan = [model(p * v, batch=48), *scheduled("interleaved", p, m, v), "--mesh", "dp=2", "--json"]
    one, two = (cli("report", *plan, "--set", f"train.zero={{stage: {n}, axis: dp}}").json for n in (1, 2))
    assert two["bubble"] == one["bubble"]
    assert two["peak_memory_bytes"] < one["peak_memory_bytes"]
    scatters = [sum(row["count"] for row in x["collectives"] if row["kind"] == "reduce_scatter") for x in (one, two)]
    assert scatters[1] == scatters[0] * m // p > 0


def test_other_axes_leave_the_bubble_alone(cli, model):
    wide = [model(4, batch=18), "--mesh", "dp=3,tp=2", "--set", "train.zero={stage: 2, axis: dp}"]
    assert cli("report", *wide, "--json").json["bubble"] == 0
    assert cli("report", *wide, *scheduled("1f1b", 2, 3), "--json").json["bubble"] == 1 / 4


def test_the_bubble_is_measured_from_the_calls(cli, model):
    """With the last stage's calls in gpipe's order, the first stage's order of 1f1b can never be met."""
    for schedule in ("1f1b", "gpipe"):
        cli("partition", model(2), *scheduled(schedule, 2, 4), "--all-ranks", "-o", schedule)
    assert cli("report", "1f1b", "--json").json["bubble"] == 1 / 5
    Path("gpipe/rank1.ir").replace("1f1b/rank1.ir")
    report = cli("report", "1f1b", "--json").json
    assert report["bubble"] is report["step_time_s"] is report["mfu"] is None
    assert "wait for each other" in cli("report", "1f1b", "--html", "page.html").out


@pytest.mark.parametrize(("dtype", "seconds"), [("f32", 2), ("bf16", 0.5), ("f64", 2)])
def test_a_product_runs_at_the_rate_of_its_dtype(timed, write, dtype, seconds):
    report = timed(write("p.ir", f"input x : {dtype}[10, 10]\ny = matmul(x, x)\noutput y"))
    assert (report["step_time_s"], report["mfu"]) == (seconds, 1)


def test_other_ops_take_the_time_of_their_bytes(timed, write):
    program = write("p.ir", "input x : f32[10, 10]\nt = transpose(x)\ny = add(x, t)\noutput y")
    report = timed(program, cluster=ROUND.replace("1e30", "100"))
    assert (report["step_time_s"], report["mfu"]) == (2 * 400 / 100, 0)


@pytest.mark.parametrize(("outputs", "tensors"), [("y", 2), ("a, y", 3)])
def test_a_run_of_elementwise_ops_moves_only_what_enters_and_leaves_it(timed, write, outputs, tensors):
    lines = "".join(f"\noutput {name}" for name in outputs.split(", "))
    program = write("p.ir", f"input x : f32[10, 10]\na = exp(x)\nb = add(a, x)\ny = tanh(b){lines}")
    assert timed(program, cluster=ROUND.replace("1e30", "100"))["step_time_s"] == tensors * 400 / 100


@pytest.mark.parametrize(
    ("fields", "body", "seconds"),
    [
        ("efficiency: {products: 0.5}", "y = matmul(x, x)", 4),
        ("ramp: 10", "y = matmul(x, x)", 2 * (1 + 3 * 10 / 10)),
        ("efficiency: {attention: 0.25}", "y = attention(x, x, x)", 16),
        ("launch: 3", "y = matmul(matmul(x, x), x)", 3 + 3 + 2),
        ("launch: 1", "y = matmul(matmul(x, x), x)", 1 + 2 + 2),
    ],
)
def test_each_constant_of_a_device(timed, write, fields, body, seconds):
    program = write("p.ir", f"input x : f32[1, 10, 10]\n{body}\noutput y")
    assert timed(program, cluster=ROUND.replace("memory: 1GiB", f"memory: 1GiB, {fields}"))["step_time_s"] == seconds


def test_causal_attention_takes_about_half_as_long(timed, write):
    full, causal = (
        timed(write("p.ir", f"input x : f32[1, 1000, 4]\ny = attention(x, x, x, causal={flag})\noutput y"))
        for flag in ("false", "true")
    )
    assert causal["step_time_s"] == pytest.approx(full["step_time_s"] / 2, rel=0.01)


@pytest.mark.parametrize(
    ("old", "new", "group", "seconds"),
    [
        ("bandwidth: 100", "bandwidth: 100, efficiency: 0.5", [0, 1], 400 / 50),
        ("bandwidth: 100", "bandwidth: 100, peer_bandwidth: 20", [0, 1], 400 / 20),
        ("bandwidth: 10}", "bandwidth: 10, adapters: 1}", [0, 1, 2, 3], 600 / 10),
        ("bandwidth: 10}", "bandwidth: 10, step_latency: 5}", [0, 1, 2, 3], 600 / 20 + 3 * 5),
    ],
)
def test_each_constant_of_a_link(timed, write, old, new, group, seconds):
    rank = write("r.ir", f"input x : f32[10, 10]\ny = all_reduce(x, group={group})\noutput y", "rank(0) world(4)")
    assert timed(rank, cluster=ROUND.replace(old, new))["step_time_s"] == pytest.approx(seconds)


@pytest.mark.parametrize(("group", "bandwidth"), [([0, 4], 10), ([0, 1, 4, 5], 15), (list(range(8)), 40)])
def test_a_ring_with_a_part_of_each_node_crosses_rails(timed, write, group, bandwidth):
    rank = write("r.ir", f"input x : f32[10, 10]\ny = all_reduce(x, group={group})\noutput y", "rank(0) world(8)")
    cluster = ROUND.replace("devices: 2", "devices: 4").replace("bandwidth: 10}", "bandwidth: 10, cross_rail: 0.75}")
    assert timed(rank, cluster=cluster)["step_time_s"] == pytest.approx(800 * (1 - 1 / len(group)) / bandwidth)


def test_a_file_changes_only_what_it_says_of_its_base(timed, write):
    Path("sites").mkdir()
    Path("sites/plain.yaml").write_text(ROUND)
    Path("sites/slow.yaml").write_text("base: plain.yaml\ndevice: {flops: {bf16: 2000}}")
    for dtype, seconds in (("f32", 2), ("bf16", 1)):
        program = write("p.ir", f"input x : {dtype}[10, 10]\ny = matmul(x, x)\noutput y")
        assert timed(program, cluster="base: sites/slow.yaml")["step_time_s"] == seconds


@pytest.mark.parametrize(
    ("op", "seconds"),
    [
        ("y = all_reduce(x, group=[0, 1])", 400 / 100),
        ("y = all_reduce(x, group=[0, 2])", 400 / 10 + 7),
        ("y = all_reduce(x, group=[0, 1, 2, 3])", 600 / 20 + 7),
        ("y = recv(peer=2) : f32[10, 10]", 400 / 10 + 7),
        ("s = all_reduce(x, group=[0, 1])\ny = matmul(x, x)", 4 + 2),
        ("s = all_reduce(x, group=[0, 1], use_calc_stream=false)\nt = matmul(x, x)\nwait(s)\ny = matmul(s, t)", 4 + 2),
        ("s = all_reduce(x, group=[0, 1], use_calc_stream=false)\ny = all_reduce(x, group=[0, 1])", 4 + 4),
        ("s = all_reduce(x, group=[0, 1], use_calc_stream=false)\ny = all_reduce(x, group=[0, 1], comm=1)", 4),
    ],
)
def test_communication_takes_the_time_of_its_link(timed, write, op, seconds):
    rank = write("r.ir", f"input x : f32[10, 10]\n{op}\noutput y", "rank(0) world(4)")
    report = timed(rank, cluster=ROUND.replace("bandwidth: 10}", "bandwidth: 10, latency: 7}"))
    assert report["step_time_s"] == pytest.approx(seconds)


def test_a_connect_is_no_row_of_the_report_but_is_a_difference(cli, timed, write):
    body, heading = "input x : f32[10, 10]\ny = all_reduce(x, group=[0, 1])\noutput y", "rank(0) world(4)"
    plain, connected = write("a.ir", body, heading), write("b.ir", f"connect(group=[0, 1, 2, 3])\n{body}", heading)
    report = timed(connected)
    assert ([row["kind"] for row in report["collectives"]], report["step_time_s"]) == (["all_reduce"], 4)
    assert "connect" in cli("diff", plain, connected, "--only", "comm").out


@pytest.mark.parametrize("cluster", ["a100", "h100"])
@pytest.mark.parametrize(("mebibytes", "fits"), [(74 * 1024, True), (75 * 1024, False)])
def test_a_device_of_80_gb_keeps_room_for_the_driver_and_the_allocator(cli, write, cluster, mebibytes, fits):
    rank = write("r.ir", f"param w : u8[{mebibytes}, 1048576]\noutput w", "rank(0) world(1)")
    notes = cli("report", rank, "--cluster", cluster, "--json").json["notes"]
    assert any("does not fit" in note for note in notes) != fits


def test_a_collective_waits_for_its_last_member(timed, write):
    Path("ranks").mkdir()
    for rank, (before, after) in enumerate([("matmul(x, x)", "identity(s)"), ("identity(x)", "matmul(s, s)")]):
        body = f"input x : f32[10, 10]\na = {before}\ns = all_reduce(a, group=[0, 1])\ny = {after}\noutput y"
        write(f"ranks/rank{rank}.ir", body, f"rank({rank}) world(2)")
    report = timed("ranks")
    assert (report["step_time_s"], report["mfu"]) == (2 + 4 + 2, 2 / 8)
    assert report["estimate"]["seconds"] == {"products": 2, "other_ops": 0, "collectives": 4, "waiting": 2}


def test_equal_stages_on_free_links_lose_only_their_bubble(timed, write):
    body = """
        plan train = {micro_batches: 4}
        input x : f32[40, 10] whole at(pp=0)
        param v : f32[10, 10] whole at(pp=0)
        param w : f32[10, 10] whole at(pp=1)
        h = matmul(x, v)
        y = matmul(h, w)
        loss = sum(y)
        output loss"""
    free = ROUND.replace("bandwidth: 100}", "bandwidth: 1e30}")
    report = timed(write("p.ir", body, "mesh(pp=2)"), cluster=free)
    assert (report["step_time_s"], report["mfu"], report["bubble"]) == pytest.approx((5 * 2, 4 / 5, 1 / 5))


@pytest.mark.parametrize("more", [["--set", "train.recompute=[layers.*]"], ["--mesh", "idle=2"]])
def test_mfu_counts_only_the_flops_of_the_model(timed, model, more):
    plain, wasteful = timed(model(2)), timed(model(2), *more)
    assert plain["mfu"] == pytest.approx(1)
    assert wasteful["mfu"] < 1
    assert wasteful["mfu"] * wasteful["step_time_s"] * wasteful["world"] == pytest.approx(plain["matmul_flops"] / 1000)


def test_the_gradient_of_attention_is_twice_its_model_flops(timed, write):
    body = "input q : f32[1, 10, 5]\ng = attention(q, q, q)\ny, dk, dv = attention_grad(g, q, q, q)\noutput y"
    assert timed(write("p.ir", body))["mfu"] == pytest.approx((1 + 2) / (1 + 2.5))


def test_the_terminal_shows_the_schedule(cli, model):
    Path("free.yaml").write_text(ROUND.replace("bandwidth: 100}", "bandwidth: 1e30}"))
    out = cli("report", model(2), *scheduled("gpipe", 2, 2), "--cluster", "free.yaml").out
    rows = [line.split()[1] for line in out.splitlines() if line.startswith(("  0 ", "  1 "))][:2]
    squeezed = ["".join(now for now, before in zip(row, " " + row) if now != before) for row in rows]
    assert squeezed == ["Ff.B.b", ".FfBb."]
    assert "Estimated on free" in out and "assumes that" in out


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("bandwidth: 10}", "bandwidth: 0}", "c.yaml:4: `bandwidth` must be a number from 1 to"),
        ("devices: 2", "device: 2", "c.yaml:3: unknown key 'device' in `node`"),
        ("network: {bandwidth: 10}", "", "needs the key 'network'"),
        ("bf16", "bf17", "c.yaml:2: unknown dtype 'bf17'"),
        ("{f32: 1000, bf16: 4000}", "{}", "c.yaml:2: `flops` lists no dtype"),
        ("1GiB", "plenty", "c.yaml:2: `memory` must be a size"),
        (ROUND, "[]", "a cluster must be a mapping"),
        (ROUND, "base: c.yaml", "c.yaml:1: a cluster cannot be its own base"),
        (ROUND, "base: h10", "c.yaml:1: 'h10' is neither a cluster nor a file"),
        ("bandwidth: 10}", "bandwidth: 10, efficiency: 2}", "c.yaml:4: `efficiency` must be a number from"),
    ],
)
def test_a_bad_cluster_file_gets_a_located_error(cli, model, old, new, words):
    Path("c.yaml").write_text(ROUND.replace(old, new))
    result = cli("report", model(1), "--cluster", "c.yaml")
    assert (result.code, result.out) == (2, "")
    assert words in result.err


def test_the_built_in_clusters(cli, model):
    assert [row["name"] for row in cli("list", "clusters", "--json").json] == ["a100", "b200", "h100", "h200", "mi300x"]
    a100, h100 = (ircli.report_cost(ircli.load(model(1)), cluster=name).estimate for name in ("a100", "h100"))
    assert a100.step_time > h100.step_time
    assert "did you mean 'h100'" in cli("report", "model.ir", "--cluster", "h10").err


@pytest.mark.parametrize(("cluster", "is_measured"), [("h100", True), ("h200", False), ("mi300x", False)])
def test_the_report_says_how_far_its_estimate_was_off(cli, model, cluster, is_measured):
    out = " ".join(cli("report", model(1), "--cluster", cluster).out.split())
    assert ("published runs" in out, "was measured, so" in out) == (is_measured, not is_measured)


def test_the_sample_sweep():
    script = Path(__file__).parents[2] / "samples" / "sweep.sh"
    rows = [line.split() for line in subprocess.check_output(["sh", script], text=True).splitlines()[1:]]
    assert [row[3] for row in rows] == ["33.3%", "11.1%", "33.3%", "11.1%", "14.3%", "4.0%"]
