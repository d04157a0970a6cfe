"""The sample plug-ins, as a user installs and loads them, and the fallbacks of a device."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import SAMPLES
from spelling import alike

import ircli
from ircli.runtime import random_inputs

PROG = SAMPLES / "prog.yaml"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The device installed without an index, and beside it the entry points of an op and of a broken module."""
    root = tmp_path_factory.mktemp("plugins")
    source = shutil.copytree(SAMPLES / "tile_device", root / "source")
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", root / "site", source], check=True, capture_output=True)
    shutil.copy(SAMPLES / "custom_op.py", root / "site")
    (metadata := root / "site" / "others-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: others\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ircli.plugins]\nbroken = no_such_module\nsoftsign = custom_op\n")
    return root / "site"


def cli(folder, *arguments, site=None, exits=0):
    environment = os.environ | ({"PYTHONPATH": str(site)} if site else {})
    command = [sys.executable, "-m", "ircli", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == exits, done.stderr
    return done


def write_ranks(folder, programs):
    for program in programs:
        (folder / f"rank{program.rank}.ir").write_text(ircli.write(program, "text"))


def test_the_device_runs_a_training_step_and_says_where_numpy_stands_in(site, tmp_path):
    whole = ircli.load(PROG, plan=SAMPLES / "train.yaml")
    np.savez(tmp_path / "in.npz", **(inputs := random_inputs(whole)))
    write_ranks(tmp_path, ircli.partition(whole))
    run = ["run", ".", "--backend", "tile", "--inputs", "in.npz", "-o", "out.npz"]
    refusal = cli(tmp_path, *run, "--no-fallback", site=site, exits=2).stderr
    assert "erf on f32, first at" in refusal and not (tmp_path / "out.npz").exists()
    (notice,) = [line for line in cli(tmp_path, *run, site=site).stderr.splitlines() if "numpy stands in" in line]
    assert "erf on f32" in notice and not any(name in notice for name in ("gelu", "matmul", "all_reduce"))
    with np.load(tmp_path / "out.npz") as got:
        for name, x in ircli.run(whole, inputs).items():
            np.testing.assert_allclose(got[name], x, rtol=1e-4, atol=1e-5, err_msg=name)


def test_the_device_has_its_own_barrier_and_all_reduce(site, tmp_path):
    body = """input x{0} : f32[]; input n : i32[]; count = barrier(n, group=[2, 0, 1]); barrier(group=[0, 1, 2])
    s = all_reduce(x{0}, group=[0, 1, 2]); output s; output count"""
    write_ranks(tmp_path, alike(3, body.format))
    np.savez(tmp_path / "in.npz", x0=1.0, x1=1e8, x2=-1e8, n=5)
    cli(tmp_path, "run", ".", "--backend", "tile", "--no-fallback", "--inputs", "in.npz", "-o", "out.npz", site=site)
    with np.load(tmp_path / "out.npz") as got:
        assert (got["s"], got["count"]) == (1, 15)  # numpy, adding from the left, would lose the 1


def test_listings_show_what_is_installed(site, tmp_path):
    listed = cli(tmp_path, "list", "kernels", "--json", site=site)
    assert {"op": "barrier", "backend": "tile", "layout": "dense", "dtypes": ["i32"]} in json.loads(listed.stdout)
    assert "cannot load the plug-in broken" in listed.stderr


def test_entry_points_are_left_alone_while_every_name_is_known(site, tmp_path):
    assert "plug-in" not in cli(tmp_path, "run", PROG, "--seed", 0, site=site).stderr


def test_an_unknown_backend(tmp_path):
    assert "did you mean 'torch'" in cli(tmp_path, "run", PROG, "--backend", "torhc", exits=2).stderr


@pytest.mark.parametrize("installed", [False, True])
def test_the_custom_op_is_introduced_trained_and_verified(site, tmp_path, installed):
    options, where = ([], site) if installed else (["--load", SAMPLES / "custom_op.py"], None)
    cli(tmp_path, "opt", PROG, "-p", "use-softsign", "-o", "p.ir", *options, site=where)
    assert (tmp_path / "p.ir").read_text().count("softsign(") == 2
    verdict = cli(tmp_path, "verify", "p.ir", "--plan", SAMPLES / "train.yaml", "--json", *options, site=where)
    assert json.loads(verdict.stdout)["checks"]["numeric"] == "passed"


def test_the_custom_op_computes_its_formula_and_its_gradient(tmp_path):
    (tmp_path / "p.ir").write_text("program p {\nparam x : f64[3]\ny = softsign(x)\nloss = sum(y)\noutput y\n}")
    np.savez(tmp_path / "in.npz", x=[-3.0, 0, 1])
    load = ["--load", SAMPLES / "custom_op.py"]
    cli(tmp_path, "opt", "p.ir", "-p", "backward:loss=loss", "-o", "q.ir", *load)
    cli(tmp_path, "run", "q.ir", "--inputs", "in.npz", "-o", "out.npz", *load)
    with np.load(tmp_path / "out.npz") as got:
        assert (got["y"].tolist(), got["x.grad"].tolist()) == ([-0.75, 0, 0.5], [1 / 16, 1, 1 / 4])
