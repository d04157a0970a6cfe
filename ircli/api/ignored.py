"""Refuses the options of reading that can take no effect on what was read."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ircli.formats.detect import read_all
from ircli.formats.native.sizes import sizes_in_use
from ircli.formats.options import ReadOptions
from ircli.formats.plan.overrides import PATTERN_SECTIONS, Overrides, Setting
from ircli.ir import Program
from ircli.support.errors import InputError, Location, suggest


def refuse_on_ranks(ranks: Sequence[Program], overrides: Overrides, options: ReadOptions) -> None:
    """Layouts, sizes and the plan are settled in a rank program. Only a Paddle dump can still have a dynamic size."""
    given = {
        "--plan": overrides.files,
        "--set": overrides.settings,
        "--mesh": options.mesh,
        "--dim": options.dims,
        "--shape": options.shapes and not any(_is_dynamic_dump(program, options) for program in ranks),
    }
    for option, value in given.items():
        if value:
            message = f"{option} can take no effect on a rank program, whose sizes, layouts and plan are settled"
            hint = "leave it out, or give it with the whole program"
            raise InputError(message, Location(ranks[0].source), hint)


def _is_dynamic_dump(program: Program, options: ReadOptions) -> bool:
    from ircli.formats.paddle.process_groups import find_rank_context

    try:
        if find_rank_context(program.source):
            read_all(Path(program.source), ReadOptions(whole=options.whole))
    except InputError:  # it was read with --shape, and cannot be without
        return True
    return False


def refuse_idle_sizes(programs: Sequence[Program], options: ReadOptions) -> None:
    """Whatever a reader made of them, each size must have reached one of the `programs`, which are whole programs."""
    where = Location(programs[0].source)
    in_use = {name for program in programs for name in sizes_in_use(program)} if options.dims else set()
    for name in options.dims:
        if name not in in_use:
            hint = suggest(name, in_use) if in_use else "leave it out; --shape fixes a dynamic input"
            raise options.refuse_dim(name, "this can take no effect, since no input or op has this size", where, hint)
    inputs = {name for program in programs for entry in program.inputs for name in (entry.name, *entry.aliases)}
    options.check_shape_names(inputs, where)


def refuse_idle_mesh(programs: Sequence[Program], overrides: Overrides, options: ReadOptions) -> None:
    """`programs` are whole programs, and have their plan."""
    if (options.mesh or overrides.mesh) and all(map(_is_on_listed_meshes, programs)):
        message = "the mesh that is given can take no effect: every value lies on a mesh that lists its ranks"
        raise InputError(message, Location(programs[0].source), "leave it out; such meshes cannot be resized")


def _is_on_listed_meshes(program: Program) -> bool:
    if not program.named_meshes() or not all(entry.value.layout for entry in program.inputs):
        return False
    names_axes = (
        program.plan.stages or {"activations", "parallel"} & {*program.plan.given} or "zero" in program.plan.train.given
    )
    return not names_axes and all(layout.mesh.root.name for layout in program.layouts())


def refuse_idle_settings(programs: Sequence[Program], overrides: Overrides) -> None:
    """Users name the keys of these sections themselves, so only the effect shows a slip. `programs` lack the plan."""
    for index, setting in enumerate(overrides.settings):
        if not setting.is_flag or setting.path[0] not in ("dims", "mesh", *PATTERN_SECTIONS):
            continue
        if setting.value is None:
            before = Overrides(overrides.settings[:index])
            known = {key for program in programs for key in _keys_beside(setting, program, before)}
            if setting.path[-1] not in known:
                hint = "null removes a key of the plan, and not a mesh or a layout that the program itself has"
                raise InputError("this can take no effect: the plan has no such key", setting.location, hint)
        elif setting.path[0] in PATTERN_SECTIONS and all(
            _is_shadowed(setting, program, overrides) for program in programs
        ):
            message = "this can take no effect: patterns that come before it take all that it matches"
            raise InputError(message, setting.location, "`ircli inspect` shows what each pattern matches")


def _keys_beside(setting: Setting, program: Program, overrides: Overrides) -> Iterable[str]:
    keys = overrides.merge(program.plan).to_table()
    return list(keys.get(setting.path[0], ()) if setting.path[1:] else keys)


def _is_shadowed(setting: Setting, program: Program, overrides: Overrides) -> bool:
    from ircli.report.inspect.matches import match_patterns

    found = match_patterns(program, overrides.merge(program.plan))
    return any(each.shadowed and not each.matched for each in found if (each.key, each.pattern) == setting.path)
