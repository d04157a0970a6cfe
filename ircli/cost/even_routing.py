"""A rank program as it costs if every rank's experts get equally many rows. Its own shapes are bounds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from ircli.analysis.functions import Functions
from ircli.ir import Block, Op, Program, Rewriter, Value
from ircli.ops.creation import full
from ircli.ops.experts import segment_matmul
from ircli.ops.indexing import segment_sum
from ircli.ops.routing import global_gather, global_scatter, routed_ids
from ircli.ops.scheduling import call, function
from ircli.ops.shape import resize_dim

NOTE = "rows that go to experts are costed at even routing; a rank whose experts get more needs more"

_Slots = tuple[int, int]  # how many there are, and how many of them there are for each row that arrives


def at_even_routing(program: Program) -> Program:
    """The very program if it routes nothing. Otherwise one that is only for costing: attributes keep the bounds."""
    if not any(op.kind is global_scatter and op.attrs["even"] for op in program.walk()):
        return program
    return _Shrinker(program).run()


class _Shrinker(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.functions = Functions(program)
        self.slots: dict[Value, _Slots] = {}
        self.followed: set[str] = set()
        self.follow(program.ops)
        for value, (count, members) in self.slots.items():
            sizes = list(accumulate(value.shape, mul))
            if count in sizes and value.shape[dim := sizes.index(count)] % members == 0:
                self.retype(value, value.tensor.reshaped(resize_dim(value.shape, dim, value.shape[dim] // members)))

    def follow(self, ops: Sequence[Op]) -> None:
        filled = {op.results[0] for op in ops if op.kind is full}
        for op in ops:
            if op.kind is call:
                self.follow_call(op, self.functions.body(op))
            elif op.kind is global_scatter and op.attrs["even"]:
                self.slots[op.results[0]] = op.attrs["capacity"], len(op.attrs["group"])
            elif op.kind is routed_ids:
                self.slots[op.results[0]] = op.results[0].tensor.size, op.attrs["members"]
            elif op.kind is not function and (slots := next(filter(None, map(self.slots.get, op.operands)), None)):
                self.slots.update(dict.fromkeys(filled.intersection(op.operands), slots))
                if op.kind not in (global_gather, segment_matmul, segment_sum) and not op.regions:
                    self.slots.update(dict.fromkeys(op.results, slots))

    def follow_call(self, op: Op, body: Block) -> None:
        if op.attrs["function"] not in self.followed:
            self.followed.add(op.attrs["function"])
            self.pass_on(op.operands, body.args)
            self.follow(body.ops)
        self.pass_on(body.yields, op.results)

    def pass_on(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        self.slots.update((to, self.slots[source]) for source, to in zip(sources, targets) if source in self.slots)

    def visit(self, op: Op) -> None:
        results = tuple(map(self.current, op.results))
        self.keep(op if results == op.results else op.replace(results=results))
