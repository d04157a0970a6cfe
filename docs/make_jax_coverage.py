"""Writes the table of ops in jax.md from the reader's lowerings: ./dev python docs/make_jax_coverage.py"""

import json
import re
import textwrap
from pathlib import Path

import ircli.formats.stablehlo  # noqa: F401
from ircli.formats.stablehlo.registry import LOWERINGS

PAGE = Path(__file__).with_name("jax.md")
OP_NAMES = Path(__file__).parent.parent / "tests/formats/stablehlo/fixtures/op_names.json"
START, END = "<!-- Written by make_jax_coverage.py -->", "<!-- End of what make_jax_coverage.py writes -->"


def listed(names, prefix=""):
    return ", ".join(f"`{name.removeprefix(prefix)}`" for name in sorted(names) if name.startswith(prefix))


def current_page():
    known = json.loads(OP_NAMES.read_text())
    read = {name for name in known["ops"] if name in LOWERINGS} | {"stablehlo.return", "stablehlo.custom_call"}
    share = (
        f"ircli reads **{len(read)} of the {len(known['ops'])} ops** ({len(read) / len(known['ops']):.0%}) of "
        f"StableHLO {known['version']}, as JAX {known['jax']} lists them. An op counts if it has a lowering; "
        "`custom_call` is read for the targets below."
    )
    rows = {
        "StableHLO, read": listed(read, "stablehlo."),
        "StableHLO, not read": listed(set(known["ops"]) - read, "stablehlo."),
        "CHLO": listed(LOWERINGS, "chlo."),
        "Shardy": listed(LOWERINGS, "sdy."),
        "custom calls": listed(LOWERINGS, "@"),
    }
    table = "| | ops |\n|---|---|\n" + "".join(f"| {title} | {names} |\n" for title, names in rows.items())
    section = f"{START}\n{textwrap.fill(share, 120)}\n\n{table}{END}"
    return re.sub(f"{START}.*{END}", lambda _: section, PAGE.read_text(), flags=re.DOTALL)


if __name__ == "__main__":
    PAGE.write_text(current_page())
