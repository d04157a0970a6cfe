"""`ircli export`, on models that are made here."""

import numpy as np
import pytest

import ircli

TINY = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture
def model(cli):
    transformers = pytest.importorskip("transformers")
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig(**TINY, tie_word_embeddings=True))
    made.save_pretrained("tiny")
    return made


def test_without_weights_the_ties_stay_and_the_loss_comes_first(cli, model):
    cli("export", "tiny", "-o", "m.pt2", "--batch", 4, "--length", 6, "--dtype", "bf16")
    found = ircli.inspect("m.pt2")
    assert [(port.name, port.type.shape) for port in found.inputs] == [("input_ids", (4, 6)), ("labels", (4, 6))]
    assert found.params[0].aliases == ("lm_head.weight",) and found.params[0].type.dtype == "bf16"
    assert found.totals["trained_elements"] == model.num_parameters() and found.outputs[0].type.shape == ()


def test_with_weights_it_computes_what_the_model_does(cli, model):
    cli("export", "tiny", "-o", "m.pt2", "--batch", 1, "--length", 3, "--weights", "--no-labels")
    ids = np.array([[3, 1, 4]])
    got = ircli.run(ircli.load("m.pt2"), {**ircli.load_tensors("m.pt2"), "input_ids": ids})["out0"]
    expected = model(pytest.importorskip("torch").tensor(ids)).logits.detach().numpy()
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [("llama", {"num_key_value_heads": 2}), ("mistral", {"num_key_value_heads": 2, "sliding_window": 2}), ("gpt2", {})],
)
def test_decode_steps_on_ranks_compute_what_the_model_does(cli, kind, sizes):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = TINY | {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.3} | sizes
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes)).eval()
    model.save_pretrained("tiny")
    cli("export", "tiny", "-o", "m.pt2", "--decode", "--batch", 4, "--length", 5, "--weights")
    plan = ["mesh={pp: 2, dp: 2, tp: 2}", "parallel={data: dp, tensor: tp}", "stages.axis=pp", "train.micro_batches=2"]
    whole = ircli.load("m.pt2", settings=plan)
    ranks = ircli.partition(whole)
    assert ircli.verify_ranks(ranks, whole, checks=["comm", "proof"]).checks["proof"] == "passed"
    heads = sizes.get("num_key_value_heads", 4)
    held = {entry.name: entry.value.shape for entry in ranks[-1].inputs if entry.name.startswith("kv_cache")}
    assert held == dict.fromkeys(["kv_cache.1.keys", "kv_cache.1.values"], (2, heads // 2, 5, 4))
    assert ircli.report_cost(ranks).memory["kv_cache"] == 2 * 4 * (2 * heads // 2 * 5 * 4)
    ids, state = torch.randint(32, (4, 3)), dict(ircli.load_tensors("m.pt2"))
    for position, expected in enumerate(model(ids).logits.detach().split(1, dim=1)):
        state |= ircli.run(ranks, state | {"input_ids": ids[:, [position]].numpy(), "position": np.array(position)})
        np.testing.assert_allclose(state.pop("out0"), expected.numpy(), atol=1e-4)


def test_only_a_decoder_has_a_decode_step(cli):
    pytest.importorskip("transformers").BertConfig(**TINY, architectures=["BertModel"]).save_pretrained("tiny")
    assert "--decode needs a decoder" in cli("export", "tiny", "-o", "m.pt2", "--decode", exits=2).err


def test_a_folder_without_a_model(cli, model):
    assert "cannot load this model" in cli("export", ".", "-o", "m.pt2", exits=2).err


def test_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("ircli.api.exporting.find_spec", lambda name: None)
    assert "pip install torch transformers" in cli("export", "tiny", "-o", "m.pt2", exits=2).err
