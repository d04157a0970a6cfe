"""All that a release promises to keep, one fact per line. Run this to add what is new to interface.txt."""

import contextlib
import inspect
import io
import json
import pkgutil
import re
import tempfile
import typing
from pathlib import Path

import click

import ircli
from ircli.api.starters import starter_names
from ircli.cli import cli, run_command
from ircli.ir import REGISTRY
from ircli.pipeline import all_passes

PINNED = Path(__file__).with_name("interface.txt")
ROOT = Path(__file__).parents[2]
PROG, TRAIN = str(ROOT / "samples/prog.yaml"), str(ROOT / "samples/train.yaml")

# What the manual names below the top of the package: for plug-ins, and as members of results.
NAMED = {
    "ircli.ir": "Factors IllFormed Op OpDef Rewriter Seam Strip Sym TensorType dtypes lookup",
    "ircli.ir.OpDef": "types factors gradient decomposition local",
    "ircli.ir.Rewriter": "run visit keep replace stand_at",
    "ircli.ir.Builder": "emit",
    "ircli.ir.Sym": "shape ndim dtype reshape broadcast_to transpose astype sum",
    "ircli.ir.attrs": "AXES AXIS BOOL DTYPE FLOAT INT INTS STRING one_of",
    "ircli.ir.factors": "every_dim",
    "ircli.ops.elementwise": "equal log tanh where",
    "ircli.ops.collectives": "communication",
    "ircli.formats.pytorch": "lowering",
    "ircli.formats.stablehlo": "Unsupported lowering",
    "ircli.runtime": "Backend Job kernel random_inputs run_program simulate",
    "ircli.runtime.Backend": "upload download cast layout run_ranks simulated",
    "ircli.Pass": "run",
    "ircli.RankPass": "run_for",
    "ircli.Stage": "name program",
}
RESULTS = {
    "Program": (lambda program: program, "name rank world mesh inputs ops outputs walk replace"),
    "verify_program": (ircli.verify_program, "ok exit_code checks findings conclusion to_json"),
    "report_cost": (ircli.report_cost, "recv_bytes check_recv check_memory to_html to_json"),
    "report_partition": (ircli.report_partition, "render"),
    "diff": (lambda program: ircli.diff(program, program), "equal to_text to_json"),
    "inspect": (lambda _: ircli.inspect(PROG), "totals patterns unmatched_params unsupported error to_json"),
    "IrcliError": (lambda _: ircli.InputError(""), "message location hint exit_code"),
}
# Below these keys stand the user's own names.
OPEN_KEYS = ("mesh", "dims", "options", "attrs", "groups", "coordinates", "recv_bytes_by_axis")


def callable_facts(name, value):
    yield name
    if isinstance(value, type) and issubclass(value, ircli.IrcliError):
        yield f"{name} exits {value.exit_code}"
    if not inspect.isfunction(value):
        return
    for index, parameter in enumerate(inspect.signature(value).parameters.values()):
        if unpacked := re.fullmatch(r"Unpack\[(\w+)\]", str(parameter.annotation)):
            yield from (f"{name}(*, {key}=)" for key in typing.get_type_hints(value.__globals__[unpacked[1]]))
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}(*, {parameter.name}{'=' * (parameter.default is not parameter.empty)})"
        elif parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({index}: {parameter.name}{'=' * (parameter.default is not parameter.empty)})"


def python_facts():
    for owner, names in {"ircli": " ".join(ircli.__all__), **NAMED}.items():
        for name in names.split():
            yield from callable_facts(f"{owner}.{name}", getattr(pkgutil.resolve_name(owner), name))
    for what, (make, members) in RESULTS.items():
        result = make(ircli.load(PROG))
        yield from (f"{what} has {member}" for member in members.split() if hasattr(result, member))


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
    yield from keys(printed("report", *planned), "json report")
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
    findings = (ROOT / "docs/verify.md").read_text().partition("## Findings")[2]
    first_cells = " ".join(re.findall(r"(?m)^\| ([^|]*)", findings))
    yield from (f"finding {code}" for code in re.findall(r"`([a-z-]+)`", first_cells))


def facts():
    return {*python_facts(), *command_facts(), *json_facts(), *named_facts()}


if __name__ == "__main__":
    earlier = PINNED.read_text().splitlines() if PINNED.exists() else ()
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted({*earlier, *facts()})))
