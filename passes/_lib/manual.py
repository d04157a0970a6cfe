"""One rank's part in the ops of a manual region."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Op, Transfer, Value, lookup
from ircli.ir.boxes import full_box
from ircli.ops import collectives, creation, manual

from .localize import LocalSteps


def lower_manual(steps: LocalSteps, op: Op, shards: Sequence[Value]) -> Sequence[Value]:
    """The rank has its shard already where a region begins or ends."""
    if op.kind in (manual.split, manual.join, manual.replicated):
        return shards
    assert op.mesh is not None
    ranks = op.mesh.group([op.mesh.axis(name) for name in manual.axis_names(op)], steps.rank)
    own, names, emit = ranks.index(steps.rank), [op.results[0].name], steps.builder.emit
    if op.kind is manual.axis_index:
        return emit(creation.full, [], {"shape": (), "value": own, "dtype": "i32"}, names=names)
    if op.kind is manual.permute:
        return _permute(steps, shards[0], [(ranks[a], ranks[b]) for a, b in op.attrs["pairs"]], names)
    group = tuple(ranks[index] for index in next(group for group in manual.groups_of(op.attrs) if own in group))
    steps.name_group(op.attrs["over"], group)
    attrs = {name: value for name, value in op.attrs.items() if name not in ("over", "size", "groups")}
    return emit(lookup(op.kind.name.removeprefix("manual.")), shards, {"group": group, **attrs}, names=names)


def _permute(steps: LocalSteps, x: Value, pairs: Sequence[tuple[int, int]], names: list[str]) -> Sequence[Value]:
    sends = [Transfer(target, full_box(x.shape)) for source, target in pairs if source == steps.rank]
    recvs = [Transfer(source, full_box(x.shape)) for source, target in pairs if target == steps.rank]
    emit, attrs, operands = steps.builder.emit, {"sends": sends, "recvs": recvs}, [x] if sends else []
    if recvs:
        return emit(collectives.exchange, operands, attrs, types=[x.type], names=names)
    if sends:
        emit(collectives.exchange, operands, attrs, types=[])
    return emit(creation.full, [], {"shape": x.shape, "value": 0, "dtype": x.dtype}, names=names)
