"""The passes that specialise a program for one rank, and how they refuse what they cannot do."""

import pytest
from helpers import checked_ranks, collectives, program

import ircli
from ircli.ir import IllFormed, Layout, Mesh, TensorType, VectorType, with_layout

STAGES = """input a : f32[4] whole at(pp=0)
    input b : f32[4] whole at(pp=1)
    both = combine(a, b)
    first, second = unpack(both)
    moved = reshard(first) : f32[4] whole at(pp=1)
    y = add(moved, b) : f32[4] whole at(pp=1)
    output y"""


def kinds(each):
    return [op.kind.name for op in each.walk()]


def test_a_reshard_still_in_use_is_named():
    with pytest.raises(ircli.InputError, match=r"p\.ir:7: the reshard moved is still in use on rank 1"):
        ircli.optimize(program(STAGES, "pp=2"), ["remove-other-rank-ops:rank=1"])


def test_helpers_go_only_when_unused():
    body = """input a : f32[4] whole at(pp=0)
        both = combine(a, a)
        y = concat(both) : f32[8] whole at(pp=0)
        output y"""
    here, there = (ircli.optimize(program(body, "pp=2"), ["remove-other-rank-ops"], rank=rank) for rank in (0, 1))
    assert (kinds(here), kinds(there)) == (["combine", "concat"], [])


def test_a_vector_is_resharded_element_by_element():
    body = """input a : f32[4@x]
        input b : f32[4] whole
        both = combine(a, b)
        moved = reshard(both) : vec<f32[4] whole, f32[4@x]>
        c, d = unpack(moved)
        output c : [-]
        output d : [x]"""
    assert kinds(checked_ranks(program(body, "x=2"))[0]) == ["all_gather", "slice"]


def test_a_layout_must_pair_with_its_type():
    tensor, layout = TensorType((4,)), Layout.replicated(Mesh.of({"x": 2}), 1)
    vector = VectorType((tensor, tensor))
    assert with_layout(vector, [layout, layout]).tensors == (with_layout(tensor, layout),) * 2
    for type_, given in ((vector, layout), (vector, [layout]), (tensor, [layout])):
        with pytest.raises(IllFormed, match=r"f32\[4\].* cannot take the .*\[-\]"):
            with_layout(type_, given)


@pytest.mark.parametrize(("second", "inputs"), [("lr", ["lr"]), ("other", ["lr", "other"])])
def test_copies_of_one_input_merge_and_different_inputs_do_not(second, inputs):
    body = f"""input lr : f32[] whole at(pp=0)
        input again : f32[] whole at(dp=0) name({second})
        y = exp(lr)
        z = exp(again)
        output y, z"""
    assert [entry.name for entry in checked_ranks(program(body, "pp=2, dp=2"))[0].inputs] == inputs


def test_an_axis_of_one_rank_needs_no_communication():
    whole = program("input x : f32[4@a, 4@b]\ny = sum(x)\noutput y", "a=1, b=2")
    assert collectives(checked_ranks(whole)[0]) == {"all_reduce b": 1}


def test_an_unread_reshard_is_dropped_and_a_later_op_may_read_from_before_it():
    body = "input x : f32[4] whole\ncut = reshard(x) : f32[4@a]\ny = cumsum(cut, axis=0)\noutput y"
    assert kinds(checked_ranks(program(body, "a=2"))[0]) == ["cumsum"]


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (["partition", "to-local"], "the layout of y is still open.*\n.*propagate"),
        (["propagate", "to-local"], r"cumsum cannot run on shards with x as f32\[4@a\]"),
        (["propagate", "partition", "to-local"], "is not lowered"),
    ],
)
def test_a_missing_pass_is_an_error_and_never_a_wrong_program(passes, message):
    with pytest.raises(ircli.InputError, match=message):
        ircli.optimize(program("input x : f32[4@a]\ny = cumsum(x, axis=0)\noutput y", "a=2"), passes, rank=0)


def test_a_wrong_layout_in_a_dump_changes_no_result():
    body = "input x : f32[5@a]\ny = mean(x) : f32[] whole partial(a=avg) needs([a])\nz = exp(y)\noutput z"
    assert collectives(checked_ranks(program(body, "a=2"))[0]) == {"all_reduce a": 1}


def test_cse_keeps_phases_and_signed_zeros_apart():
    body = """input x : f32[4]
        a = divide(x, 0.0)
        b = divide(x, -0.0)
        c = divide(x, 0.0) | phase backward
        output a, b, c"""
    assert kinds(ircli.optimize(program(body), ["cse"])) == ["divide"] * 3


def test_a_sum_of_integers_is_completed_before_it_is_promoted():
    body = "input x : i8[4, 64@a]\ninput v : f32[4]\ns = sum(x, axis=1)\ny = matmul(s, v)\noutput y"
    rank = checked_ranks(program(body, "a=2"))[0]
    assert [op.results[0].dtype for op in rank.ops if op.kind.communicates] == ["i8"]


@pytest.mark.parametrize(
    "lines",
    [
        "y = global_scatter(x, counts, counts, group=[0], capacity=6)",
        "h = exp(x)\ny = all_reduce(h, group=[0])\nw = assign_out_(x, h)",
        "h = exp(x)\ns = all_gather(h, group=[0])\nw = assign_out_(x, s)\ny = sin(h)",
    ],
)
def test_removing_a_lone_collective_changes_no_result(lines):
    body = f"input x : f32[4]\ninput counts : i64[1] init(4)\n{lines}\noutput y"
    before = ircli.parse(f"program p rank(0) world(1) {{\n{body}\n}}")
    after = ircli.optimize(before, ["remove-useless-comm"], verify_each=True)
    assert ircli.run([after], {}, seed=0)["y"].tolist() == ircli.run([before], {}, seed=0)["y"].tolist()


@pytest.mark.parametrize("first", ["place", "propagate", "partition"])
def test_an_op_that_yields_nothing_has_no_place(first):
    saving = program('input x : f32[4@a]\nsave_combine(x, path="f", names=[x])', "a=2")
    with pytest.raises(ircli.InputError, match=r"p\.ir:4: save_combine yields nothing"):
        ircli.optimize(saving, [first])


def test_a_grouped_convolution_of_no_channels():
    body = """input x : f32[2@dp, 0, 4]
        input w : f32[0, 3, 2]
        y = conv_transpose(x, w, groups=4)
        output y"""
    assert len(checked_ranks(program(body, "dp=2"))) == 2


@pytest.mark.parametrize(
    "op",
    [
        "y = matmul(none, none)",
        "y = prod(none)",
        "y = mean(none); output none",
        "input q : f32[0@dp, 3, 2]; input k : f32[1, 4, 2]; y = attention(q, k, k)",
    ],
)
def test_ops_on_no_elements_are_proved(op):
    whole = program(f"input none : f32[0@dp]; {op}; output y".replace("; ", "\n"), "dp=2")
    assert ircli.verify_program(whole, checks=["proof"]).checks["proof"] == "passed"
