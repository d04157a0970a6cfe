"""Runs the shell commands of the README and the manual, page by page, and compares the output that they show."""

import gzip
import os
import re
import shutil
import subprocess
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import ENVIRONMENT, SAMPLES

import ircli
from ircli.cli import run_command

ROOT = SAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TORCH, PADDLE = ROOT / "tests/formats/pytorch/fixtures", ROOT / "tests/formats/paddle/fixtures"

# The commands that match a pattern run together, as a test of their own. The first match counts.
NEVER_RUN = {
    r"^\./dev ": "sets up a virtual environment, as CI does with it",
    r"^python benchmarks/|llama3_405b": "a benchmark: it takes minutes, and may need a peer or a large model",
    r"^python tests/": "a long campaign, of which tests/verify runs a short one",
    r"^torchrun ": "needs two machines",
}
HUB = r"gpt2|smol"
FRAMEWORKS = {
    HUB: "transformers",
    r"paddle_mean\.py": "paddle",
    r"llama\.py|report large|decode\.": "transformers",
    r"ircli (capture|check)|mended|kept|--backend torch": "torch",
}


def commands(page):
    """Each line of a shell block, with the output that the page shows for it, or None."""
    text = re.sub(r"\\\n *", "", page.read_text())
    for language, block in re.findall(r"(?ms)^```(sh|console)\n(.*?)^```", text):
        if language == "console":
            yield from re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block)
        else:
            yield from ((line, None) for line in block.splitlines())


def group_commands():
    for page in PAGES:
        groups = defaultdict(list)
        for command, shown in commands(page):
            pattern = next((each for each in (*NEVER_RUN, *FRAMEWORKS) if re.search(each, command)), None)
            groups[pattern].append((command, shown))
        for pattern, group in groups.items():
            yield pytest.param(page, pattern, group, id=f"{page.name}: {group[0][0][:50]}")


def skip_if_it_cannot_run(pattern, group):
    framework = FRAMEWORKS.get(pattern)
    if pattern in NEVER_RUN:
        reason = NEVER_RUN[pattern]
    elif pattern == HUB and not os.environ.get("IRCLI_TEST_HUB"):
        reason = "downloads models; set IRCLI_TEST_HUB=1"
    elif framework and not getattr(find_spec(framework), "origin", None):  # a mere folder of that name has no origin
        reason = f"needs {framework}"
    else:
        return
    pytest.skip(f"{reason}: {'; '.join(command for command, _ in group)}")


def partition(prog, folder, *options):
    assert run_command(["partition", str(prog), "--all-ranks", "-q", "-o", folder, *map(str, options)]) == 0


def with_the_sample():
    for name in ("prog.yaml", "model.yaml"):
        shutil.copy(SAMPLES / "prog.yaml", name)
    partition("prog.yaml", "ranks")
    for folder, mesh in (("dp2_tp2", "dp=2,tp=2"), ("tp3", "dp=1,tp=3")):
        partition("prog.yaml", folder, "--plan", SAMPLES / "train.yaml", "--mesh", mesh)
    tensors = {entry.name: np.ones(entry.value.shape, "f4") for entry in ircli.load("prog.yaml").inputs}
    for name in ("in", "first", "batch"):
        np.savez(name, **tensors)


def with_a_torch_export():
    shutil.copy(TORCH / "tied.pt2", "model.pt2")
    Path("plan.yaml").write_text(ircli.starter("plan", "model.pt2"))
    np.savez("x", ids=np.ones((2, 2), "i8"))
    partition("model.pt2", "ranks", "--plan", "plan.yaml")


def with_paddle_dumps():
    shutil.copytree(PADDLE / "export", ".", dirs_exist_ok=True)
    os.rename("inputs.npz", "batch.npz")
    Path("plan.yaml").write_text(ircli.starter("plan", "model.json"))
    shutil.copytree(PADDLE / "distributed/zero1_adamw_dp2", ".", dirs_exist_ok=True)
    Path("program.pir").write_bytes(gzip.decompress(Path("program.pir.gz").read_bytes()))


FILES = {"plans.md": with_a_torch_export, "pytorch.md": with_a_torch_export, "paddle.md": with_paddle_dumps}
FILES |= dict.fromkeys(["communication.md", "reports.md", "running.md", "verify.md"], with_the_sample)


@pytest.mark.parametrize(("page", "pattern", "group"), list(group_commands()))
def test_commands(page, pattern, group, tmp_path, monkeypatch):
    skip_if_it_cannot_run(pattern, group)
    monkeypatch.chdir(tmp_path)
    os.symlink(SAMPLES, "samples")
    if page.name in FILES:
        FILES[page.name]()
    for command, shown in group:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, shell=True, text=True, env=ENVIRONMENT, **streams)
        assert done.returncode in ((0, 1) if shown else (0,)), f"{command}\n{done.stdout}"
        if shown is not None:
            expected = "(?s:.*)".join(map(re.escape, re.split(r"(?m)^ *\.\.\.\n|\.\.\.", shown)))
            assert re.fullmatch(expected, done.stdout), f"{command}\n{done.stdout}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_command_stands_outside_a_shell_block(page):
    text = re.sub(r"(?ms)^```(sh|console)\n.*?^```", "", page.read_text())
    indented = re.findall(r"(?m)^    .*", text)
    fenced = "".join(re.findall(r"(?ms)^```\w*\n(.*?)^```", text)).splitlines()
    assert [line for line in indented + fenced if re.match(r" *(\$|ircli|sh|python|torchrun|\./dev) \D", line)] == []
