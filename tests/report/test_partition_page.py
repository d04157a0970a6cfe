"""What a reviewer reads of a partition: its order, its figures, its passes and its size."""

import json
import re
from pathlib import Path

import pytest

from ircli.report.markdown import prose

SCHEDULED = ("--set", "train.micro_batches=4", "--set", "train.zero={stage: 1, axis: dp}")


def page_of(cli, *arguments, suffix=".md"):
    assert cli("partition", *arguments, "-q", "--report", f"page{suffix}").code == 0
    text = Path(f"page{suffix}").read_text()
    return json.loads(text) if suffix == ".json" else text


def section(page, title):
    return page.partition(f"## {title}\n")[2].partition("\n## ")[0]


def test_the_order_and_the_stages(cli, model):
    arguments = (model(12), "--mesh", "pp=2,dp=2,tp=2", "--set", "stages.starts=[layers.4]", "--all-ranks")
    page = page_of(cli, *arguments)
    titles = ["Stages", "Communication", "Memory", "Time", "Ops kept and pruned", "Shapes", "Passes"]
    assert re.findall(r"(?m)^## (.*)", page) == titles
    assert "| `pp=0` | 0-3 | `layers.{0-3}` | 4.0 KiB |\n| `pp=1` | 4-7 | `layers.{4-11}` | 8.0 KiB |" in page
    # Each of 8 layers sums two gradients of 8 x 8 floats over two ranks.
    assert (
        section(page, "Communication")
        .split("| line |")[1]
        .splitlines()[2]
        .startswith("| `all_reduce` | `dp` | 16 | 4.0 KiB | `layers.*` | backward | einsum contracts")
    )
    assert "| param | `layers.*.up` | `f32[8, 16]` | `f32[8, 8]` |" in page
    summary = cli("partition", *arguments).err
    headings = ["Stages", "Communication, at most per rank", "Memory and time", "Per rank", "Passes"]
    assert re.findall(r"(?m)^\w.*", summary)[1:] == headings and len(summary.splitlines()) <= 40


def test_more_layers_make_no_longer_page(cli, model):
    few, many = (page_of(cli, model(count), "--mesh", "pp=2,dp=2,tp=2", "--distinct") for count in (6, 24))
    assert len(few.splitlines()) == len(many.splitlines()) and len(many) < 10_000


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        ("--all-ranks", ("--mesh", "pp=2,dp=2,tp=2", *SCHEDULED)),
        ("--distinct", ("--mesh", "pp=2,dp=2,tp=3", *SCHEDULED)),  # uneven, and some groups span two nodes
        ("--distinct", ("--mesh", "pp=3,dp=4,tp=4", *SCHEDULED)),  # timed by one rank per stage
        ("--distinct", ("--mesh", "pp=2,dp=8,tp=3", "--no-origins")),
        ("--rank=0", ()),
    ],
)
def test_the_figures_are_those_of_report(cli, model, ranks, options):
    ours = page_of(cli, model(3), ranks, *options, suffix=".json")
    theirs = cli("report", "model.ir", "--json", *(each for each in options if each != "--no-origins")).json
    for key in ("recv_bytes", "matmul_flops", "peak_memory_bytes", "memory", "step_time_s", "mfu", "bubble"):
        assert ours[key] == theirs[key], key
    assert sorted(map(str, ours["by_axes"])) == sorted(map(str, theirs["by_axes"]))
    peaks = {rank: each["peak_memory_bytes"] for each in ours["classes"] for rank in each["stands_for"]}
    assert peaks == {rank: each["peak_memory_bytes"] for each in theirs["by_rank"] for rank in each["ranks"]}


def test_classes_give_the_page_of_all_ranks(cli, model):
    options = (model(2), "--mesh", "pp=2,dp=2,tp=2")
    assert page_of(cli, *options, "--distinct") == page_of(cli, *options, "--all-ranks")


def test_one_rank_has_its_memory_and_no_time(cli, model):
    options = (model(6), "--mesh", "pp=2,dp=2")
    document, page = (page_of(cli, *options, "--rank", 3, suffix=suffix) for suffix in (".json", ".md"))
    (own,) = (each for each in cli("report", *options, "--json").json["by_rank"] if 3 in each["ranks"])
    assert (document["peak_memory_bytes"], document["step_time_s"]) == (own["peak_memory_bytes"], None)
    assert [stage["ranks"] for stage in document["stages"]] == [[0, 1], [2, 3]]
    assert "## Time" not in page and "| `pp=1` (this rank) |" in page
    assert re.search(r"\| `layers\.\*` \| \d+ \| \d+ \|", section(page, "Ops kept and pruned"))


def test_a_step_of_too_many_ops_is_left_to_report(cli, model, monkeypatch):
    monkeypatch.setattr("ircli.report.partition.costs._MOST_FOLLOWED_OPS", 300)
    options = (model(4), "--all-ranks", "--set")
    assert "## Memory" in page_of(cli, *options, "train.micro_batches=2")
    page = page_of(cli, *options, "train.micro_batches=16")
    assert "## Memory" not in page and "`ircli report` does" in page
    assert page_of(cli, *options, "train.micro_batches=16", suffix=".json")["step_time_s"] > 0


def test_layouts_and_new_names_are_no_changes(cli, model):
    passes = section(page_of(cli, model(4), "--mesh", "pp=2,tp=2", "--all-ranks", *SCHEDULED[:2]), "Passes")
    assert re.search(r"\*\*`place`\*\* sets the layout of \d+ values\.\n\n\*\*", passes)
    assert re.search(r"\*\*`partition`\*\* adds \d+ ops \(`reshard`\)\.\n", passes)
    assert re.search(r"\*\*`schedule`\*\* adds [^;]*; rebuilds \d+ ops under new names\.\n", passes)
    assert "Changed no op: `functionalize`, `precision`, `recompute`, `zero`, " in passes


def test_a_pass_that_only_rewires_or_reorders_is_shown(cli, write):
    Path("mine.py").write_text("""
import ircli

class Swap(ircli.Pass):
    name = "swap-operands"
    def run(self, program):
        return program.replace(ops=tuple(op.replace(operands=op.operands[::-1]) for op in program.ops))

class Turn(ircli.Pass):
    name = "turn-round"
    def run(self, program):
        return program.replace(ops=(program.ops[1], program.ops[0], program.ops[2]))
""")
    write("p.ir", "input x : f32[4]\na = exp(x)\nb = abs(x)\ny = subtract(a, b)\noutput y")
    page = page_of(cli, "p.ir", "--rank", 0, "--load", "mine.py", "-p", "swap-operands", "-p", "turn-round")
    assert "rewrites 1 op (`subtract`).\n\n```diff\n- y = subtract(a, b)\n+ y = subtract(b, a)\n```" in page
    assert "**`turn-round`** changes the order." in page


@pytest.mark.parametrize("letter", ["x", "`", "\U0001d400", "\\u200b"])
def test_the_page_fits_a_comment_whatever_the_program(cli, write, letter):
    """Each stage is a class of ranks, and has names, modules and reasons that are long and do not fold."""
    lines, stages = [], 40
    for index in range(stages):
        tag = letter * 400 + "".join("abcdefghij"[int(digit)] for digit in str(index))
        source = f'"h{letter * 400}{index - 1}"' if index else "x"
        origin = f'| from "{tag}.py":1 in "{tag}" why "{tag}"'
        lines += [f'param "w{tag}" : f32[{4 + 2 * index}@tp, {6 + 2 * index}] at(pp={index})']
        lines += [f'"h{letter * 400}{index}" = matmul({source}, "w{tag}") {origin}']
    write(
        "p.ir", "\n".join(["input x : f32[2, 4] at(pp=0)", *lines, f'output "h{letter * 400}39"']), "mesh(pp=40, tp=2)"
    )
    assert cli("partition", "p.ir", "--distinct", "-q", "-o", "ranks").code == 0
    page = Path("ranks/report.md").read_bytes()
    assert len(page) < 65_536 and b"## Passes" in page
    table = section(page.decode(), "Stages")
    assert table.count("| `pp=") + int(re.search(r"and (\d+) more rows", table)[1]) == stages


@pytest.mark.parametrize(("limit", "rows"), [(6_000, True), (1_000, False)])
def test_a_page_that_is_too_long_gets_fewer_rows(cli, model, monkeypatch, limit, rows):
    options = (model(4), "--mesh", "pp=2,dp=2,tp=2", "--distinct", *SCHEDULED)
    assert len(page_of(cli, *options)) > limit
    monkeypatch.setattr("ircli.report.partition.markdown._MOST_BYTES", limit)
    page = page_of(cli, *options)
    assert len(page.encode()) <= limit and ("more rows: see the `.json`" in page) == rows


@pytest.mark.parametrize(
    "text", ["ask @someone", "as in #12", "gh-12", "WWW.example.org", "see https://example.org", ":tada:"]
)
def test_github_makes_no_link_or_mention_of_users_text(text):
    assert prose(text) == f"`{text}`"
