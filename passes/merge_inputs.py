"""Makes one input of the copies of one outside input, such as a learning rate declared once per stage.

Copies are merged when they have the same outside name and the rank holds the same shard of each. Inputs with
different names stay apart, even if their values are equal.

Before:
    program p {
      input lr : f32[]
      input again : f32[] name("lr")
      y = add(lr, again)
      output y
    }
After:
    program p {
      input lr : f32[]
      y = add(lr, lr)
      output y
    }
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ircli.ir import Attrs, Input, Op, Origin, Program, Rewriter, Value
from ircli.ops.structure import mesh_slice
from ircli.pipeline import Pass
from ircli.sharding.local_shards import port_shard


class MergeInputs(Pass):
    name = "merge-inputs"

    _last: tuple[object, Program] | None = None

    def run(self, program: Program) -> Program:
        first: dict[Hashable, Input] = {}
        copies: list[tuple[Input, Value]] = []
        for entry in program.inputs:
            kept = first.setdefault((entry.name, _shard_key(entry, program.rank)), entry)
            if kept is not entry:
                copies.append((entry, kept.value))
        if not copies:
            return program
        # Ranks that have the same ops, and merge the same inputs, go on sharing them.
        key = program.ops, program.outputs, copies
        if self._last is None or self._last[0] != key:
            self._last = key, _merge(program, copies)
        return program.replace(inputs=tuple(first.values()), ops=self._last[1].ops, outputs=self._last[1].outputs)


def _merge(program: Program, copies: Sequence[tuple[Input, Value]]) -> Program:
    rewriter = Rewriter(program)
    for entry, kept_value in copies:
        if kept_value.type is entry.value.type:
            rewriter.replace([entry.value], [kept_value])
        else:  # the same shard under another layout, which the users' groups depend on
            origin = Origin(entry.location, reason=f"another copy of `{entry.name}`")
            rewriter.builder.ops.append(Op(mesh_slice, (kept_value,), (entry.value,), Attrs(), origin))
    return rewriter.run()


def _shard_key(entry: Input, rank: int | None) -> Hashable:
    layout = entry.value.layout
    if layout is None or rank is None or rank not in layout.mesh:
        return entry.value.type, entry.shard
    return port_shard(entry, rank)
