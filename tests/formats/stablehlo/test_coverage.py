"""The manual's table of ops is current, and the fixtures use what it says is read."""

import re
import runpy
from pathlib import Path

import numpy as np
from formats.stablehlo.jax_fixtures import STORED, Fixture

from ircli.formats.stablehlo.registry import LOWERINGS

DOCS = Path(__file__).parents[3] / "docs"


def test_the_table_is_current():
    page = runpy.run_path(str(DOCS / "make_jax_coverage.py"))["current_page"]()
    assert "ops** (" in page
    assert (DOCS / "jax.md").read_text() == page, "run docs/make_jax_coverage.py"


def test_every_stablehlo_op_that_is_read_is_tested():
    texts = [Fixture(path.stem).texts["printed"] for path in STORED.glob("*.npz")]
    texts += [Path(__file__).with_name(name).read_text() for name in ("test_reading.py", "test_xla_forms.py")]
    texts += [np.load(path)["text"].tobytes().decode() for path in Path(__file__).with_name("shard_map").glob("*.npz")]
    used = set(re.findall(r"stablehlo\.\w+", "".join(texts)))
    assert {name for name in LOWERINGS if name.startswith("stablehlo.")} <= used
