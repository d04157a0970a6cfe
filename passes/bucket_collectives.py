"""Joins small collectives of one kind, group, dtype and phase into buckets of at most `max_bytes` per rank.

Runs after `lower-reshards` and before any rank's own passes: it reorders the one program that all ranks share, so
they still agree on the order. A bucket is one collective with several operands. It stands just before the first
op that reads one of its results. All-reduces are joined, and all-gathers and reduce-scatters of equal shards.

Before:
    program p mesh(dp=2) {
      input a : f32[4] whole partial(dp=sum)
      input b : f32[2] whole partial(dp=sum)
      s = mesh.all_reduce(a, over=dp) : f32[4] whole
      t = mesh.all_reduce(b, over=dp) : f32[2] whole
      output s
      output t
    }
After:
    program p mesh(dp=2) {
      input a : f32[4] whole partial(dp=sum)
      input b : f32[2] whole partial(dp=sum)
      s, t = mesh.all_reduce(a, b, over=dp) : f32[4] whole, f32[2] whole
      output s
      output t
    }
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod

from ircli.ir import Op, Program, Value
from ircli.ir.dtypes import WIDTH
from ircli.ir.mesh import count_shards
from ircli.ir.rewriting.uses import first_reads
from ircli.ops.structure import mesh_all_gather, mesh_all_reduce, mesh_reduce_scatter
from ircli.pipeline import Pass
from ircli.support.errors import InputError, Location

from ._lib.preconditions import closed_layout, require_lowered


class _Bucket:
    """All operands are made before op number `ready`, and a result is first read by op number `due`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.ready, self.due, self.nbytes = 0, 1 << 62, 0

    def join_ops(self) -> Op:
        first, *others = self.ops
        reason = f"{first.origin.reason}; in a bucket with {len(others)} more" if others else first.origin.reason
        return first.replace(
            operands=tuple(value for op in self.ops for value in op.operands),
            results=tuple(value for op in self.ops for value in op.results),
            origin=first.origin.because(reason),
        )


class BucketCollectives(Pass):
    name = "bucket-collectives"
    max_bytes: int = 25 << 20

    def run(self, program: Program) -> Program:
        if program.rank is not None:
            hint = "run it before remove-other-rank-ops, as the pipeline `bucketed` does"
            raise InputError("one rank alone cannot reorder collectives", Location(program.source), hint)
        require_lowered(program)
        return program.replace(ops=self.bucket_ops(program.ops))

    def bucket_ops(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        first_read = first_reads(ops)
        ready: dict[Value, int] = {}
        filling: dict[Hashable, _Bucket] = {}
        buckets = []
        for index, op in enumerate(ops):
            if not _can_join(op):
                ready.update(dict.fromkeys(op.results, index + 1))
                continue
            due = min(first_read.get(value, len(ops)) for value in op.results)
            made = max(ready.get(value, 0) for value in op.operands)
            ready.update(dict.fromkeys(op.results, due + 1))  # the latest that its bucket can stand
            nbytes = max(sum(_local_bytes(value, op) for value in side) for side in (op.operands, op.results))
            key = (op.kind, op.mesh, op.attrs, op.results[0].dtype, op.origin.phase)
            bucket = filling.get(key)
            if not bucket or max(bucket.ready, made) > min(bucket.due, due) or bucket.nbytes + nbytes > self.max_bytes:
                bucket = filling[key] = _Bucket()
                buckets.append(bucket)
            bucket.ops.append(op)
            bucket.ready, bucket.due = max(bucket.ready, made), min(bucket.due, due)
            bucket.nbytes += nbytes
        before: dict[int, list[Op]] = {}
        for bucket in buckets:
            before.setdefault(bucket.due, []).append(bucket.join_ops())
        result = []
        for index, op in enumerate(ops):
            result += before.get(index, [])
            if not _can_join(op):
                regions = tuple(region._replace(ops=self.bucket_ops(region.ops)) for region in op.regions)
                result.append(op.replace(regions=regions) if regions else op)
        return (*result, *before.get(len(ops), []))


def _can_join(op: Op) -> bool:
    if op.kind not in (mesh_all_gather, mesh_reduce_scatter):
        return op.kind is mesh_all_reduce
    axis, values = op.attrs["axis"], op.operands + op.results
    return not any(
        value.shape[axis] % count_shards(closed_layout(value, op.location).dim_axes[axis]) for value in values
    )


def _local_bytes(value: Value, op: Op) -> int:
    return prod(closed_layout(value, op.location).largest_shard(value.shape)) * WIDTH[value.dtype]
