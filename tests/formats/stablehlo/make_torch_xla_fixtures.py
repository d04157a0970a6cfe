"""Writes the fixtures `torch_xla_*` with PyTorch/XLA 2.9: python tests/formats/stablehlo/make_torch_xla_fixtures.py"""

import os
import re
from pathlib import Path

os.environ.update(PJRT_DEVICE="CPU", CPU_NUM_DEVICES="8", XLA_HLO_DEBUG="1", XLA_IR_DEBUG="1")

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch import nn

FOLDER = Path(__file__).resolve().parent / "fixtures"


def write(name, outputs):
    """Source locations keep a file's name or its path within a package."""
    text = re.sub(r"= /\S*site-packages/", "= /site-packages/", xm.get_stablehlo(outputs))
    text = re.sub(r"= /(?!site-packages/)\S*/", "= /", text)
    _, args = torch_xla._XLAC._get_tensors_xla_device_data_node(outputs)
    arrays = {
        f"{prefix}{index}": x.detach().cpu().numpy()
        for prefix, tensors in (("arg", args), ("out", outputs))
        for index, x in enumerate(tensors)
    }
    np.savez_compressed(FOLDER / f"torch_xla_{name}.npz", printed=np.bytes_(text), **arrays)


def step(model, x):
    loss = model(x).pow(2).mean()
    loss.backward()
    return [loss, *(p - 0.37 * p.grad for p in model.parameters())]


def main():
    torch_xla.runtime.use_spmd()
    torch.manual_seed(0)
    device, mesh = torch_xla.device(), xs.Mesh(np.array([3, 1, 2, 0, 7, 6, 4, 5]), (2, 4), ("dp", "tp"))

    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(device)
    tokens = torch.randn(4, 3, 8).to(device)
    xs.mark_sharding(tokens, mesh, ("dp", None, None))
    xs.mark_sharding(mlp[1].weight, mesh, ("tp", None))
    xs.mark_sharding(mlp[3].weight, mesh, (None, "tp"))
    write("mlp_step", step(mlp, tokens))

    layers = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Tanh(), nn.MaxPool2d(2), nn.GroupNorm(2, 4), nn.ELU()
    net, images = nn.Sequential(*layers).to(device), torch.randn(8, 2, 4, 4).to(device)
    xs.mark_sharding(images, mesh, (("dp", "tp"), None, None, None))
    write("norms_step", step(net, images))
    write("norms_eval", [net.eval()(images)])


if __name__ == "__main__":
    main()
