"""Passes run on a short model, and its layers are repeated. That must give what passes on all layers give."""

import random

import pytest
from helpers import SAMPLES

import ircli
from ircli.analysis.layers import find_layers
from ircli.pipeline import Pipeline, read_pipeline, runner
from ircli.pipeline.layers.repeating import Repeater

LAYERS = 24


@pytest.fixture
def repeated(monkeypatch):
    """Gathers the programs whose layers were repeated."""
    programs, repeat = [], Repeater.repeat
    monkeypatch.setattr(runner, "FEWEST_OPS", 0)
    monkeypatch.setattr(Repeater, "repeat", lambda self, short: programs.append(repeat(self, short)) or programs[-1])
    return programs


def stages_of(program, **options):
    return Pipeline(read_pipeline("default")[1], **options).run_shared(program)


@pytest.mark.parametrize(
    ("mesh", "settings"),
    [
        ({"pp": 1}, ["train.zero.stage=3", "train.precision=bf16"]),
        ({"pp": 2}, ["train.recompute=selective"]),
        ({"pp": 2}, ["train.recompute=[*.mlp]"]),
        ({"pp": 4}, []),
        ({"pp": 2}, ["stages.chunks=2", "train.schedule=interleaved"]),
        ({"pp": 2}, ["train.schedule=zero-bubble"]),
        ({"pp": 2}, ["train.micro_batches=3", "train.zero.stage=2"]),
    ],
)
def test_every_stage_is_that_of_all_layers(mesh, settings, repeated):
    """With the same names, modules, lines and reasons."""
    settings = [each.replace("*.mlp", '"*.mlp"') for each in settings]
    whole = ircli.load(SAMPLES / "llama.yaml", dims={"layers": 32}, mesh=mesh, settings=settings)
    stages = stages_of(whole, verify_each=True)
    assert sum(any(stage.program is program for program in repeated) for stage in stages) >= 5
    assert any(program is stages[-1].program for program in repeated)
    for ours, theirs in zip(stages, stages_of(whole, shortens=False), strict=True):
        assert ircli.write(ours.program) == ircli.write(theirs.program), ours.name


def test_the_meaning_has_no_copied_layer(repeated):
    ircli.meaning(ircli.load(SAMPLES / "llama.yaml", dims={"layers": 32}))
    assert not repeated


def stack(odd="", at=0, mesh="pp=1, dp=2, tp=2", train='optimizer: {kind: "sgd", lr: 0.5}'):
    """Residual MLPs. Layer `at` is `odd` in some way, or with "every", all are, or with "alternate", half."""
    lines = ["input h0 : f32[8@dp, 4]", "input bias : f32[4]", "input mask : f32[4]", "param gain : f32[4]"]
    lines += ["param head : f32[4, 3]"]
    ops, outputs, total = [], ["loss"], "loss0"
    for n in range(LAYERS):
        is_odd = {"every": True, "alternate": n % 2}.get(odd.split(" ")[0], n == at)
        own, here = f"layers.{n}", odd.removeprefix("every ").removeprefix("alternate ") if is_odd else ""
        up = {"frozen": "f32[4, 8@tp] stop_gradient", "sharded": "f32[4@tp, 8]"}.get(here, "f32[4, 8@tp]")
        up += {"tied": " name(layers.0.up)", "alias": f" aliases(other{n})"}.get(here, "") if n else ""
        lines += [f"param {own}.up : {up}", f"param {own}.down : f32[8@tp, 4]"]
        lines += [f"param {own}.unread : f32[4]"] * (here == "unread")
        lines += [f"param {own}.up.momentum_buffer : f32[4, 8] init(1) stop_gradient"] * (here == "state")
        inner = [
            f"a{n} = add(h{n}, {here if here in ('gain', 'mask') else 'bias'})",
            f"u{n} = matmul(a{n}, {f'layers.{max(n - 1, 0)}' if here == 'borrowed' else own}.up)",
            f"t{n} = dropout(u{n}, rate=0.5, seed={n})" if here == "dropout" else f"t{n} = tanh(u{n})",
            f"s{n} = multiply(t{n}, {0.25 if here == 'constant' else 0.5})",
            f"d{n} = matmul(s{n}, {own}.down)",
            f"{'r' * (here == 'kept')}h{n + 1} = add(h{max(n - 1, 0) if here == 'skip' else n}, d{n})",
            *[f"h{n + 1} = tanh(rh{n + 1})"] * (here == "kept"),  # its gradient reads what the layer passes on
        ]
        if here == "named" and n:  # after a value of the layer before, as passes name theirs
            inner = [line.replace(f"a{n}", f"d{n - 1}.1") for line in inner]
        ops += [f"{line} | in {own}" for line in inner]
        if here in ("tap", "own tap"):
            ops.append(f"m{n} = mean(t{n}) | in {own}")
            outputs.append(f"{own}.mean = m{n}" if here == "own tap" else f"m{n}")
        if here == "penalty":
            ops += [f"m{n} = mean(t{n}) | in {own}", f"total{n} = add({total}, m{n}) | in {own}"]
            total = f"total{n}"
    ops = ["loss0 = mean(gain)", *ops, f"y = matmul(h{LAYERS}, head)", "z = square(y)", "l = mean(z)"]
    lines += [*ops, f"loss = add(l, {total})", *(f"output {each}" for each in outputs)]
    plan = [f'plan train = {{loss: "loss", {train}}}', *['plan stages = {axis: "pp"}'] * ("pp=1" not in mesh)]
    return ircli.parse("\n".join([f"program p mesh({mesh}) {{", *plan, *lines, "}"]))


ODD = [
    *("alias", "borrowed", "constant", "dropout", "frozen", "gain", "kept", "own tap", "penalty", "sharded", "skip"),
    *("state", "tap", "tied", "unread"),
]


def draw(odd, seed):
    rng = random.Random(f"{odd} {seed}")
    train = [rng.choice(['optimizer: {kind: "sgd", lr: 0.5, momentum: 0.9}', 'optimizer: {kind: "adamw", lr: 0.1}'])]
    options = ["clip_norm: 0.01", f'zero: {{stage: {rng.randint(1, 3)}, axis: "dp"}}', 'recompute: ["full"]']
    train += rng.sample(options, rng.randint(0, 3))
    train += rng.choice([[], ["micro_batches: 2"], ["micro_batches: 3", 'schedule: "zero-bubble"']])
    return stack(odd, rng.randrange(LAYERS), f"pp={rng.randint(1, 2)}, dp=2, tp=2", ", ".join(train))


def check(whole):
    """The meaning is made of all layers, so `verify` holds the copies against an independent answer."""
    with ircli.handle_warnings(accept="unreached-parameter"):
        ours, theirs = stages_of(whole, verify_each=True)[-1].program, stages_of(whole, shortens=False)[-1].program
        verdict = ircli.verify_ranks(ircli.partition(whole, distinct=True), whole, checks=["proof"])
    assert verdict.checks["proof"] == "passed"
    assert [entry[:1] + entry[2:] for entry in ours.inputs] == [entry[:1] + entry[2:] for entry in theirs.inputs]
    assert [output.name for output in ours.outputs] == [output.name for output in theirs.outputs]


@pytest.mark.parametrize("odd", [*ODD, *(f"every {odd}" for odd in ODD)])
def test_layers_that_differ_or_share_are_not_lost(odd, repeated):
    check(draw(odd, 0))


@pytest.mark.parametrize(
    "odd", ["", "constant", "tap", "every frozen", "every named", "every own tap", "every penalty"]
)
def test_like_layers_are_repeated_around_an_odd_one(odd, repeated):
    check(stack(odd, 2))
    assert repeated


@pytest.mark.parametrize("odd", ["constant", "frozen", "kept", "mask"])
def test_kinds_of_layers_may_take_turns(odd, repeated):
    whole = stack(f"alternate {odd}", train='optimizer: {kind: "adamw", lr: 0.1}, clip_norm: 0.01, micro_batches: 2')
    check(whole)
    assert repeated
    assert ircli.write(stages_of(whole)[-1].program) == ircli.write(stages_of(whole, shortens=False)[-1].program)


@pytest.mark.parametrize("odd", ["", "every kept", "every own tap", "every penalty"])
def test_layers_are_repeated_in_a_scheduled_step(odd, repeated):
    check(stack(odd, train='optimizer: {kind: "sgd", lr: 0.5}, micro_batches: 2'))
    assert any(op.kind.name == "call" for op in repeated[0].ops)


def test_a_value_that_two_layers_keep_is_scheduled_on_all_layers(repeated):
    check(stack("every kept", train='recompute: ["full"], micro_batches: 2'))
    assert repeated
    assert not any(op.kind.name == "call" for program in repeated for op in program.ops)


@pytest.mark.parametrize("odd", ["gain", "penalty"])
def test_one_odd_layer_anywhere_hides_no_others(odd):
    assert min(len(find_layers(stack(odd, at))) for at in range(LAYERS)) >= LAYERS - 1


def test_a_warning_names_all_layers(repeated):
    with pytest.warns(Warning, match=r"layers\.7\.unread") as warnings:
        ircli.partition(stack("every unread"), [0])
    assert len(warnings) == 1


def test_a_users_pass_sees_all_layers(repeated):
    class Count(ircli.Pass):
        name = "count-products"

        def run(self, program):
            counts.append(sum(op.kind.name == "matmul" and op.origin.phase == "forward" for op in program.ops))
            return program

    counts, passes = [], read_pipeline("default")[1]
    index = [step.name for step in passes].index("propagate")
    ircli.partition(stack(), [0], passes=[*passes[:index], Count(), *passes[index:]])
    assert counts == [2 * LAYERS + 1]
    assert len(repeated) == 2
