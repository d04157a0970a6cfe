"""`report --baseline`: what it shows, and when it fails."""

import gzip
import io
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import SAMPLES

import ircli

FIGURES = ("recv_bytes", "matmul_flops", "peak_memory_bytes", "step_time_s")
PIPELINE = ("--mesh", "pp=2,dp=2,tp=2", "--set", "train.micro_batches=8")
OUTPUTS = ("--markdown", "c.md", "--junit", "j.xml", "--html", "p.html")


@pytest.fixture
def save(cli):
    """Writes main.json, with some keys replaced, and returns the report as it was."""

    def save(*arguments, **changes):
        report = cli("report", *arguments, "--json").json
        Path("main.json").write_text(json.dumps(report | changes))
        return report

    return save


@pytest.fixture
def compare(cli):
    """The result, and the comment."""

    def compare(*arguments):
        result = cli("report", *arguments, "--baseline", "main.json", "--markdown", "c.md", "--json")
        return result, Path("c.md").read_text()

    return compare


def causes(result):
    return [tuple(cause.values()) for cause in result.json["comparison"]["causes"]]


def test_no_change_passes_and_its_json_is_a_baseline_again(cli, model, save, compare):
    report = save(model(4), *PIPELINE)
    result, comment = compare("model.ir", *PIPELINE, "--max-increase", 0)
    assert result.code == 0 and result.json["ok"] and report.items() <= result.json.items()
    assert all(result.json["comparison"][key] == [] for key in ("causes", "stages", "collectives", "notes"))
    assert "passed" in comment and "Cut as before, at `layers.2`" in comment
    Path("main.json").write_text(result.out)
    assert compare("model.ir", *PIPELINE)[0].out == result.out


def test_a_change_of_sharding_is_named_once_for_all_layers(cli, layers, save, compare):
    old = save(layers("p.ir", 12))
    result, comment = compare("p.ir", "--set", "shard.down*=[null, tp]")
    assert result.code == 1 and causes(result) == [("down*", "[tp, -]", "[-, tp]")]
    assert "`down*`: `[tp, -]` -> `[-, tp]`" in comment and "changed: down*: [tp, -] -> [-, tp]" in result.err
    rows = result.json["comparison"]["collectives"]
    growths = [row["bytes"] - row["old_bytes"] for row in rows]
    assert sum(growths) == result.json["recv_bytes"] - old["recv_bytes"]
    assert list(map(abs, growths)) == sorted(map(abs, growths), reverse=True)
    assert {(row["change"], row["kind"]) for row in rows} >= {("went", "all_reduce"), ("came", "all_gather")}
    assert all(row["reason"] and f"`{row['location']}`" in comment for row in rows)
    text = cli("report", "p.ir", "--set", "shard.down*=[null, tp]", "--baseline", "main.json").out
    assert "down*: [tp, -] -> [-, tp]" in text and len(text.splitlines()) < 40


def test_a_change_of_one_layer_names_that_layer(model, save, compare):
    save(model(4), *PIPELINE)
    result, _ = compare("model.ir", *PIPELINE, "--set", "shard.layers.2.down=[null, tp]")
    assert causes(result) == [("layers.2.down", "[tp, -]", "[-, tp]")]


def test_a_change_of_schedule_fails_on_memory(model, save, compare):
    save(model(4, batch=256), *PIPELINE, "--set", "train.schedule=1f1b")
    result, comment = compare("model.ir", *PIPELINE, "--set", "train.schedule=gpipe")
    assert result.code == 1 and "`train.schedule`: `1f1b` -> `gpipe`" in comment
    largest = [(each["figure"], each["part"]) for each in result.json["comparison"]["figures"][:2]]
    assert largest == [("peak_memory_bytes", None), ("peak_memory_bytes", "activations")]


def test_moved_cuts_are_shown(model, save, compare):
    save(model(6), *PIPELINE)
    _, comment = compare("model.ir", *PIPELINE, "--set", "stages.starts=[layers.5]")
    assert "| 4-7 -> 0-3 |" in next(line for line in comment.splitlines() if line.startswith("| **matmul work**"))
    assert "| `pp=0` | `layers.{0-2}` | `layers.{0-4}` | 3.0 KiB -> 5.0 KiB |" in comment


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--mesh tp=4", ("mesh", "pp=2, dp=2, tp=2", "pp=2, dp=2, tp=4")),
        ("--dim batch=16", ("dims.batch", "8", "16")),
        ("--set train.loss=loss", ("train.loss", None, "loss")),
        ("-p dce -p default", ("passes", "[...]", "[dce, ...]")),
    ],
)
def test_what_was_set_comes_first(save, compare, flags, cause):
    save(SAMPLES / "prog.yaml")
    assert causes(compare(SAMPLES / "prog.yaml", *flags.split())[0])[0] == cause


def test_an_edit_of_the_program_is_named(layers, save, compare):
    save(layers("p.ir", 2))
    text = Path("p.ir").read_text()
    Path("p.ir").write_text(text.replace("down0) : f32[8@dp, 16]", "down0) : f32[8, 16] whole"))
    assert causes(compare("p.ir")[0]) == [
        ("ops", "2 x matmul as [dp, -]", "1 x matmul as [dp, -], 1 x matmul as [-, -]")
    ]
    assert causes(compare(layers("p.ir", 3))[0])[-1] == ("inputs and parameters", None, "up2, down2")


def test_moved_lines_and_new_names_are_no_change(write, save, compare):
    body = (
        "input x : f32[8@tp, 4]\n{0} = exp(x)\n{0}2 = cumsum({0}, axis=0)\ns = sum(x)\ny = {1}(s)\noutput y, z = {0}2"
    )
    assert len(save(write("p.ir", body.format("a", "exp"), "mesh(tp=2)"))["collectives"]) > 1
    result, _ = compare(write("q.ir", "# moved\n\n" + body.format("b", "tanh"), "mesh(tp=2)"))
    assert result.code == 0 and result.json["comparison"]["collectives"] == []


@pytest.mark.parametrize("figure", FIGURES)
def test_each_figure_is_held_to_the_limit(layers, save, compare, figure):
    present = save(layers("p.ir", 2))[figure]
    for old, flags, code in [
        (present / 1.049, "", 0),
        (present / 1.051, "", 1),
        (present / 1.051, "--max-increase 5.2%", 0),
        (present / 1.0001, "--max-increase 0%", 1),
        (present * 2, "--max-increase 0", 0),
        (0, "--max-increase 1000%", 1),
    ]:
        save("p.ir", **{figure: old})
        result, comment = compare("p.ir", *flags.split())
        failed = [name for name, status in result.json["checks"].items() if status != "passed"]
        assert (result.code, failed) == (code, [f"{figure} against the baseline"] * code), (old, flags)
        assert ("**Failed:**" in comment) == bool(code)


def test_growth_by_just_the_limit_passes(write, save, compare):
    def gathering(rows):
        return write("p.ir", f"input x : i8[{2 * rows}@tp]\noutput y = x : i8[{2 * rows}] whole", "mesh(tp=2)")

    assert save(gathering(100))["recv_bytes"] == 100
    for rows, status in ((129, "passed"), (130, "failed")):  # 100 * 0.29 is below 29 in floats
        result, _ = compare(gathering(rows), "--max-increase", "29%")
        assert result.json["checks"]["recv_bytes against the baseline"] == status


def test_a_baseline_with_only_the_fixed_keys(layers, save, compare):
    report = save(layers("p.ir", 2))
    fixed = {key: report[key] for key in (*FIGURES, "world", "bubble", "mfu", "memory")}
    row_keys = ("kind", "axes", "module", "phase", "count", "bytes")
    fixed["collectives"] = [{key: row[key] for key in row_keys} for row in report["collectives"]]
    Path("main.json").write_text(json.dumps(fixed))
    result, comment = compare("p.ir")
    assert result.code == 0 and "None came, went or changed" in comment and "tells no mesh" in comment
    result, comment = compare(layers("p.ir", 3))
    assert result.code == 1 and "| changed | `all_reduce over tp` | 2 -> 3 | +256 B |" in comment


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_baseline_as_people_save_it(cli, layers, monkeypatch, encode):
    data = encode(cli("report", layers("p.ir", 1), "--json").out)
    Path("main.json").write_bytes(data)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert cli("report", "p.ir", "--baseline", "main.json").code == 0
    assert cli("report", layers("p.ir", 2), "--baseline", "-").code == 1


def assert_refused(cli, words):
    result = cli("report", "p.ir", "--baseline", "main.json", "--json", "--print-after", "all", *OUTPUTS)
    assert result.code == 2 and result.err.startswith("error: main.json") and words in result.err
    assert len(result.err.splitlines()) == 2 and not result.out
    assert not any(Path(name).exists() for name in OUTPUTS[1::2])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("{}", "no cost report"),
        ("[1]", "no cost report"),
        ("null", "no cost report"),
        ("{\n x", ":2: "),
    ],
)
def test_a_file_that_is_no_report(cli, layers, text, words):
    layers("p.ir", 1)
    Path("main.json").write_text(text)
    assert_refused(cli, words)


def test_the_json_of_another_command(cli, layers):
    Path("main.json").write_text(cli("verify", layers("p.ir", 1), "--checks", "structure", "--json").out)
    assert_refused(cli, "no cost report")
    cli("partition", "p.ir", "--rank", 0, "--report", "main.json")
    assert_refused(cli, "no cost report")


@pytest.mark.parametrize(
    ("key", "value", "path"),
    [
        *(("recv_bytes", value, "recv_bytes") for value in ("12", None, True, -1, float("nan"), 10**400, [1])),
        ("step_time_s", float("inf"), "step_time_s"),
        ("memory", {"params": -1}, "memory.params"),
        ("collectives", {}, "collectives"),
        ("collectives", [{"kind": "send", "count": 1}], "collectives[0].bytes"),
        ("estimate", "h100", "estimate"),
        ("configuration", {"inputs": [{"names": [3]}]}, "configuration.inputs[0].names[0]"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_report_with_a_wrong_value(cli, layers, save, key, value, path):
    save(layers("p.ir", 1), **{key: value})
    assert_refused(cli, f"the baseline's `{path}` must be")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *((f"--baseline main.json --max-increase {limit}", "no percentage") for limit in ("5", "0.05", "-5%", "nan%")),
        ("--max-increase 5%", "without --baseline"),
        *((f"--baseline main.json {flag} ./main.json", "would be overwritten") for flag in OUTPUTS[::2]),
        ("--json --markdown -", "cannot share standard output"),
        ("--junit /dev/stdout --html -", "cannot share standard output"),
        ("--baseline - --plan -", "cannot share standard input"),
    ],
)
def test_bad_usage(cli, layers, save, flags, words):
    report = save(layers("p.ir", 1))
    result = cli("report", "p.ir", *flags.split())
    assert result.code == 2 and words in result.err and json.loads(Path("main.json").read_text()) == report


def test_lower_bounds_do_not_pass(cli, layers, save, compare):
    cli("partition", layers("p.ir", 2), "--all-ranks", "-o", "ranks")
    save("ranks")
    assert compare("ranks")[0].code == 0
    result, comment = compare("ranks/rank0.ir")
    assert result.code == 3 and set(result.json["checks"].values()) == {"undecided"}
    assert "**Undecided:**" in comment and "without ranks 1-3" in result.err
    save("ranks/rank0.ir", recv_bytes=1)
    result, comment = compare("ranks")
    assert result.code == 1 and "The baseline has only lower bounds" in comment


def test_a_step_time_that_either_side_lacks_does_not_pass(write, save, compare):
    def ranks(waits):
        Path("ranks").mkdir(exist_ok=True)
        for rank in (0, 1):
            body = f"input x : f32[4]\ny = recv(peer={1 - rank}) : f32[4]\nsend(y, peer={1 - rank})\noutput y"
            if not rank and not waits:
                body = "input x : f32[4]\nsend(x, peer=1)\ny = recv(peer=1) : f32[4]\noutput y"
            write(f"ranks/rank{rank}.ir", body, f"rank({rank}) world(2)")
        return "ranks"

    for before, words in ((False, "the ranks wait for each other"), (True, "the baseline has no step time")):
        save(ranks(before))
        result, _ = compare(ranks(not before))
        assert result.code == 3 and words in result.err


def test_another_cluster_does_not_pass(layers, save, compare):
    save(layers("p.ir", 1), "--cluster", "a100")
    result, _ = compare("p.ir")
    assert result.code == 3 and causes(result) == [("cluster", "a100", "h100")] and "another cluster" in result.err
    text = (SAMPLES.parent / "specs/clusters/a100.yaml").read_text()
    Path("renamed.yaml").write_text(text)
    assert compare("p.ir", "--cluster", "renamed.yaml")[0].code == 0
    Path("a100.yaml").write_text(text.replace("devices: 8", "devices: 16"))
    result, _ = compare("p.ir", "--cluster", "a100.yaml")
    assert result.code == 3 and causes(result) == [("cluster.devices_per_node", "8", "16")]
    save("p.ir", estimate={"cluster": "a100"})
    assert compare("p.ir")[0].code == 3


@pytest.mark.parametrize("letter", ["n", "`", "|", "語"])
def test_the_comment_is_short_whatever_changes(write, save, compare, letter):
    def program(layout):
        lines = []
        for index in range(120):
            name = json.dumps(f"{chr(97 + index % 26)}{letter * 500}{chr(97 + index // 26)}", ensure_ascii=False)
            lines += [f"input {name} : f32[{2 * index + 2}{layout}]"]
            lines += [f"y{index} = cumsum({name}, axis=0) | from {name}:1 in {name}", f"output y{index}"]
        return write("p.ir", "\n".join(lines), "mesh(tp=2)")

    save(program(""))
    result, comment = compare(program("@tp"), "--fatal", "all")
    assert result.code == 1 and len(comment.encode()) < 8000
    shown = comment.count("| came |")
    assert shown and f"and {len(result.json['comparison']['collectives']) - shown} more" in comment
    assert f"and {120 - shown} more" in comment.partition("#### At most")[0]


def test_a_comment_needs_no_baseline(cli, model):
    comment = cli("report", model(4), *PIPELINE, "--max-memory", "1GiB", "--markdown", "-").out
    assert comment.startswith("### Cost of `p`: passed") and "within the budget of 1.0 GiB" in comment
    assert "| `pp=1` | `layers.{2-3}` | 2.0 KiB |" in comment and "`all_reduce over tp`" in comment


def test_junit_and_annotations(cli, layers, save, monkeypatch):
    save(layers("p.ir", 1), "--cluster", "a100", matmul_flops=10**9, peak_memory_bytes=10**9, step_time_s=1)
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    command = ("report", layers("p.ir", 2), "--baseline", "main.json", "--max-recv", "dp=0", "--junit", "j.xml")
    result = cli(*command, "-q")
    cases = {case.get("name"): case[0].tag for case in ElementTree.parse("j.xml").iter("testcase")}
    assert result.code == 1 and cases == {
        "recv_bytes along dp within budget": "system-out",
        "recv_bytes against the baseline": "failure",
        "matmul_flops against the baseline": "system-out",
        "peak_memory_bytes against the baseline": "system-out",
        "step_time_s against the baseline": "error",
        "warnings": "skipped",
    }
    assert result.err.count("::error file=p.ir") == 2
    assert "line=9,title=ircli report%3A recv_bytes against the baseline::traffic grew by 100%25" in result.err
    assert "::error" not in cli(*command, "--no-github").err


def test_in_python(cli, layers, save, compare):
    old = save(layers("p.ir", 1))
    report = ircli.report_cost(ircli.load(layers("p.ir", 2)))
    result, comment = compare("p.ir")
    verdict = report.judge("main.json")
    assert (verdict.exit_code, verdict.to_json(), verdict.to_markdown()) == (1, result.json, comment)
    assert not report.judge(old).ok and report.judge(old, max_increase=1.01).ok
    for baseline, limit in ((None, 0.1), ({}, None), (old, float("nan")), (old, "5%")):
        with pytest.raises(ircli.InputError):
            report.judge(baseline, max_increase=limit)


def test_a_golden_copy_shows_no_change_for_the_names_that_it_lacks(cli, model, save, compare):
    save(model(4), *PIPELINE)
    assert cli("partition", "model.ir", *PIPELINE, "--distinct", "--no-origins", "-o", "golden").code == 0
    result, comment = compare("golden", "--max-increase", 0)
    assert result.code == 0 and not result.json["comparison"]["collectives"]
    assert "along" not in comment and "None came" not in comment and "only the total traffic" in comment
