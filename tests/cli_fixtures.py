"""Fixtures that run commands in an empty folder, and write programs there."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from ircli.cli import run_command


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IRCLI_TRACEBACK", "1")
    return lambda *arguments: Result(run_command(list(map(str, arguments))), *capsys.readouterr())


@pytest.fixture
def write(cli):
    """Writes a program in the text form. The first line of `body` is line 3."""

    def write(name, body, heading=""):
        Path(name).write_text(f"ircli 1\nprogram p {heading} {{\n{body.strip()}\n}}\n")
        return name

    return write


@pytest.fixture
def layers(write):
    """Writes Megatron's MLP, layer after layer, on dp=2, tp=2. Each layer all-reduces an f32[4, 16] over tp."""

    def layers(name, count, mesh="dp=2, tp=2"):
        lines = ["input h0 : f32[8@dp, 16]"]
        lines += [f"param up{i} : f32[16, 32@tp]\nparam down{i} : f32[32@tp, 16]" for i in range(count)]
        for i in range(count):
            ops = (f"a{i} = matmul(h{i}, up{i})", f"h{i + 1} = matmul(a{i}, down{i}) : f32[8@dp, 16]")
            lines += [f"{op} | in layers.{i}.mlp" for op in ops]
        return write(name, "\n".join([*lines, f"output y = h{count} : f32[8@dp, 16]"]), f"mesh({mesh})")

    return layers


@pytest.fixture
def model(write):
    """Writes a training step of equal MLP layers, with the mesh axes pp, dp and tp, each of size 1."""

    def model(count, batch=16):
        lines = [
            "plan stages = {axis: pp}",
            "plan train = {loss: loss, optimizer: {kind: adamw}}",
            f"input h0 : f32[{batch}@dp, 8]",
        ]
        lines += [f"param layers.{i}.up : f32[8, 16@tp]\nparam layers.{i}.down : f32[16@tp, 8]" for i in range(count)]
        for i in range(count):
            ops = (
                f"a{i} = matmul(h{i}, layers.{i}.up)",
                f"b{i} = tanh(a{i})",
                f"h{i + 1} = matmul(b{i}, layers.{i}.down)",
            )
            lines += [f"{op} | in layers.{i}" for op in ops]
        lines += [f"squares = square(h{count})", "loss = mean(squares)", "output loss"]
        return write("model.ir", "\n".join(lines), "mesh(pp=1, dp=1, tp=1)")

    return model
