"""What a training step keeps, computes again, shards and overlaps."""

import pytest
from helpers import checked_ranks, collectives, program

import ircli
from ircli.analysis.aliasing import viewed_operands
from ircli.cost.memory import memory_of
from ircli.ir.plan import Plan
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops.collectives import is_asynchronous

KERNELS = {
    "rms norm, spelt out": """w = cast(x, dtype=f32)
        s = power(w, 2)
        m = mean(s, axis=-1, keepdims=true)
        e = add(m, 1e-6)
        r = rsqrt(e)
        n = multiply(w, r)
        h = cast(n, dtype=bf16)
        y = multiply(gain, h)""",
    "rms norm": "y = rms_norm(x, gain)",
    "layer norm": "y = layer_norm(x, gain, gain)",
    "gelu": "y = gelu(x)",
    "gelu_tanh": "y = gelu_tanh(x)",
    "gelu, spelt out": """a = multiply(x, 0.5)
        b = multiply(x, 0.7071)
        c = erf(b)
        d = add(c, 1.0)
        y = multiply(a, d)""",
    "swiglu": """gate, up = split(x, sections=2, axis=-1)
        a = silu(gate)
        y = multiply(a, up)""",
    "cross entropy": """w = cast(x, dtype=f32)
        y = cross_entropy(w, labels)""",
}


def proved(whole):
    ranks = checked_ranks(whole)
    verdict = ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"])
    assert verdict.checks["comm"] == verdict.checks["proof"] == "passed", verdict.findings
    return ranks


def kept(rank):
    """The forward ops whose memory a later phase reads."""
    owners = {}
    for op in rank.ops:
        viewed = viewed_operands(op)
        owners |= dict.fromkeys(op.results, owners.get(viewed[0]) if viewed else op)
    read = {owners.get(value) for op in rank.ops if op.origin.phase != "forward" for value in op.operands}
    return [op for op in rank.ops if op in read and op.origin.phase == "forward"]


def model(mesh, layers=3, frozen="", tied=False, **plan):
    lines = ["input ids : i64[8@dp, 4]", "input labels : i64[8@dp, 4]", "param table : f32[12, 8]"]
    lines += [] if tied else ["param head : f32[12, 8]"]
    for i in range(layers):
        lines += [f"param gain{i} : f32[8]", f"param up{i} : f32[8, 16]", f"param down{i} : f32[8, 16] {frozen}"]
    lines.append("h0 = embedding(table, ids)")
    for i in range(layers):
        lines += [f"n{i} = rms_norm(h{i}, gain{i})", f"u{i} = matmul(n{i}, up{i})", f"a{i} = gelu(u{i})"]
        lines += [f"t{i} = transpose(down{i})", f"d{i} = matmul(a{i}, t{i})", f"h{i + 1} = add(h{i}, d{i})"]
    lines += [f"logits = linear(h{layers}, {'table' if tied else 'head'})", "loss = cross_entropy(logits, labels)"]
    stages = {"stages": {"axis": "pp"}} if "pp" in mesh else {}
    train = {"loss": "loss", "optimizer": {"kind": "adamw"}, **plan}
    return program("\n".join([*lines, "output loss"]), mesh).replace(plan=Plan.of({"train": train, **stages}))


def zero(stage):
    return {"stage": stage, "axis": ["dp"]}


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_kernel_keeps_its_input_and_its_statistics(kernel):
    head = "input t : bf16[8@dp, 4]\ninput labels : i64[8@dp]\nparam p : bf16[4, 16]\nparam gain : bf16[16]"
    body = f"x = matmul(t, p)\n{KERNELS[kernel]}\nv = sum(y)\nk = sum(gain)\nloss = add(v, k)\noutput loss"
    (rank, _) = proved(program(f"plan train = {{loss: loss}}\n{head}\n{body}", "dp=2"))
    assert [op.results[0].name for op in kept(rank) if op.results[0].tensor.size > 16] == ["x"]


def test_full_keeps_what_passes_between_layers_and_selective_the_products_too():
    def in_layers(policy):
        (rank, _) = proved(model("dp=2", recompute=[policy]))
        again = {op.kind.name for op in rank.ops if op.origin.phase == "recompute"}
        return {op.results[0].name for op in kept(rank) if op.results[0].name[1:] in ("0", "1", "2")}, again

    names, again = in_layers("full")
    assert names == {"h0", "h1", "h2"} and "matmul" in again
    names, again = in_layers("selective")
    assert names == {"h0", "h1", "h2", "u0", "u1", "u2"} and "gelu" in again and "matmul" not in again


def test_a_module_wins_over_the_policy_of_its_name():
    text = "plan train = {loss: loss, recompute: full}\nparam w : f32[4]\na = exp(w) | in MODULE\n"
    text += "b = sin(a) | in MODULE\nloss = sum(b)\noutput loss"
    (rank,) = ircli.partition(program(text.replace("MODULE", "full")))
    assert [op.kind.name for op in rank.ops if op.origin.phase == "recompute"] == ["exp"]
    with pytest.raises(ircli.InputError, match="no layer is repeated"):
        ircli.partition(program(text.replace("MODULE", "block")))


@pytest.mark.parametrize(("stage", "size"), [(2, 128), (3, 64)])
def test_zero_3_shards_frozen_weights_and_keeps_none_gathered(stage, size):
    (rank, _) = proved(model("dp=2", frozen="stop_gradient", zero=zero(stage)))
    assert {entry.value.tensor.size for entry in rank.inputs if entry.name.startswith("down")} == {size}
    assert not any(op.kind.name == "all_gather" for op in kept(rank))


@pytest.mark.parametrize("train", [{}, {"zero": zero(1), "precision": "bf16"}, {"zero": zero(3), "clip_norm": 0.1}])
def test_a_tied_weight_stays_on_the_first_and_the_last_stage(train):
    ranks = proved(model("pp=3, dp=2", tied=True, micro_batches=2, **train))
    for names in ([entry.name for entry in rank.inputs] for rank in ranks[::4]):
        assert {"table", "table.exp_avg"} <= set(names)
    assert "table" not in [entry.name for entry in ranks[2].inputs]


def test_the_terms_of_a_tied_weights_gradient_are_accumulated_in_f32():
    (rank, _) = proved(model("dp=2", tied=True, micro_batches=2, precision="bf16"))
    assert {op.results[0].dtype for op in rank.ops if op.kind.name == "full" and op.results[0].shape} == {"f32"}


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_overlap_puts_products_beside_the_same_collectives(stage, micro_batches):
    train = {"zero": zero(stage), "micro_batches": micro_batches, "precision": "bf16"}
    plain = inline_calls(ircli.partition(model("pp=2, dp=2", layers=4, **train), [0])[0])
    rank = inline_calls(proved(model("pp=2, dp=2", layers=4, overlap=True, **train))[0])
    assert {**collectives(rank), "wait": 0} == {**collectives(plain), "wait": 0}
    under_way, beside = {}, set()
    for op in rank.ops:
        if is_asynchronous(op):
            under_way[op.results[0]] = op.kind.name
        elif op.kind.name == "wait":
            del under_way[op.operands[0]]
        elif op.kind.flop_rule:
            beside.update(under_way.values())
    assert not under_way
    assert beside == ({"all_gather", "reduce_scatter"} if stage else {"all_reduce"})


def test_overlap_holds_one_layer_more_however_deep_the_model_is():
    def extra(layers):
        ranks = (ircli.partition(model("dp=2", layers, zero=zero(3), overlap=on), [0])[0] for on in (False, True))
        plain, overlapped = (memory_of(rank).peak for rank in ranks)
        return overlapped - plain

    layer = 4 * (8 + 2 * 8 * 16)
    assert 0 < extra(4) == extra(12) <= 2 * layer  # its weights, and its gradients


def test_overlap_needs_a_backward_pass():
    with pytest.raises(ircli.InputError, match=r"train\.overlap.*no backward pass"):
        ircli.partition(program("plan train = {overlap: true}\ninput x : f32[4]\ny = exp(x)\noutput y"))


def test_copies_of_a_weight_that_end_up_on_one_stage_are_each_updated():
    body = """plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.5}}
        param w : f32[4, 4, 4]
        input gain : f32[4@b] at(a=0)
        unused = dropout(w, rate=0.3, seed=0)
        early = tanh(w)
        normed = rms_norm(w, gain, eps=0.1)
        loss = add(add(mean(tanh(sin(w))), mean(tanh(early))), mean(tanh(normed)))
        output loss"""
    whole = program(body, "a=2, b=2")
    assert ircli.verify_program(whole).checks == dict.fromkeys(["structure", "comm", "proof", "numeric"], "passed")
