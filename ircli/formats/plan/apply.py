"""Plans: how to distribute a program without editing it. `load` reads a program together with its plan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ircli.formats.detect import read_all
from ircli.formats.dropout_masks import add_iteration_steps
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.plan.overrides import NO_PLAN, Plan, load_plan
from ircli.formats.plan.patterns import inputs_by_name, match_names, module_paths
from ircli.formats.plan.schema import check_complete, checked_keys
from ircli.formats.plan.trained import mark_trained
from ircli.ir import IllFormed, Input, Layout, Mesh, Program, Rewriter
from ircli.support.documents.located import Items, Table, locate_data
from ircli.support.errors import InputError, Location, suggest, warn

__all__ = ["Plan", "apply_plan", "load", "load_plan", "locate_key", "merged_keys", "read_for"]


def load(
    path: str | Path,
    plan_path: str | Path | None = None,
    settings: Sequence[str] = (),
    options: ReadOptions = NO_OPTIONS,
) -> list[Program]:
    """The programs at `path`, each whole one with the plan applied."""
    plan = load_plan(plan_path, settings)
    return [apply_plan(program, plan) for program in read_for(plan, path, options)]


def read_for(plan: Plan, path: str | Path, options: ReadOptions) -> list[Program]:
    """The programs at `path` on the plan's mesh, over which `options.mesh` wins."""
    options = options._replace(mesh={**plan.mesh, **options.mesh})
    programs = read_all(path, options)
    for program in programs:
        if options.mesh and program.rank is None and program.named_meshes():
            warn("values on meshes that list their ranks stay there, whatever mesh is given", Location(program.source))
    return programs


def merged_keys(program: Program, plan: Plan) -> Table:
    """The keys that stand in the program, checked, with those of `plan` over them."""
    file = Location(program.source)
    own = program.plan if isinstance(program.plan, Table) else locate_data(program.plan, file)
    return plan.over(checked_keys(own, file))


def apply_plan(program: Program, plan: Plan = NO_PLAN) -> Program:
    """Applies `shard` and `train.params` to the inputs, and leaves the other keys, checked, in `Program.plan`.

    The plan's mesh is not applied here: the reader needs it, so it goes into `ReadOptions`.
    """
    if program.rank is not None:
        return program.replace(plan=merged_keys(program, NO_PLAN))
    keys = merged_keys(program, plan)
    keys.pop("mesh", None)
    if patterns := keys.pop("shard", None):
        program = _sharded(program, patterns)
    if "params" in keys.get("train", ()):
        program = mark_trained(program, keys["train"].pop("params"), "loss" in keys["train"])
        if not keys["train"]:
            del keys["train"]
    check_complete(keys)
    _check_axes(program.mesh, keys)
    _check_names(program, keys)
    return add_iteration_steps(program).replace(plan=keys)


def locate_key(plan: Mapping[str, Any], *path: str | int) -> Location | None:
    """The file and line of a key of `Program.plan`, as in `where(program.plan, "train", "loss")`."""
    location = None
    value: Any = plan
    for key in path:
        if isinstance(value, Table | Items):  # a pass may have put a plain copy in its place
            location = value.where(key)
        entries = dict(enumerate(value)) if isinstance(value, list) else value
        value = entries.get(key) if isinstance(entries, Mapping) else None
    return location


def _sharded(program: Program, patterns: Table) -> Program:
    by_name = inputs_by_name(program)
    chosen: dict[int, str] = {}
    for pattern in patterns:
        for name in match_names(pattern, by_name, "input or parameter", patterns.where(pattern)):
            for index in by_name[name]:
                chosen.setdefault(index, pattern)
    rewriter, inputs = Rewriter(program), list(program.inputs)
    for index, pattern in chosen.items():
        entry = inputs[index]
        try:
            type_ = entry.value.tensor.laid_out(_input_layout(entry, patterns[pattern], program.mesh))
        except IllFormed as error:
            message = f"{pattern!r} cannot shard {entry.name} ({entry.value.type.bare}): {error.message}"
            raise InputError(message, patterns.where(pattern), error.hint) from None
        inputs[index] = entry._replace(value=rewriter.retype(entry.value, type_))
    return rewriter.run().replace(inputs=tuple(inputs))


def _input_layout(entry: Input, shard: Sequence[object], mesh: Mesh) -> Layout:
    """A pattern says how an input is cut. Where it lies and what is pending stay as the program has them."""
    old = entry.value.layout or Layout(mesh)
    return Layout(old.mesh, Layout.parse(old.mesh, shard).dims, old.partial)


def _check_axes(mesh: Mesh, keys: Table) -> None:
    uses: list[tuple[Sequence[object], tuple[str, ...]]] = []
    if "stages" in keys:
        uses.append(([keys["stages"]["axis"]], ("stages", "axis")))
    if "zero" in keys.get("train", ()):
        uses.append((keys["train"]["zero"]["axis"], ("train", "zero", "axis")))
    uses += [(shard, ("activations", pattern)) for pattern, shard in keys.get("activations", {}).items()]
    for axes, path in uses:
        try:
            Layout.parse(mesh, axes)
        except IllFormed as error:
            raise InputError(f"{'.'.join(path)}: {error.message}", locate_key(keys, *path), error.hint) from None


def _check_names(program: Program, keys: Table) -> None:
    train = keys.get("train", {})
    outputs = [output.name for output in program.outputs]
    if "loss" in train and train["loss"] not in outputs and all(v.name != train["loss"] for v in program.values()):
        message = f"the loss {train['loss']!r} is no output or value of the program"
        raise InputError(message, train.where("loss"), suggest(train["loss"], outputs))
    patterns = [(key.rpartition(":")[0], keys["activations"].where(key)) for key in keys.get("activations", ())]
    for listed in (keys.get("stages", {}).get("starts"), train.get("recompute")):
        patterns += listed.located() if listed else ()
    modules = module_paths(program) if patterns else ()
    for pattern, location in patterns:
        match_names(pattern, modules, "module of the program", location)
