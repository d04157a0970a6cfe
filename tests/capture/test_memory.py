"""Writes through views keep their offsets: a rank's values, run as IR, are those that PyTorch has."""

import random

import numpy as np
import pytest

import ircli
from ircli.ir import Input, Output, Program

torch = pytest.importorskip("torch")


def random_view(rng, base):
    view = base.view(rng.choice([(24,), (4, 6), (2, 3, 4)]))
    view = view[tuple(slice(rng.randrange(size), None, rng.choice([1, 1, 2])) for size in view.shape)]
    return view.permute(rng.sample(range(view.ndim), view.ndim))


@pytest.mark.parametrize("seed", range(40))
def test_reads_after_writes(seed):
    from ircli.capture.pytorch.functionalize import Memory
    from ircli.capture.pytorch.tensors import type_of
    from ircli.formats.pytorch.aten.history import Recorder

    rng, builder, base = random.Random(seed), Recorder(), torch.zeros(24)
    memory, inputs, tensors, outputs, expected = Memory(builder), [], {}, [], {}
    for number in range(5):
        view = random_view(rng, base) if number else base
        inputs.append(Input(f"x{number}", builder.value(type_of(view), f"x{number}")))
        tensors[f"x{number}"] = view.copy_(torch.rand(view.shape)).numpy().copy()
        memory.write(view, builder.sym(inputs[-1].value))
    for number, view in enumerate([base, base[3:17], base.view(4, 6)[1:, 2:5].T, base.view(4, 6)[:1].expand(2, 6)]):
        outputs.append(Output(f"y{number}", memory.read(view).value))
        expected[f"y{number}"] = view.numpy()
    got = ircli.run(Program("p", tuple(inputs), tuple(builder.ops), tuple(outputs)), tensors)
    for name in expected:
        np.testing.assert_array_equal(got[name], expected[name])
