"""Classes of ranks: one program stands for many, and is checked as they would be."""

import json
import random
import re

import pytest
from damage import campaign
from distributed_programs import random_program
from draws import FORMS, programs
from helpers import SAMPLES, program
from hypothesis import given, settings
from planned_models import SCHEDULES, model, random_plan

import ircli
from ircli.cli import run_command
from ircli.ir import REGISTRY
from ircli.ir.rank_classes import expand_classes
from ircli.verify import verify, world
from ircli.verify.proof import check_proof
from ircli.verify.symmetry.affine import NotUniform, coordinate
from ircli.verify.symmetry.micro_batches import merge_micro_batches
from ircli.verify.symmetry.quotient import Quotient

pytestmark = pytest.mark.filterwarnings("ignore::ircli.support.errors.IrcliWarning")

PLAN = ["train.micro_batches=2", "train.zero={stage: 2, axis: dp}"]


def step(**mesh):
    return ircli.load(SAMPLES / "prog.yaml", plan=SAMPLES / "train.yaml", settings=PLAN, mesh=mesh, dims={"batch": 32})


def classes_of(whole):
    return ircli.partition(whole, distinct=True)


@pytest.fixture
def too_large_to_walk(monkeypatch):
    monkeypatch.setattr(world, "_MOST_STEPS", 0)


@settings(max_examples=120)
@given(programs(random_program, control=0.35, train=0.25, even=0.8), FORMS)
def test_the_members_of_the_classes_are_the_ranks(whole, forms):
    classes = [ircli.parse(ircli.write(each, forms[0])) for each in classes_of(whole)]
    assert ircli.diff(expand_classes(classes), ircli.partition(whole)).equal


@settings(max_examples=40)
@given(programs(random_program, wide=True))
def test_so_are_they_along_axes_of_many_steps(whole):
    assert ircli.diff(expand_classes(classes_of(whole)), ircli.partition(whole)).equal


def random_reshard(seed):
    """Between any two layouts, and perhaps two stages, on axes that divide each other or do not."""
    rng = random.Random(seed)
    sizes = dict(zip("abc", rng.choice([(8, 2), (2, 8), (4, 4), (12, 2), (6, 3), (4, 2, 2), (2, 4, 3), (6, 4)])))
    ndim, staged = rng.randint(1, 3), rng.random() < 0.25

    def tensor(stage):
        dims = [[] for _ in range(ndim)]
        for axis in rng.sample(list(sizes), len(sizes) - (rng.random() < 0.4)):
            rng.choice(dims).append(axis)
        shape = ", ".join("@".join(filter(None, ["288", "*".join(axes)])) for axes in dims)
        return f"f32[{shape}]" + f" at(pp={stage})" * staged

    mesh = ", ".join(f"{axis}={size}" for axis, size in sizes.items()) + ", pp=2" * staged
    return program(f"input x : {tensor(0)}\ny = reshard(x) : {tensor(1)}\noutput y", mesh)


def test_an_exchange_leaves_classes_along_the_minor_part_of_an_axis(too_large_to_walk):
    parts = 0
    for whole in map(random_reshard, range(80)):
        classes = classes_of(whole)
        assert ircli.diff(expand_classes(classes), ircli.partition(whole)).equal, ircli.write(whole)
        if any(axis.size < whole.mesh.sizes[axis.name] for axis in classes[0].stands_for):
            assert ircli.verify_ranks(classes, whole, checks=["proof"]).ok, ircli.write(whole)
            parts += 1
    assert parts >= 5


def test_more_data_parallel_ranks_add_no_class_to_an_exchange():
    body = "input x : f32[256@dp, 512@tp]\ny = reshard(x) : f32[256, 512@dp]\noutput y"
    assert [len(classes_of(program(body, f"dp={dp}, tp=2"))) for dp in (4, 256)] == [4, 4]


def test_a_slice_sends_to_the_whole_mesh_alike_along_the_other_axes():
    body = "input x : f32[4, 2] whole at(pp=0)\ny = exp(x)\nz = reshard(y) : f32[4, 2@pp]\noutput z"
    whole = program(body, "dp=17, pp=2")
    classes = classes_of(whole)
    assert len(classes) == 2 and ircli.diff(expand_classes(classes), ircli.partition(whole)).equal
    assert ircli.verify_ranks(classes, whole).checks["proof"] == "passed"


def test_whenever_damaged_classes_are_proved_their_ranks_agree():
    counts = campaign(40, random_program, by_class=True, control=0.35, train=0.25, even=True)
    assert counts["passed"], "no damaged program was proved, so none was simulated"


@pytest.mark.parametrize("sorted_by", ["partition", "verify"])
def test_a_training_step_is_proved_by_class(sorted_by, too_large_to_walk):
    whole = step(dp=8, tp=4)
    verdict = ircli.verify_ranks(classes_of(whole) if sorted_by == "partition" else ircli.partition(whole), whole)
    assert verdict.checks == {"structure": "passed", "comm": "passed", "proof": "passed", "numeric": "skipped"}
    assert "structure: the 64 ranks fall into 2 classes" in verdict.notes


def test_an_all_reduce_taken_out_of_a_class_is_placed(too_large_to_walk):
    whole = step(dp=8, tp=4)
    first, second = (ircli.write(each) for each in classes_of(whole))
    second = re.sub(r"all_reduce\((y\S*), .*?\)", r"identity(\1)", second)
    verdict = ircli.verify_ranks([ircli.parse(first), ircli.parse(second)], whole)
    assert verdict.checks["proof"] == "failed"
    assert "is still a partial sum over tp when" in verdict.findings[0].message
    assert verdict.findings[0].hint.endswith("prog.yaml:35)")


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [("gelu(", "silu(", "odd-rank"), (r"all_reduce\((y\S*), .*?\)", r"identity(\1)", "kind-mismatch")],
)
def test_one_damaged_rank_among_many_is_named(old, new, code, too_large_to_walk):
    whole = step(dp=8, tp=4)
    ranks = ircli.partition(whole)
    text = re.sub(old if code != "odd-rank" else re.escape(old), new, ircli.write(ranks[45]))
    ranks[45] = ircli.parse(text, "rank45.ir")
    verdict = ircli.verify_ranks(ranks, whole)
    assert (verdict.ok, verdict.findings[0].code, 45 in verdict.findings[0].ranks) == (False, code, True)
    assert "rank45.ir:" in str(verdict.findings[0])


def test_classes_must_cover_the_world_once():
    first, second = classes_of(step(dp=8, tp=4))
    short = second.replace(stands_for=(second.stands_for[0]._replace(size=7), second.stands_for[1]))
    assert verify(None, [first, short]).findings[0].code == "missing-rank"
    assert verify(None, [first, second, expand_classes([second])[3]]).findings[0].code == "duplicate-rank"


@pytest.mark.parametrize(
    ("port", "shift", "code"),
    [
        *(("input z", shift, "wrong-piece") for shift in (0, 1)),
        *(("output r", shift, "output-hole") for shift in (0, 1)),
        *((port, 3, "ill-formed") for port in ("input z", "output r")),
    ],
)
def test_a_wrong_shift_on_the_last_of_like_ports_is_found(port, shift, code, too_large_to_walk):
    inputs = "".join(f"input {name} : f32[8@a]\n" for name in "xyz")
    whole = program(inputs + "p = exp(x)\nq = exp(y)\nr = exp(z)\noutput p, q, r", "a=4")
    right = ircli.write(classes_of(whole)[0]).split("\n", 1)[1]
    wrong = right.replace(f'"{port}": {{box: 2}}', f'"{port}": {{box: {shift}}}')
    verdicts = [verify(whole, [ircli.parse("ircli 1\n" + text)], by_class=True) for text in (right, wrong)]
    assert [verdict.ok for verdict in verdicts] == [True, False]
    assert verdicts[1].findings[0].code == code


def test_a_folder_of_classes_serves_as_ranks(tmp_path, capsys):
    prog, folder = str(SAMPLES / "prog.yaml"), str(tmp_path / "classes")
    assert run_command(["partition", prog, "--distinct", "-o", folder]) == 0
    assert sorted(path.name for path in (tmp_path / "classes").iterdir()) == ["rank0.ir", "rank4.ir", "report.md"]
    assert run_command(["verify", prog, folder]) == run_command(["run", folder, "--seed", "0"]) == 0
    capsys.readouterr()
    figures = []
    for target in (prog, folder):
        assert run_command(["report", target, "--json"]) == 0
        figures.append(json.loads(capsys.readouterr().out)["recv_bytes"])
    assert figures[0] == figures[1] > 0


def test_whenever_damaged_schedules_are_proved_their_ranks_agree():
    assert campaign(4, random_plan, by_class=True, even=True)["undecided"], "no damaged program reached the proof"


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_equal_micro_batches_are_followed_as_one(schedule):
    whole = model({"pp": 2, "dp": 2, "tp": 2}, {"micro_batches": 4, "schedule": schedule}, chunks=2, skip=True)
    programs = merge_micro_batches(Quotient(classes_of(whole)).programs)
    assert {op.attrs["micro_batch"] for each in programs for op in each.ops if op.kind.name == "call"} == {0}
    assert check_proof(ircli.meaning(whole), programs).status == "passed"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r"start=2, stop=3", "start=1, stop=2"),  # a micro-batch twice, and another never
        (r"(table.grad\S*)\.mb1(?=.*micro_batch=2)", r"\1.mb0"),  # a sum that skips a micro-batch
        (r"send\(h2\S*\.mb1", "send(h2.mb0"),  # another micro-batch's activation
    ],
)
def test_a_fault_in_one_micro_batch_is_not_proved(old, new, too_large_to_walk):
    whole = model({"pp": 2, "dp": 2}, {"micro_batches": 4, "schedule": "gpipe"})
    first, second = (ircli.write(each) for each in classes_of(whole))
    damaged, count = re.subn(old, new, first)
    for text, status in ((first, "passed"), (damaged, "undecided")):
        verdict = verify(ircli.meaning(whole), [ircli.parse(text), ircli.parse(second)], ["proof"], by_class=True)
        assert count and (verdict.checks["proof"] == "passed") == (status == "passed"), verdict.findings


def test_all_ranks_of_a_large_world_are_what_each_would_be_alone(tmp_path, capsys):
    given = [str(SAMPLES / "prog.yaml"), "--plan", str(SAMPLES / "train.yaml"), "--mesh", "dp=8,tp=4", "-q"]
    assert run_command(["partition", *given, "--all-ranks", "-o", str(tmp_path)]) == 0
    assert len(list(tmp_path.glob("rank*.ir"))) == 64
    for rank in (0, 22, 63):
        assert run_command(["partition", *given, "--rank", str(rank)]) == 0
        assert capsys.readouterr().out == (tmp_path / f"rank{rank}.ir").read_text()


PLUG_IN = """
import ircli
from ircli.ir import Factors, OpDef
from ircli.ir.attrs import INT

squared = OpDef("squared_start", "x", "Depends on where its shard starts.", {"at": INT(0)})
squared.types(lambda x, at: x)
squared.factors(lambda y, x, at: Factors(["i"], ["i"]))
squared.local(lambda site, at: {"at": site.results[0][0][0] ** 2})


class Singling(ircli.RankPass):
    name = "singling"

    def run_for(self, program, rank):
        return program.replace(outputs=()) if rank == 2 else program
"""


@pytest.fixture
def plug_in(tmp_path):
    (tmp_path / "mine.py").write_text(PLUG_IN)
    ircli.load_plugin(tmp_path / "mine.py")
    yield
    del REGISTRY["squared_start"]


def test_a_plug_in_need_not_treat_ranks_alike(plug_in):
    default = ["propagate", "partition", "lower-reshards", "to-local"]
    for op, passes in (("squared_start", default), ("exp", [*default, "singling"])):
        whole = program(f"input x : f32[8@a]\ny = {op}(x)\noutput y", "a=4")
        classes = ircli.partition(whole, distinct=True, passes=passes)
        assert ircli.diff(expand_classes(classes), ircli.partition(whole, passes=passes)).equal


BY_HAND = """input x : f32[8, 6]
    input w : f32[6, 4]
    input b : f32[8, 4]
    h = tanh(add(matmul(x, w), b))
    g = matmul(transpose(x), h)
    s = sum(h, axis=[0])
    output g, s"""


def rank_by_hand(rank, backend):
    """One of 4 data-parallel replicas of 2 tensor-parallel ranks. The second replica's w and b serve for all."""
    dp, tp = divmod(rank, 2)
    columns = f"{2 * tp}:{2 * tp + 2} of 4"
    on = f"group={list(range(tp, 8, 2))}, comm={10 + tp}, backend={backend}"
    return f"""program main rank({rank}) world(8) {{
      input x : f32[2, 6] piece[{2 * dp}:{2 * dp + 2} of 8, 0:6 of 6]
      input w : f32[6, 2] piece[0:6 of 6, {columns}]
      input b : f32[8, 2] piece[0:8 of 8, {columns}]
      connect(group={[2 * dp, 2 * dp + 1]}, comm={dp}, backend={backend})
      connect({on})
      w1 = broadcast(w, root={2 + tp}, {on})
      b1 = scatter(b, root={2 + tp}, {on})
      h = tanh(add(matmul(x, w1), b1))
      g1 = matmul(transpose(x), h)
      g = all_reduce(g1, {on}, use_calc_stream=false)
      s1 = sum(h, axis=[0])
      s = all_reduce(s1, {on}, use_calc_stream=false)
      wait(g)
      wait(comm={10 + tp})
      output g piece[0:6 of 6, {columns}]
      output s piece[{columns}]
    }}"""


def test_a_folder_with_roots_and_waits_is_proved_by_class(tmp_path, monkeypatch, too_large_to_walk, capsys):
    monkeypatch.setattr(world, "SMALL_WORLD", 4)
    (tmp_path / "whole.ir").write_text(ircli.write(program(BY_HAND)))
    (folder := tmp_path / "ranks").mkdir()
    for rank in range(8):
        (folder / f"rank{rank}.ir").write_text(rank_by_hand(rank, "nccl"))
    assert run_command(["verify", str(tmp_path / "whole.ir"), str(folder), "--checks", "structure,comm,proof"]) == 0
    assert "the 8 ranks fall into 1 class" in "".join(capsys.readouterr())


def by_class_and_by_rank(whole, texts):
    ranks = list(map(ircli.parse, texts))
    return [verify(whole, ranks, ["structure", "comm", "proof"], by_class=by_class) for by_class in (True, False)]


@pytest.mark.parametrize("backend", ["null", "nccl", "gloo"])
@pytest.mark.parametrize(
    ("old", "new", "damaged", "code"),
    [
        (r"root=(\d)", lambda root: f"root={int(root[1]) + 4}", range(8), None),
        (r"wait\(g\)", "", range(8), None),
        (r"wait\(comm=\d+\)", "wait()", range(8), None),
        (r"wait\(comm=\d+\)", "", range(8), "read-before-wait"),
        (r"wait\(comm=1", "wait(comm=2", range(8), "read-before-wait"),
        (r"wait\(comm=\d+", "wait(comm=10", range(8), "read-before-wait"),
        (r"root=2", "root=4", [6], "root-mismatch"),
        (r"comm=\d,", "comm=0,", range(8), "group-name"),
        (r"comm=1(\d)", r"comm=\1", range(8), "group-name"),
        (r"comm=11", "comm=10", range(1, 8, 2), "group-name"),
        (r"connect\(group=\[\d, \d\].*", "", range(1, 8, 2), "missing-participant"),
        (r"s = all_reduce\(s1,(.*?\[(\d))", r"s = broadcast(s1, root=\2,\1", range(8), "unproved"),
        (r"s = all_reduce\(s1,(.*?\[(\d))", r"s = reduce(s1, root=\2,\1", range(8), "unproved"),
        (r"(h = tanh.*matmul\()x(.*)", rf"\1broadcast(x, root=0, group={[*range(8)]})\2", range(8), "unproved"),
        (r"(b1 = scatter.*?)\[(\d), (\d)", r"\1[\3, \2", range(8), "unproved"),
    ],
)
def test_roots_waits_and_connects_are_judged_as_rank_by_rank(backend, old, new, damaged, code):
    texts = [rank_by_hand(rank, backend) for rank in range(8)]
    for rank in damaged:
        texts[rank], count = re.subn(old, new, texts[rank])
        assert count
    by_class, by_rank = by_class_and_by_rank(program(BY_HAND), texts)
    assert by_class.checks["comm"] == by_rank.checks["comm"]
    for verdict in (by_class, by_rank):
        assert (verdict.checks["proof"] == "passed") == (code is None), verdict.findings
        assert code in (None, "unproved") or verdict.findings[0].code == code
    assert code or any("fall into" in note for note in by_class.notes)


def two_classes(first, second):
    """Ranks 0 and 1 run the first ops, and ranks 2 and 3 the second."""
    return [
        f"""program main rank({rank}) world(4) {{
          group pair = {[rank // 2 * 2, rank // 2 * 2 + 1]}
          input x : f32[2] piece[0:2 of 2]
          {second if rank // 2 else first}
          output x piece[0:2 of 2]
        }}"""
        for rank in range(4)
    ]


def test_classes_that_name_different_members_of_one_class_as_the_root_do_not_match():
    ops = (f"y = broadcast(x, group=[0, 1, 2, 3], root={root})" for root in (0, 1))
    assert [each.findings[0].code for each in by_class_and_by_rank(None, two_classes(*ops))] == ["root-mismatch"] * 2


@pytest.mark.parametrize(
    ("backend", "other", "status"),
    [("gloo", "comm=1", "passed"), ("nccl", "comm=1", "failed"), ("gloo", "comm=0", "failed")],
)
def test_crossed_asynchronous_ops_pass_only_on_separate_gloo_communicators(backend, other, status):
    how = f"backend={backend}, use_calc_stream=false"
    one = f"a = all_reduce(x, group=[0, 1, 2, 3], comm=0, {how})\n"
    two = f"b = all_reduce(x, group=[2, 3, 0, 1], {other}, {how})\n"
    verdicts = by_class_and_by_rank(None, two_classes(one + two, two + one))
    assert [verdict.checks["comm"] for verdict in verdicts] == [status] * 2


@pytest.mark.parametrize("use", [abs, range, float, lambda x: 8 // x, lambda x: 8 % x, lambda x: x / 2, lambda x: x**2])
def test_what_is_not_affine_in_a_coordinate_gives_the_classes_up(use):
    assert -coordinate("dp", 4) + coordinate("dp", 4) == 0
    with pytest.raises(NotUniform):
        use(coordinate("dp", 4))
