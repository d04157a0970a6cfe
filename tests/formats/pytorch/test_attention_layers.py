"""torch's own attention layers, under roles and micro-batches, take PyTorch's step and are proved."""

import json

import numpy as np
import pytest
from helpers import collectives

import ircli

torch = pytest.importorskip("torch")
nn = torch.nn

BATCH, TOKENS, HEADS, WIDTH, CLASSES = 6, 8, 2, 8, 12
PLAN = {
    "mesh": {"dp": 2, "tp": 2},
    "parallel": {"data": "dp", "tensor": "tp", "sequence": True},
    "train": {"loss": "out0", "optimizer": {"kind": "sgd", "lr": 1}, "micro_batches": 2},
}


class Model(nn.Module):
    def __init__(self, kind, batch_first):
        super().__init__()
        self.table, self.head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
        if kind == "attention":
            self.layer = nn.MultiheadAttention(WIDTH, HEADS, batch_first=batch_first)
        else:
            self.layer = nn.Transformer(WIDTH, HEADS, 1, 1, 16, dropout=0.0, batch_first=batch_first)

    def forward(self, ids, labels, padding, mask):
        x = self.table(ids)
        if isinstance(self.layer, nn.MultiheadAttention):
            y = x + self.layer(x, x, x, key_padding_mask=padding, attn_mask=mask, need_weights=True)[0]
        else:
            y = self.layer(x, x, tgt_mask=mask, tgt_key_padding_mask=padding, src_is_causal=False, tgt_is_causal=False)
        return nn.functional.cross_entropy(self.head(y).flatten(0, 1), labels.flatten())


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("kind", "batch_first"), [("attention", True), ("transformer", False)])
def test_a_step(kind, batch_first, tmp_path):
    torch.manual_seed(0)
    model, shape = Model(kind, batch_first), (BATCH, TOKENS) if batch_first else (TOKENS, BATCH)
    data = {
        "ids": torch.randint(CLASSES, shape),
        "labels": torch.randint(CLASSES, shape),
        "padding": torch.arange(TOKENS) > torch.randint(TOKENS, (BATCH, 1)),
        "mask": torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1),
    }
    torch.export.save(torch.export.export(model, tuple(data.values())), path := tmp_path / "model.pt2")
    (plan := tmp_path / "plan.yaml").write_text(json.dumps(PLAN))
    whole = ircli.load(path, plan=plan)
    ranks = ircli.partition(whole)
    got = ircli.run(ranks, {**ircli.load_tensors(path), **{name: x.numpy() for name, x in data.items()}})
    model(*data.values()).backward()
    for name, weight in model.named_parameters():
        np.testing.assert_allclose(got[name], (weight - weight.grad).detach(), atol=1e-5, err_msg=name)
    assert ircli.verify_ranks(ranks, whole, checks=["structure", "comm", "proof"]).checks["proof"] == "passed"
    assert {entry.value.shape for entry in ranks[0].inputs if "in_proj_weight" in entry.name} == {(WIDTH // 2, WIDTH)}
    assert {each for each in collectives(ranks[0]) if not each.endswith(" tp")} <= {"all_reduce dp", "all_reduce dp_tp"}
    assert "all_to_all tp" not in collectives(ranks[0])
