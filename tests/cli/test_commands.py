"""The commands, as a user's scripts call them."""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import ENVIRONMENT, SAMPLES

from ircli.pipeline import RankPass, find_pass, pipeline_files

PROG = str(SAMPLES / "prog.yaml")
ROOT = SAMPLES.parent


def shell(*command):
    done = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_sample_computes_its_formula_on_one_device_and_on_its_ranks(cli):
    from math import erf

    rng = np.random.default_rng(0)
    shapes = {"x": (8, 16), "target": (8, 4), "up0": (16, 32), "down0": (32, 16), "up1": (16, 32), "down1": (32, 4)}
    t = {name: rng.normal(size=shape).astype("f4") / 3 for name, shape in shapes.items()}
    np.savez("in.npz", **t)
    gelu = np.vectorize(lambda v: v * (1 + erf(v / 2**0.5)) / 2)
    y = gelu((t["x"] + gelu(t["x"] @ t["up0"]) @ t["down0"]) @ t["up1"]) @ t["down1"]
    cli("partition", PROG, "--all-ranks", "-o", "ranks", "--mesh", "tp=3")
    for target in (PROG, "ranks"):
        cli("run", target, "--inputs", "in.npz", "-o", "out.npz")
        assert np.load("out.npz")["loss"] == pytest.approx(((y - t["target"]) ** 2).mean(), rel=1e-5)


@pytest.mark.parametrize("form", ["text", "yaml"])
def test_all_ranks_pipe_into_verify(cli, form):
    stream = cli("partition", PROG, "--all-ranks", "--format", form).out
    checks = json.loads(cli("verify", "--json", stdin=stream).out)["checks"]
    assert checks == {"structure": "passed", "comm": "passed", "proof": "skipped", "numeric": "skipped"}


@pytest.mark.parametrize("sample", ["prog.yaml", "transformer.ir", "paddle_mlp.pir"])
def test_samples_verify(cli, sample):
    assert json.loads(cli("verify", SAMPLES / sample, "--json").out)["checks"]["numeric"] == "passed"


def test_a_pipeline_by_name_by_file_and_pass_by_pass_give_the_same_bytes(cli):
    shutil.copy(pipeline_files()["default"], "mine.yaml")
    listed = [word for name in yaml.safe_load(Path("mine.yaml").read_text())["passes"] for word in ("-p", name)]
    choices = ([], ["--pipeline", "default"], ["--pipeline", "mine.yaml"], listed)
    assert len({cli("partition", PROG, "--all-ranks", *choice).out for choice in choices}) == 1


def test_bytes_do_not_depend_on_the_process():
    command = ("ircli", "partition", PROG, "--plan", SAMPLES / "train.yaml", "--all-ranks", "-q")
    assert shell(*command) == shell(*command)


def test_passes_chain_through_pipes(cli):
    text = cli("opt", PROG, "--plan", SAMPLES / "train.yaml").out
    for name in yaml.safe_load(pipeline_files()["default"].read_text())["passes"]:
        rank = ("--rank", 5) * issubclass(find_pass(name), RankPass)
        text = cli("opt", "-", "-p", name, *rank, stdin=text).out
    Path("chained.ir").write_text(text)
    cli("partition", PROG, "--plan", SAMPLES / "train.yaml", "--rank", 5, "-o", "direct.ir")
    cli("diff", "chained.ir", "direct.ir")


def test_print_after_goes_to_standard_error(cli):
    captured = cli("partition", PROG, "--rank", 1, "--print-after", "partition", "-q")
    assert "# after partition" in captured.err and "reshard(" in captured.err
    assert "reshard(" not in captured.out


def test_a_size_cannot_be_changed_once_passes_have_used_it(cli):
    text = cli("opt", PROG, "-p", "propagate").out
    assert "batch" in cli("opt", "-", "--dim", "batch=4", stdin=text, exits=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rank", 8], "rank 8 is outside the mesh\n  hint: ranks run from 0 to 7"),
        ([], "one of --rank R, --all-ranks and --distinct"),
        (["--rank", 0, "-p", "propogate"], "did you mean 'propagate'"),
        (["--rank", 0, "-p", "backward:los=y"], "did you mean 'loss'"),
        (["--rank", 0, "-p", "bucket-collectives:max_bytes=many"], "takes int, not 'many'"),
        (["--rank", 0, "--pipeline", "defualt"], "did you mean 'default'"),
        (["--rank", 0, "--pipeline", "bad.yaml"], "bad.yaml:3: unknown pass 'dec'"),
        (["--rank", 0, "--print-after", "unroll-manual"], "no such pass is run"),
        (["--rank", 0, "--mesh", "tp=two"], "'two' is not an integer"),
        (["--rank", 0, "--dim", "bach=2"], "did you mean 'batch'"),
        (["--rank", 0, "--report", "r.txt"], ".md, .json, .diff"),
        (["--rank", 0, "--load", "bad.py"], "bad.py:2: cannot load: NameError"),
    ],
)
def test_bad_usage_exits_2_and_leaves_the_output(cli, arguments, message):
    Path("bad.yaml").write_text("passes:\n  - dce\n  - dec\n")
    Path("bad.py").write_text("import ircli\nnothing\n")
    Path("out.ir").write_text("earlier")
    assert message in cli("partition", PROG, "-o", "out.ir", *arguments, exits=2).err
    assert Path("out.ir").read_text() == "earlier"


def test_ill_typed_rank_programs_fail_structure_but_an_ill_typed_whole_is_bad_input(cli):
    stream = cli("partition", PROG, "--all-ranks").out.replace("gelu(h0)", "gelu(h0, h0)")
    assert json.loads(cli("verify", "--json", stdin=stream, exits=1).out)["checks"]["structure"] == "failed"
    cli("verify", stdin=Path(PROG).read_text().replace("in: [h0]", "in: [h0, h0]"), exits=2)


@pytest.mark.parametrize(
    ("topic", "key", "entry"),
    [("ops", "name", "matmul"), ("passes", "name", "dce"), ("pipelines", "name", "meaning"), ("kernels", "op", "add")],
)
def test_list(cli, topic, key, entry):
    assert entry in [row[key] for row in json.loads(cli("list", topic, "--json").out)]
    assert any(line.startswith(entry) for line in cli("list", topic).out.splitlines())


def test_partition_imports_no_numpy(tmp_path):
    call = f"run_command(['partition', {PROG!r}, '--all-ranks', '-o', {str(tmp_path)!r}])"
    code = f"import sys; from ircli.cli import run_command; print({call}, 'numpy' in sys.modules)"
    assert shell(sys.executable, "-P", "-c", code) == "0 False\n"


def test_the_list_of_commands_imports_no_numpy():
    code = "import sys; from ircli.cli import run_command; print(run_command(['--help']), 'numpy' in sys.modules)"
    assert shell(sys.executable, "-P", "-c", code).endswith("\n0 False\n")


def test_the_ci_sample_passes(tmp_path):
    assert "all_reduce" in shell("sh", SAMPLES / "ci.sh", tmp_path)


def test_the_training_sample_learns_and_follows_one_device(tmp_path):
    _, ranks, one_device = np.loadtxt(shell("sh", SAMPLES / "train.sh", tmp_path).splitlines()[1:]).T
    assert len(ranks) == 20 and ranks[-1] < ranks[0] / 10
    np.testing.assert_allclose(ranks, one_device, rtol=1e-3)


def test_every_package_is_in_the_wheel():
    folders = [
        path.parent.relative_to(ROOT)
        for top in ("ircli", "passes", "specs")
        for path in (ROOT / top).rglob("__init__.py")
    ]
    names = {".".join(("ircli", *folder.parts)).replace("ircli.ircli", "ircli") for folder in folders}
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]) == names


def test_timings_name_the_phases_and_add_up(cli):
    rows = [line.rsplit(None, 2) for line in cli("verify", PROG, "--timings", "-q").err.splitlines()]
    seconds = {name: float(figure) for name, figure, _ in rows}
    assert {"read", "propagate", "to-local", "comm", "proof", "numeric"} < seconds.keys()
    assert seconds.pop("total, after start-up") == pytest.approx(sum(seconds.values()), abs=0.02)


@pytest.mark.parametrize("terminal", [True, False])
def test_a_progress_bar_shows_on_a_terminal_only(terminal):
    code = "import ircli.cli, ircli.cli.progress as p; p.PATIENCE = 0; ircli.cli.main()"
    ours, theirs = os.openpty() if terminal else os.pipe()
    command = [sys.executable, "-P", "-c", code, "opt", PROG, "-p", "dce"]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=theirs, env=os.environ | {"TERM": "xterm"}, check=True)
    os.write(theirs, b"end")
    shown = os.read(ours, 1 << 16)
    for descriptor in (ours, theirs):
        os.close(descriptor)
    assert b"dce" in shown if terminal else shown == b"end"


@pytest.mark.parametrize("reader", ["pytorch", "stablehlo"])
def test_a_lowering_without_a_name_is_refused_at_its_line(cli, reader):
    Path("mine.py").write_text(f"from ircli.formats.{reader} import lowering\n@lowering\ndef f(x): ...\n")
    assert "mine.py:2:" in cli("list", "ops", "--load", "mine.py", exits=2).err


def test_the_package_works_from_a_checkout_that_is_not_installed():
    libraries = os.pathsep.join([str(ROOT), *(path for path in sys.path if path.endswith("-packages"))])
    command = [sys.executable, "-S", "-m", "ircli", "partition", PROG, "--rank", "1"]
    assert b"matmul(" in subprocess.check_output(command, env=os.environ | {"PYTHONPATH": libraries})
