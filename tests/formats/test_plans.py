from fnmatch import fnmatchcase

import pytest
from helpers import SAMPLES
from hypothesis import given
from hypothesis import strategies as st

import ircli
from ircli.formats import write
from ircli.formats.plan.patterns import NameTable, glob
from ircli.ir import check_program
from ircli.ir.plan import Optimizer, Plan, Train
from ircli.support.errors import InputError, IrcliWarning

PROGRAM = """\
program p mesh(pp=2) {
  input x : f32[4, 4]
  param "layers.0.q[0].weight" : f32[4, 4] whole at(pp=1)
  param layers.1.up.weight : f32[4, 4] aliases(head.weight)
  h = matmul(x, "layers.0.q[0].weight")  | in layers.0.q
  y = matmul(h, layers.1.up.weight)  | in layers.1.up
  loss = sum(y)
  output loss
}
"""
MESH = "mesh: {dp: 2, tp: 2}\n"


@pytest.fixture
def planned(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def planned(plan, *settings, own="", **options):
        (tmp_path / "p.ir").write_text(PROGRAM.replace("{\n", "{\n" + own + "\n"))
        (tmp_path / "plan.yaml").write_text(plan)
        program = ircli.load("p.ir", plan="plan.yaml", settings=settings, **options)
        check_program(program)
        return program

    return planned


def types(program):
    return [repr(entry.value.type) for entry in program.inputs]


def test_the_first_pattern_wins_and_the_place_stays(planned):
    program = planned(MESH + "shard: {head.weight: [dp, tp], '*.weight': [tp, null], '*': [[dp, tp], '?']}")
    assert types(program) == ["f32[4@dp*tp, 4@?]", "f32[4@tp, 4] at(pp=1)", "f32[4@dp, 4@tp]"]
    assert program.plan.given == ()


def test_only_star_and_question_mark_are_special():
    names = ["a.b", "axb", "a[0].b", "a0.b", "a.b.b.c"]
    matches = {"a.b": ["a.b"], "a?b": ["a.b", "axb"], "a[0]*": ["a[0].b"], "*.b*b*c": ["a.b.b.c"], "**": names}
    assert {pattern: list(filter(glob(pattern).fullmatch, names)) for pattern in matches} == matches


def test_the_mesh_flag_beats_set_which_beats_the_file_and_the_program(planned):
    program = planned("mesh: {pp: 3, dp: 3, tp: 3}", "mesh.dp=4", "mesh.tp=4", mesh={"tp": 5})
    assert list(program.mesh.sizes.items()) == [("pp", 3), ("dp", 4), ("tp", 5)]


def test_keys_merge_one_by_one(planned):
    own = "plan train = {loss: loss, clip_norm: 1, micro_batches: 2, optimizer: {kind: adam, eps: 0.1}}"
    plan = "train: {micro_batches: 4, schedule: 1f1b, optimizer: {kind: sgd, lr: 1}}"
    settings = [
        "train.optimizer.lr=3e-4",
        "train.clip_norm=null",
        "train.zero={stage: 1, axis: pp}",
        "train.recompute=*.q",
    ]
    assert planned(plan, *settings, own=own).plan.train.to_table() == {
        "loss": "loss",
        "micro_batches": 4,
        "optimizer": {"kind": "sgd", "lr": 0.0003},
        "schedule": "1f1b",
        "zero": {"stage": 1, "axis": ["pp"]},
        "recompute": ["*.q"],
    }
    assert planned(plan, "train=null", own=own).plan.given == ()


def test_patterns_of_a_stronger_source_come_first(planned):
    own = 'plan shard = {x: [dp, null], "*": [null, dp], "*.up.weight": [dp, tp]}'
    program = planned(MESH + "shard: {'*.up.weight': [tp, null]}", "shard.*.q[0].weight=[null, tp]", own=own)
    assert types(program) == ["f32[4@dp, 4]", "f32[4, 4@tp] at(pp=1)", "f32[4@tp, 4]"]


@pytest.mark.parametrize("form", ["text", "yaml"])
def test_a_written_program_carries_the_plan(planned, tmp_path, form):
    plan = MESH + (
        "shard: {x: [dp, null]}\n"
        "activations: {'layers.?:in': [dp, tp]}\n"
        "stages: {axis: pp, starts: [layers.1], chunks: 1}\n"
        "train: {loss: loss, optimizer: {kind: adamw, betas: [0.9, 0.95], eps: 1e-8}, precision: bfloat16}"
    )
    program = planned(plan)
    (tmp_path / "converted").write_text(write(program, form))
    again = ircli.load("converted", settings=["train.schedule=zero-bubble"])
    assert (again.plan.train.schedule, again.plan.train.precision) == ("zero-bubble", "bf16")
    assert again.plan.without_train("schedule").to_table() == program.plan.to_table()
    assert (again.mesh, types(again)) == (program.mesh, types(program))


def test_a_key_that_is_written_at_its_default_stays_written(planned):
    program = planned("train: {micro_batches: 1, optimizer: {kind: sgd, nesterov: false}}")
    assert "plan train = {optimizer: {kind: sgd, nesterov: false}, micro_batches: 1}" in write(program)
    assert (program.plan.train.optimizer.lr, program.plan.train.schedule) == (1e-3, "1f1b")


def test_a_plan_that_is_built_in_python_is_written_and_read_back(planned):
    plan = Plan(activations={"layers.1:in": ("pp", None)}, train=Train(loss="loss", optimizer=Optimizer(kind="sgd")))
    assert ircli.parse(write(planned("{}").replace(plan=plan))).plan == plan


def test_a_pass_can_ask_where_a_key_stands(planned):
    plan = "stages:\n  axis: pp\n  starts:\n    - layers.1\ntrain: {}"
    merged = planned(plan, "stages.chunks=2", own="plan train = {loss: loss}").plan
    paths = [("stages", "axis"), ("stages", "starts", 0), ("stages", "chunks"), ("train", "loss")]
    assert [str(merged.where(*path)) for path in paths] == [
        "plan.yaml:2",
        "plan.yaml:4",
        "--set stages.chunks=2",
        "p.ir:2",
    ]


def test_the_plan_supplies_the_mesh_of_an_imported_program(tmp_path):
    (tmp_path / "dump").write_text(
        "{\n"
        '    (%0) = "pd_op.data" () {dtype:float32,name:"x",shape:[4]} : () -> tensor<4xf32>\n'
        '    () = "builtin.shadow_output" (%0) {output_name:"y"} : (tensor<4xf32>) -> \n'
        "}\n"
    )
    program = ircli.load(tmp_path / "dump", settings=["mesh.dp=2", "shard.x=[dp]"])
    assert (program.count_ranks(), types(program)) == (2, ["f32[4@dp]"])


def test_a_mesh_that_cannot_resize_the_listed_ones_is_pointed_out(planned):
    with pytest.warns(IrcliWarning, match="stay there"):
        planned(MESH, own="mesh m(dp=2) ranks(0, 1)\n input z : f32[2@dp] on(m)")


@pytest.fixture
def merged(planned, tmp_path):
    def merged(*plans, own=""):
        planned("{}", own=own)
        names = [f"{letter}.yaml" for letter in "abc"[: len(plans)]]
        for name, plan in zip(names, plans):
            (tmp_path / name).write_text(plan)
        return ircli.load("p.ir", plan=names)

    return merged


def test_files_merge_in_order_at_every_depth(merged):
    program = merged(
        MESH + "train: {loss: loss, clip_norm: 1, optimizer: {kind: adam, lr: 1, eps: 1}, zero: {stage: 1, axis: dp}}",
        "mesh: {dp: 4}\ntrain: {clip_norm: null, optimizer: {lr: 2, eps: null}}",
        "train: {zero: {stage: 3}, optimizer: {weight_decay: 3}}",
        own="plan train = {optimizer: {kind: sgd, momentum: 0.9}}",
    )
    assert program.mesh.sizes == {"pp": 2, "dp": 4, "tp": 2}
    assert program.plan.train.to_table() == {
        "loss": "loss",
        "optimizer": {"kind": "adam", "lr": 2, "weight_decay": 3},
        "zero": {"stage": 3, "axis": ["dp"]},
    }


def test_the_patterns_of_a_later_file_win(merged):
    first = MESH + "shard: {x: [dp, null], head.weight: [dp, tp], '*.weight': [null, dp]}"
    program = merged(first, "shard: {'*.q[0].*': [null, tp], '*.weight': [tp, null]}")
    assert types(program) == ["f32[4@dp, 4]", "f32[4, 4@tp] at(pp=1)", "f32[4@tp, 4]"]


@pytest.mark.parametrize(
    ("first", "second", "location"),
    [
        ("train:\n optimizer:\n  kind: adam\n  eps: 1", "train: {optimizer: {kind: sgd}}", ("a.yaml", 4)),
        ("train: {optimizer: {kind: sgd}}", "train:\n optimizer:\n  eps: 1", ("b.yaml", 3)),
        ("shard:\n nothing: [pp]", "shard: {x: [pp, null]}", ("a.yaml", 2)),
        ("shard: {x: [pp, null]}", "shard:\n x: [qq, null]", ("b.yaml", 2)),
    ],
)
def test_an_error_names_the_file_that_has_the_key(merged, first, second, location):
    with pytest.raises(InputError) as caught:
        merged(first, second)
    assert caught.value.location[:2] == location


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("shards: {}", "did you mean 'shard'"),
        ("shard: {'*.upp.weight': [tp, null]}", r"matches no input.*\n.*did you mean '\*.up.weight'"),
        ("shard: {x: [dp]}", r"cannot shard x \(f32\[4, 4\]\).*has 1 entries"),
        ("shard: {x: [dq, null]}", "unknown mesh axis 'dq'"),
        ("shard: {'*': [pp, null]}", "fixed by `at`"),
        ("shard: {x: dp}", "one entry per dimension"),
        ("activations: {layers.0: [dp]}", "layers.0:in"),
        ("activations: {'layer.0:in': [dp]}", "matches no module.*\n.*'layers.0'"),
        ("activations: {'layers.0:in': [dp, dp]}", "used twice"),
        ("stages: {starts: [layers.1]}", "needs the key 'axis'"),
        ("stages: {axis: qq}", "unknown mesh axis"),
        ("stages: {axis: pp, starts: [layers.2]}", "matches no module"),
        ("train: {loss: los}", "did you mean 'loss'"),
        ("train: {micro_batches: 0}", "`train.micro_batches` must be an integer, 1 or more"),
        ("train: {schedule: zero_bubble}", "did you mean 'zero-bubble'"),
        ("train: {precision: i8}", "cannot be 'i8'"),
        ("train: {clip_norm: .nan}", "above 0"),
        ("train: {zero: {stage: true, axis: dp}}", "cannot be true"),
        ("train: {zero: {stage: 1, axis: [dp, ep]}}", "unknown mesh axis 'ep'"),
        ("train: {optimizer: {lr: 1}}", "needs the key 'kind'"),
        ("train: {optimizer: {kind: sgd, betas: [0.9, 0.9]}}", "sgd has no betas"),
        ("train: {optimizer: {kind: adam, betas: [0.9, 1]}}", "less than 1"),
        ("train: {optimizer: {kind: sgd, nesterov: true}}", "needs a momentum"),
    ],
)
def test_a_bad_plan_is_located(planned, plan, message):
    with pytest.raises(InputError, match=message) as caught:
        planned(MESH + plan)
    assert caught.value.location[:2] == ("plan.yaml", 2)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.micro_batches", "a key, `=` and a value"),
        ("train.microbatches=2", "did you mean 'micro_batches'"),
        ("train.loss.name=2", "must be a name"),
        ("mesh.tp=0", "1 or more"),
        ("shard.x=[dp", "broken YAML"),
    ],
)
def test_a_bad_setting_is_quoted(planned, setting, message):
    with pytest.raises(InputError, match=message) as caught:
        planned("{}", setting)
    assert str(caught.value).startswith(f"--set {setting}: ")


def test_an_empty_plan_is_refused(planned):
    with pytest.raises(InputError, match="the plan is empty"):
        planned("# the export failed\n")


def test_micro_batches_have_a_limit():
    with pytest.raises(InputError, match="beyond the limit of 16384"):
        ircli.load(SAMPLES / "llama.yaml", settings=["train.micro_batches=16385"])


@given(st.lists(st.text("ab.", max_size=4), unique=True), st.text("ab.*?", max_size=4))
def test_a_table_of_names_finds_what_a_pattern_matches(names, pattern):
    assert NameTable(names).find(pattern) == [name for name in names if fnmatchcase(name, pattern)]
