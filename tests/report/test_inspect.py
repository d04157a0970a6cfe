"""`ircli inspect`."""

import re
from pathlib import Path

import pytest
from helpers import SAMPLES

from ircli.report.layer_names import Families, module_tree

TESTS = Path(__file__).parents[1]


@pytest.fixture
def model(write):
    lines = ["input ids : i32[8]", "param embed.w : f32[10, 4] aliases(head.w)", "param scale : f16[4] stop_gradient"]
    lines += ["h0 = embedding(embed.w, ids) | in embed"]
    for i in range(12):
        lines += [f"param layers.{i}.{part}.w : f32[4, 4]" for part in ("fc1", "fc2")]
        lines += [f"a{i} = matmul(h{i}, layers.{i}.fc1.w) | in layers.{i}.fc1"]
        lines += [f"h{i + 1} = matmul(a{i}, layers.{i}.fc2.w) | in layers.{i}.fc2"]
    return write("m.ir", "\n".join([*lines, "loss = sum(h12)", "output loss"]), "mesh(pp=2, tp=2)")


def rows(text):
    return [re.split(r" {2,}", line.strip()) for line in text.splitlines()]


def test_repeated_layers_are_folded(cli, model):
    done = cli("inspect", model)
    assert done.code == 0 and len(done.out.splitlines()) < 30
    for row in (
        ["ids", "1", "i32[8]", "32 B"],
        ["loss", "1", "f32[]", "4 B"],
        ["*", "12", "384"],
        ["fc2", "12", "192"],
        ["Parameters: 26 tensors, 428 elements (424 trained), 1.7 KiB"],
        ["embed.w", "1", "f32[10, 4]", "160 B", "tied to head.w"],
        ["scale", "1", "f16[4]", "8 B", "frozen"],
        ["layers.*.fc1.w", "12", "f32[4, 4]", "768 B"],
    ):
        assert row in rows(done.out)


def test_json_has_every_name(cli, model):
    found = cli("inspect", model, "--json").json
    assert found["totals"] == {"ops": 26, "param_elements": 428, "param_bytes": 1704, "trained_elements": 424}
    assert (found["world"], found["mesh"], len(found["params"])) == (4, {"pp": 2, "tp": 2}, 26)
    assert {"path": "layers.11.fc2", "param_elements": 16} in found["modules"]


def test_what_each_pattern_matched(cli, model):
    Path("plan.yaml").write_text(
        """
        shard:
          layers.1?.fc1.w: [tp, null]
          "*.fc1.w": [null, tp]
          layers.3.fc1.w: [null, null]
          head.w: [tp, null]
        activations: {"layers.0:in": [tp, null], "layers.?:in": [null, null]}
        stages: {axis: pp, starts: [layers.6*]}
        train: {params: [layers.0.*, "*e*"], recompute: ["*.fc1", layers.2]}
        """
    )
    found = cli("inspect", model, "--plan", "plan.yaml", "--json").json
    by_pattern = {match["pattern"]: (match["matched"], match["shadowed"]) for match in found["patterns"]}
    fc1 = [f"layers.{i}.fc1.w" for i in range(12)]
    assert by_pattern["*.fc1.w"] == (fc1[:10], fc1[10:])
    assert by_pattern["layers.3.fc1.w"] == ([], [fc1[3]])
    assert by_pattern["head.w"] == (["embed.w"], [])
    assert by_pattern["layers.?:in"] == ([f"layers.{i}:in" for i in range(1, 10)], ["layers.0:in"])
    assert by_pattern["layers.6*"] == (["layers.6"], [])
    assert by_pattern["*.fc1"][1] == ["layers.2.fc1"]
    assert "scale" not in by_pattern["*e*"][0]
    assert found["patterns"][1]["location"] == "plan.yaml:4"
    assert found["unmatched_params"] == ["scale", *(f"layers.{i}.fc2.w" for i in range(12))]
    shown = rows(cli("inspect", model, "--plan", "plan.yaml").out)
    assert ["layers.{10-11}.fc1.w", "2", "f32[4@tp, 4]", "128 B"] in shown
    assert ["shadowed for 2, which other patterns take: layers.{10-11}.fc1.w"] in shown
    assert ["layers.*.fc2.w", "12", "768 B"] in shown


def test_a_plan_that_does_not_fit_fails_after_the_names_are_shown(cli, model):
    done = cli("inspect", model, "--set", "shard.*.fc3.w=[tp, null]")
    assert done.code == 2 and "'*.fc3.w' matches no input" in done.err
    assert ["shard", "*.fc3.w", "0", "nothing"] in rows(done.out) and "layers.*.fc2.w" in done.out


@pytest.mark.parametrize(
    ("sample", "old", "new"),
    [("jax_mlp.mlir", "stablehlo.maximum", "stablehlo.unheard_of"), ("paddle_mlp.pir", "matmul", "unheard_of")],
)
def test_unsupported_ops_are_listed_and_the_rest_is_shown(cli, sample, old, new):
    text = (SAMPLES / sample).read_text()
    Path(sample).write_text(text.replace(old, new))
    whole, holed = cli("inspect", SAMPLES / sample, "--json").json, cli("inspect", sample, "--json").json
    line = text[: text.index(old)].count("\n") + 1
    assert [(op["name"], op["count"], op["location"]) for op in holed["unsupported"]] == [
        (new, text.count(old), f"{sample}:{line}")
    ]
    assert all(holed[key] == whole[key] for key in ("inputs", "params", "outputs"))
    shown, refused = cli("inspect", sample), cli("opt", sample)
    assert (shown.code, refused.code) == (0, 2) and shown.out.splitlines()[-1] in refused.err


def test_a_paddle_op_in_a_form_that_is_not_read_is_listed(cli):
    Path("p.pir").write_text((SAMPLES / "paddle_mlp.pir").read_text().replace("transpose_x:", "twist:", 1))
    (op,) = cli("inspect", "p.pir", "--json").json["unsupported"]
    assert op["name"] == "matmul" and "'twist'" in op["reason"]


@pytest.mark.parametrize(
    "file", ["p.ir", "formats/pytorch/fixtures/dynamic.pt2", "formats/paddle/fixtures/export/model.json"]
)
def test_dynamic_sizes_are_shown_until_a_shape_fixes_them(cli, write, file):
    path = write(file, "dim n = null\ninput x : f32[n, 3]\noutput x") if file == "p.ir" else TESTS / file
    x = cli("inspect", path, "--json").json["inputs"][0]
    assert x["dynamic"][0] == 0 and "dynamic: [?, " in cli("inspect", path).out
    fixed = cli("inspect", path, "--json", "--shape", f"x={','.join(map(str, x['shape']))}").json["inputs"][0]
    assert fixed == x | {"dynamic": []}
    assert cli("opt", path).code == 2


def test_rank_programs(cli):
    cli("partition", SAMPLES / "prog.yaml", "--all-ranks", "-o", "ranks")
    found = cli("inspect", "ranks", "--rank", 1, "--json").json
    assert (found["rank"], found["ranks"], found["world"]) == (1, list(range(8)), 8)
    assert found["params"][0]["piece"] == {"shape": [16, 32], "box": [[0, 16], [16, 32]]}
    assert ["up0", "1", "f32[16, 16]", "1.0 KiB", "[:, 16:32] of [16, 32]"] in rows(
        cli("inspect", "ranks/rank1.ir").out
    )
    assert cli("inspect", "ranks", "--rank", 8).code == 2


def test_names_stay_text(cli, write):
    name = '"[bold]\\u001b[2J\\n:smile:"'
    out = cli("inspect", write("p.ir", f"param {name} : f32[2]\ny = exp({name}) | in {name}\noutput y")).out
    assert out.count(r"[bold]\x1b[2J\n:smile:") == 2


def test_layers_that_differ_inside_get_rows_of_their_own():
    paths = ["h", *(path for i in range(5) for path in (f"h.{i}", f"h.{i}.{'moe' if i % 2 else 'mlp'}"))]
    tree = [(depth, label, len(alike)) for depth, label, alike in module_tree(paths)]
    assert tree == [(0, "h", 1), (1, "{0, 2, 4}", 3), (2, "mlp", 3), (1, "{1, 3}", 2), (2, "moe", 2)]


def test_a_number_within_a_word_folds_only_if_it_takes_many_values():
    names = [f"arg{i}" for i in range(9)] + ["fc1", "fc2"]
    assert [label for label, _ in Families(names).grouped(names)] == ["arg*", "fc1", "fc2"]
