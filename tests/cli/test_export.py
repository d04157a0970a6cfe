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


def test_a_folder_without_a_model(cli, model):
    assert "cannot load this model" in cli("export", ".", "-o", "m.pt2", exits=2).err


def test_it_says_what_to_install(cli, monkeypatch):
    monkeypatch.setattr("ircli.api.exporting.find_spec", lambda name: None)
    assert "pip install torch transformers" in cli("export", "tiny", "-o", "m.pt2", exits=2).err
