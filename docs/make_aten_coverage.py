"""Writes the share of Core ATen that is read into pytorch.md: ./dev python docs/make_aten_coverage.py

core_aten.json holds the overloads that PyTorch 2.13 tags as core, each with the names of its arguments.
"""

import json
import re
import textwrap
from pathlib import Path

from ircli.formats.pytorch.aten import Unsupported, find
from ircli.formats.pytorch.graph import is_folded

PAGE = Path(__file__).with_name("pytorch.md")
CORE = json.loads(Path(__file__).with_name("core_aten.json").read_text())
START, END = "<!-- Written by make_aten_coverage.py. -->", "<!-- End of what is written. -->"


def is_read(name):
    """A lowering takes all its arguments, or it works out a size. Reading a tensor's element is neither."""
    if name == "nonzero.default":  # its lowering needs the size of the result, which only a capture knows
        return False
    try:
        find(f"aten::{name}")[0].bind(dict.fromkeys(CORE[name]))
    except Unsupported:
        return is_folded(f"aten::{name}") and not name.startswith("_local_scalar_dense")
    return True


def page():
    others = [f"`{name.removesuffix('.default')}`" for name in CORE if not is_read(name)]
    read = len(CORE) - len(others)
    text = (
        f"ircli reads **{read} of the {len(CORE)}** Core ATen overloads of PyTorch 2.13 ({read / len(CORE):.0%}). "
        f"It does not read {', '.join(others)}."
    )
    return re.sub(f"{START}.*{END}", f"{START}\n{textwrap.fill(text, 120)}\n{END}", PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(page())
