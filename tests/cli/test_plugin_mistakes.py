"""A mistake in a user's op or pass is told at its own line, and never as a fault in ircli."""

import re
import subprocess
import sys

import numpy as np
import pytest
from helpers import SAMPLES

PLUGIN = (SAMPLES / "reducing_op.py").read_text() + (
    "\n\nimport ircli\n\n\nclass Mine(ircli.Pass):\n    name = 'mine'\n\n"
    "    def run(self, program):\n        return program\n"
)
FACTORS = 'Factors([labels], [labels[:axis] + labels[axis + 1 :]], reduction="sum")'


def cli(folder, *arguments, plugin=PLUGIN):
    (folder / "mine.py").write_text(plugin)
    shared = [SAMPLES / "reducing_op.ir", "--load", "mine.py", "--set", "train.loss=loss"]
    command = [sys.executable, "-m", "ircli", *arguments, *shared]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def verify(folder, old="", new=""):
    assert old in PLUGIN
    return cli(folder, "verify", "-p", "mine", "-p", "default", plugin=PLUGIN.replace(old, new))


def line_of(text):
    return PLUGIN[: PLUGIN.index(text)].count("\n") + 1


def test_the_sample_is_proved_after_a_pass_of_its_own(tmp_path):
    done = verify(tmp_path)
    assert done.returncode == 0 and "numeric    passed\nProved" in done.stderr


def test_the_sample_has_the_gradient_of_its_formula(tmp_path):
    x, w = np.arange(1.0, 33).reshape(4, 8), np.linspace(-1, 1, 8)
    np.savez(tmp_path / "in.npz", x=x, w=w)
    assert cli(tmp_path, "run", "--inputs", "in.npz", "-o", "out.npz").returncode == 0
    lengths = np.linalg.norm(x * w, axis=1, keepdims=True)
    with np.load(tmp_path / "out.npz") as got:
        np.testing.assert_allclose(got["loss"], lengths.mean(), rtol=1e-5)
        np.testing.assert_allclose(got["w.grad"], (x * x * w / lengths).mean(0), rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "at", "says"),
    [
        ("AXIS(-1)", "int", "AXIS(-1)", "the attribute 'axis' of sumsq is declared as <class 'int'>"),
        ("return TensorType(", "return (", "@sumsq.types", "the type rule of sumsq gave ((4,), 'f32')"),
        ("y: TensorType, ", "", "@sumsq.factors", "is called with (result, x, axis=), but takes (x, axis)"),
        (FACTORS, "'ik->i'", "@sumsq.factors", "the factor rule of sumsq gave 'ik->i'"),
        (FACTORS, "Factors('ik', 'i')", "@sumsq.factors", "one entry for each operand"),
        (FACTORS, "Factors(['ijk'], ['i'])", "@sumsq.factors", "'ijk' labels 3 dimensions of the shape [4, 8]"),
        (FACTORS, "Factors(['ik'], ['k'])", "@sumsq.factors", "factor 'k' has sizes 8 and 4"),
        ('"sum")', '"add")', "@sumsq.factors", "the reduction 'add' is none of sum"),
        ("every_dim(x", "each_dim(x", "every_dim(x", "the plug-in raised NameError"),
        ("return 2.0 * x", "return g  #", "@sumsq.gradient", "gave a f32[4] for an operand f32[4, 8]"),
        ("return 2.0 * x", "return x, x  #", "@sumsq.gradient", "a tensor or None for each"),
        ("2.0 * x", "np.exp(x)", "2.0 * x", "the plug-in raised TypeError"),
        ("np.ndarray, axis: int", "np.ndarray", "@kernel", "the kernel of sumsq is called with (x, axis=)"),
        ("x * x, axis", "x * x, 5", "x * x, axis", "the plug-in raised AxisError"),
        ("return program", "program", "def run", "the pass gave a NoneType (in pass mine)"),
        ("return program", "return program.copy", "return program", "the plug-in raised AttributeError"),
    ],
)
def test_a_mistake_is_told_at_its_line(tmp_path, old, new, at, says):
    done = verify(tmp_path, old, new)
    assert done.returncode == 2 and done.stderr.startswith(f"error: mine.py:{line_of(at)}: "), done.stderr
    assert says in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ("@sumsq.types\n", "", "sumsq has no type rule and no decomposition"),
        ("@sumsq.types\n", "sumsq.decomposition(lambda x, axis: None)\n", "the decomposition of sumsq gave a NoneType"),
        ("return program", "return program.replace(ops=program.ops[1:])", "pass mine broke the program"),
    ],
)
def test_what_is_left_out_is_named(tmp_path, old, new, says):
    done = verify(tmp_path, old, new)
    assert done.returncode == 2 and says in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [('"sum")', '"max")', "factor"), ("x * x, axis", "x * x, 0", "type"), ("2.0 * x", "3.0 * x", "gradient")],
)
def test_a_rule_that_is_untrue_fails_the_proof(tmp_path, old, new, rule):
    done = verify(tmp_path, old, new)
    assert done.returncode == 1 and f"[wrong-rule] the {rule} rule of sumsq" in done.stderr


def test_the_manuals_op_and_pass_work_as_printed(tmp_path):
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (SAMPLES.parent / "docs/extending.md").read_text())
    plugin = "\n".join(blocks[:2])
    done = cli(tmp_path, "verify", "-p", "use-square", "-p", "default", plugin=plugin)
    assert done.returncode == 0 and "numeric    passed\nProved" in done.stderr, done.stderr
    text = "program p {\ninput x : f32[2]\ny = multiply(x, x)\noutput y\n}"
    command = [sys.executable, "-m", "ircli", "opt", "-", "--load", "mine.py", "-p", "use-square"]
    assert "= square(x)" in subprocess.run(command, input=text, cwd=tmp_path, capture_output=True, text=True).stdout


def load(folder, source, *arguments):
    (folder / "mine.py").write_bytes(source)
    command = [sys.executable, "-m", "ircli", "opt", SAMPLES / "prog.yaml", "-o", "out.ir", "--load", "mine.py"]
    return subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "source",
    [
        "# coding: latin-1\nprint(ord('é'))\n".encode("latin-1"),
        "print(ord('é'))\r\n".encode("utf-8-sig"),
        b"size: int = 0\nprint(__annotations__)\n",
        b"from __future__ import annotations\nsize: int = 0\nprint(__annotations__)\n",
    ],
    ids=["declared encoding", "byte order mark", "annotations", "postponed annotations"],
)
def test_a_file_runs_as_python_would_import_it(tmp_path, source):
    done = load(tmp_path, source)
    imported = subprocess.run([sys.executable, "-B", "-c", "import mine"], cwd=tmp_path, capture_output=True, text=True)
    assert imported.stdout and (done.returncode, done.stdout) == (0, imported.stdout), done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.py", "out.ir"]


@pytest.mark.parametrize("source", [b"x = 1\ny = (\n", "x = 1\ny = 'é'\n".encode("latin-1"), b"x = 1\n1 / 0\n"])
def test_a_file_that_python_refuses_is_refused_at_its_line(tmp_path, source):
    done = load(tmp_path, source)
    assert done.returncode == 2 and done.stderr.startswith("error: mine.py:2: cannot load: "), done.stderr


OPTIONS = b"""
import ircli
class Mine(ircli.Pass):
    name = "mine"
    count: int | None = None
    loud: bool = False
    names: list[str] = []
    last: "OnlyForTypeCheckers" = None
    def run(self, program):
        print(repr(self.count), repr(self.loud))
        return program
"""


@pytest.mark.parametrize("first", [b"", b"from __future__ import annotations"])
def test_options_are_known_by_their_types(tmp_path, first):
    assert load(tmp_path, first + OPTIONS, "-p", "mine:count=3,loud=yes").stdout == "3 True\n"
    done = load(tmp_path, first + OPTIONS, "-p", "mine:names=a")
    assert done.returncode == 2 and "annotate it as str, int, float or bool" in done.stderr


def test_a_file_that_a_plug_in_left_open_is_written_out(tmp_path):
    done = cli(tmp_path, "verify", plugin=PLUGIN + "\nlog = open('log.txt', 'w')\nlog.write('kept')\n")
    assert (done.returncode, (tmp_path / "log.txt").read_text()) == (0, "kept")
