"""Attention stays one op on shards of its tokens or heads, and `parallel.context` balances it at the least bytes."""

import pytest
from helpers import checked_ranks, program

import ircli
from ircli.ops.attention import causal_share
from ircli.sharding.reshard.explain import is_fallback
from ircli.verify import verify

DECODER = """input ids : i64[{batch}, {tokens}]
    input labels : i64[{batch}, {tokens}]
    input padding : bool[{batch}, 1, 1, {tokens}]
    param table : f32[12, 8]
    param wq : f32[{wide}, 8]
    param wk : f32[{narrow}, 8]
    param wv : f32[{narrow}, 8]
    param wo : f32[8, {wide}]
    param head : f32[12, 8]
    x = embedding(table, ids) | in first
    q = transpose(reshape(linear(x, wq), shape=[{batch}, {tokens}, -1, 2]), axes=[0, 2, 1, 3]) | in first
    k = transpose(reshape(linear(x, wk), shape=[{batch}, {tokens}, -1, 2]), axes=[0, 2, 1, 3]) | in first
    v = transpose(reshape(linear(x, wv), shape=[{batch}, {tokens}, -1, 2]), axes=[0, 2, 1, 3]) | in first
    a = attention(rotary(q), rotary(k), v, {attention}) | in first
    h = add(x, linear(reshape(transpose(a, axes=[0, 2, 1, 3]), shape=[{batch}, {tokens}, -1]), wo)) | in first
    logits = linear({last}, head) | in last
    loss = cross_entropy(logits, pad(slice(labels, axis=1, start=1), widths=[[0, 0], [0, 1]], value=-100))
    output loss
    plan parallel = {{context: cp{roles}}}
    plan train = {{loss: loss, optimizer: {{kind: sgd, lr: 1}}{train}}}
    {more}"""
DEFAULTS = {"batch": 1, "tokens": 32, "attention": "causal=true", "last": "h", "roles": "", "train": "", "more": ""}


def decoder(mesh, heads, key_heads, **changes):
    return program(DECODER.format(wide=2 * heads, narrow=2 * key_heads, **DEFAULTS | changes), mesh)


def is_proved(ranks, whole):
    return ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).checks["proof"] == "passed"


def attentions(whole):
    """Each rank's attention and its gradient, once they are seen to be right, and to be one op each."""
    ranks = checked_ranks(whole)
    assert is_proved(ranks, whole)
    found = [[op for op in rank.walk() if op.kind.name.startswith("attention")] for rank in ranks]
    assert {tuple(op.kind.name for op in ops) for ops in found if ops} == {("attention", "attention_grad")}
    return [ops for ops in found if ops]


def shapes(ops):
    """The heads and rows of q, and the heads of k, which are the same forwards and backwards."""
    forward, backward = ops
    assert [x.shape for x in forward.operands] == [x.shape for x in backward.operands[1:]]
    return *forward.operands[0].shape[1:3], forward.operands[1].shape[1]


@pytest.mark.parametrize(
    ("mesh", "heads", "key_heads", "changes", "local"),
    [
        ("cp=2", 4, 4, {}, (2, 32, 2)),  # a trade
        ("cp=4", 8, 2, {"attention": "scale=0.5"}, (2, 32, 1)),  # of heads that share keys
        ("cp=2", 8, 1, {}, (8, 16, 1)),  # a gather
        ("cp=4", 3, 3, {}, (3, 8, 3)),
        ("cp=4", 3, 1, {"tokens": 8}, (3, 2, 1)),
        ("cp=2", 8, 2, {"batch": 3, "attention": "padding, causal=true, window=20"}, (8, 16, 2)),
        ("cp=2, tp=2", 8, 8, {"roles": ", tensor: tp"}, (2, 32, 2)),
        ("cp=2, tp=2", 16, 1, {"roles": ", tensor: tp, sequence: true"}, (8, 16, 1)),
        ("cp=2", 3, 1, {"last": "dropout(h, rate=0.5)"}, (3, 16, 1)),
        ("cp=2", 2, 1, {"last": "cumsum(h, axis=1)"}, (1, 32, 1)),  # stripes would cost more than they save
        (
            "pp=2, dp=2, cp=2",
            8,
            1,
            {
                "batch": 4,
                "roles": ", data: dp",
                "train": ", micro_batches: 2",
                "more": "plan stages = {axis: pp, starts: [last]}",
            },
            (8, 16, 1),
        ),
    ],
)
def test_context_gathers_or_trades_and_is_balanced(mesh, heads, key_heads, changes, local):
    found = attentions(decoder(mesh, heads, key_heads, **changes))
    assert set(map(shapes, found)) == {local}
    work = [causal_share(op) for ops in found for op in ops]
    assert max(work) - min(work) <= 1 / local[1]  # a rank's first stripe has one key more per query, at most


def test_stripes_are_proved_for_a_class_of_ranks():
    whole = decoder("dp=4, cp=4, tp=2", 12, 2, batch=8, roles=", data: dp, tensor: tp, sequence: true")
    ranks = ircli.partition(whole, distinct=True)
    assert {op.attrs["stripes"] for op in ranks[0].ops if op.kind.name == "attention"} == {4}
    assert verify(ircli.meaning(whole), ranks, ["proof"], by_class=True).checks["proof"] == "passed"


def test_a_trade_is_four_all_to_alls_each_way_and_no_gather_is_a_fallback():
    rank = ircli.partition(decoder("cp=2", 4, 4, tokens=1024))[0]
    moves = [op.kind.name for op in rank.ops if op.kind.communicates and op.operands[0].tensor.size >= 1024]
    assert moves == ["all_to_all"] * 8
    assert not any(is_fallback(op.origin.reason) for op in ircli.partition(decoder("cp=2", 8, 1))[0].ops)


@pytest.mark.parametrize(("tokens", "attention"), [(10, "causal=true"), (32, "causal=true, window=3")])
def test_shards_stay_in_order_where_stripes_do_not_divide_or_do_not_help(tokens, attention):
    found = attentions(decoder("cp=4", 3, 1, tokens=tokens, attention=attention))
    assert [(ops[0].attrs["offset"], ops[0].attrs["stripes"]) for ops in found] == [
        (rank * -(-tokens // 4), 1) for rank in range(4)
    ]


@pytest.mark.parametrize(
    ("mesh", "q", "k", "attrs", "local"),
    [
        ("tp=4", "8@tp, 6", "2, 6", ", causal=true", (2, 6, 1)),
        ("tp=2", "4@tp, 6", "1, 6", "", (2, 6, 1)),
        ("tp=2", "3, 8@tp", "1, 5@tp", "", (3, 4, 1)),  # cross attention
        ("tp=4", "3, 5@tp", "1, 5@tp", ", causal=true", (3, 2, 1)),  # the last shard is empty
    ],
)
def test_the_gradients_of_shared_keys_are_partial_sums(mesh, q, k, attrs, local):
    whole = program(
        f"""param q : f32[1, {q}, 2]
        param k : f32[1, {k}, 2]
        param v : f32[1, {k}, 2]
        loss = sum(square(attention(q, k, v{attrs})))
        output loss
        plan train = {{loss: loss, optimizer: {{kind: sgd, lr: 1}}}}""",
        mesh,
    )
    assert shapes(attentions(whole)[0]) == local


@pytest.mark.parametrize("kind", ["attention", "attention_grad"])
@pytest.mark.parametrize(
    ("heads", "tokens", "slip"),
    [
        (8, 32, {"offset": 0}),
        (8, 32, {"stripes": 1}),
        (8, 32, {"stripes": 4}),
        (8, 32, {"window": 9}),
        (3, 9, {"offset": 4}),
    ],
)
def test_an_attention_at_other_positions_is_not_proved(kind, heads, tokens, slip):
    whole = decoder("cp=2", heads, 1, tokens=tokens)
    first, second = ircli.partition(whole)
    ops = tuple(op.replace(attrs=op.attrs | slip) if op.kind.name == kind else op for op in second.ops)
    assert not is_proved([first, second.replace(ops=ops)], whole)


@pytest.mark.parametrize(
    ("attrs", "scores"),
    [
        ("scale=1", 12),
        ("causal=true", 1 + 2),
        ("causal=true, offset=3, window=2", 2 + 2),
        ("causal=true, offset=2, stripes=3", 2 + 5),  # the queries are at 1 and 4
    ],
)
def test_causal_work_follows_from_attributes_and_shapes(attrs, scores):
    text = f"input q : f32[1, 2, 4]\ninput k : f32[1, 6, 4]\ny = attention(q, k, k, {attrs})\noutput y"
    assert causal_share(program(text, "cp=1").ops[0]) == scores / 12
