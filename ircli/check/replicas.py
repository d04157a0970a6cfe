"""Finds replicas that differ. That is a fault whether or not the ranks can be compared with one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ircli.check.describing import list_some
from ircli.check.model import Holder, Model, family_of
from ircli.check.relating import find_global_families
from ircli.check.runs import Runs
from ircli.runtime.arrays import magnitude
from ircli.verify.verdict import Finding

_ROUNDING = 1e-6
_SAME = 1e-10  # Adam's first changes are nearly alike for any gradients of the same signs


def _list_replicas(model: Model, holders: Sequence[Holder]) -> list[list[Holder]]:
    """Tensors that have one name of the one-rank run, and all of it or, as DTensors, the same shard."""
    families, groups = find_global_families(model, holders), defaultdict(list)
    for each in holders:
        placement = each.first.placement
        shape = placement.shape if placement else each.first.shape
        if family_of(each.name) in families and shape == model.by_name[each.name].shape and 0 not in each.first.shape:
            groups[each.name, each.is_updated, placement and placement.indices].append(each)
    return [group for group in groups.values() if len(group) > 1]


def _is_tensor_parallel(runs: Runs, model: Model, holders: Sequence[Holder]) -> bool:
    """Whether the forward pass reads shards, and routes nothing to experts or stages, which may share names."""
    routes = any(op.kind.name in ("all_to_all", "send") for rank in runs.ranks for op in rank.program.ops)
    named = [(each, model.by_name[each.name]) for each in holders if each.name in model.by_name and not each.is_updated]
    return not routes and any(len(entry.shape) > 1 and each.first.shape < entry.shape for each, entry in named)


def _are_kept_in_step(runs: Runs, group: Sequence[Holder]) -> bool:
    """Equal gradients, changes or new values show that the script takes some tensors for replicas."""
    load = runs.arrays.load
    if gradients := [gradient for each in group if (gradient := each.gradient(1))]:
        return len({x.digest for x in gradients}) == 1 < len(gradients) and bool(load(gradients[0]).any())
    afters = [after for each in group if (after := each.after(1))]
    if len(afters) < len(group):
        return False
    first, *others = (load(after) - load(each.first) for each, after in zip(group, afters))
    change_alike = first.any() and all(np.allclose(first, x, rtol=0, atol=_SAME * magnitude(first)) for x in others)
    return bool(change_alike) or len({after.digest for after in afters}) == 1


def find_unequal_start(runs: Runs, model: Model, holders: Sequence[Holder]) -> Finding | None:
    groups = [group for group in _list_replicas(model, holders) if len({each.first.digest for each in group}) > 1]
    is_divided = _is_tensor_parallel(runs, model, holders)
    apart = [group for group in groups if is_divided or _are_kept_in_step(runs, group)]
    if not apart:
        return None
    holder = apart[0][0]
    rank = runs.ranks[holder.rank]
    leaves = rank.find_ancestors([holder.first.value]) & rank.observed.leaves.keys()
    location = min(filter(None, (rank.observed.leaves[name].location for name in leaves)), default=None)
    message = f"the replicas of {list_some([group[0].name for group in apart])} start with different values"
    hint = "seed all ranks alike before the model is made, or broadcast its parameters"
    members = tuple(each.rank for each in apart[0])
    return Finding("replicas-differ", message, members, location, hint, step=1, tensor=holder.name)


def find_drift(runs: Runs, model: Model, holders: Sequence[Holder], cause: str = "") -> Finding | None:
    """Replicas that start equal, and that a step leaves different."""
    groups = [group for group in _list_replicas(model, holders) if len({each.first.digest for each in group}) == 1]
    for step in range(1, max(rank.observed.steps for rank in runs.ranks) + 1):
        apart = [group for group in groups if _differ_after(runs, group, step)]
        if not apart:
            continue
        holder, members = apart[0][0], [each.rank for each in apart[0]]
        names = list(dict.fromkeys(group[0].name for group in apart))
        ops = [op for op in runs.ranks[holder.rank].program.ops if op.origin.step == step]
        location = next((op for op in ops if op.origin.phase == "optimizer"), ops[-1]).origin.location
        cause = cause or f"never reduced over {runs.name_group(members)}"
        message = f"after step {step}, the replicas of {list_some(names)} differ: {cause}"
        return Finding("replicas-differ", message, tuple(members), location, step=step, tensor=holder.name)
    return None


def _differ_after(runs: Runs, group: Sequence[Holder], step: int) -> bool:
    distinct = {after.digest: after for each in group if (after := each.after(step))}
    if len(distinct) < 2:
        return False
    first, *others = map(runs.arrays.load, distinct.values())
    allowed = _ROUNDING * (magnitude(first) + 1e-3)
    return not all(np.allclose(first, other, rtol=0, atol=allowed, equal_nan=True) for other in others)
