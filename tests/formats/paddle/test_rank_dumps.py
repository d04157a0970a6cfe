"""Paddle's own rank dumps: those that ran right are accepted, and the others are refused for their true reason."""

import json
from pathlib import Path

import numpy as np
import pytest

import ircli
from ircli.cli import run_command
from ircli.support.errors import IllFormedRank, InputError

CASES = Path(__file__).parent / "fixtures" / "distributed"
WRONG = {
    "if_assign_out_fwd_dp2": ("ill-formed", "writes a f32[2, 8] into a f32[4, 8]"),
    "if_inner_assign_out_sgd_dp2": ("replicas-differ", "the update of 'w1.dist'"),
    "reshard_cross_overlap": ("unmatched-transfer", "rank 2 waits in recv"),
    "reshard_reversed_mesh": ("wrong-value", "the right numbers in the wrong places"),
    "uneven_mean_dp2": ("wrong-value", "no rank gets right is `mean_4`"),
}
RIGHT = sorted(folder.name for folder in CASES.iterdir() if folder.name not in WRONG)


def ircli_exit(*args):
    return run_command(list(map(str, args)))


def verdict_on(case, capsys, *args):
    code = ircli_exit("verify", CASES / case / "program.pir.gz", CASES / case / "ranks", "--json", *args)
    return code, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("case", RIGHT)
def test_right_dumps_give_paddles_values(case, tmp_path):
    folder, out = CASES / case, tmp_path / "out.npz"
    whole, inputs = folder / "program.pir.gz", folder / "inputs.npz"
    assert ircli_exit("run", folder / "ranks", "--whole", whole, "--inputs", inputs, "-o", out) == 0
    for name, expected in np.load(folder / "expected.npz").items():
        np.testing.assert_allclose(np.load(out)[name], expected, rtol=1e-4, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("case", RIGHT)
def test_right_dumps_are_accepted(case, capsys):
    code, verdict = verdict_on(case, capsys)
    assert (code, verdict["checks"]["numeric"]) == (0, "passed")


@pytest.mark.parametrize("case", ["llama_c_embedding_tp2", "llama_parallel_xent_tp2"])
def test_fused_ops_are_proved_against_the_plain_ones(case, capsys):
    assert verdict_on(case, capsys, "--checks", "proof")[1]["checks"]["proof"] == "passed"


@pytest.mark.parametrize("case", WRONG)
def test_wrong_dumps_are_refused(case, capsys):
    code, verdict = verdict_on(case, capsys, "--checks", "numeric")
    (finding, *_), (wanted, words) = verdict["findings"], WRONG[case]
    assert (code, finding["code"]) == (1, wanted)
    assert words in f"{finding['message']} {finding['hint']}" and "ranks/rank" in finding["location"]


def test_uneven_shards_have_their_true_sizes():
    folder = CASES / "uneven_rows_fwd_3"
    ranks = ircli.load_all(folder / "ranks", whole=ircli.load(folder / "program.pir.gz"))
    assert [rank.outputs[0].value.shape for rank in ranks] == [(3, 8), (3, 8), (1, 8)]


def test_dumps_serve_every_command(tmp_path, capsys):
    ranks = CASES / "reshard_s0_s1" / "ranks"
    assert ircli_exit("report", ranks, "--json") == 0
    assert json.loads(capsys.readouterr().out)["recv_bytes"] == 32  # half of an f32[4, 4]
    for rank in range(2):
        assert ircli_exit("opt", ranks / f"rank{rank}.pir.gz", "-o", tmp_path / f"rank{rank}.yaml") == 0
    assert ircli_exit("diff", ranks, tmp_path) == 0
    assert ircli_exit("verify", ranks.parent / "program.pir.gz", tmp_path) == 0


# Dumps written here. Ring 7 runs against the order of the ranks, so that a place in it is not a rank's number.
RINGS = {"7": [2, 0, 1]}
X = np.arange(1.0, 55.0, dtype="f4").reshape(3, 3, 6) * [[[1]], [[-1]], [[0.5]]]  # rank r reads X[r]
IN_RING_ORDER = X[RINGS["7"]]


def op(name, attrs="", operands="%0", result="%1", type_="tensor<3x6xf32>"):
    return f'({result}) = "pd_op.{name}" ({operands}) {{{attrs}}} : () -> {type_ if result else ""}'


def output(id_="%1", name="y"):
    return f'() = "builtin.shadow_output" ({id_}) {{output_name:"{name}"}} : () -> '


def folder_of(path, lines_of, groups=None):
    for rank in range(3):
        lines = [op("data", f'name:"x{rank}"', "", "%0"), *lines_of(rank)]
        (path / f"rank{rank}.pir").write_text("\n".join(["{", *lines, "}"]))
    (path / "groups.json").write_text(groups or json.dumps(dict.fromkeys("012", RINGS)))
    return path


def results(path, lines_of, id_="%1", **inputs):
    ranks = ircli.load_all(folder_of(path, lambda rank: [*lines_of(rank), output(id_, f"y{rank}")]))
    got = ircli.run(ranks, {f"x{rank}": X[rank] for rank in range(3)} | inputs)
    return [got[f"y{rank}"] for rank in range(3)]


def place(rank):
    return RINGS["7"].index(rank)


COLLECTIVES = {
    "all_reduce reduce_type:0": lambda rank: X.sum(0),
    "all_reduce reduce_type:1": lambda rank: X.max(0),
    "all_reduce reduce_type:2": lambda rank: X.min(0),
    "all_reduce reduce_type:3": lambda rank: X.prod(0),
    "all_reduce_ reduce_type:4": lambda rank: X.mean(0),
    "c_allreduce_sum use_calc_stream:true,use_model_parallel:false": lambda rank: X.sum(0),
    "c_allreduce_max_ use_calc_stream:true": lambda rank: X.max(0),
    "c_allreduce_min use_calc_stream:true": lambda rank: X.min(0),
    "c_allreduce_prod_ use_calc_stream:true": lambda rank: X.prod(0),
    "mp_allreduce_sum chunk_id:-1": lambda rank: X.sum(0),
    "all_gather nranks:3": lambda rank: np.concatenate(IN_RING_ORDER),
    "c_allgather nranks:3,use_calc_stream:true": lambda rank: np.concatenate(IN_RING_ORDER),
    "c_concat nranks:3,rank:{place}": lambda rank: np.concatenate(IN_RING_ORDER, axis=1),
    "c_split nranks:3,rank:{place}": lambda rank: np.split(X[rank], 3, axis=1)[place(rank)],
    "c_identity use_calc_stream:true": lambda rank: X[rank],
    "c_scatter nranks:3,root:0": lambda rank: X[2, [place(rank)]],
    "reduce_scatter nranks:3": lambda rank: X.sum(0)[[place(rank)]],
    "all_to_all chunk_id:-1": lambda rank: IN_RING_ORDER[:, place(rank)],
    "broadcast root:0": lambda rank: X[2],
    "c_broadcast_ root:1,use_calc_stream:true": lambda rank: X[0],
    "reduce_ reduce_type:1,root_id:0": lambda rank: X.max(0) if rank == 2 else X[rank],
    "reduce reduce_type:0,root_id:0": lambda rank: X.sum(0) if rank == 2 else X[0] * np.nan,
}


@pytest.mark.parametrize("spelling", COLLECTIVES)
def test_collectives(spelling, tmp_path):
    name, attrs = spelling.split()
    id_ = "%0" if name.endswith("_") else "%1"  # a later reader of the operand sees what was written
    got = results(tmp_path, lambda rank: [op(name, f"ring_id:7,{attrs.format(place=place(rank))}")], id_)
    for rank in range(3):
        np.testing.assert_allclose(got[rank], COLLECTIVES[spelling](rank), rtol=1e-6)


@pytest.mark.parametrize(("send", "recv"), [("send_v2", "recv_v2"), ("p_send", "p_recv")])
def test_peers_count_within_the_ring(send, recv, tmp_path):
    lines = {
        0: [op("assign")],
        1: [op(recv, "dtype:float32,out_shape:[3,6],peer:0,ring_id:7", "")],
        2: [op(send, "peer:2,ring_id:7", result=""), op("assign")],
    }
    np.testing.assert_array_equal(results(tmp_path, lines.get), X[[0, 2, 2]])


def test_a_barrier_sums(tmp_path):
    one = op("full", "dtype:int32,shape:[1],value:1", "", "%2", "tensor<1xi32>")
    got = results(tmp_path, lambda rank: [one, op("barrier", "ring_id:7", "%2", type_="tensor<1xi32>")])
    np.testing.assert_array_equal(got, [[3]] * 3)


def test_rows_go_to_experts_and_back(tmp_path):
    counts = op("data", 'name:"counts"', "", "%2", "tensor<3xi64>")
    there = op("global_scatter", "ring_id:7", "%0, %2, %2", "%3", "tensor<-1x6xf32>")
    back = op("global_gather", "ring_id:7", "%3, %2, %2", "%1", "tensor<-1x6xf32>")
    arrived, returned = (
        results(tmp_path, lambda rank: [counts, there, back], id_, counts=np.ones(3, int)) for id_ in ("%3", "%1")
    )
    np.testing.assert_array_equal(arrived[2][:3], IN_RING_ORDER[:, 0])
    np.testing.assert_array_equal(returned, X)


def between_scatter_and_gather(tmp_path, *lines):
    counts = op("data", 'name:"counts"', "", "%2", "tensor<3xi64>")
    there = op("global_scatter", "ring_id:7", "%0, %2, %2", "%3", "tensor<-1x6xf32>")
    return results(tmp_path, lambda rank: [counts, there, *lines], "%1", counts=np.ones(3, int))


def test_a_sum_over_routed_rows_is_read_where_their_padding_is_zero(tmp_path):
    weight_gradient = op("matmul", "transpose_x:true", "%4, %3", "%1", "tensor<6x6xf32>")
    got = between_scatter_and_gather(tmp_path, op("cos", "", "%3", "%4"), weight_gradient)
    rows = IN_RING_ORDER[:, 0]
    np.testing.assert_allclose(got[2], np.cos(rows).T @ rows, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "mixing",
    [
        op("softmax", "axis:0", "%4", "%1"),
        op("mean_all", "", "%4", "%1", "tensor<f32>"),
        op("matmul", "transpose_x:true", "%4, %4", "%1", "tensor<6x6xf32>"),
    ],
)
def test_an_op_that_would_see_the_padding_is_refused(tmp_path, mixing):
    with pytest.raises(InputError, match="across the rows that a global_scatter has brought"):
        between_scatter_and_gather(tmp_path, op("cos", "", "%3", "%4"), mixing)


def test_tensors_are_saved_and_loaded_by_position(tmp_path):
    pair = "vec[tensor<3x6xf32>,tensor<3x6xf32>]"
    lines = [
        op("data", 'name:"x"', "", "%0"),
        op("exp", result="%2"),
        f'(%3) = "builtin.combine" (%0, %2) {{}} : () -> {pair}',
        op("save_combine", 'file_path:"both",overwrite:true,save_as_fp16:false', "%3", ""),
        op("load_combine", 'file_path:"both",load_as_fp16:false', "", "%4", pair),
        '(%1) = "builtin.slice" (%4) {index:1} : () -> tensor<3x6xf32>',
        output(),
    ]
    got = ircli.run(ircli.parse("\n".join(["{", *lines, "}"])), {"x": X[0]}, files=tmp_path)
    np.testing.assert_allclose(got["y"], np.exp(X[0]), rtol=1e-6)
    assert (tmp_path / "both").is_file()


ASYNCHRONOUS = [
    op("sync_calc_stream_", result="%2"),
    op("c_allreduce_sum_", "ring_id:7,use_calc_stream:false", "%2", "%3"),
    '(%4) = "builtin.combine" (%3) {} : () -> vec[tensor<3x6xf32>]',
]


def test_a_sync_completes_its_rings_stream(tmp_path):
    sync = op("sync_comm_stream", "ring_id:7", "%4", "%5", "vec[tensor<3x6xf32>]")
    got = results(tmp_path, lambda rank: [*ASYNCHRONOUS, sync, op("abs")])
    np.testing.assert_allclose(got, [np.abs(X.sum(0))] * 3)


def test_a_read_before_the_sync_is_found(tmp_path):
    ranks = ircli.load_all(folder_of(tmp_path, lambda rank: [*ASYNCHRONOUS, op("abs"), output()]))
    assert {finding.code for finding in ircli.verify_ranks(ranks).findings} == {"read-before-wait"}


def test_members_must_use_one_ring_id(tmp_path):
    groups = json.dumps({rank: {"7": [0, 1, 2], "8": [0, 1, 2]} for rank in "012"})
    ranks = ircli.load_all(folder_of(tmp_path, lambda rank: [op("all_reduce", f"ring_id:{7 + rank // 2}")], groups))
    assert ircli.verify_ranks(ranks).checks["comm"] == "failed"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (op("all_reduce", "ring_id:9"), "rank 0 has no ring 9"),
        (op("all_reduce", "ring_id:7,reduce_type:9"), "no reduce_type 9"),
        (op("all_gather", "ring_id:7,nranks:2"), "nranks is 2, but ring 7 is [2, 0, 1]"),
        (op("broadcast", "ring_id:7,root:3"), "no member 3"),
        (op("matmul", "transpose_x:false,transpose_y:false", "%0, %0"), "matmul"),
        (op("exp", operands="%0, %0"), "takes 1 operands, not 2"),
        (op("exp", type_="tensor<3x6xi32>"), "the dump says"),
    ],
)
def test_an_ill_typed_dump_fails_structure(line, words, tmp_path):
    with pytest.raises(IllFormedRank) as caught:
        ircli.load_all(folder_of(tmp_path, lambda rank: [line]))
    assert words in caught.value.message and caught.value.location[:2] == (str(tmp_path / "rank0.pir"), 3)
    assert ircli_exit("verify", tmp_path) == 1


@pytest.mark.parametrize(
    "groups", ["{", "[]", '{"1": {}}', '{"0": {"a": [0]}}', '{"0": {"7": [0, 0]}}', '{"0": {"7": 1}}']
)
def test_a_damaged_table_of_groups_is_bad_input(groups, tmp_path, capsys):
    assert ircli_exit("verify", folder_of(tmp_path, lambda rank: [], groups)) == 2
    assert "groups.json" in capsys.readouterr().err


@pytest.mark.parametrize("line", [op("all_reduce", "ring_id:7"), op("exp")])
def test_dumps_without_their_groups_ask_for_them(line, tmp_path, capsys):
    (folder_of(tmp_path, lambda rank: [line]) / "groups.json").unlink()
    assert ircli_exit("verify", tmp_path) == 2
    assert "groups.json" in capsys.readouterr().err
