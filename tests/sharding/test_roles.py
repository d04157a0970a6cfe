"""`parallel` gives the layouts and collectives that a trainer has, on programs whose names say nothing."""

import pytest
from helpers import SAMPLES, checked_ranks, collectives, program

import ircli
from ircli.support.errors import InputError

PROJECTIONS = {
    "apart": """param a : f32[16, 16]
        param b : f32[{kv}, 16]
        param c : f32[{kv}, 16]
        q = linear(n, a)
        k = linear(n, b)
        v = linear(n, c)""",
    "split": """param a : f32[{all}, 16]
        param bias : f32[{all}]
        q, k, v = split(linear(n, a, bias), sections=[16, {first}], axis=2)""",
    "sliced": """param a : f32[16, {all}]
        qkv = matmul(n, a)
        q = slice(qkv, axis=2, stop=16)
        k = slice(qkv, axis=2, start=16, stop={first})
        v = slice(qkv, axis=2, start={first})""",
}
DECODER = """input ids : i64[4, 8]
    input labels : i64[4, 8]
    param t : f32[40, 16]
    param g : f32[16]
    param d : f32[16, 16]
    param u : f32[48, 16]
    param e : f32[16, 24]
    param head : f32[40, 16]
    x = embedding(t, ids)
    n = rms_norm(x, g)
    {projections}
    qh = transpose(reshape(q, shape=[4, 8, 4, 4]), axes=[0, 2, 1, 3])
    kh = transpose(reshape(k, shape=[4, 8, -1, 4]), axes=[0, 2, 1, 3])
    vh = transpose(reshape(v, shape=[4, 8, -1, 4]), axes=[0, 2, 1, 3])
    o = reshape(transpose(attention(qh, kh, vh, causal=true), axes=[0, 2, 1, 3]), shape=[4, 8, 16])
    h = add(x, linear(o, d))
    gate, up = split(linear(layer_norm(h), u), sections=2, axis=2)
    y = add(h, linear(multiply(silu(gate), up), e))
    loss = cross_entropy(linear(rms_norm(y), head), labels)
    output loss
    plan parallel = {parallel}
    plan train = {{loss: loss, optimizer: {{kind: adamw}}, clip_norm: 1{train}}}"""


def decoder(mesh, parallel, projections="apart", key_heads=4, train=""):
    kv = 4 * key_heads
    projections = PROJECTIONS[projections].format(kv=kv, first=16 + kv, all=16 + 2 * kv)
    return program(DECODER.format(projections=projections, parallel=parallel, train=train), mesh)


def proved_ranks(whole):
    ranks = checked_ranks(whole)
    assert ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).ok
    return ranks


def boxes(rank, name):
    return [entry.shard.box for entry in rank.inputs if entry.name == name]


def on_activations(rank, phase):
    ops = [op for op in rank.walk() if op.kind.communicates and op.operands[0].shape[-1:] == (16,)]
    return collectives(rank.replace(ops=tuple(op for op in ops if len(op.operands[0].shape) == 3)), phase)


@pytest.mark.parametrize("projections", PROJECTIONS)
def test_tensor_parallelism_has_megatrons_all_reduces(projections):
    rank = proved_ranks(decoder("tp=2", "{tensor: tp}", projections))[1]
    assert on_activations(rank, "forward") == on_activations(rank, "backward") == {"all_reduce tp": 3}
    assert {kind.split()[0] for kind in collectives(rank)} == {"all_reduce"}
    assert boxes(rank, "t") == boxes(rank, "head") == [((20, 40), (0, 16))]
    assert boxes(rank, "u") == boxes(rank, "u.exp_avg") == [((12, 24), (0, 16)), ((36, 48), (0, 16))]


def test_sequence_parallelism_gathers_each_blocks_input_again():
    rank = proved_ranks(decoder("tp=2", "{tensor: tp, sequence: true}"))[0]
    assert on_activations(rank, "forward") == {"reduce_scatter tp": 3, "all_gather tp": 3}
    assert on_activations(rank, "backward") == {"reduce_scatter tp": 3, "all_gather tp": 6}


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_weights_gradient_stays_sharded_when_its_input_is_recomputed(micro_batches):
    """With many tokens, a partial gradient would move fewer bytes than a gather, and be whole on every rank."""
    train = f", recompute: selective, micro_batches: {micro_batches}"
    text = DECODER.format(
        projections=PROJECTIONS["apart"].format(kv=16), parallel="{tensor: tp, sequence: true}", train=train
    )
    rank = ircli.partition(program(text.replace("[4, 8", "[4, 512"), "tp=4"))[0]
    assert not [op for op in rank.walk() if op.kind.communicates and op.operands[0].shape in ((48, 16), (16, 16))]
    assert "all_to_all tp" not in collectives(rank)


def test_only_shards_of_the_sequence_cross_between_stages():
    whole = ircli.load(SAMPLES / "llama.yaml", settings=["parallel={tensor: tp, sequence: true}"], dims={"kv_heads": 4})
    ops = [op for rank in ircli.partition(whole) for op in rank.walk() if op.kind.name in ("recv", "exchange")]
    assert {value.shape[1:] for op in ops for value in op.results if len(value.shape) == 3} == {(4, 32)}


def test_ranks_share_a_key_head_where_there_are_too_few():
    ranks = proved_ranks(decoder("tp=4", "{tensor: tp}", key_heads=2))
    assert [boxes(rank, "b")[0][0] for rank in ranks] == [(0, 4), (0, 4), (4, 8), (4, 8)]


@pytest.mark.parametrize("sequence", ["false", "true"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_fused_weight_under_zero_and_micro_batches(stage, sequence):
    train = f", micro_batches: 2, zero: {{stage: {stage}, axis: dp}}"
    ranks = proved_ranks(decoder("dp=2, tp=2", f"{{data: dp, tensor: tp, sequence: {sequence}}}", "split", train=train))
    assert boxes(ranks[2], "ids") == [((2, 4), (0, 8))]


@pytest.mark.parametrize("stage", [1, 3])
def test_zero_leaves_a_bias_sharded_as_its_weight_is(stage):
    whole = decoder("dp=2, tp=2", "{data: dp, tensor: tp}", "split", train=f", zero: {{stage: {stage}, axis: dp}}")
    first = proved_ranks(whole)[0]
    assert boxes(first, "bias.exp_avg") == [((0, 4),), ((16, 20),), ((32, 36),)]
    assert not [op for op in first.ops if op.kind.name == "exchange" and op.results[0].name.startswith("bias")]


def test_rank_programs_with_parts_of_a_weight_are_stored_whole():
    whole = decoder("tp=2", "{tensor: tp}", "split")
    ranks = ircli.partition(whole)
    for form in ("text", "yaml"):
        assert ircli.verify_ranks([ircli.parse(ircli.write(rank, form)) for rank in ranks], whole).ok
    placed = ircli.parse(ircli.write(ircli.optimize(whole, ["place"])))
    assert ircli.verify_ranks(ircli.partition(placed), whole).ok
    with pytest.raises(InputError, match="is split into parts already"):
        ircli.verify_program(placed)


def test_axes_of_size_one_change_nothing():
    roles = "{data: dp, tensor: tp, context: cp, expert: ep, sequence: true}"
    with_roles, without = (ircli.partition(decoder("dp=1, tp=1, cp=1, ep=1", each))[0] for each in (roles, "{}"))
    assert ircli.write(with_roles) == ircli.write(without)


CHAIN = "input x : f32[4, 8]\n" + "".join(f"param w{i} : f32[8, 8]\n" for i in range(4))
CHAIN += "y = matmul(relu(matmul(relu(matmul(relu(matmul(x, w0)), w1)), w2)), w3)\noutput y\n"


@pytest.mark.parametrize("body", [CHAIN, CHAIN.replace("param", "input")], ids=["params", "inputs"])
def test_a_chain_alternates(body):
    rank = proved_ranks(program(body + "plan parallel = {tensor: tp}", "tp=2"))[0]
    assert [entry.value.shape for entry in rank.inputs] == [(4, 8), (8, 4), (4, 8), (8, 4), (4, 8)]


def test_the_batch_may_be_the_second_dimension():
    body = "input x : f32[6, 4, 8]\nparam w : f32[8, 8]\ny = cumsum(matmul(x, w), axis=0)\noutput y\n"
    rank = proved_ranks(program(body + "plan parallel = {data: dp}", "dp=2"))[0]
    assert rank.inputs[0].value.shape == (6, 2, 8) and not collectives(rank)


def test_shard_overrides_and_inspect_shows_it(tmp_path):
    (tmp_path / "p.ir").write_text(ircli.write(program(CHAIN + "plan parallel = {tensor: tp}", "tp=2")))
    settings = ["shard.w0=[null, null]"]
    derived = ircli.inspect(tmp_path / "p.ir", settings=settings).to_json()["derived"]
    assert [(each["name"], each["shard"], each["overridden"]) for each in derived[:2]] == [
        ("w0", [[], ["tp"]], True),
        ("w1", [["tp"], []], False),
    ]
    assert proved_ranks(ircli.load(tmp_path / "p.ir", settings=settings))[0].inputs[1].value.shape == (8, 8)


ONE = "input x : f32[{}, 8]\nparam w : f32[8, 4]\ny = matmul(x, w)\noutput y\n"


@pytest.mark.parametrize(
    ("body", "parallel", "message"),
    [
        (ONE.format(4), "{tensor: a}", "`parallel.tensor` finds nothing to shard: no product's outputs reach"),
        (ONE.format(1), "{data: a}", "`parallel.data` finds nothing to shard: x has 1 row"),
        (ONE.format(4), "{data: a, context: b}", "`parallel.context` finds nothing to shard"),
        (CHAIN, "{expert: a}", "`parallel.expert` finds nothing to shard"),
        (CHAIN, "{data: a, tensor: a}", "a cannot be the axis of both"),
        (CHAIN, "{sequence: true}", "needs `parallel.tensor`"),
        (CHAIN, "{tensor: c}", "unknown mesh axis 'c'"),
    ],
)
def test_refusals(tmp_path, body, parallel, message):
    (tmp_path / "p.ir").write_text(f"program p mesh(a=2, b=2) {{\n{body}}}\n")
    with pytest.raises(InputError, match=message):
        ircli.partition(ircli.load(tmp_path / "p.ir", settings=[f"parallel={parallel}"]))
