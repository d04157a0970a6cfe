"""Loads what make_fixtures.py and make_torch_xla_fixtures.py stored."""

import os
from pathlib import Path

import numpy as np

from ircli.formats import ReadOptions, parse_program

STORED = Path(__file__).parent / "fixtures"
FOLDER = Path(os.environ.get("IRCLI_JAX_FIXTURES", STORED))
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))


class Fixture:
    def __init__(self, name, folder=STORED):
        with np.load(folder / f"{name}.npz") as stored:
            self.inputs = {key: stored[key] for key in stored if key.startswith("arg")}
            self.expected = {key: stored[key] for key in stored if key.startswith("out")}
            self.texts = {key: stored[key].item().decode() for key in stored if not key.startswith(("arg", "out"))}
        self.name = name

    def program(self, form="printed", **options):
        shapes = {name: x.shape for name, x in self.inputs.items()}
        return parse_program(self.texts[form], f"{self.name}.mlir", ReadOptions(fallback_shapes=shapes, **options))

    def check(self, outputs):
        assert outputs.keys() == self.expected.keys()
        for name, expected in self.expected.items():
            got = outputs[name].astype("f4") if outputs[name].dtype.name == "bfloat16" else outputs[name]
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5, err_msg=name, strict=True)
            else:
                np.testing.assert_array_equal(got, expected, err_msg=name, strict=True)
