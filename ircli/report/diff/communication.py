"""How two sets of rank programs differ in their communication."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ircli.cost.traffic import Collective, Traffic, is_local
from ircli.formats.origins import strip_origins
from ircli.ir import Mesh, Program, Transfer
from ircli.ir.boxes import format_box
from ircli.report.alignment import Hunk, hunks
from ircli.report.diff.programs import Difference, Section, on_one_side, pair_programs
from ircli.report.diff.protocol import Protocol, Step, protocol_of
from ircli.report.layer_names import group_label
from ircli.support.errors import InputError, Location

_SILENT = Protocol(Traffic([], [], 0, []), [])


def diff_communication(
    old: Sequence[Program], new: Sequence[Program], old_meshes: Sequence[Mesh] = (), new_meshes: Sequence[Mesh] = ()
) -> Difference:
    """The meshes only name axes. Ranks whose changes differ only in their partners share a section."""
    if _names_modules(old) != _names_modules(new):  # one is without origins, and every use would seem to differ
        old, new = list(map(strip_origins, old)), list(map(strip_origins, new))
    sections: dict[Hashable, Section] = {}
    for ranks, old_program, new_program in pair_programs(old, new):
        before, after = _protocol(old_program, old_meshes), _protocol(new_program, new_meshes)
        if not before.behaves_as(after):
            hunk, key = _changes(before, after)
            sections.setdefault(key, Section([], [hunk])).ranks.extend(ranks)
        elif not (old_program and new_program) and ranks[0] < (new if old_program else old)[0].world:
            sections[ranks[0]] = Section(ranks, [on_one_side(ranks[0], old_program is not None)])  # a file is missing
    return Difference(list(sections.values()))


def _names_modules(programs: Sequence[Program]) -> bool:
    return any(op.origin.module for program in programs for op in program.walk())


def _protocol(program: Program | None, meshes: Sequence[Mesh]) -> Protocol:
    if program is None:
        return _SILENT
    if not is_local(program):
        hint = "partition it first; only finished rank programs communicate"
        raise InputError("this program still has global shapes", Location(program.source), hint)
    return protocol_of(program, meshes)


def _changes(old: Protocol, new: Protocol) -> tuple[Hunk, Hashable]:
    """The uses whose counts differ or, if there are none, the steps in order. With it, what other ranks may share."""
    heading = f"receives {old.traffic.recv_bytes} -> {new.traffic.recv_bytes} bytes"
    before, after = _uses(old.traffic), _uses(new.traffic)
    changes = [("-", times, use) for use, times in before.items() if after[use] != times]
    changes += [("+", times, use) for use, times in after.items() if before[use] != times]
    if changes:
        shared = tuple((sign, times, use.over, replace(use, details="")) for sign, times, use in changes)
        return Hunk(heading, [f"{sign}{times} x {use}" for sign, times, use in changes]), (heading, shared)
    sides = [list(map(_format_step, side.steps)) for side in (old, new)]
    heading += ", in another order" if Counter(sides[0]) == Counter(sides[1]) else ", with other waits or conditions"
    lines = [line for hunk in hunks(*sides) for line in hunk.lines]
    return Hunk(heading, lines), (heading, *(line.partition(" bytes each (")[0] for line in lines))


def _format_step(step: Step) -> str:
    if isinstance(step, str):
        return step
    text = f"{step.collective.times} x {_Use.of(step.collective)}"
    return f"#{step.number}: {text}" if step.number else text


@dataclass(frozen=True)
class _Use:
    """A collective without its layer, its line or any name of a value. `details` depend on the rank's position."""

    what: str
    over: str = field(compare=False)  # only names the partners, which are in `details`
    where: str
    nbytes: int
    details: str

    def __str__(self) -> str:
        return f"{self.what}{self.over} in {self.where}, {self.nbytes} bytes each ({self.details})"

    @staticmethod
    def of(entry: Collective) -> _Use:
        op, origin = entry.op, entry.op.origin
        operands = ", ".join(repr(value.type) for value in op.operands)
        what = f"{op.kind.name}({operands})" + (f" -> {entry.tensors}" if op.results else "")
        over = f" over {'*'.join(entry.axes)}" if entry.axes else ""
        places = [group_label(origin.module), origin.phase, *(f"region {name}" for name in entry.within)]
        where = ", ".join(filter(None, places if entry.times else [*places, "not counted"]))
        details = ", ".join(f"{key}={_format_attr(attr)}" for key, attr in op.attrs.items() if attr not in (None, ()))
        return _Use(what, over, where, round(entry.each), details)


def _format_attr(value: object) -> str:
    if isinstance(value, Transfer):
        return f"{value.peer}{format_box(value.box)}" + (f" of tensor {value.tensor}" if value.tensor else "")
    return f"[{', '.join(map(_format_attr, value))}]" if isinstance(value, tuple) else str(value)


def _uses(traffic: Traffic) -> Counter[_Use]:
    uses: Counter[_Use] = Counter()
    for entry in traffic.collectives:
        uses[_Use.of(entry)] += entry.times or 1
    return uses
