"""Each kind of distributed bug, planted in right rank programs, is refused with its code and at its place."""

import re

import pytest
from helpers import program

import ircli

SGD = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.5}%s}\n"

MLP = (
    "dp=2, tp=2",
    SGD % ""
    + """input x : f32[4@dp, 4]
    param w1 : f32[4, 8@tp]
    param w2 : f32[8@tp, 4]
    param bias : f32[4]
    h = matmul(x, w1)
    a = tanh(h)
    p = matmul(a, w2)
    y = add(p, bias)
    z = gelu(y)
    n = rms_norm(z, eps=0.1)
    loss = mean(n)
    output loss""",
)
GATHER = ("dp=2, tp=2", "input x : f32[4@dp, 4@tp]\ny = cumsum(x, axis=1)\nz = cumsum(y, axis=0)\noutput z : [-, -]")
STAGES = (
    "pp=3",
    """input x : f32[4] at(pp=0)
    a = exp(x)
    b = tanh(x)
    y = subtract(a, b) : f32[4] at(pp=1)
    z = exp(y) : f32[4] at(pp=0)
    spare = sigmoid(z) : f32[4] at(pp=2)
    output spare""",
)
ROWS = ("dp=2", "input x : f32[3@dp, 4]\ns = sum(x, axis=0)\ny = maximum(s, 0.0)\nm = mean(x)\noutput y, m")
OFFSET = ("tp=2", "input ids : i64[4]\nparam table : f32[8@tp, 2]\ny = embedding(table, ids)\noutput y")
RESHAPE = ("tp=2", "input x : f32[2, 4@tp]\ny = reshape(x, shape=[8])\noutput y : [tp]")
SCAN = ("tp=2", "input x : f32[4@tp]\ny = cumsum(x, axis=0)\noutput y : [tp]")
DROPOUT = ("dp=2", "input x : f32[16@dp]\ny = dropout(x)\noutput y")
CLIP = (
    "pp=2",
    SGD % ", clip_norm: 0.01"
    + """param u : f32[4] at(pp=0)
    param v : f32[4] at(pp=1)
    a = tanh(u)
    loss = matmul(a, v)
    output loss""",
)
TIED = ("pp=2", SGD % "" + "param w : f32[4] at(pp=0)\na = tanh(w)\nloss = matmul(a, w) : f32[] at(pp=1)\noutput loss")
WRITE = ("dp=2", "param w : f32[4] whole\nv = reshard(w) : f32[4@dp]\nn = exp(v)\nassign_out_(n, v)\noutput n")


def swap(first, second):
    """Exchanges two neighbouring lines."""
    return rf"(.*{first}.*\n)(.*{second}.*\n)", r"\2\1"


# The program; the edit; the ranks that get it; the first finding's code; what stands on the line that it names.
KINDS = {
    "missing reduction, forward": (MLP, (r"all_reduce\(p, .*?\)", "identity(p)"), None, "pending-reduction", "gelu"),
    "missing reduction, gradient": (
        MLP,
        (r"all_reduce\((w1.grad.*?), .*?\)", r"identity(\1)"),
        None,
        "pending-reduction",
        "update w1",
    ),
    "extra reduction": (
        MLP,
        (r"z = gelu\(y\)", "g = gelu(y)\nz = all_reduce(g, group=tp)"),
        None,
        "wrong-scale",
        "square(z)",
    ),
    "wrong collective": (
        MLP,
        (r"(all_reduce\(p, group=tp), reduce=sum", r"\1, reduce=max"),
        None,
        "wrong-communication",
        "reduce=max",
    ),
    "wrong group": (
        MLP,
        (r"all_reduce\(p, group=tp", "all_reduce(p, group=dp"),
        None,
        "wrong-communication",
        "all_reduce(p",
    ),
    "reversed group": (
        GATHER,
        (r"group tp = \[(\d), (\d)\]", r"group tp = [\2, \1]"),
        None,
        "wrong-communication",
        "all_gather",
    ),
    "wrong peer": (STAGES, (r"send\(a, peer=1\)", "send(a, peer=2)"), [0], "deadlock", "recv(peer=1)"),
    "size mismatch": (STAGES, (r"f32\[4\]( shard.*)?", "f32[3]"), [1], "size-mismatch", "send(a"),
    "dtype mismatch": (STAGES, (r"f32\[4\]", "f64[4]"), [1], "dtype-mismatch", "send(a"),
    "missing participant": (
        ROWS,
        (r"all_reduce\((m\S*), .*?\)", r"identity(\1)"),
        [1],
        "missing-participant",
        "all_reduce(m",
    ),
    "order across groups": (
        ("dp=2, tp=2", "input u : f32[2] whole partial(dp=sum)\ninput v : f32[2] whole partial(tp=sum)\noutput u, v"),
        swap("all_reduce", "all_reduce"),
        [0, 3],
        "deadlock",
        "all_reduce",
    ),
    "crossed transfers": (
        STAGES,
        (r"(.*send\(a.*\n)(.*\n)?(.*send\(b.*\n)(.*recv.*\n)", r"\4\1\2\3"),
        [0],
        "deadlock",
        "recv",
    ),
    "swapped messages": (STAGES, swap("a.1 = recv", "b.1 = recv"), [1], "wrong-scale", "exp("),
    "read before wait": (
        MLP,
        (r"all_reduce\(p, ", "all_reduce(p, use_calc_stream=false, "),
        None,
        "read-before-wait",
        "y = add",
    ),
    "wrong constant, one rank": (MLP, (r"0\.1\)", "0.2)"), [2], "wrong-terms", "rsqrt"),
    "wrong operand": (MLP, (r"multiply\(a, a\)", "multiply(a, h)"), None, "other-operand", "multiply(a, h)"),
    "wrong scale": (ROWS, (r"12\.0", "6.0"), None, "wrong-scale", "output m"),
    "mean of means": (ROWS, (r"(?s)= sum\(x\)(.*), 12\.0", r"= mean(x)\1, 2.0"), None, "wrong-terms", "output m"),
    "non-linear op on a partial sum": (
        ROWS,
        (
            r"(?s)(\S+) = all_reduce\(s, (.*?)\)(.*?)y = maximum\(\S+, 0.0\)",
            r"\1 = maximum(s, 0.0)\3y = all_reduce(\1, \2)",
        ),
        None,
        "pending-reduction",
        "maximum",
    ),
    "bias on a partial sum": (
        MLP,
        (r"(?s)(\S+) = all_reduce\(p, (.*?)\)(.*?)y = add\(\S+, bias\)", r"\1 = add(p, bias)\3y = all_reduce(\1, \2)"),
        None,
        "wrong-terms",
        "gelu",
    ),
    "wrong offset": (OFFSET, ("offset=4", "offset=0"), [1], "wrong-piece", "embedding"),
    "wrong layout through a reshape": (
        RESHAPE,
        (r"(?s)  \S+ = (exchange|all_to_all).*y = .*?\n", "y = reshape(x, shape=[4])\n"),
        None,
        "wrong-piece",
        "output y",
    ),
    "dependence across shards": (
        SCAN,
        (r"(?s)  \S+ = all_gather.*= slice.*?\n", "y.1 = cumsum(x, axis=0)\n"),
        None,
        "wrong-piece",
        "cumsum",
    ),
    "local norm": (CLIP, (r"add\(u.norm\S*, (\S+)\)", r"identity(\1)"), [1], "no-match", "sqrt"),
    "tied copies not summed": (TIED, (r"add\((w.grad\S*), \S+\)", r"identity(\1)"), [0], "other-operand", "sgd"),
    "randomness against the layout": (DROPOUT, (r"offset=\[8\]", "offset=[0]"), [1], "wrong-piece", "dropout"),
    "lost in-place write": (WRITE, (r"update w = \S+", "update w = w"), None, "other-value", "update w"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kind(kind):
    (mesh, body), (pattern, replacement), victims, code, place = KINDS[kind]
    whole = program(body, mesh)
    texts = [ircli.write(rank, origins=False) for rank in ircli.partition(whole)]

    def verdict():
        return ircli.verify_ranks([ircli.parse(text, str(rank)) for rank, text in enumerate(texts)], whole)

    assert set(verdict().checks.values()) == {"passed"}
    for rank in victims or range(len(texts)):
        texts[rank], count = re.subn(pattern, replacement, texts[rank])
        assert count, texts[rank]
    refused = verdict()
    first = refused.findings[0]
    line = texts[int(first.location.file)].splitlines()[first.location.line - 1]
    assert (refused.exit_code, first.code, place in line) == (1, code, True), f"{first}\n{line}"
    assert refused.checks["proof"] != "passed"


def test_a_missing_all_reduce_is_told_in_the_users_words():
    whole = program(MLP[1], MLP[0])
    texts = [re.sub(r"all_reduce\(p, .*?\)", "identity(p)", ircli.write(rank)) for rank in ircli.partition(whole)]
    verdict = ircli.verify_ranks([ircli.parse(text) for text in texts], whole, checks=["proof"])
    assert verdict.checks["proof"] == "failed"
    assert verdict.findings[0].message == "on rank 0, `y` is still a partial sum over tp when gelu reads it"
    assert verdict.findings[0].hint == "an all-reduce is missing after matmul (p.ir:10)"
