"""One layer of each kind is lowered, and copied for the others. That must give what lowering them all gives."""

import numpy as np
import pytest

import ircli
from ircli.formats.pytorch.templates import Templates

torch = pytest.importorskip("torch")
nn = torch.nn

LAYERS, ODD = 6, 4


class Layer(nn.Module):
    def __init__(self, kind, is_odd):
        super().__init__()
        self.kind, self.is_odd = kind, is_odd
        self.linear = nn.Linear(4, 4).requires_grad_(not (is_odd and kind == "frozen"))
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x, shared):
        kind, y = self.kind, torch.tanh(self.linear(x)) + shared.reshape(2, 4)
        if kind == "constant":
            return y * (3 if self.is_odd else 2)
        if kind == "sign of zero":
            return y + torch.atan2(torch.full_like(y, -0.0 if self.is_odd else 0.0), -1 - y * y)
        if kind == "operand":
            return y - x if self.is_odd else x - y
        if kind == "detached":
            return y + self.linear.bias.detach() if self.is_odd else y + self.linear.bias.view(4)
        if kind == "frozen":
            return y + self.linear.bias.detach()
        if kind == "in place":
            return x.add_(y.detach())
        if kind == "buffer":
            return y + self.count.add_(1)
        if kind == "view":
            return y.view(4, 2).view(2, 4)
        if kind == "reshaped twice":
            return (y.reshape(4, 2) + x.reshape(4, 2)).reshape(2, 4).clone()
        if kind == "dropout":
            return nn.functional.dropout(y, 0.5)
        return y


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        self.layers = nn.ModuleList(Layer(kind, index == ODD) for index in range(LAYERS))

    def forward(self, x):
        x, shared, states = x + 1, (x * 2).reshape(8), []
        for layer in self.layers:
            states.append(x := layer(x, shared))
            if self.kind == "shared is written" and layer.is_odd:
                shared.mul_(2)
        if self.kind == "state is written":
            states[3].mul_(2)
        return x, states[3] + states[2]


@pytest.mark.parametrize(
    ("kind", "copies"),
    [
        *((kind, 4) for kind in ("plain", "state is written")),
        *((kind, 3) for kind in ("constant", "sign of zero", "operand", "detached", "frozen", "shared is written")),
        *((kind, 0) for kind in ("in place", "buffer", "view", "reshaped twice", "dropout")),
    ],
)
def test_copies_are_what_lowering_gives(kind, copies, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model, x = Model(kind), torch.randn(2, 4)
    torch.export.save(torch.export.export(model, (x,)), path := tmp_path / "model.pt2")
    copied, copy = [], Templates._copy
    monkeypatch.setattr(Templates, "_copy", lambda *args: copied.append(copy(*args)))
    program = ircli.load(path)
    assert len(copied) == copies
    monkeypatch.setattr(Templates, "_fits", lambda *_: False)
    assert ircli.write(program) == ircli.write(ircli.load(path))
    if kind != "dropout":
        got = ircli.run(program, {**ircli.load_tensors(path), "x": x.numpy()})
        for index, wanted in enumerate(model(x)):
            np.testing.assert_allclose(got[f"out{index}"], wanted.detach(), atol=1e-5)
