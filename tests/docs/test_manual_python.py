"""Runs the manual's Python, page by page. That is what keeps the names that it shows from changing."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES

import ircli

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FRAMEWORKS = ("jax", "paddle", "torch", "transformers")


def code(page, language):
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text()))


def pages_with(language):
    return [pytest.param(page, id=page.name) for page in PAGES if code(page, language)]


def python(*arguments):
    """In a process of its own, since a plug-in changes the registries."""
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def write_script(page):
    Path("page.py").write_text(code(page, "python"))
    return "page.py"


@pytest.fixture(autouse=True)
def in_a_folder_with_the_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.symlink(SAMPLES, "samples")


@pytest.mark.parametrize("page", pages_with("pycon"))
def test_sessions_print_what_they_show(page):
    Path("page.txt").write_text(code(page, "pycon"))
    examples = code(page, "pycon").count(">>> ")
    assert f"\n{examples} passed" in python("-m", "doctest", "-v", "page.txt")


@pytest.mark.parametrize("page", pages_with("python"))
def test_scripts_run_and_what_they_export_is_proved(page):
    for framework in FRAMEWORKS:
        is_imported = re.search(rf"(?m)^(import|from) {framework}\b", code(page, "python"))
        if is_imported and not getattr(find_spec(framework), "origin", None):
            pytest.skip(f"the Python of {page.name} needs {framework}")
    python(write_script(page))
    for export in [*Path().glob("*.pt2"), *Path().glob("*.mlir")]:
        assert ircli.verify_program(ircli.load(export)).checks["proof"] == "passed"


def run_with_the_manuals_plugins(program, **inputs):
    np.savez("in.npz", **inputs)
    plugin = write_script(ROOT / "docs/extending.md")
    python("-m", "ircli", "run", program, "--load", plugin, "--inputs", "in.npz", "-o", "out.npz")
    return np.load("out.npz")["out0"]


def test_the_stablehlo_lowering_computes_a_soft_cap():
    Path("cap.mlir").write_text("""
        func.func public @main(%arg0: tensor<3xf32>) -> tensor<3xf32> {
          %0 = stablehlo.custom_call @soft_cap(%arg0) {mhlo.backend_config = {cap = 2.0 : f32}}
              : (tensor<3xf32>) -> tensor<3xf32>
          return %0 : tensor<3xf32>
        }""")
    x = np.array([-9, 0.5, 3], "f4")
    np.testing.assert_allclose(run_with_the_manuals_plugins("cap.mlir", arg0=x), 2 * np.tanh(x / 2), rtol=1e-6)


def test_the_pytorch_lowering_computes_xlogy():
    export = ROOT / "tests/formats/pytorch/fixtures/plugged.pt2"  # xlogy(x, x + 1)
    x = np.arange(8, dtype="f4").reshape(4, 2)
    np.testing.assert_allclose(run_with_the_manuals_plugins(export, x=x), x * np.log(x + 1), rtol=1e-6)


@pytest.mark.parametrize(
    ("op", "expected", "received"), [("ring_shift", [2.25, 0.25, 1.25], 4), ("rounded_sum", [3, 3, 3], 2)]
)
def test_the_collectives_are_simulated_costed_and_matched(op, expected, received):
    Path("ranks").mkdir()
    for rank in range(3):
        body = f"input x : f32[1] piece[{rank}:{rank + 1} of 3]\ny = {op}(x, group=[0, 1, 2])\noutput y{rank} = y"
        Path(f"ranks/rank{rank}.ir").write_text(f"program p rank({rank}) world(3) {{\n{body}\n}}\n")
    np.savez("in.npz", x=np.array([0.25, 1.25, 2.25], "f4"))
    load = ("--load", write_script(ROOT / "docs/extending.md"))
    python("-m", "ircli", "run", "ranks", *load, "--inputs", "in.npz", "-o", "out.npz")
    assert [np.load("out.npz")[f"y{rank}"].item() for rank in range(3)] == expected
    report = json.loads(python("-m", "ircli", "report", "ranks", *load, "--json", "--max-recv", "4"))
    assert report["recv_bytes"] == received
    assert json.loads(python("-m", "ircli", "verify", "ranks", *load, "--json"))["checks"]["comm"] == "passed"
