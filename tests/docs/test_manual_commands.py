"""Runs the shell commands of the README and the manual, page by page, and compares the output that they show."""

import gzip
import os
import re
import shutil
import subprocess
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
NOT_RUN = r"\[OPTIONS\]|llama3_405b"  # a synopsis, and a model that is not in the repository
NEEDS = {
    "paddle": r"paddle_mean\.py",
    "torch": r"ircli capture|--backend torch|large",
    "transformers": r"llama\.py|large",
}


def commands(page):
    """Each with the output that the page shows for it, or None."""
    text = re.sub(r"\\\n *", "", page.read_text())
    for block in re.finditer(r"(?m)^```(\w*)\n((?s:.*?))^```|^    ((?:ircli|sh) .*)", text):
        if block[1] == "console":
            yield from re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", block[2])
        elif block[1] == "sh" or block[3]:
            yield from ((line, None) for line in re.findall(r"(?m)^(?:ircli|sh|python) \D.*", block[3] or block[2]))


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


FILES = {"inspect.md": with_a_torch_export, "pytorch.md": with_a_torch_export, "paddle.md": with_paddle_dumps}
FILES |= dict.fromkeys(["reports.md", "running.md", "verify.md"], with_the_sample)


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_commands(page, tmp_path, monkeypatch):
    if page.name == "hugging-face.md" and not os.environ.get("IRCLI_TEST_HUB"):
        pytest.skip("downloads models; set IRCLI_TEST_HUB=1")
    monkeypatch.chdir(tmp_path)
    os.symlink(SAMPLES, "samples")
    FILES.get(page.name, lambda: None)()
    lacking = [pattern for module, pattern in NEEDS.items() if not getattr(find_spec(module), "origin", None)]
    if page.name == "capture.md" and NEEDS["torch"] in lacking:
        pytest.skip("needs torch")
    for command, shown in commands(page):
        if re.search("|".join([NOT_RUN, *lacking]), command):
            continue
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command, shell=True, text=True, env=ENVIRONMENT, **streams)
        assert done.returncode in ((0, 1) if shown else (0,)), f"{command}\n{done.stdout}"
        if shown is not None:
            pattern = "(?s:.*)".join(map(re.escape, re.split(r"(?m)^ *\.\.\.\n|\.\.\.", shown)))
            assert re.fullmatch(pattern, done.stdout), f"{command}\n{done.stdout}"


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
