"""The text that `ircli inspect` prints. Repeated layers are grouped."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from rich.text import Text

from ircli.ir.boxes import format_box
from ircli.report.inspect.inspection import Inspection, Port
from ircli.report.inspect.matches import Match
from ircli.report.layer_names import Families, module_tree
from ircli.report.layout_text import describe_mesh, describe_shard
from ircli.report.terminal import Page
from ircli.sharding.roles import Derived
from ircli.support.text import format_count, name_ranks
from ircli.support.units import format_bytes

_MOST_LABELS = 4


def render_inspection(inspection: Inspection) -> Text:
    page, totals = Page(), inspection.totals
    ports = [*inspection.inputs, *inspection.params, *inspection.outputs, *inspection.updates]
    names = [name for port in ports for name in (port.name, *port.aliases)]
    names += [module + side for module in inspection.modules for side in ("", ":in", ":out")]
    families = Families(names)
    _title(page, inspection, totals["ops"])
    held = f"{format_count(len(inspection.params), 'tensor')}, {format_count(totals['param_elements'], 'element')}"
    held += f" ({totals['trained_elements']:,} trained), {format_bytes(totals['param_bytes'])}"
    _ports(page, "Inputs", inspection.inputs, families)
    _ports(page, "Outputs", inspection.outputs, families)
    _ports(page, "Updates", inspection.updates, families)
    _modules(page, inspection.modules)
    _ports(page, f"Parameters: {held}", inspection.params, families, are_params=True)
    _derived(page, inspection.derived, families)
    _patterns(page, inspection.patterns, families)
    if unmatched := inspection.unmatched_params:
        page.heading("Parameters that no `shard` pattern matches")
        rows = families.grouped(unmatched, _name)
        page.table(["name", "count", "size"], "<>>", [[label, f"{len(g):,}", _size(g)] for label, g in rows])
    if inspection.unsupported:
        page.heading("Ops that cannot be read")
        for op in inspection.unsupported:
            page.line(f"  {op}", "red")
    return page.text()


def _title(page: Page, inspection: Inspection, ops: int) -> None:
    program = inspection.program
    whose = describe_mesh(program.mesh) if program.rank is None else f" on rank {program.rank} of {program.world}"
    page.heading(f"{program.name}: {format_count(ops, 'op')}{whose}")
    if program.dims:
        page.line(f"  Named sizes: {', '.join(f'{name}={value}' for name, value in program.dims.items())}")
    if len(inspection.ranks) > 1:
        page.line(f"  There are programs of {name_ranks(inspection.ranks)} here; --rank shows another.")
    if any(port.dynamic for port in (*inspection.inputs, *inspection.params)):
        page.line("  Dynamic sizes, and those that follow from them, are examples: --shape fixes them.", "yellow")
    if inspection.error:
        page.line("  The plan does not fit, so the types are shown without it.", "red")


def _ports(page: Page, heading: str, ports: Sequence[Port], families: Families, are_params: bool = False) -> None:
    if not ports:
        return
    rows = []
    for label, alike in families.grouped(ports, _name, _all_but_names):
        first = alike[0]
        notes = ["frozen"] if are_params and not first.trained else []
        if first.aliases:
            tied = zip(*(port.aliases for port in alike))
            notes.append(f"tied to {', '.join(map(families.label, tied))}")
        if first.dynamic:
            sizes = ("?" if dim in first.dynamic else str(length) for dim, length in enumerate(first.type.shape))
            notes.append(f"dynamic: [{', '.join(sizes)}]")
        if first.shard:
            notes.append(f"{describe_shard(first.shard)} of {list(first.shard.shape)}")
        rows.append([label, f"{len(alike):,}", str(first.type), _size(alike), "; ".join(notes)])
    page.heading(heading)
    page.table(["name", "count", "type", "size", ""], "<><><", rows)


def _name(port: Port) -> str:
    return port.name


def _all_but_names(port: Port) -> Hashable:
    return port._replace(name="", aliases=()), len(port.aliases)


def _size(ports: Sequence[Port]) -> str:
    return format_bytes(sum(port.type.nbytes for port in ports))


def _modules(page: Page, modules: dict[str, int]) -> None:
    if not modules:
        return
    rows = []
    for depth, label, paths in module_tree(list(modules)):
        elements = sum(modules[path] for path in paths)
        rows.append(["  " * depth + label, f"{len(paths):,}", f"{elements:,}" if elements else ""])
    page.heading("Modules")
    page.table(["name", "count", "parameter elements" if any(modules.values()) else ""], "<>>", rows)


def _derived(page: Page, derived: Sequence[Derived], families: Families) -> None:
    def describe(each: Derived) -> tuple[str, ...]:
        entry = each.entry
        notes = [f"its part {format_box(entry.shard.box)}"] if entry.shard else []
        notes += [f"overridden: it is {entry.value.type}"] if each.overridden else []
        return str(entry.value.tensor.laid_out(each.layout)), ", ".join(each.roles), "; ".join(notes)

    if derived:
        groups = families.grouped(derived, lambda each: each.entry.name, describe)
        page.heading("Layouts that `parallel` derives")
        rows = [[label, f"{len(alike):,}", *describe(alike[0])] for label, alike in groups]
        page.table(["name", "count", "type", "roles", ""], "<><<<", rows)


def _patterns(page: Page, patterns: Sequence[Match], families: Families) -> None:
    def format_names(names: Sequence[str]) -> str:
        labels = [label for label, _ in families.grouped(names)]
        return ", ".join(labels[:_MOST_LABELS]) + (", ..." if len(labels) > _MOST_LABELS else "")

    if not patterns:
        return
    rows = []
    for key, pattern, matched, shadowed, _ in patterns:
        remark = f"shadowed for {len(shadowed):,}, which other patterns take: {format_names(shadowed)}"
        rows.append([key, pattern, f"{len(matched):,}", format_names(matched) or "nothing", remark if shadowed else ""])
    page.heading("Patterns of the plan")
    page.table(["key", "pattern", "count", "matches"], "<<><", rows)
