import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

STAGES = """
input x : f32[8@dp, 16] at(pp=0)
param w : f32[16, 4] whole at(pp=1)
h = exp(x) : f32[8@dp, 16] at(pp=0)
y = matmul(h, w) : f32[8@dp, 4] at(pp=1)
total = sum(y, axis=0) : f32[4] whole at(pp=1)
output total"""


@pytest.fixture
def report(cli, write):
    """Partitions p.ir, by default a program of two stages, and reads the report."""
    write("p.ir", STAGES, "mesh(pp=2, dp=2)")

    def report(suffix, *flags):
        assert cli("partition", "p.ir", *flags, "--report", f"report{suffix}").code == 0
        text = Path(f"report{suffix}").read_text()
        return json.loads(text) if suffix == ".json" else text

    return report


def test_what_a_rank_keeps_and_receives(report):
    (share,) = report(".json", "--rank", 3)["classes"]
    assert (share["ranks"], share["recv_bytes"]) == ([3], 4 * 16 * 4 + 16)
    assert [op["kind"] for op in share["kept"]] == ["matmul", "sum"]
    assert [(op["kind"], op["location"]) for op in share["pruned"]] == [("exp", "p.ir:5")]
    recv, reduction = share["collectives"]
    assert (recv["kind"], recv["peers"], recv["axes"], recv["bytes"]) == ("recv", [1], ["pp"], 256)
    assert (reduction["group"], reduction["bytes"], reduction["location"]) == ([2, 3], 16, "p.ir:7")
    assert "sum over dp" in reduction["reason"]
    assert {"role": "value", "name": "y", "global": "f32[8@dp, 4] at(pp=1)", "local": "f32[4, 4]"} in share["shapes"]


def test_ranks_that_differ_only_in_position_share_a_class(report):
    first, second = report(".json", "--all-ranks")["classes"]
    assert (first["ranks"], second["ranks"]) == ([0, 1], [2, 3])
    assert [(member["partners"], member["pieces"][0]["box"]) for member in first["members"]] == [
        ([[2]], [[0, 4], [0, 16]]),
        ([[3]], [[4, 8], [0, 16]]),
    ]


def test_a_short_last_shard_is_a_class_of_its_own(report, write):
    write("p.ir", "input x : f32[5@dp]\ny = exp(x)\noutput y", "mesh(dp=3)")
    assert [share["ranks"] for share in report(".json", "--all-ranks")["classes"]] == [[0, 1], [2]]


def test_what_each_pass_did_in_any_pipeline(report, write):
    write("p.ir", "input x : f32[4]\na = exp(x)\nb = exp(x)\nunread = abs(x)\ny = add(a, b)\noutput y", "mesh(dp=2)")
    flags = ("--all-ranks", "-p", "cse", "-p", "dce", "-p", "dce")
    document = report(".json", *flags)
    changed = [{"before": "y = add(a, b)", "after": "y = add(a, a)"}]
    assert document["passes"] == [
        {"name": "cse", "added": [], "removed": ["b = exp(x)"], "changed": changed},
        {"name": "dce", "added": [], "removed": ["unread = abs(x)"], "changed": []},
        {"name": "dce", "added": [], "removed": [], "changed": []},
    ]
    assert [(share["local"], share["recv_bytes"]) for share in document["classes"]] == [(False, None)]
    assert "stopped short of a rank program" in report(".md", *flags)
    assert "\n-  unread = abs(x)" in report(".diff", *flags)


def test_shared_passes_are_reported_once(report):
    document = report(".json", "--all-ranks")
    assert "partition" in [step["name"] for step in document["passes"]]
    assert [share["passes"][0]["name"] for share in document["classes"]] == ["remove-other-rank-ops"] * 2


@pytest.mark.parametrize(("suffix", "amount"), [(".md", " 16 B "), (".diff", " 16 bytes")])
def test_a_collective_stands_with_its_bytes_reason_and_line(report, suffix, amount):
    text = report(suffix, "--all-ranks")
    facts = ("all_reduce", amount, "reduces a sharded dimension", "p.ir:7")
    assert any(all(fact in line for fact in facts) for line in text.splitlines())
    assert report(suffix, "--all-ranks") == text


def test_one_rank_of_a_small_program_is_a_diff(report):
    assert """It keeps 2 of 3 ops (pruned: 1 on other ranks).

```diff
- h = exp(x) : f32[8@dp, 16] at(pp=0)
+ h.1 = recv(peer=1) : f32[4, 16]
  y = matmul(h.1, w) : f32[4, 4]
  total.1 = sum(y, axis=[0]) : f32[4]
+ total = all_reduce(total.1, group=dp, reduce=sum) : f32[4]
```""" in report(".md", "--rank", 3)
    assert "| value | `y` | `f32[8@dp, 4] at(pp=1)` | `f32[4, 4]` |" in report(".md", "--rank", 3)


def test_only_markdown_is_truncated(report, write):
    names = [a + b for a in "abcdefghij" for b in "qrstuvwxyz"]
    write("p.ir", "\n".join(f"input {n}_ : f32[4@dp]\n{n}2 = exp({n}_)\noutput {n}2" for n in names), "mesh(dp=2)")
    markdown = report(".md", "--rank", 0)
    assert "jz" not in markdown and "and 184 more rows: see the `.json`" in markdown
    (share,) = report(".json", "--rank", 0)["classes"]
    assert (len(share["kept"]), len(share["shapes"])) == (100, 300)
    assert "+  jz2 = exp(jz_) : f32[2]" in report(".diff", "--rank", 0)


def test_names_stay_text(cli, report, write):
    write("p.ir", 'input "[red]a|`<b>\\n" : f32[4@dp]\noutput y = "[red]a|`<b>\\n" : f32[4] whole', "mesh(dp=2)")
    assert "input [red]a|`<b>\\n " in cli("partition", "p.ir", "--rank", 0).err
    markdown = report(".md", "--rank", 0)
    assert "| input | `` [red]a\\|`<b>\\n `` |" in markdown
    for table in re.findall(r"(?:^\|.*\n)+", markdown, re.MULTILINE):
        assert len({len(re.findall(r"(?<!\\)\|", row)) for row in table.splitlines()}) == 1
        assert "<b>" not in re.sub(r"(`+)(?!`).*?(?<!`)\1(?!`)", "", table.replace("\\`", "").replace("\\<", ""))


def test_summaries(cli, report):
    one = cli("partition", "p.ir", "--rank", 3).err
    assert one.splitlines()[:2] == [
        "p: rank 3 of 4, at pp=1, dp=1 of the mesh pp=2, dp=2",
        "  Keeps 2 of 3 ops (pruned: 1 on other ranks), and receives 272 B in 2 communication ops.",
    ]
    rows = cli("partition", "p.ir", "--all-ranks").err.partition("Per rank\n")[2].splitlines()[1:3]
    assert [row.split() for row in rows] == [
        ["0-1", "1", "2", "0", "B", "512", "B"],  # a shard of x, and its exp
        ["2-3", "2", "1", "272", "B", "576", "B"],  # w, what is received, and their product
    ]


def test_transfers_between_meshes_are_named(cli, report, write):
    body = """
mesh m0(dp=2) ranks(0, 1)
mesh m1(dp=2) ranks(2, 3)
input x : f32[8@dp, 16] on(m0)
h = exp(x) : f32[8@dp, 16] on(m1)
total = sum(h, axis=0) : f32[16] whole on(m1)
output total"""
    write("p.ir", body, "")
    assert "Receives 256 B between meshes, 64 B over dp." in cli("partition", "p.ir", "--all-ranks").err
    assert "| between meshes | 1 | 256 B |" in report(".md", "--all-ranks")


def test_the_summary_imports_nothing_heavy(report):
    script = (
        "import sys, rich.console; loaded = set(sys.modules)\n"  # some versions of rich load their tables here
        "from ircli.cli import run_command\n"
        "assert run_command(['partition', 'p.ir', '--rank', '3', '--quiet']) == 0\n"
        "assert not any(name.startswith(('ircli.cost', 'ircli.report')) for name in sys.modules)\n"
        "assert run_command(['partition', 'p.ir', '--all-ranks', '--output', 'ranks']) == 0\n"
        "assert not {'numpy', 'rich.table', 'difflib'} & (set(sys.modules) - loaded)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
