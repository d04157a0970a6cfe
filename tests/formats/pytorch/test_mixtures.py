"""The sort in transformers' mixtures of experts is taken out as an export is read, and no other."""

import numpy as np
import pytest
from helpers import collectives, program

import ircli
from ircli.formats.pytorch.mixtures import simplify_mixtures

SORTED = """input x : f32[6, 3]
    input scores : f32[6, 4]
    input scale : f32[12, 1]
    param w : f32[4, 3, 3]
    _, chosen = top_k(scores, k=2)
    ids = reshape(chosen, shape=[12])
    order = argsort(ids)
    rows = embedding(x, floor_divide(order, 2))
    y = gather_matmul(rows, w, take_along_axis(ids, order))
    z = segment_sum({inner}, {order}, size=12)
    output z"""


@pytest.mark.parametrize(
    ("inner", "order", "stays"),
    [
        ("softmax(y)", "order", False),
        ("multiply(y, embedding(scale, order))", "order", False),
        ("multiply(y, scale)", "order", True),
        ("softmax(y, axis=0)", "order", True),
        ("dropout(y, rate=0.5, seed=1)", "order", True),
        ("y", "argsort(ids, descending=true)", True),
    ],
)
def test_the_sort_goes_only_around_ops_that_work_row_by_row(inner, order, stays):
    before = program(SORTED.format(inner=inner, order=order))
    after = simplify_mixtures(before)
    assert any(op.kind.name == "argsort" for op in after.ops) == stays
    np.testing.assert_allclose(ircli.run(after, {}, seed=0)["z"], ircli.run(before, {}, seed=0)["z"], rtol=1e-6)


def test_a_mixture_of_transformers_moves_no_token_under_data_and_routes_them_under_expert(cli):
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.3}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads)).eval()
    model.save_pretrained("tiny")
    cli("export", "tiny", "-o", "m.pt2", "--batch", 4, "--length", 3, "--weights", "--no-labels")
    ids = np.arange(12).reshape(4, 3)
    expected = model(torch.tensor(ids)).logits.detach().numpy()
    trip = {"all_to_all ep": 1, "global_scatter ep": 1, "global_gather ep": 1}
    for roles, wanted in [("{data: ep}", {}), ("{data: ep, expert: ep}", trip)]:
        with open("plan.yaml", "w") as plan:
            plan.write(f"{{mesh: {{ep: 2}}, parallel: {roles}}}")
        ranks = ircli.partition(ircli.load("m.pt2", plan="plan.yaml"))
        assert collectives(ranks[0]) == wanted
        got = ircli.run(ranks, {**ircli.load_tensors("m.pt2"), "input_ids": ids})["out0"]
        np.testing.assert_allclose(got, expected, atol=1e-4)
