"""Removes communication that involves no other rank.

A collective over a group of one rank changes nothing, and an exchange that only keeps one box of the rank's own
shard is a slice. Whatever involves another rank stays, since that rank waits for it.

Before:
    program p rank(0) world(2) {
      input x : f32[4]
      s = all_reduce(x, group=[0])
      y = exp(s)
      output y
    }
After:
    program p rank(0) world(2) {
      input x : f32[4]
      y = exp(x) : f32[4]
      output y
    }
"""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Op, Program, Rewriter, Value
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops import collectives as ops
from ircli.ops.creation import full
from ircli.ops.elementwise import identity
from ircli.pipeline import Pass

from ._lib.localize import LocalSteps

# With one member, these yield their operands. Routing to experts does not, and a plug-in's collective need not.
_UNCHANGED_ALONE = frozenset(
    {ops.all_reduce, ops.all_gather, ops.reduce_scatter, ops.all_to_all, ops.barrier}
    | {ops.broadcast, ops.reduce_, ops.gather, ops.scatter}
)


class RemoveUselessComm(Pass):
    name = "remove-useless-comm"

    def run(self, program: Program) -> Program:
        if program.rank is None or not any(_is_useless(op, program.rank) for op in program.walk() if op.kind.effects):
            return program
        return _Remover(unpack_vectors(program), program.rank).run()


def _is_useless(op: Op, rank: int) -> bool:
    if op.kind is ops.exchange:
        sends, recvs = op.attrs["sends"], op.attrs["recvs"]
        simple = len(sends) == len(recvs) <= 1 and len(op.operands) <= 1 and len(op.results) <= 1
        return simple and all(transfer.peer == rank for transfer in sends + recvs)
    return op.kind in _UNCHANGED_ALONE and op.attrs["group"] == (rank,)


class _Remover(Rewriter):
    def __init__(self, program: Program, rank: int) -> None:
        super().__init__(program)
        self.rank = rank
        self.writes = program.first_write() is not None

    def visit(self, op: Op) -> None:
        if not _is_useless(op, self.rank):
            self.keep(op)
        elif op.kind is not ops.exchange:
            self.forward(op, op.operands)
        elif op.attrs["sends"]:
            steps = LocalSteps(self.stand_at(op), self.rank)
            self.forward(op, [steps.slice_box(op.operands[0], op.attrs["sends"][0].box)])
        elif op.results:  # an empty shard
            attrs = full.bind({"shape": op.results[0].shape, "value": 0, "dtype": op.results[0].dtype}, 0)
            self.keep(Op(full, (), op.results, attrs, op.origin))

    def forward(self, op: Op, values: Sequence[Value]) -> None:
        """Where a later write or `wait` could tell a result from its operand, the result stays, as a copy."""
        if self.writes or ops.is_asynchronous(op):
            for value, result in zip(values, op.results, strict=True):
                self.keep(Op(identity, (value,), (result,), identity.bind({}, 0), op.origin))
        else:
            self.replace(op.results, values)
