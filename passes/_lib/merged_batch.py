"""Takes apart a dimension that has the batch as its minor part, as [tokens*batch], so that it can be split."""

from __future__ import annotations

from ircli.analysis.activations import Activations
from ircli.analysis.dimensions import Dataflow, find_batch
from ircli.ir import Program
from ircli.ops.lib.merged_dims import unmerge_dims
from ircli.ops.shape import reshape


def unmerge_batch(program: Program) -> Program:
    """Any other program stays as it is written, which is quickest to prove."""
    if (unmerged := unmerge_dims(program)) is program:
        return program
    batch = find_batch(unmerged, Dataflow(unmerged.ops), Activations(unmerged))
    seeds = [(entry.value, batch[entry.value]) for entry in program.inputs if entry.value in batch]
    reach = Dataflow(program.ops).follow(seeds, Activations(program).from_data.__contains__)
    return unmerged if any(op.kind is reshape for op in reach.blocked) else program
