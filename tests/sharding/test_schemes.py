"""The known hand-written schemes fall out from the layouts of the parameters."""

from helpers import checked_ranks, collectives, program

import ircli
from ircli.ir import matmul_flops
from ircli.pipeline import read_pipeline

TRAIN = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.1}}"
LAYERS = 2


def layer(n, column, row, norm_pin=""):
    """Reads h{n} and defines h{n + 1}."""
    heads = "\n".join(
        f"""param w{x}{n} : f32{column.format(32, 32)}
            {x}{n} = matmul(a{n}, w{x}{n})
            {x}r{n} = reshape({x}{n}, shape=[8, 16, 4, 8])
            {x}t{n} = transpose({x}r{n}, axes=[0, 2, 1, 3])"""
        for x in "qkv"
    )
    return f"""
        param g{n} : f32[32]
        param gg{n} : f32[32]
        param wo{n} : f32{row.format(32, 32)}
        param up{n} : f32{column.format(32, 64)}
        param gate{n} : f32{column.format(32, 64)}
        param down{n} : f32{row.format(64, 32)}
        a{n} = rms_norm(h{n}, g{n})
        {heads}
        o{n} = attention(qt{n}, kt{n}, vt{n}, causal=true)
        ot{n} = transpose(o{n}, axes=[0, 2, 1, 3])
        or{n} = reshape(ot{n}, shape=[8, 16, 32])
        p{n} = matmul(or{n}, wo{n})
        m{n} = add(h{n}, p{n}) {norm_pin}
        b{n} = rms_norm(m{n}, gg{n})
        u{n} = matmul(b{n}, up{n})
        t{n} = matmul(b{n}, gate{n})
        s{n} = silu(t{n})
        e{n} = multiply(s{n}, u{n})
        d{n} = matmul(e{n}, down{n})
        h{n + 1} = add(m{n}, d{n}) {norm_pin}"""


def transformer(mesh, first, column, row, pin=""):
    layers = "".join(layer(n, column, row, pin) for n in range(LAYERS))
    head = f"{TRAIN}\ninput x : f32{first}\nparam scale : f32[32]\nh0 = multiply(x, scale)"
    return program(f"{head}{layers}\nsq = square(h{LAYERS})\nloss = mean(sq)\noutput loss", mesh)


def flops(each):
    return sum(map(matmul_flops, each.walk()))


def test_megatron_has_two_all_reduces_per_layer_each_way():
    whole = transformer("tp=4", "[8, 16, 32] whole", "[{}, {}@tp]", "[{}@tp, {}]")
    rank = checked_ranks(whole)[1]
    assert collectives(rank, "forward") == {"all_reduce tp": 2 * LAYERS}
    # Only two vectors need the gradient of the first layer's input, so theirs are reduced in its place.
    sizes = [op.results[0].tensor.size for op in rank.ops if op.kind.communicates and op.origin.phase == "backward"]
    assert collectives(rank, "backward").keys() == {"all_reduce tp"}
    assert sizes == [8 * 16 * 32] * (2 * LAYERS - 1) + [32, 32]
    assert not collectives(rank, "optimizer")
    assert 4 * flops(rank) == flops(ircli.meaning(whole))


def test_sequence_parallelism_splits_each_all_reduce_in_two():
    whole = transformer("tp=4", "[8, 16@tp, 32]", "[{}, {}@tp]", "[{}@tp, {}]", ": f32[8, 16@tp, 32]")
    rank = checked_ranks(whole)[1]
    halves = {"all_gather tp": 2 * LAYERS, "reduce_scatter tp": 2 * LAYERS}
    assert collectives(rank, "forward") == halves | {"all_reduce tp": 1}  # the loss
    assert collectives(rank, "backward") == halves | {"all_reduce tp": 2 * LAYERS + 1}  # the norms' gains


def test_fsdp_gathers_each_weight_once_and_scatters_its_gradient():
    whole = transformer("dp=4", "[8@dp, 16, 32]", "[{}@dp, {}]", "[{}@dp, {}]")
    rank = checked_ranks(whole)[1]
    assert collectives(rank, "forward") == {"all_gather dp": 7 * LAYERS, "all_reduce dp": 1}
    assert collectives(rank, "backward") == {"reduce_scatter dp": 7 * LAYERS, "all_reduce dp": 2 * LAYERS + 1}


def test_vocabulary_parallel_embedding_and_loss_gather_nothing():
    whole = program(
        f"""{TRAIN}
        input ids : i64[4, 6] whole
        input labels : i64[4, 6] whole
        param table : f32[64@tp, 8]
        h = embedding(table, ids)
        t = tanh(h)
        logits = einsum(t, table, equation="bsd,vd->bsv")
        loss = cross_entropy(logits, labels)
        output loss""",
        "tp=4",
    )
    rank = checked_ranks(whole)[2]
    assert collectives(rank, "forward") == {"all_reduce tp": 4}  # the rows; the largest, summed and chosen logit
    assert collectives(rank, "backward") == {"all_reduce tp": 1}
    assert max(op.results[0].tensor.size for op in rank.ops if op.kind.communicates) == 4 * 6 * 8


def test_expert_parallelism_sends_tokens_by_all_to_all():
    whole = program(
        f"""{TRAIN}
        input x : f32[4@ep, 8, 16]
        param scale : f32[16]
        tokens = multiply(x, scale)
        input routes : f32[4@ep, 8, 4, 2]
        param up : f32[4@ep, 16, 64]
        param down : f32[4@ep, 64, 16]
        sent = einsum(tokens, routes, equation="gsd,gsec->egcd")
        wide = einsum(sent, up, equation="egcd,edf->egcf")
        active = gelu(wide)
        done = einsum(active, down, equation="egcf,efd->egcd")
        mixed = einsum(done, routes, equation="egcd,gsec->gsd")
        sq = square(mixed)
        loss = mean(sq)
        output loss""",
        "ep=4",
    )
    rank = checked_ranks(whole)[0]
    assert collectives(rank, "forward") == {"all_to_all ep": 2, "all_reduce ep": 1}
    assert collectives(rank, "backward") == {"all_to_all ep": 2, "all_reduce ep": 1}


def test_partial_sums_meet_across_a_complete_addend():
    whole = program(
        """input x : f32[4, 8] whole
        input a : f32[4, 8@tp]
        param w : f32[8@tp, 8]
        param v : f32[8@tp, 8]
        p = matmul(a, w)
        q = matmul(a, v)
        s = add(x, p)
        y = add(s, q)
        output y""",
        "tp=2",
    )
    assert collectives(checked_ranks(whole)[1]) == {"all_reduce tp": 1}


def test_buckets_join_the_gradients_of_one_group():
    whole = transformer("dp=2", "[8@dp, 16, 32]", "[{}, {}] whole", "[{}, {}] whole")
    assert collectives(checked_ranks(whole)[0], "backward") == {"all_reduce dp": 9 * LAYERS + 1}
    assert collectives(checked_ranks(whole, passes="bucketed")[0], "backward") == {"all_reduce dp": 1}


def test_buckets_join_gathers_and_scatters_up_to_their_size():
    whole = transformer("dp=4", "[8@dp, 16, 32]", "[{}@dp, {}]", "[{}@dp, {}]")
    joined = collectives(checked_ranks(whole, passes="bucketed")[0])
    assert (joined["all_gather dp"], joined["reduce_scatter dp"]) == (1, 1)
    passes = [step.name for step in read_pipeline("bucketed")[1]]
    passes[passes.index("bucket-collectives")] += ":max_bytes=16384"
    ranks = checked_ranks(whole, passes=passes)
    assert collectives(ranks[0])["all_gather dp"] == 5  # 80 KiB of weights
    assert ircli.verify_ranks(ranks, whole, checks=["proof"]).ok


FUSED = """input x : f32[4, 8, 16] whole
    param both : f32[16, 64@tp]
    param down : f32[32@tp, 16]
    h = matmul(x, both)
    gate = slice(h, axis=2, stop=32)
    up = slice(h, axis=2, start=32)
    g = silu(gate)
    m = multiply(g, up)
    y = matmul(m, down)
    output y"""


def test_halves_of_a_sharded_dimension_are_fetched_where_they_are_lacking():
    whole = program(FUSED, "tp=4")
    assert collectives(checked_ranks(whole)[0]) == {"exchange": 2, "all_reduce tp": 1}
    h, y = 4 * 8 * 64 * 4, 4 * 8 * 16 * 4
    assert ircli.report_cost(whole).recv_bytes == h / 4 + y * 2 * 3 / 4
    assert ircli.verify_program(whole).checks["proof"] == "passed"


def test_reversed_halves_go_round_by_all_to_all_which_moves_less_than_a_gather():
    whole = program(FUSED.replace("stop=32", "step=-2").replace("start=32", "start=-2, step=-2"), "tp=4")
    assert collectives(checked_ranks(whole)[0]) == {"all_to_all tp": 2, "all_reduce tp": 1}
    h, m, y = 4 * 8 * 64 * 4, 4 * 8 * 32 * 4, 4 * 8 * 16 * 4
    assert ircli.report_cost(whole).recv_bytes == (h + m) / 4 * 3 / 4 + y * 2 * 3 / 4
    assert ircli.verify_program(whole).checks["proof"] == "passed"


def test_no_detour_is_taken_if_the_halves_are_wanted_replicated():
    whole = program(FUSED.replace("output y", "output gate : [-, -, -], up : [-, -, -]"), "tp=4")
    assert collectives(checked_ranks(whole)[0]) == {"all_gather tp": 1}


def test_a_chain_of_ops_leaves_a_reshard_together():
    """The residual sum is read only by a mean, so the partial sum is reduced after that, where it is small."""
    body = """input x : f32[4, 32, 16] whole
        input h : f32[4, 32, 64@tp]
        param w : f32[64@tp, 16]
        p = matmul(h, w)
        r = add(x, p)
        y = mean(r, axis=1)
        output y : f32[4, 16] whole"""
    whole = program(body, "tp=2")
    assert ircli.report_cost(checked_ranks(whole)).recv_bytes == 4 * 16 * 4
    assert ircli.verify_program(whole, checks=["proof"]).checks["proof"] == "passed"


def test_fsdp_keeps_the_batch_sharded_after_a_look_up():
    body = """input ids : i32[8@dp, 16]
        input table : f32[16, 32@dp]
        input up : f32[32@dp, 128]
        input down : f32[128, 32@dp]
        x = embedding(table, ids)
        h = matmul(x, up)
        a = tanh(h)
        y = matmul(a, down)
        output y : f32[8@dp, 16, 32]"""
    assert collectives(checked_ranks(program(body, "dp=8"))[0]) == {"all_gather dp": 3}
