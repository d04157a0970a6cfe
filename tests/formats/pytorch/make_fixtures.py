"""Exports the cases with PyTorch, and records its answers. Run this file to write the stored fixtures again."""

import io
import json
import re
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[2]))
from formats.pytorch.cases import CASES, FLOATS, GIVEN

# PyTorch cannot differentiate what it makes of them, or it erases their `no_grad`.
NO_GRADIENT_ONCE_DECOMPOSED = ("shapes", "layers", "writes", "control", "corners")

aten = torch.ops.aten
NAMES = {
    "torch": torch,
    "F": nn.functional,
    "aten": aten,
    "group_norm": aten.native_group_norm,
    "group_norm_backward": aten.native_group_norm_backward,
    "layer_norm_backward": aten.native_layer_norm_backward,
    "max_pool_backward": aten.max_pool2d_with_indices_backward,
}


class Case(nn.Module):
    def __init__(self, source, trained):
        super().__init__()
        *statements, expression = source.split("; ")
        self.code = compile("\n".join([*statements, f"results = ({expression})"]), "cases.txt", "exec")
        self.names = sorted(set(re.findall(r"(?<![\w.])[a-z]\w*", source)) & {*FLOATS, *GIVEN})
        for name in self.names:
            tensor = torch.randn(FLOATS[name]) if name in FLOATS else torch.tensor(GIVEN[name])
            setattr(self, name, nn.Parameter(tensor, trained) if tensor.is_floating_point() else nn.Buffer(tensor))

    def forward(self):
        scope = NAMES | {name: getattr(self, name) for name in self.names}
        exec(self.code, scope)
        return [scope["results"]] if torch.is_tensor(scope["results"]) else list(scope["results"])


class Family(nn.Module):
    """Returns a loss that weighs every element of every result differently, and then the results."""

    def __init__(self, sources, trained=True):
        super().__init__()
        torch.manual_seed(0)
        self.cases = nn.ModuleList(Case(source, trained) for source in sources)

    def forward(self):
        results = [case() for case in self.cases]
        self.owners = [index for index, tensors in enumerate(results) for _ in tensors]
        flat = [tensor for tensors in results for tensor in tensors]
        elements = torch.cat([torch.zeros(1), *(x.reshape(-1) for x in flat if x.requires_grad)])
        return (elements * torch.arange(len(elements)).sin()).sum(), *flat


def saved(exported):
    """The archive without what the reader has no use for, and with the stack traces' folders taken out."""
    raw, slim = io.BytesIO(), io.BytesIO()
    torch.export.save(exported, raw)
    with zipfile.ZipFile(raw) as source, zipfile.ZipFile(slim, "w") as target:
        for name in source.namelist():
            if "sample_inputs" not in name and "/.data/" not in name:
                data = source.read(name)
                if name.endswith("model.json"):
                    data = json.dumps(json.loads(data, object_hook=without_folders)).encode()
                target.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, 9)
    return slim.getvalue()


def without_folders(entry):
    entry.pop("from_node", None)
    if "stack_trace" in entry:
        frames = re.findall(r'File "(?:.*/(?=site-packages/)|.*/)?(.*)", line (\d+)', entry["stack_trace"])
        entry["stack_trace"] = "\n".join(f'File "{file}", line {line}, in forward' for file, line in frames[-2:])
    return entry


def array(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def family_fixture(family, decomposed=False):
    """The export, and PyTorch's results and gradients, keyed `case number:name`."""
    model = Family(CASES[family], trained=family != "backward")
    exported = torch.export.export(model, ())
    model()  # says which case each result belongs to
    owners = model.owners
    if decomposed:  # it answers for itself, since decomposing moves gradients at kinks
        exported = exported.run_decompositions()
        model = exported.module()
    loss, *results = model()
    answers = {f"{case}:out{index}": array(x) for index, (case, x) in enumerate(zip(owners, results), 1)}
    if loss.requires_grad and not (decomposed and family in NO_GRADIENT_ONCE_DECOMPOSED):
        loss.backward()
    for name, parameter in model.named_parameters():
        case = int(name.split(".")[1])
        if parameter.grad is not None and not (decomposed and "detach" in CASES[family][case]):  # which ircli restores
            answers[f"{case}:{name}.grad"] = array(parameter.grad)
    return saved(exported), answers


class Tied(nn.Module):
    """Tied, frozen, transposed and bf16 weights, a buffer that is written, a slice of a list, and dropout."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 4)
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        self.head = nn.Linear(4, 6, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.arange(12.0).view(3, 4).T[1:, 1:], requires_grad=False)
        self.half_precision = nn.Buffer(torch.tensor([1.5, -2.0], dtype=torch.bfloat16), persistent=False)
        self.seen = nn.Buffer(torch.tensor(10))

    def forward(self, ids):
        self.seen += ids.shape[0]
        hidden = self.embed(ids)
        for layer in self.layers[1:]:
            hidden = layer(hidden)
        ones = torch.ones(64)
        dropped = [nn.functional.dropout(ones, 0.5) for _ in range(2)]
        return self.head(hidden), None, self.frozen * self.half_precision, *dropped


class Dynamic(nn.Module):
    def forward(self, x, y):
        rows = x.shape[0]
        return (x + y[:rows]).view(rows * 2, -1) / rows**0.5, rows // 2


class Unreadable(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(4, 2, scale_grad_by_freq=True)

    def forward(self, x):
        stretched = (x * 1).unfold(0, 2, 2)
        stretched.add_(1)
        hidden = self.table.weight * 1
        hidden.detach().add_(1)
        return x.lgamma().lgamma() + 1, x.nonzero() + 1, self.table(x.long()), x * x.sum().item(), stretched, hidden


class Detaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))

    def forward(self, x):
        with torch.no_grad():
            constant = self.weight * 2
        return x * constant * self.weight.detach()


class Plugged(nn.Module):
    def forward(self, x):
        return torch.special.xlogy(x, x + 1)


def other_fixtures():
    export, x = torch.export.export, torch.ones(4, 2)
    rows = torch.export.Dim("rows", min=3, max=16)
    torch.manual_seed(0)
    yield "tied", export(Tied(), (torch.tensor([[0, 5], [2, 2]]),))
    yield "tied_decomposed", export(Tied(), (torch.tensor([[0, 5], [2, 2]]),)).run_decompositions()
    with torch.device("meta"):
        model, ids = Tied(), torch.tensor([[0, 5], [2, 2]])
    yield "meta", export(model, (ids,))
    yield "dynamic", export(Dynamic(), (x, torch.ones(6, 2)), dynamic_shapes=({0: rows}, {0: torch.export.Dim.DYNAMIC}))
    yield "unreadable", export(Unreadable(), (torch.ones(4),))
    yield "detach_decomposed", export(Detaching(), (x,)).run_decompositions()
    yield "same_example", export(Dynamic(), (x, x))
    yield "plugged", export(Plugged(), (x,))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(__file__).with_name("fixtures")
    for family in sys.argv[1:] or CASES:
        data, answers = family_fixture(family)
        (folder / f"{family}.pt2").write_bytes(data)
        np.savez_compressed(folder / f"{family}.npz", **answers)
    for name, exported in () if sys.argv[1:] else other_fixtures():
        (folder / f"{name}.pt2").write_bytes(saved(exported))
