"""The generated pages of the manual are up to date and complete."""

import inspect
import runpy
from pathlib import Path

import pytest

import ircli.ops
from ircli.ir import OpDef

DOCS = Path(__file__).parents[2] / "docs"
PAGES = runpy.run_path(str(DOCS / "make_reference.py"))["PAGES"]


@pytest.mark.parametrize("file", PAGES)
def test_page_is_current(file):
    assert (DOCS / file).read_text() == PAGES[file](), "run docs/make_reference.py"


def test_every_op_is_in_the_reference():
    families = [vars(family).values() for family in vars(ircli.ops).values() if inspect.ismodule(family)]
    page = (DOCS / "ops.md").read_text()
    assert not [op for family in families for op in family if isinstance(op, OpDef) and f"`{op.name}(" not in page]
