"""The partition report for a reviewer: a page that fits a comment on GitHub. The other forms are complete."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import TypeVar

from ircli.cost.memory_roles import ROLES, by_role
from ircli.ir.graph import count_ops
from ircli.report.collective_table import Row
from ircli.report.cost.bars import describe_busiest
from ircli.report.markdown import code, prose, table
from ircli.report.partition.pass_changes import Change
from ircli.report.partition.pass_summary import Example, PassSummary, summarize_pass
from ircli.report.partition.summary import ClassSummary, PartitionSummary
from ircli.report.partition.tables import (
    BETWEEN_MESHES,
    ShapeRow,
    count_by_module,
    describe_kept,
    describe_ranks,
    describe_step,
    diff_ops,
    fold_shapes,
)
from ircli.report.stages import StageSummary
from ircli.support.errors import Location
from ircli.support.text import escape_controls, format_count, format_ranks
from ircli.support.units import format_bytes, format_flops, format_seconds

T = TypeVar("T")

_MOST_BYTES = 65_000  # GitHub takes 65,536 characters, and a folder's report also has a signature
_MOST_ROWS = (16, 8, 4, 2, 1)  # of a table; the first with which the page fits counts
_FEW_OPS = 40  # up to so many are listed one by one
_NAME, _LINE, _SENTENCE = 80, 140, 320  # characters
_COMPLETE = "`--report FILE.json` has every collective, shape and op, and `--report FILE.diff` every line of each pass."


def render(report: PartitionSummary) -> str:
    """No page is returned without being measured, but for the last resort, which holds nothing of the program."""
    page = _Page(report)
    for most in _MOST_ROWS:
        text = page.text(most)
        if len(text.encode()) <= _MOST_BYTES:
            return text
    return f"# Partition\n\nThe report is too long for this page. {_COMPLETE}\n"


def _shorten(text: str, width: int) -> str:
    """Both ends stay: a path is told by its last part."""
    text = escape_controls(text)
    return text if len(text) <= width else f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def _name(text: str) -> str:
    return code(_shorten(text, _NAME))


def _name_axes(axes: tuple[str, ...]) -> str:
    return _name("*".join(axes)) if axes else BETWEEN_MESHES


def _sentence(text: str) -> str:
    return prose(_shorten(text, _SENTENCE))


def _diff_block(lines: Sequence[str]) -> str:
    """Each line starts with a sign, or with two spaces and a name, so none can end the block."""
    return "\n".join(["```diff", *lines, "```"])


class _Page:
    def __init__(self, report: PartitionSummary) -> None:
        self.report = report
        self.cost = report.quick_cost
        self.is_one_rank = len(report.ranks) == 1
        self.most = 0

    def text(self, most: int) -> str:
        """The page with at most so many rows in a table."""
        self.most = most
        sections = (self.opening, self.stages, self.communication, self.memory, self.time, self.ops, self.shapes)
        return "\n\n".join(chain(*(section() for section in sections), self.passes(), [_COMPLETE])) + "\n"

    def table(
        self, header: Sequence[str], alignment: str, entries: Sequence[T], cells: Callable[[T], Sequence[str]]
    ) -> Iterator[str]:
        """A column that says nothing is left out."""
        rows = list(map(cells, entries[: self.most]))
        used = [index for index in range(len(header)) if any(row[index] for row in rows)]
        header, sides, *narrowed = ([row[index] for index in used] for row in (header, alignment, *rows))
        yield table(header, narrowed, "".join(sides))
        yield from self.left_out(len(entries) - len(rows), "row")

    def bullets(self, entries: Sequence[T], text: Callable[[T], str], noun: str) -> Iterator[str]:
        if entries:
            yield "\n".join(f"- {text(entry)}" for entry in entries[: self.most // 2 + 1])
            yield from self.left_out(len(entries) - self.most // 2 - 1, noun)

    def left_out(self, count: int, noun: str, form: str = "the `.json`", ending: str = "s") -> Iterator[str]:
        if count > 0:
            yield f"... and {format_count(count, f'more {noun}', ending)}: see {form}."

    def names(self, names: Sequence[str]) -> str:
        more = f" and {len(names) - self.most:,} more" if len(names) > self.most else ""
        return ", ".join(map(_name, names[: self.most])) + more

    def line(self, location: Location | None) -> str:
        """A file goes without its folders, unless another one here has the same name."""
        if location is None:
            return ""
        name = os.path.basename(location.file)
        return _name(str(location._replace(file=name) if self.files[name] == {location.file} else location))

    @cached_property
    def files(self) -> dict[str, set[str]]:
        warnings = self.cost.warnings if self.cost else []
        files: dict[str, set[str]] = {}
        for location in filter(None, [row.location for row in self.report.rows] + [w.location for w in warnings]):
            files.setdefault(os.path.basename(location.file), set()).add(location.file)
        return files

    def opening(self) -> Iterator[str]:
        report, cost = self.report, self.cost
        yield f"# Partition of {_name(report.source.name)}"
        ranks = describe_ranks(report)
        text = f"{_sentence(ranks[0].upper() + ranks[1:])}."
        if report.is_local:
            who, bound = ("It", "") if self.is_one_rank else ("A rank", "at most ")
            text += f" {who} receives {bound}**{format_bytes(report.recv_bytes)}**"
            text += f" and holds at most **{format_bytes(cost.peak_memory_bytes)}**." if cost else "."
        if cost and cost.step and cost.step.step_time:
            text += f" A step takes an estimated **{format_seconds(cost.step.step_time)}**."
        yield text
        yield from self.bullets(report.notes, lambda note: f"Note: {_sentence(note)}.", "note")

    def stages(self) -> Iterator[str]:
        def cells(stage: StageSummary) -> list[str]:
            is_own = self.is_one_rank and self.report.ranks[0] in stage.mesh
            place = _name(stage.place) + (" (this rank)" if is_own else "")
            return [
                place,
                format_ranks(stage.mesh.ranks, 3),
                self.names(stage.modules),
                format_bytes(stage.param_bytes),
            ]

        if self.report.pipeline_stages:
            yield "## Stages"
            yield from self.table(
                ["stage", "ranks", "modules", "parameters"], "<<<>", self.report.pipeline_stages, cells
            )

    def communication(self) -> Iterator[str]:
        report = self.report
        if not report.is_local:
            return
        yield "## Communication"
        if not report.rows:
            yield "None."
        else:
            yield "In one run, largest first." + ("" if self.is_one_rank else " Each figure is the most of any rank.")
            if len(report.by_axes) > 1:
                yield from self.table(
                    ["axes", "times", "receives"],
                    "<>>",
                    report.by_axes,
                    lambda row: [_name_axes(row.axes), f"{row.calls:,}", format_bytes(row.nbytes)],
                )
            header = ["op", "axes", "times", "receives", "module", "phase", "cause", "line"]
            yield from self.table(header, "<<>><<<<", report.rows, self.collective_cells)
        warnings = self.cost.warnings if self.cost else []
        yield from self.bullets(
            warnings,
            lambda lint: " ".join(
                filter(
                    None, [f"**Warning** {code(lint.code)}:", f"{_sentence(lint.message)}.", self.line(lint.location)]
                )
            ),
            "warning",
        )

    def collective_cells(self, row: Row) -> list[str]:
        phase = row.phase if any(other.phase != "forward" for other in self.report.rows[: self.most]) else ""
        figures = f"{row.calls:,}", format_bytes(row.nbytes)
        what = _name(row.kind), _name_axes(row.axes)
        return [*what, *figures, _name(row.module), phase, _sentence(row.reason), self.line(row.location)]

    def memory(self) -> Iterator[str]:
        if not self.cost:
            return
        holders: dict[tuple[int, ...], list[int]] = {}
        for alike in self.report.classes:
            holders.setdefault(self.cost.costs[alike.first].memory.split, []).extend(alike.ranks)
        splits = list(holders) if len(holders) <= self.most else sorted(holders, key=sum, reverse=True)
        roles = by_role([max(parts) for parts in zip(*splits)])
        yield "## Memory"
        yield from self.table(
            ["ranks", "peak", *roles],
            "<" + ">" * (1 + len(roles)),
            splits,
            lambda split: [
                format_ranks(holders[split], 3),
                format_bytes(sum(split)),
                *(format_bytes(part) if part else "" for role, part in zip(ROLES, split) if role in roles),
            ],
        )

    def time(self) -> Iterator[str]:
        if self.cost and self.cost.step and (step := describe_step(self.report, self.cost)):
            yield "## Time"
            yield f"An estimated {step}. {describe_busiest(self.cost.step)}"

    def ops(self) -> Iterator[str]:
        report = self.report
        yield "## Ops kept and pruned"
        if len(report.classes) > 1:
            header = ["ranks", "ops kept", "pruned", "communication ops", "receives", "matrix products"]
            yield from self.table(header, "<>>>>>", report.classes, self.class_cells)
            return
        (alike,) = report.classes
        kept, pruned = report.kept_and_pruned(alike)
        yield f"{'It' if self.is_one_rank else 'Each rank'} keeps {describe_kept(alike, kept, pruned)}."
        if self.has_few_ops:
            if lines := diff_ops(report, alike):
                yield _diff_block([_shorten(line, _LINE) for line in lines])
        elif pruned:
            yield from self.table(
                ["module or op", "kept", "pruned"],
                "<>>",
                count_by_module(kept, pruned),
                lambda row: [_name(row[0]), f"{row[1]:,}", f"{row[2]:,}"],
            )

    def class_cells(self, alike: ClassSummary) -> list[str]:
        counts = [f"{len(ops):,}" for ops in self.report.kept_and_pruned(alike)]
        traffic = [f"{len(alike.traffic.collectives):,}", format_bytes(alike.traffic.recv_bytes)]
        flops = format_flops(self.cost.costs[alike.first].figures.matmul_flops) if self.cost else ""
        return [format_ranks(alike.ranks, 3), *counts, *(traffic if self.report.is_local else ["", ""]), flops]

    @property
    def has_few_ops(self) -> bool:
        programs = self.report.last_shared, self.report.classes[0].program
        few = _FEW_OPS * self.most // _MOST_ROWS[0]
        return len(self.report.classes) == 1 and all(count_ops(each.ops) <= few for each in programs)

    def shapes(self) -> Iterator[str]:
        def cells(row: ShapeRow) -> list[str]:
            return [row.role, *map(_name, row[1:])]

        report = self.report
        tensors = [tensor for alike in report.classes for tensor in alike.ports()]
        if self.has_few_ops:
            tensors += report.classes[0].values(report.last_shared)
        rows, alike_count = fold_shapes(report, tensors)
        if rows:
            yield "## Shapes"
            yield from self.table(["role", "name", "global", "local", "shard"], "<<<<<", rows, cells)
        if alike_count:
            yield f"Left out, since they lie as their parameters do: {alike_count:,} gradients, updates and states."

    @cached_property
    def pass_summaries(self) -> list[tuple[PassSummary, int | None]]:
        """A pass that runs per rank is shown for the first class that it changes, with that class's first rank."""
        report = self.report
        found: list[tuple[PassSummary, int | None]] = [(summarize_pass(change), None) for change in report.changes()]
        for steps in zip(*(pairwise(report.own_stages(alike)) for alike in report.classes)):
            for alike, step in zip(report.classes, steps):
                entry = summarize_pass(Change.between(*step)), alike.first
                if entry[0].facts:
                    break
            found.append(entry)
        return found

    def passes(self) -> Iterator[str]:
        active = [(summary, rank) for summary, rank in self.pass_summaries if summary.facts]
        idle = dict.fromkeys(summary.name for summary, _ in self.pass_summaries if not summary.facts)
        if active or idle:
            yield "## Passes"
        for (name, facts, examples), rank in active[: self.most]:
            where = "" if rank is None or self.is_one_rank else f", on rank {rank},"
            yield f"**{_name(name)}**{where} {'; '.join(map(_sentence, facts))}."
            if examples:
                yield _diff_block([line for example in examples for line in _format_example(example)])
        yield from self.left_out(len(active) - self.most, "pass", "the `.diff`", "es")
        if idle:
            yield f"Changed no op: {self.names(list(idle))}."


def _format_example(example: Example) -> list[str]:
    lines = [f"{sign} {_shorten(text, _LINE)}" for sign, text in (("-", example.before), ("+", example.after)) if text]
    if example.times > 1:
        where = f" in {_shorten(example.module, _NAME)}" if example.module else ""
        lines[-1] += f"  # and {example.times - 1:,} like it{where}"
    return lines
