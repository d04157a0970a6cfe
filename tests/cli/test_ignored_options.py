"""An option takes effect, or is refused."""

import json
from pathlib import Path

import click
import pytest

import ircli
from ircli.cli import cli as commands

PROGRAM = """program p mesh(dp=2) {
  dim batch = 4
  dim spare = 3
  dim rows = 2
  input x : f32[batch@dp, 2]
  param w : f32[2, 2] aliases(tied)
  h = matmul(x, w)  | in block
  y = reshape(h, shape=[-1, rows])
  loss = sum(y)
  output loss
}
"""
DUMP = """{
    (%0) = "pd_op.data" () {dtype:float32,name:"x",shape:[SIZE]} : () -> tensor<SIZExf32>
    () = "builtin.shadow_output" (%0) {output_name:"y"} : (tensor<SIZExf32>) ->
}
"""
READING = [
    ("--plan", "plan.yaml"),
    ("--set", "train.loss=loss"),
    ("--mesh", "dp=4"),
    ("--dim", "batch=8"),
    ("--shape", "x=2,2"),
]


@pytest.fixture(autouse=True)
def files(cli):
    Path("p.ir").write_text(PROGRAM)
    Path("plan.yaml").write_text("train: {loss: loss}")
    cli("partition", "p.ir", "--all-ranks", "-o", "ranks")
    cli("partition", "p.ir", "--all-ranks", "-o", "stream.ir")


@pytest.mark.parametrize("option", READING)
@pytest.mark.parametrize("ranks", ["ranks", "stream.ir", "ranks/rank1.ir"])
@pytest.mark.parametrize("command", ["report", "inspect", "opt", "verify", "run", "diff ranks"])
def test_rank_programs_are_read_as_they_are(cli, command, ranks, option):
    refusal = cli(*command.split(), ranks, *option, exits=2)
    assert f"{option[0]} can take no effect on a rank program" in refusal.err and not refusal.out


@pytest.mark.parametrize(
    "keywords",
    [{"plan": "plan.yaml"}, {"settings": "train=null"}, {"mesh": {"dp": 2}}, {"dims": {"a": 1}}, {"shapes": {"x": []}}],
)
@pytest.mark.parametrize("function", [ircli.load, ircli.load_all, ircli.inspect])
def test_so_they_are_from_python(function, keywords):
    with pytest.raises(ircli.InputError, match="no effect on a rank program"):
        function("ranks/rank0.ir", **keywords)


def test_an_effect_on_one_side_of_a_diff_is_enough(cli):
    cli("diff", "ranks", "p.ir", "--only", "comm", "--dim", "batch=8")
    cli("diff", "p.ir", "ranks", "--only", "comm", "--plan", "plan.yaml", exits=1)


def test_shape_fixes_a_rank_dump_only_if_it_is_dynamic(cli):
    Path("groups.json").write_text('{"0": {}}')
    Path("rank0.pir").write_text(DUMP.replace("SIZE", "-1"))
    assert json.loads(cli("report", "rank0.pir", "--shape", "x=5", "--json").out)["peak_memory_bytes"] == 20
    Path("rank0.pir").write_text(DUMP.replace("SIZE", "5"))
    assert "no effect" in cli("report", "rank0.pir", "--shape", "x=5", exits=2).err


@pytest.mark.parametrize(
    "line",
    [
        "report ranks --pipeline default",
        "report ranks -p dce",
        "report ranks --print-after all",
        "report ranks --verify-each",
        "opt p.ir --print-after all",
        "opt p.ir --verify-each",
        "opt p.ir --rank 1",
        "opt p.ir --rank 1 -p dce",
        "opt p.ir --dim spare=5",
        "inspect p.ir --dim spare=5",
        "opt dump.pir --dim batch=5",
        "opt listed.ir --mesh dp=4",
        "opt p.ir --set mesh.dp=null",
        "opt p.ir --set shard.x=null",
        "opt p.ir --set shard=null",
        "inspect p.ir --set shard.x=null",
        "opt p.ir --set activations.block:in=null",
        "opt p.ir --set shard.w=[dp,null] --set shard.*=[null,dp]",
    ],
)
def test_what_can_take_no_effect(cli, line):
    Path("dump.pir").write_text(DUMP.replace("SIZE", "5"))
    Path("listed.ir").write_text("program p {\nmesh m(dp=2) ranks(0, 1)\ninput x : f32[2@dp] on(m)\noutput x\n}")
    assert "can take no effect" in cli(*line.split(), exits=2).err


def test_their_like_that_can(cli):
    assert "dim rows = 4" in cli("opt", "p.ir", "--dim", "rows=4", "--dim", "rows=4", "-q", "-q").out
    Path("plan.yaml").write_text("{mesh: {dp: 4}, shard: {w: [dp, null]}}")
    undone = cli("opt", "p.ir", "--plan", "plan.yaml", "--set", "mesh.dp=null", "--set", "shard.w=null")
    assert undone.out == cli("opt", "p.ir").out


@pytest.mark.parametrize("keywords", [{"passes": "default"}, {"verify_each": True}, {"observer": print}])
def test_no_pass_runs_on_rank_programs_from_python(keywords):
    with pytest.raises(ircli.InputError, match="no pass runs"):
        ircli.report_cost(ircli.load_all("ranks"), **keywords)


@pytest.mark.parametrize(
    "flags",
    [
        "--dim batch=2 --dim batch=8",
        "--mesh dp=2,dp=4",
        "--shape x=2,2 --shape x=4,2",
        "--shape w=2,2 --shape tied=4,2",
    ],
)
def test_one_name_has_one_value(cli, flags):
    assert "keep one" in cli("opt", "p.ir", *flags.split(), exits=2).err


def single_valued_options():
    context = click.Context(commands)
    for name in commands.list_commands(context):
        for option in commands.get_command(context, name).params:
            if isinstance(option, click.Option) and not option.multiple and not option.is_flag:
                yield name, option.opts[0], option.opts[-1]


@pytest.mark.parametrize(("command", "first", "second"), list(single_valued_options()))
def test_no_value_of_an_option_is_dropped(cli, command, first, second):
    assert "is given 2 times" in cli(command, first, "1", f"{second}=2", exits=2).err


def test_nor_one_of_two_opposite_flags(cli):
    assert "is given 2 times" in cli("verify", "p.ir", "--github", "--no-github", exits=2).err


def test_plan_files_add_up_but_not_in_a_diff(cli):
    Path("mesh.yaml").write_text("mesh: {dp: 4}")
    both = ("--plan", "plan.yaml", "--plan", "mesh.yaml")
    written = cli("opt", "p.ir", *both).out
    assert "mesh(dp=4)" in written and "plan train = {loss: loss}" in written
    assert written == ircli.write(ircli.load("p.ir", plan=["plan.yaml", Path("mesh.yaml")]))
    assert "diff takes one --plan" in cli("diff", "p.ir", "p.ir", *both, exits=2).err
