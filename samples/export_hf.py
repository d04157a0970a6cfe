"""Does what `ircli export` does, in f32, together with example inputs and PyTorch's own outputs.

    python samples/export_hf.py distilbert/distilgpt2 -o gpt2

writes model.pt2, inputs.npz and expected.npz into the folder gpt2. Needs torch and transformers.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ircli.api.exporting import example_inputs, export_bytes, load_model


def export(model: Any, inputs: dict[str, torch.Tensor], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.pt2").write_bytes(export_bytes(model, inputs))
    np.savez(folder / "inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})
    if model.device.type != "meta":
        with torch.no_grad():
            outputs = torch.utils._pytree.tree_leaves(model(**inputs))
        np.savez(folder / "expected.npz", **{f"out{index}": tensor.numpy() for index, tensor in enumerate(outputs)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", help="a model on the hub, or a folder")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=16, help="tokens in a row")
    parser.add_argument("--labels", action="store_true", help="make the loss the first output, for a plan's `train`")
    parser.add_argument("--meta", action="store_true", help="load no weights: enough to partition, prove and report")
    args = parser.parse_args()
    model = load_model(args.name, weights=not args.meta, dtype="f32")
    export(model, example_inputs(model, args.batch, args.length, args.labels), args.output)


if __name__ == "__main__":
    main()
