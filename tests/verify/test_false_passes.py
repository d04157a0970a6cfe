"""Wrong rank programs that look right from some angle. Each stands beside a right twin, which must still pass."""

import pytest
from helpers import program

import ircli
from ircli.ir import OpDef, TensorType
from ircli.ir.opdef import REGISTRY
from ircli.ir.rank_classes import expand_classes
from ircli.verify import verify


def rank(body, number=0, world=1):
    return ircli.parse(f"program p rank({number}) world({world}) {{\n{body}\n}}\n", f"rank{number}.ir")


def proof(whole, *ranks):
    return ircli.verify_ranks(ranks, whole, checks=["proof"]).checks["proof"]


@pytest.mark.parametrize(
    ("dtype", "right", "wrong", "other"),
    [("i64", 200, 300, "u8"), ("i64", 3, -1, "u32"), ("f32", 1, "inf", "i64")],
)
def test_a_constant_that_its_dtype_cannot_hold_is_not_that_number(dtype, right, wrong, other):
    def body(value, held_in):
        constant = f"c = full(shape=[4], value={value}, dtype={held_in})"
        return f"input x : {dtype}[4]\n{constant}\ny = minimum(x, c)\noutput y"

    assert proof(program(body(right, dtype)), rank(body(right, other))) == "passed"
    assert proof(program(body(wrong, other)), rank(body(wrong, other))) == "passed"
    assert proof(program(body(wrong, dtype)), rank(body(wrong, other))) == "undecided"


GUARDED = """input x : f32[4, 4]
    input ids : i64[4]
    input safe : bool[]
    zero = full(shape=[], value=0.0)
    {before}
    y = if(safe) then {{
      {inside}
      total = sum(e)
      yield total
    }} else {{
      yield zero
    }}
    output y"""
HALVING = """first = max(x)
    big = greater(first, 1.0)
    e = while(big, first) body(a) {
      b = multiply(a, a)
      more = greater(b, 1.0)
      yield more, b
    }"""


@pytest.mark.parametrize(
    ("work", "hoisted"),
    [
        ("e = exp(x)", "passed"),
        ("e = embedding(x, ids)", "undecided"),
        ("e = cross_entropy(x, ids)", "undecided"),
        (HALVING, "undecided"),
    ],
)
def test_what_may_stop_a_rank_cannot_leave_the_branch_that_guards_it(work, hoisted):
    inside, outside = GUARDED.format(before="", inside=work), GUARDED.format(before=work, inside="")
    assert proof(program(inside), rank(inside)) == proof(program(outside), rank(inside)) == "passed"
    assert proof(program(inside), rank(outside)) == hoisted


def test_a_lookup_that_both_sides_of_a_branch_make_is_proved():
    body = """input x : f32[4, 4@a]
        input ids : i64[4]
        input c : bool[]
        y = if(c) then {
          a = cross_entropy(x, ids)
          yield a
        } else {
          b = cross_entropy(x, ids)
          twice = add(b, b)
          yield twice
        }
        output y"""
    whole = program(body, "a=1")
    assert proof(whole, *ircli.partition(whole)) == "passed"


@pytest.mark.parametrize(
    "extra",
    [
        "s = stack_new() : stack<f32[4]>\nrest, top = stack_pop(s)",
        "routed = global_scatter(x, counts, counts, group=[0], capacity=1)",
    ],
)
def test_an_unread_op_that_stops_its_rank_is_not_proved(extra):
    body = "input x : f32[4]\ninput counts : i64[1]\ny = exp(x)\n{}\noutput y"
    assert proof(program(body.format("")), rank(body.format(extra))) == "undecided"


@pytest.fixture
def draw():
    OpDef("draw", "", "A new random number at each use.", effects=True).types(lambda: TensorType(()))
    yield
    del REGISTRY["draw"]


def test_two_uses_of_an_op_with_effects_are_not_one_value(draw):
    body = "a = draw()\nb = draw()\ny = subtract(a, {})\noutput y"
    assert proof(program(body.format("b")), rank(body.format("a"))) == "undecided"
    branch = "a = draw()\nc = greater(a, 0.5)\nif(c) then {\nbarrier(group=[0, 1])\n} else {\n}"
    assert ircli.verify_ranks([rank(branch, 0, 2), rank(branch, 1, 2)]).checks["comm"] == "undecided"


@pytest.mark.parametrize(
    "lines",
    [
        "function(name=f) body(a : f32[4]) {\nb = exp(a)\nw = assign_out_(b, a)\n}\ncall(h, function=f)\ny = sin(h)",
        "function(name=f) body {\nb = sin(h)\nyield b\n}\nw = assign_out_(x, h)\ny = call(function=f) : f32[4]",
    ],
)
def test_a_write_in_place_acts_across_a_call(lines):
    whole = program("input x : f32[4]\nh = cos(x)\ny = sin(h)\noutput y")
    verdict = ircli.verify_ranks([rank(f"input x : f32[4]\nh = cos(x)\n{lines}\noutput y")], whole)
    assert (verdict.checks["proof"], verdict.checks["numeric"]) == ("undecided", "failed")


def test_replicas_of_a_term_of_a_maximum_must_be_equal():
    def ranks(*spans):
        shard = "output y piece[] term(max, {} of 2)"
        body = "input x : f32[3]\np = slice(x, start={}, stop={})\ny = max(p)\n" + shard
        return [rank(body.format(*span, number % 2), number, 4) for number, span in enumerate(spans)]

    whole = program("input x : f32[3]\ny = max(x)\noutput y")
    assert proof(whole, *ranks((0, 2), (1, 3), (0, 2), (1, 3))) == "passed"
    assert proof(whole, *ranks((0, 2), (1, 3), (0, 1), (2, 3))) == "undecided"


def world_of(body, size=40):
    """More ranks than are followed one by one. They lie in pairs, and `{0}` is each one's number."""
    everyone = list(range(size))
    groups = f"group half = {everyone[::2]}\ngroup pair = [0, 1]"

    def of(number):
        pair = [number - number % 2, number - number % 2 + 1]
        own = groups.replace(str(everyone[::2]), str(everyone[number % 2 :: 2])).replace("[0, 1]", str(pair))
        return rank(f"{own}\n{body.format(number, side=number % 2, pair=number // 2)}", number, size)

    return list(map(of, everyone))


@pytest.mark.parametrize(
    ("op", "code"),
    [
        ("all_reduce(x, group=pair, comm={pair})", None),
        ("all_reduce(x, group=pair, comm={side})", "deadlock"),
        ("all_reduce(x, group=half, comm={0})", "deadlock"),
        ("all_to_all(x, group=pair, split_axis={side}, concat_axis={side})", "attribute-mismatch"),
    ],
)
def test_ranks_of_one_class_must_agree_on_the_ops_in_which_they_meet(op, code):
    verdict = ircli.verify_ranks(world_of(f"input x : f32[4, 4]\ny = {op}"))
    assert [finding.code for finding in verdict.findings] == [code] * bool(code)
    assert code or "structure: the 40 ranks fall into 1 class" in verdict.notes


@pytest.mark.parametrize("dtype", ["bool", "i64"])
def test_a_constant_that_differs_by_rank_is_no_constant(dtype):
    body = f"c = full(shape=[], value={{}}, dtype={dtype})\noutput c piece[]"
    assert proof(program(body.format(1).replace(" piece[]", "")), *world_of(body.format("{0}"))) != "passed"


def test_a_class_that_names_no_shards_holds_those_of_each_member():
    whole = program("input x : f32[4@a]\ny = slice(x, stop=2)\noutput y", "a=2")
    first_half = rank("stands_for a = {size: 2, step: 1}\ninput x : f32[2]\noutput y = x piece[0:2 of 2]", world=2)
    assert not ircli.verify_ranks([first_half], whole).ok
    whole = program("input x : f32[4@a]\ny = exp(x) : f32[4@a]\noutput y", "a=2")
    assert proof(whole, rank("stands_for a = {size: 2, step: 1}\ninput x : f32[2]\ny = exp(x)\noutput y", world=2)) == (
        "passed"
    )


SHIFTED = """stands_for a = {size: 2, step: 1, shifts: {%s}}
    input x : f32[4]
    %s
    output y piece[0:2 of 2]"""


def test_the_shifts_of_a_class_outlast_the_unpacking_of_vectors():
    whole = program("input x : f32[4]\ny = slice(x, stop=2)\noutput y")
    lines = "v = split(x, sections=[0, 2]) : vec<f32[0], f32[2], f32[2]>\na, y, b = unpack(v)"
    moved = rank(SHIFTED % ("v: {sections: 1}", lines), world=2)
    assert not ircli.verify_ranks([moved], whole).ok


def test_no_pass_works_on_a_class():
    lines = "a = slice(x, start=0, stop=2)\ny = slice(x, start=0, stop=2)"
    first = rank(SHIFTED % ("y: {start: 2, stop: 2}", lines), world=2)
    with pytest.raises(ircli.InputError, match="stands for 2 ranks"):
        ircli.optimize(first, ["cse"])
    assert ircli.diff(ircli.optimize(first, []), expand_classes([first])).equal


def test_a_member_in_the_middle_of_a_class_is_checked_too():
    body = """stands_for a = {size: 3, step: 1, shifts: {y: {start: 3, stop: 3}}}
        input x : f32[4]
        y = slice(x, start=-4, stop=-2)"""
    verdict = verify(None, [rank(body, world=3)])
    assert [(finding.code, finding.ranks) for finding in verdict.findings] == [("ill-formed", (1,))]
