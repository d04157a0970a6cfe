"""The rows and sentences that the terminal and the Markdown page share, folded over layers and ranks."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import NamedTuple

from ircli.formats.native.text import Printer
from ircli.ir import Op
from ircli.report.alignment import align, gaps
from ircli.report.layer_names import Families, group_label
from ircli.report.layout_text import describe_mesh, describe_shard
from ircli.report.partition.costs import PartitionCost
from ircli.report.partition.summary import ClassSummary, PartitionSummary, Resized, identify_op
from ircli.support.text import format_count
from ircli.support.units import format_seconds

BETWEEN_MESHES = "between meshes"  # partners share no axis if no one mesh holds them all


class ShapeRow(NamedTuple):
    """Tensors that differ only in their layer. `shard` is empty where the report covers several ranks."""

    role: str
    name: str
    global_type: str
    local_type: str
    shard: str


def describe_ranks(report: PartitionSummary) -> str:
    """`rank 3 of 4, at dp=1, tp=1 of the mesh dp=2, tp=2`, or `4 ranks on the mesh dp=2, tp=2`."""
    source, ranks = report.source, report.ranks
    if len(ranks) == 1:
        return f"rank {ranks[0]} of {source.world}{describe_mesh(source.mesh, ranks[0])}"
    share = "" if report.covers_all_ranks else f"{len(ranks):,} of "
    return f"{share}{format_count(source.world, 'rank')}{describe_mesh(source.mesh)}"


def describe_step(report: PartitionSummary, cost: PartitionCost) -> str:
    """`1.2 s per step on h100, at 38.0% MFU, with a bubble of 8.6%`; nothing if there is no time."""
    if not (cost.step and cost.step.step_time):
        return ""
    bubble = f", with a bubble of {cost.bubble:.1%}" if report.pipeline_stages and cost.bubble else ""
    return f"{format_seconds(cost.step.step_time)} per step on {cost.cluster.name}, at {cost.step.mfu:.1%} MFU{bubble}"


def describe_kept(alike: ClassSummary, kept: Sequence[Op], pruned: Sequence[Op]) -> str:
    """`2 of 3 ops (pruned: 1 on other ranks)`."""
    text = f"{len(kept):,} of {format_count(len(kept) + len(pruned), 'op')}"
    if pruned:
        elsewhere = sum(op.mesh is not None and alike.first not in op.mesh for op in pruned)
        causes = {"on other ranks": elsewhere, "not needed": len(pruned) - elsewhere}
        text += f" (pruned: {', '.join(f'{count:,} {cause}' for cause, count in causes.items() if count)})"
    return text


def fold_shapes(report: PartitionSummary, tensors: Iterable[Resized]) -> tuple[list[ShapeRow], int]:
    """The rows, sharded and partial tensors first, and the number of tensors that have none.

    Those are the updates, gradients and optimizer state that lie as their parameter does.
    """
    describe = cache(lambda *types, shard: (*map(repr, types), describe_shard(shard) if len(report.ranks) == 1 else ""))
    is_replicated: dict[ShapeRow, bool] = {}
    for role, name, global_type, local_type, shard in tensors:
        row = ShapeRow(role, name, *describe(global_type, local_type, shard=shard))
        is_replicated[row] = global_type.bare is local_type and not (shard and shard.pending)

    def follows_param(row: ShapeRow) -> bool:
        owner = row.name if row.role == "update" else row.name.rpartition(".")[0]
        return row.role != "value" and ("param", owner, *row[2:]) in is_replicated

    rows = sorted((row for row in is_replicated if not follows_param(row)), key=is_replicated.__getitem__)
    groups = Families(row.name for row in rows).grouped(rows, lambda row: row.name, lambda row: (row.role, *row[2:]))
    return [alike[0]._replace(name=label) for label, alike in groups], len(is_replicated) - len(rows)


def count_by_module(kept: Iterable[Op], pruned: Iterable[Op]) -> list[tuple[str, int, int]]:
    """The ops kept and pruned in each module, folded over layers, the most first. Outside any, by kind."""
    kept_in, pruned_in = (
        Counter(group_label(op.origin.module) or f"{op.kind.name}()" for op in ops) for ops in (kept, pruned)
    )
    return [(label, kept_in[label], pruned_in[label]) for label, _ in (kept_in + pruned_in).most_common()]


def diff_ops(report: PartitionSummary, alike: ClassSummary) -> list[str]:
    """A rank's ops as a diff: `-` for the pruned, and `+` for what it runs in place of changes of layout."""

    def key(op: Op) -> Hashable:
        return op.results[0].name if op.results else identify_op(op)

    shared = [op for op in report.last_shared.walk() if not (op.kind.is_reshard or op.kind.meshless)]
    own = list(alike.program.walk())
    before, after = Printer(report.last_shared), Printer(alike.program)
    lines, done = [], 0
    for removed, added in gaps(align(list(map(key, shared)), list(map(key, own)), (1,)), len(shared), len(own)):
        lines += [f"  {after.line(op)}" for op in own[done : added.start]]
        # What is sent follows the op that made it, and what is received comes before the op that reads it.
        split = next((j for j in added if not own[j].operands), added.stop)
        lines += [f"+ {after.line(op)}" for op in own[added.start : split]]
        lines += [f"- {before.line(shared[i])}" for i in removed]
        lines += [f"+ {after.line(op)}" for op in own[split : added.stop]]
        done = added.stop
    return lines + [f"  {after.line(op)}" for op in own[done:]]
