"""Each of c10d's operators as a `Call`: the op that records it, and the messages that carry it out.

In a collective every member sends every member a message, if only an empty one. So all wait for all, and all see
it if they have entered different ones.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ircli.capture.pytorch.distributed.async_work import TRANSFER, Call, Incoming, Outgoing, Tensors, Transport, fill
from ircli.capture.pytorch.distributed.communicators import Communicator
from ircli.capture.pytorch.tensors import type_of
from ircli.formats.pytorch.aten import Unsupported
from ircli.ir import Op, OpDef, Sym, TensorType, Transfer, dtypes
from ircli.ir.boxes import full_box
from ircli.ops import collectives as ops
from ircli.ops.creation import full
from ircli.ops.elementwise import identity
from ircli.ops.shape import concat

_REDUCTIONS = {"SUM": "sum", "PREMUL_SUM": "sum", "AVG": "avg", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_ON_BOOLS = {"sum": "max", "prod": "min"}
_COMBINE = {"sum": torch.add, "avg": torch.add, "prod": torch.mul, "min": torch.minimum, "max": torch.maximum}
_NOTHING: Tensors = ()

Arrived = list[list[torch.Tensor]]


class Reduction(NamedTuple):
    name: str  # c10d's, until `_reduction` has made it ircli's
    factor: float | None  # by which each member multiplies first


class Collectives:
    """The calls of one rank on one communicator. A `root` or a `peer` counts within the group, as in c10d."""

    def __init__(self, transport: Transport, communicator: Communicator, members: Sequence[int] | None = None) -> None:
        self._transport, self._builder, self._memory = transport, transport.builder, transport.memory
        self._communicator = communicator
        self._members = tuple(members or communicator.group.members)
        self._group_rank = self._members.index(transport.rank)

    def all_reduce(self, tensors: Tensors, operation: Reduction) -> Call:
        how = self._reduction(operation, tensors)
        op = self._emit(ops.all_reduce, [_scale(self._memory.read(x), how) for x in tensors], reduce=how.name)
        own = [tensors] * len(self._members)
        return self._make_call(op, own, own, wrap_each(tensors), how, tensors)

    def reduce(self, tensor: torch.Tensor, operation: Reduction, root: int) -> Call:
        """Gloo leaves partial sums with the other members. They get zeros here, as the op gives them."""
        how, at_root = self._reduction(operation, [tensor]), root == self._group_rank
        op = self._emit(
            ops.reduce_, [_scale(self._memory.read(tensor), how)], reduce=how.name, root=self._members[root]
        )
        own, written = [[tensor]] * len(self._members), [tensor] if at_root else []
        if at_root or self._communicator.backend != "gloo":
            return self._make_call(op, own, own, [written], how, written)
        call = self._make_call(op, own, own, [[tensor]])
        call.deliver = lambda arrived: fill(tensor, torch.zeros_like(arrived[0][0]))
        return call

    def broadcast(self, tensor: torch.Tensor, root: int) -> Call:
        at_root = root == self._group_rank
        op = self._emit(ops.broadcast, [self._memory.read(tensor, not at_root)], root=self._members[root])
        sent = [[tensor] if at_root else []] * len(self._members)
        return self._make_call(op, sent, self._only_for(root, [tensor]), [[] if at_root else [tensor]])

    def all_gather(self, outputs: Sequence[Tensors], inputs: Tensors) -> Call:
        """Each input's outputs are a tensor per member, or one for all."""
        shards = [self._split_by_member(tensors) for tensors in outputs]
        sizes = _uneven_sizes(shards[0]) if len(inputs) == 1 else None
        op = self._emit(ops.all_gather, [self._read_rows(tensor, sizes) for tensor in inputs], sizes=sizes)
        return self._make_call(op, [inputs] * len(self._members), list(zip(*shards)), outputs)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], operation: Reduction) -> Call:
        how, shards = self._reduction(operation, outputs), [self._split_by_member(tensors) for tensors in inputs]
        sizes = _uneven_sizes(shards[0]) if len(inputs) == 1 else None
        operands = [_scale(self._join_shards(tensors, shard, sizes), how) for tensors, shard in zip(inputs, outputs)]
        op = self._emit(ops.reduce_scatter, operands, reduce=how.name, sizes=sizes)
        own, written = [outputs] * len(self._members), wrap_each(outputs)
        return self._make_call(op, list(zip(*shards)), own, written, how, outputs)

    def gather(self, outputs: Tensors, tensor: torch.Tensor, root: int) -> Call:
        op = self._emit(ops.gather, [self._read_rows(tensor, None)], root=self._members[root])
        expected = wrap_each(outputs) or [_NOTHING] * len(self._members)
        return self._make_call(op, self._only_for(root, [tensor]), expected, [outputs])

    def scatter(self, tensor: torch.Tensor, inputs: Tensors, root: int) -> Call:
        op = self._emit(ops.scatter, [self._join_shards(inputs, tensor, None)], root=self._members[root])
        sent = wrap_each(inputs) or [_NOTHING] * len(self._members)
        return self._make_call(op, sent, self._only_for(root, [tensor]), [[tensor]])

    def all_to_all(self, output: torch.Tensor, tensor: torch.Tensor, output_rows: list[int], rows: list[int]) -> Call:
        """Members meet whether or not they list their sizes, so they first agree on the op that they record."""
        count = len(self._members)
        is_even = len(set(rows)) <= 1 and len(set(output_rows)) <= 1 and output.numel() == tensor.numel()
        if not self._transport.agree(self._communicator, "all_to_all", is_even, alone=not rows and not output_rows):
            outputs = output.split(output_rows) if output_rows else output.tensor_split(count)
            return self.uneven_all_to_all(outputs, tensor.split(rows) if rows else tensor.tensor_split(count))
        op = self._emit(ops.all_to_all, [self._read_rows(tensor, None)])
        sent, expected = (wrap_each(self._split_by_member([x])) for x in (tensor, output))
        return self._make_call(op, sent, expected, [[output]])

    def uneven_all_to_all(self, outputs: Tensors, inputs: Tensors) -> Call:
        """An exchange names only peers. The barrier before it keeps its place among the group's collectives."""
        operands = list(map(self._memory.read, inputs))
        barrier = self._emit_barrier()
        op = self._exchange(list(zip(self._members, operands)), list(zip(self._members, outputs)), "all_to_all")
        call = self._make_call(op, wrap_each(inputs), wrap_each(outputs), wrap_each(outputs))
        call.ops.insert(0, barrier)
        return call

    def barrier(self) -> Call:
        return self._meet(self._emit_barrier())

    def monitored_barrier(self) -> Call:
        return self._meet(self._emit(ops.monitored_barrier, []))

    def connect(self, by: str) -> Call:
        return self._meet(self._emit(ops.connect, [], by=by))

    def _meet(self, op: Op) -> Call:
        nothing = [_NOTHING] * len(self._members)
        return self._make_call(op, nothing, nothing, [])

    def transfers(self, sends: Sequence[Outgoing], recvs: Sequence[Incoming]) -> Call:
        """Messages of one tensor each, posted together."""
        sends = [Outgoing(self._members[peer], tensors) for peer, tensors in sends]
        recvs = [Incoming(self._members[peer], tensors) for peer, tensors in recvs]
        # A wait names a send by its operand, so each send has an operand of its own.
        operands = [(peer, identity(self._memory.read(tensor))) for peer, (tensor,) in sends]
        if len(sends) + len(recvs) > 1:
            op = self._exchange(operands, [(peer, tensor) for peer, (tensor,) in recvs])
        elif sends:
            op = self._emit(ops.send, [operands[0][1]], peer=sends[0].peer)
        else:
            op = self._emit(ops.recv, [], [type_of(recvs[0].like[0])], peer=recvs[0].peer)
        results = [(self._builder.sym(value), like) for value, (_, like) in zip(op.results, recvs)]
        return Call([op], self._communicator, TRANSFER, sends, recvs, results)

    def _emit(
        self,
        kind: OpDef,
        operands: Sequence[Sym],
        types: list[TensorType] | None = None,
        lane: Hashable = None,
        **attrs: Any,
    ) -> Op:
        communicator = self._communicator._replace(lane=lane) if lane else self._communicator
        attrs |= {"comm": communicator.number, "use_calc_stream": False, "backend": communicator.backend}
        if kind.is_collective:
            attrs["group"] = self._members
        self._builder.emit(kind, [x.value for x in operands], attrs, types=types)
        return self._builder.ops[-1]

    def _exchange(
        self, sends: Sequence[tuple[int, Sym]], recvs: Sequence[tuple[int, Any]], lane: Hashable = None
    ) -> Op:
        types = [type_of(tensor) for _, tensor in recvs]
        sent = [Transfer(peer, full_box(x.shape), index) for index, (peer, x) in enumerate(sends)]
        wanted = [Transfer(peer, full_box(types[index].shape), index) for index, (peer, _) in enumerate(recvs)]
        return self._emit(ops.exchange, [x for _, x in sends], types, lane, sends=sent, recvs=wanted)

    def _emit_barrier(self) -> Op:
        """A barrier with an empty result, by which a wait can name it."""
        return self._emit(ops.barrier, [self._builder.call(full, shape=(0,), value=0, dtype="i32")])

    def _make_call(
        self,
        op: Op,
        sent: Sequence[Tensors],
        expected: Sequence[Tensors],
        written: Sequence[Tensors],
        reduction: Reduction | None = None,
        reduced: Tensors = _NOTHING,
    ) -> Call:
        """`sent` and `expected` go by member, and `written` by result. A `reduction` goes into `reduced`."""
        if not len(sent) == len(expected) == len(self._members):
            raise Unsupported(f"with a list that does not have a tensor for each of its {len(self._members)} members")
        details = [f"{name}={op.attrs[name]}" for name in ("reduce", "root") if name in op.attrs]
        label = f"{op.kind.name}({', '.join(details)})" if details else op.kind.name
        outgoing, incoming = list(map(Outgoing, self._members, sent)), list(map(Incoming, self._members, expected))
        results = [(self._builder.sym(value), tensors) for value, tensors in zip(op.results, written)]
        for result, tensors in results:
            if tensors and sum(type_of(tensor).size for tensor in tensors) != result.type.size:
                raise Unsupported(f"with an output that does not hold the {result.type} that arrives")
        call = Call([op], self._communicator, label, outgoing, incoming, results)
        if reduction:
            call.deliver, call.factor = partial(_reduce_arrived, reduction.name, reduced), reduction.factor
        return call

    def _reduction(self, operation: Reduction, tensors: Tensors) -> Reduction:
        name, dtype = operation.name, type_of(tensors[0]).dtype
        if name == "PREMUL_SUM" and self._communicator.backend == "gloo":
            raise RuntimeError("Cannot use ReduceOp.PREMUL_SUM with Gloo")
        if name not in _REDUCTIONS:
            raise Unsupported(f"with ReduceOp.{name}")
        reduce = _REDUCTIONS[name]
        if reduce == "avg" and not dtypes.is_float(dtype):
            raise Unsupported(f"with ReduceOp.AVG on {tensors[0].dtype}")
        return Reduction(_ON_BOOLS.get(reduce, reduce) if dtype == "bool" else reduce, operation.factor)

    def _only_for(self, group_rank: int, tensors: Tensors) -> list[Tensors]:
        return [tensors if member == group_rank else _NOTHING for member in range(len(self._members))]

    def _split_by_member(self, tensors: Tensors) -> Tensors:
        count = len(self._members)
        if len(tensors) == count:
            return tensors
        if len(tensors) > 1 or tensors[0].numel() % count or not tensors[0].is_contiguous():
            raise Unsupported(f"with tensors that are not {count} contiguous shards, one for each member")
        return list(tensors[0].view(count, tensors[0].numel() // count))

    def _read_rows(self, tensor: torch.Tensor, sizes: Sequence[int] | None) -> Sym:
        """An operand that is joined along its first dimension. Uneven shards are flat."""
        x = self._memory.read(tensor)
        return x.reshape([x.type.size]) if sizes or not x.ndim else x

    def _join_shards(self, tensors: Tensors, shard: torch.Tensor, sizes: Sequence[int] | None) -> Sym:
        """An operand whose rows are split into tensors like `shard`. No tensors give only its type."""
        type_ = type_of(shard)
        rows, *rest = type_.shape or (1,)
        shape = [sum(sizes)] if sizes else [rows * len(self._members), *rest]
        if not tensors:
            return self._builder.call(full, shape=shape, value=0, dtype=type_.dtype)
        parts = list(map(self._memory.read, tensors))
        joined = concat(*(x.reshape([x.type.size]) for x in parts), axis=0) if len(parts) > 1 else parts[0]
        return joined.reshape(shape)


def wrap_each(tensors: Tensors) -> list[Tensors]:
    return [[tensor] for tensor in tensors]


def _uneven_sizes(shards: Tensors) -> list[int] | None:
    sizes = [type_of(shard).size for shard in shards]
    return sizes if len(set(sizes)) > 1 else None


def _scale(x: Sym, reduction: Reduction) -> Sym:
    return x if reduction.factor is None else x * reduction.factor


def _reduce_arrived(reduce: str, outputs: Tensors, arrived: Arrived) -> None:
    for output, terms in zip(outputs, zip(*arrived)):
        total = functools.reduce(_COMBINE[reduce], terms)
        fill(output, total / len(terms) if reduce == "avg" else total)
