"""One rank's part in the ops of expert parallelism."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Op, Sym, Value
from ircli.ir.boxes import Shape
from ircli.ops import routing
from ircli.ops.collectives import all_to_all
from ircli.ops.expert_parallel import PLAIN, mesh_dispatch, mesh_routed_ids
from ircli.support.errors import InputError

from .localize import LocalSteps


class LocalRouting:
    """The counts of some ids are exchanged once in each block."""

    def __init__(self, steps: LocalSteps) -> None:
        self.steps, self.builder = steps, steps.builder
        self.counts: dict[tuple[Value, object], tuple[list[Op], Sym, Sym]] = {}

    def lower(self, op: Op, shards: Sequence[Value]) -> Value:
        operands = list(map(self.builder.sym, shards))
        result = (self.on_experts(op, operands) if op.kind in PLAIN else self.travel(op, operands)).value
        result.name = op.results[0].name  # nothing has read the new value yet
        return result

    def on_experts(self, op: Op, operands: Sequence[Sym]) -> Sym:
        """Routed ids count the rank's own experts. With an offset, those of the empty slots name none."""
        if not op.attrs["routed"]:
            message = f"the rows of {op.results[0].name} have not been sent to their experts"
            raise InputError(message, op.location, "run `route-experts` after `lower-reshards`")
        size = {"size": op.attrs["size"] // op.attrs["ranks"]} if "size" in op.attrs else {}
        return PLAIN[op.kind](*operands, **size, offset=0)

    def travel(self, op: Op, operands: Sequence[Sym]) -> Sym:
        assert op.mesh is not None
        x, ids, over = operands[0], operands[-1], op.attrs["over"]
        group = op.mesh.group([op.mesh.axis(over)], self.steps.rank)
        self.steps.name_group(over, group)
        key = (ids.value, op.attrs)
        if key not in self.counts or self.counts[key][0] is not self.builder.ops:
            own = routing.count_rows(ids, size=op.attrs["experts"])
            self.counts[key] = self.builder.ops, own, all_to_all(own, group=group)
        counts, rows, rest = self.counts[key][1:], ids.type.size, x.shape[ids.ndim :]
        slots: Shape = (*ids.shape[:-1], ids.shape[-1] * len(group))
        if op.kind is mesh_routed_ids:
            return routing.routed_ids(counts[1], members=len(group), shape=slots)
        if op.kind is mesh_dispatch:
            ordered = routing.sort_rows(x, ids)
            arrived = routing.global_scatter(ordered, *counts, group=group, capacity=rows * len(group), even=True)
            return arrived.reshape((*slots, *rest))
        back = routing.global_gather(
            x.reshape((rows * len(group), *rest)), *counts, group=group, capacity=rows, even=True
        )
        return routing.unsort_rows(back, ids)
