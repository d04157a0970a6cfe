"""The commands, flags, ops, passes, findings, warnings and JSON keys that a release keeps, one fact per line.

Run this to add what is new to interface.txt. The Python API is kept by tests/docs, which runs the manual's code.
"""

import contextlib
import io
import json
import re
import tempfile
from pathlib import Path

import click

import ircli
from ircli.api.starters import starter_names
from ircli.cli import cli, run_command
from ircli.ir import REGISTRY
from ircli.pipeline import all_passes
from ircli.support.warning_policy import CODES

PINNED = Path(__file__).with_name("interface.txt")
ROOT = Path(__file__).parents[2]
PROG, TRAIN = str(ROOT / "samples/prog.yaml"), str(ROOT / "samples/train.yaml")

# Below these keys stand the user's own names.
OPEN_KEYS = ("mesh", "dims", "options", "attrs", "groups", "coordinates", "recv_bytes_by_axis")
OPEN_KEYS += ("plan", "op_counts", "rates")


def command_facts():
    for name in cli.list_commands(None):
        for parameter in cli.get_command(None, name).params:
            if isinstance(parameter, click.Option):
                yield from (f"ircli {name} {flag}" for flag in parameter.opts + parameter.secondary_opts)
            yield from (f"ircli {name} takes {choice}" for choice in getattr(parameter.type, "choices", ()))


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        run_command([*map(str, arguments), "--json"])
    return json.loads(output.getvalue())


def keys(document, path):
    if isinstance(document, list):
        for entry in document:
            yield from keys(entry, path + "[]")
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            if key not in OPEN_KEYS:
                yield from keys(value, f"{path}.{key}")


def json_facts():
    planned = (PROG, "--plan", TRAIN, "--set", "train.micro_batches=2", "--set", "shard.x=[dp, null]")
    with tempfile.TemporaryDirectory() as folder:
        run_command(["partition", PROG, "--all-ranks", "-q", "-o", folder, "--report", f"{folder}/r.json"])
        yield from keys(json.loads(Path(folder, "r.json").read_text()), "json partition")
        Path(folder, "rank3.ir").unlink()
        yield from keys(printed("verify", folder), "json verify")
        Path(folder, "old.json").write_text(json.dumps(printed("report", PROG) | {"stages": []}))
        yield from keys(printed("report", *planned, "--baseline", f"{folder}/old.json"), "json report")
    yield from keys(printed("inspect", *planned), "json inspect")
    yield from keys(printed("inspect", ROOT / "tests/formats/pytorch/fixtures/unreadable.pt2"), "json inspect")
    for only in ((), ("--only", "comm")):
        yield from keys(printed("diff", PROG, ROOT / "samples/transformer.ir", *only), "json diff")
    for topic in ("ops", "passes", "pipelines", "kernels", "clusters"):
        yield from keys(printed("list", topic), f"json list {topic}")


def named_facts():
    """What programs, pipelines and scripts call by name."""
    for name, op in REGISTRY.items():
        yield f"op {name}"
        yield from (f"op {name} {attr}=" for attr in op.attrs)
    for name, step in all_passes().items():
        yield f"pass {name}"
        yield from (f"pass {name} {option}=" for option in dict(step.options()))
    yield from (f"{topic[:-1]} {row['name']}" for topic in ("pipelines", "clusters") for row in ircli.listing(topic))
    yield from (f"starter {name}" for name in starter_names())
    yield from (f"warning {code}" for code in CODES)
    findings = (ROOT / "docs/verify.md").read_text().partition("## Findings")[2]
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", findings))
    yield from (f"finding {code}" for code in re.findall(r"`([a-z-]+)`", first_cells))


def facts():
    return {*command_facts(), *json_facts(), *named_facts()}


if __name__ == "__main__":
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else ()
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted({*earlier, *facts()})))
