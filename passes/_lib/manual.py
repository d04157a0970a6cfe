"""One rank's part in the ops of a manual region."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ircli.ir import Op, Program, Rewriter, Transfer, Value, dtypes, lookup
from ircli.ir.boxes import full_box
from ircli.ir.rewriting.folding import Numbers, fold_op
from ircli.ops import collectives, creation, manual
from ircli.ops.control import if_
from ircli.ops.elementwise import where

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


class IndexFolder(Rewriter):
    """Works out what follows from the rank's `indices` alone, and keeps only the branches that it takes."""

    def __init__(self, program: Program, indices: Collection[Value]) -> None:
        super().__init__(program)
        self.indices = indices
        self.known: dict[Value, Numbers] = {}

    def visit(self, op: Op) -> None:
        condition = self.known.get(op.operands[0]) if op.operands else None
        if condition and op.kind is if_:
            taken = self.visit_block(op.regions[not condition[0]])
            self.builder.ops += taken.ops
            return self.replace(op.results, taken.yields)
        if (
            condition
            and op.kind is where
            and (chosen := op.operands[2 - bool(condition[0])]).type is op.results[0].type
        ):
            return self.replace(op.results, [chosen])
        follows = any(value in self.known for value in op.operands) or any(y in self.indices for y in op.results)
        folded = fold_op(op, self.known.get) if follows and not op.regions and not op.communicates else None
        if folded is None or len(folded.numbers) != 1 or dtypes.is_float(folded.type.dtype):
            return self.keep(op)
        self.known[op.results[0]] = folded.numbers
        attrs = {"shape": folded.type.shape, "value": folded.numbers[0], "dtype": folded.type.dtype}
        return self.keep(op.replace(kind=creation.full, operands=(), attrs=attrs))
