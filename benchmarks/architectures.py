"""Trains tiny random models of transformers' architectures for one step, as rank programs and in PyTorch.

    python benchmarks/architectures.py [NAME]...

One plan, which names only the roles of dp=2 and tp=2, serves all. Needs torch and transformers, and downloads nothing.
Exits 1 unless each step equals PyTorch's and is proved.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import ircli

sys.path.insert(0, str(Path(__file__).parents[1] / "samples"))
from export_hf import example_inputs, export

TOLERANCE = 1e-4  # as a share of the step's largest change

TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
IMAGE = {"image_size": 16, "num_labels": 5}
SEQ2SEQ = {
    **{
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
    },
    "vocab_size": 64,
    "d_model": 32,
}

ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "mistral": ("MistralForCausalLM", {**DECODER, "sliding_window": 4}),
    "qwen3": ("Qwen3ForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", {**DECODER, "sliding_window": 4}),
    "phi3": ("Phi3ForCausalLM", DECODER),
    "gpt-neox": ("GPTNeoXForCausalLM", TEXT),
    "opt": ("OPTForCausalLM", {**TEXT, "ffn_dim": 48, "word_embed_proj_dim": 32}),
    "bloom": ("BloomForCausalLM", TEXT),
    "falcon": ("FalconForCausalLM", TEXT),
    "mamba": ("MambaForCausalLM", {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1, "state_size": 4}),
    "mixtral": ("MixtralForCausalLM", {**DECODER, "num_local_experts": 4}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        {**DECODER, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gpt-oss": ("GptOssForCausalLM", {**DECODER, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "roberta": ("RobertaForMaskedLM", TEXT),
    "deberta-v2": ("DebertaV2ForMaskedLM", {**TEXT, "relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "bart": ("BartForConditionalGeneration", SEQ2SEQ),
    "t5": ("T5ForConditionalGeneration", {**TEXT, "d_kv": 8, "d_ff": 48, "num_decoder_layers": 1}),
    "swin": (
        "SwinForImageClassification",
        {**IMAGE, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {**IMAGE, "num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    ),
}

PLAN = {
    "mesh": {"dp": 2, "tp": 2},
    "parallel": {"data": "dp", "tensor": "tp"},
    "train": {"loss": "out0", "optimizer": {"kind": "sgd", "lr": 1}},
}


def check_step(name: str, folder: Path) -> tuple[float, bool]:
    """The step's error, and whether it is proved.

    The error is the largest in the loss or a new parameter, as a share of the loss or of the largest change.
    """
    kind, settings = ARCHITECTURES[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, kind)
    model = model_class(model_class.config_class(**settings))
    with torch.no_grad():
        for parameter in model.parameters():  # away from the zeros and ones that would hide a wrong gradient
            parameter += 0.1 * torch.randn_like(parameter)
    inputs = example_inputs(model, batch=4, length=8, labels=True)
    export(model, inputs, folder)
    (folder / "plan.yaml").write_text(json.dumps(PLAN))
    program = ircli.load(folder / "model.pt2", plan=folder / "plan.yaml")
    ranks = ircli.partition(program)
    verdict = ircli.verify_ranks(ranks, program, checks=["structure", "comm", "proof"])
    got = ircli.run(ranks, ircli.load_tensors([folder / "model.pt2", folder / "inputs.npz"]))

    loss = model(**inputs).loss
    loss.backward()
    trained = {key: parameter for key, parameter in model.named_parameters() if parameter.grad is not None}
    change = max(parameter.grad.abs().max().item() for parameter in trained.values())
    errors = [np.abs(got[key] - (p - p.grad).detach().numpy()).max() / change for key, p in trained.items()]
    error = float(np.max([*errors, abs(got["out0"] / loss.item() - 1)]))
    return error, verdict.ok and verdict.checks["proof"] == "passed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"by default all of {', '.join(ARCHITECTURES)}")
    names = parser.parse_args().names or list(ARCHITECTURES)
    if unknown := [name for name in names if name not in ARCHITECTURES]:
        parser.error(f"unknown architecture {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    failed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            error, is_proved = check_step(name, Path(folder))
        agrees = error <= TOLERANCE
        outcome = f"{'ok' if agrees else 'MISMATCH'}, {'proved' if is_proved else 'NOT PROVED'}"
        print(f"{name:12} error {error:.1e}: {outcome}", flush=True)
        failed |= not (agrees and is_proved)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
