"""Applies a plan to a program as it is read."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ircli.formats.detect import read_all
from ircli.formats.dropout_masks import add_iteration_steps
from ircli.formats.options import NO_OPTIONS, ReadOptions
from ircli.formats.plan.overrides import NO_OVERRIDES, Overrides, load_plan
from ircli.formats.plan.patterns import NameTable, inputs_by_name, module_paths, recompute_policies
from ircli.formats.plan.schema import check_complete
from ircli.formats.plan.trained import mark_trained
from ircli.ir import IllFormed, Input, Layout, Mesh, Program, Rewriter
from ircli.ir.plan import Plan
from ircli.ir.rewriting.calls import inline_written_calls
from ircli.support.errors import InputError, Location, suggest
from ircli.support.warning_policy import warn


def load(
    path: str | Path,
    plan_path: str | Path | None = None,
    settings: Sequence[str] = (),
    options: ReadOptions = NO_OPTIONS,
) -> list[Program]:
    """The programs at `path`. A whole program has the plan applied."""
    overrides = load_plan(plan_path, settings)
    return [apply_plan(program, overrides) for program in read_on_mesh(path, overrides, options)]


def read_on_mesh(path: str | Path, overrides: Overrides, options: ReadOptions) -> list[Program]:
    """The programs at `path` on the plan's mesh and at its sizes."""
    options = add_plan_options(options, overrides)
    programs = read_all(path, options)
    for program in programs:
        if options.mesh and program.rank is None and program.named_meshes():
            warn(
                "listed-mesh",
                "values on meshes that list their ranks stay there, whatever mesh is given",
                Location(program.source),
            )
    return programs


def add_plan_options(options: ReadOptions, overrides: Overrides) -> ReadOptions:
    """With the plan's `mesh` and `dims`, over which the options' own win."""
    plan = overrides.merge()
    locations = {name: plan.where("dims", name) for name in plan.dims if name not in options.dims}
    mesh, dims = {**plan.mesh, **options.mesh}, {**plan.dims, **options.dims}
    return options._replace(mesh=mesh, dims=dims, dim_locations=locations)


def apply_plan(program: Program, overrides: Overrides = NO_OVERRIDES) -> Program:
    """Applies `shard` and `train.params` to the inputs, and leaves the other keys, checked, in `Program.plan`.

    The plan's mesh and sizes are not applied here: the reader needs them, so they go into `ReadOptions`.
    """
    if program.rank is not None:
        return program
    plan = overrides.merge(program.plan)
    if plan.shard:
        program = _shard_inputs(program, plan)
    if "params" in plan.train.given:
        program = mark_trained(program, plan.train)
        plan = plan.without_train("params")
    check_complete(plan)
    _check_axes(program.mesh, plan)
    _check_names(program, plan)
    return add_iteration_steps(program).replace(plan=plan.without("dims", "mesh", "shard"))


def _shard_inputs(program: Program, plan: Plan) -> Program:
    by_name = inputs_by_name(program)
    names, chosen = NameTable(by_name), dict[int, str]()
    for pattern in plan.shard:
        for name in names.require(pattern, "input or parameter", plan.where("shard", pattern)):
            for index in by_name[name]:
                chosen.setdefault(index, pattern)
    rewriter, inputs = Rewriter(program), list(program.inputs)
    for index, pattern in chosen.items():
        entry = inputs[index]
        try:
            type_ = entry.value.tensor.laid_out(_input_layout(entry, plan.shard[pattern], program.mesh))
        except IllFormed as error:
            message = f"{pattern!r} cannot shard {entry.name} ({entry.value.type.bare}): {error.message}"
            raise InputError(message, plan.where("shard", pattern), error.hint) from None
        inputs[index] = entry.with_value(rewriter.retype(entry.value, type_))
    return rewriter.run().replace(inputs=tuple(inputs))


def _input_layout(entry: Input, shard: Sequence[object], mesh: Mesh) -> Layout:
    """A pattern says how an input is sharded. Its mesh and its partial axes stay as the program has them."""
    old = entry.value.layout or Layout(mesh)
    return Layout(old.mesh, Layout.parse(old.mesh, shard).dims, old.partial)


def _check_axes(mesh: Mesh, plan: Plan) -> None:
    uses: dict[tuple[str, ...], Sequence[object]] = {}
    if plan.stages:
        uses["stages", "axis"] = [plan.stages.axis]
    uses["train", "zero", "axis"] = plan.train.zero.axis
    uses["train", "regather"] = plan.train.regather
    parallel = plan.parallel
    uses["parallel", "data"] = parallel.data
    for role, axis in (("context", parallel.context), ("tensor", parallel.tensor), ("expert", parallel.expert)):
        uses["parallel", role] = [axis]
    for pattern, shard in plan.activations.items():
        uses["activations", pattern] = shard
    for path, axes in uses.items():
        try:
            Layout.parse(mesh, axes)
        except IllFormed as error:
            raise InputError(f"{'.'.join(path)}: {error.message}", plan.where(*path), error.hint) from None


def _check_names(program: Program, plan: Plan) -> None:
    loss, outputs = plan.train.loss, [output.name for output in program.outputs]
    if loss is not None and loss not in outputs and all(value.name != loss for value in program.values()):
        message = f"the loss {loss!r} is no output or value of the program"
        raise InputError(message, plan.where("train", "loss"), suggest(loss, outputs))
    patterns = [(port.rpartition(":")[0], plan.where("activations", port)) for port in plan.activations]
    if plan.stages and plan.stages.starts:
        patterns += [(start, plan.stages.where("starts", i)) for i, start in enumerate(plan.stages.starts)]
    policies = recompute_policies(program, plan.train.recompute)
    for index, entry in enumerate(plan.train.recompute):
        if entry not in policies:
            patterns.append((entry, plan.train.where("recompute", index)))
    modules = NameTable(module_paths(inline_written_calls(program)) if patterns else ())
    for pattern, location in patterns:
        modules.require(pattern, "module of the program", location)
