"""The communication ops of rank programs. Shapes are local, and ranks are global."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ircli.ir import REDUCTIONS, IllFormed, Op, OpDef, Shape, TensorType, Transfer, dtypes
from ircli.ir.attrs import AXIS, BOOL, COUNT, RANKS, SIZES, STRING, TRANSFERS, Attr, one_of
from ircli.ir.boxes import any_overlap, extent, fits, full_box, volume
from ircli.ir.movement import Group, Movement, shard_sizes
from ircli.ops.shape import resize_dim
from ircli.ops.structure import check_one_tensor
from ircli.support.plugin_faults import PluginFault, check_parameters

_REDUCE = one_of(*REDUCTIONS)("sum")


def communication(
    name: str, operands: str, doc: str, variadic_results: bool = False, may_trap: bool = False, **attrs: Attr
) -> OpDef:
    """Declares an op that talks to other ranks. One with a `group` is a collective.

    `comm` tells apart two communicators over the same ranks. With `use_calc_stream=false` the op runs beside its
    rank until a `wait`. `backend` names the library whose rules it is held to.
    """
    attrs |= {"comm": COUNT(None), "use_calc_stream": BOOL(None), "backend": one_of("nccl", "gloo")(None)}
    return OpDef(name, operands, doc, attrs, variadic_results=variadic_results, communicates=True, may_trap=may_trap)


def collective(name: str, operands: str, doc: str, movement: Movement, **attrs: Attr) -> OpDef:
    """Declares a collective by what it moves. Its types, bytes, simulation and proof all follow from that."""
    kind = communication(name, operands, doc, operands.endswith("..."), False, group=RANKS, **attrs)
    for axis in filter(None, (movement.split, movement.concat)):
        if axis not in attrs:
            raise PluginFault(f"the movement of {name} names the attribute {axis!r}", hint=f"declare {axis}=AXIS")
    if movement.concat and movement.reduces:
        raise PluginFault(f"the movement of {name} both concatenates and reduces")
    if "sizes" in attrs and bool(movement.split) == bool(movement.concat):
        raise PluginFault(f"{name} has `sizes`, so it must either split or concatenate")
    if movement.senders:
        check_parameters(movement.senders, f"the senders rule of {name}", (), (), ["rank", *kind.attrs])
    kind.movement = movement
    kind.types(partial(_result_types, movement))
    return kind


def meets_nobody(op: Op) -> bool:
    """Whether the op is a collective of one member. So is one within a class, where classes are followed as ranks."""
    return op.kind.is_collective and len(op.attrs["group"]) == 1


def is_asynchronous(op: Op) -> bool:
    return op.kind.communicates and op.attrs.get("use_calc_stream") is False


def completes(waiting: Op, op: Op) -> bool:
    """Whether the `wait` op is for this asynchronous one."""
    comm = waiting.attrs["comm"]
    if comm is not None and comm == op.attrs["comm"]:
        return True
    if waiting.operands:
        return any(value in waiting.operands for value in op.results or op.operands)
    return comm is None


def transfers(op: Op) -> tuple[Sequence[Transfer], Sequence[Transfer]]:
    """What an op sends to single peers, and what it receives from them."""
    if op.kind is send:
        return [Transfer(op.attrs["peer"], full_box(op.operands[0].shape))], []
    if op.kind is recv:
        return [], [Transfer(op.attrs["peer"], full_box(op.results[0].shape))]
    return op.attrs.get("sends", ()), op.attrs.get("recvs", ())


def partners(op: Op) -> Sequence[int]:
    """The ranks that a communication op names."""
    return op.attrs.get("group") or [transfer.peer for side in transfers(op) for transfer in side]


def place_in(group: Group, rank: int, role: str = "rank") -> int:
    if rank not in group:
        raise IllFormed(f"{role} {rank} is not in the group {list(group)}")
    return group.index(rank)


def _result_types(movement: Movement, *xs: TensorType, rank: int, **attrs: Any) -> list[TensorType]:
    group, sizes = attrs["group"], attrs.get("sizes")
    index, senders = place_in(group, rank), _check_senders(movement, rank, attrs)
    results = []
    for x in xs:
        if movement.reduces:
            check_reduction(x, attrs.get("reduce", "sum"))
        if movement.split:
            axis = attrs[movement.split]
            x = x.reshaped(resize_dim(x.shape, axis, shard_sizes(_length(x, axis), group, sizes)[index]))
        if movement.concat:
            x = _concat_type(x, attrs[movement.concat], index, senders or group, sizes)
        results.append(x)
    return results


def _check_senders(movement: Movement, rank: int, attrs: dict[str, Any]) -> Group:
    group = attrs["group"]
    if "root" in attrs:
        place_in(group, attrs["root"], "the root")
    senders = movement.senders_to(rank, attrs)
    if senders and senders != group:
        for sender in senders:
            place_in(group, sender, "the sender")
        if movement.concat and attrs.get("sizes"):
            raise IllFormed("`sizes` needs every member to send")
    if len(senders) > 1 and not (movement.concat or movement.reduces):
        raise IllFormed(f"rank {rank} has {len(senders)} senders, but the op neither concatenates nor reduces")
    return senders


def check_reduction(x: TensorType, reduce: str) -> None:
    if (reduce == "avg" and not dtypes.is_float(x.dtype)) or (x.dtype == "bool" and reduce not in ("max", "min")):
        raise IllFormed(f"cannot take the {reduce} of {x.dtype}")


def _length(x: TensorType, axis: int) -> int:
    if axis >= x.ndim:
        raise IllFormed(f"axis {axis} is outside a tensor of {x.ndim} dimensions")
    return x.shape[axis]


def _concat_type(x: TensorType, axis: int, index: int, senders: Group, sizes: Shape | None) -> TensorType:
    length = _length(x, axis)
    if sizes is None:
        return x.reshaped(resize_dim(x.shape, axis, length * len(senders)))
    if (own := shard_sizes(sum(sizes), senders, sizes)[index]) != length:
        raise IllFormed(f"sizes gives this rank {own} elements along axis {axis}, but it has {length}")
    return x.reshaped(resize_dim(x.shape, axis, sum(sizes)))


def _from_root(root: int, **attrs: Any) -> Group:
    return (root,)


def _to_root(rank: int, group: Group, root: int, **attrs: Any) -> Group:
    return group if rank == root else ()


all_reduce = collective(
    "all_reduce",
    "xs...",
    "Gives every member the reduction of the members' operands. Several operands travel as one bucket.",
    Movement(reduces=True, is_ring=True),
    reduce=_REDUCE,
)
all_gather = collective(
    "all_gather",
    "xs...",
    "Gives every member the operands joined along `axis`, in group order. `sizes` lists uneven shards. "
    "Several operands travel as one bucket.",
    Movement(concat="axis", is_ring=True),
    axis=AXIS(0),
    sizes=SIZES(None),
)
reduce_scatter = collective(
    "reduce_scatter",
    "xs...",
    "Gives each member its shard, along `axis`, of the reduction of the operands. `sizes` lists uneven shards. "
    "Several operands travel as one bucket.",
    Movement(split="axis", reduces=True, is_ring=True),
    axis=AXIS(0),
    reduce=_REDUCE,
    sizes=SIZES(None),
)
all_to_all = collective(
    "all_to_all",
    "x",
    "Sends member i the i-th equal shard along `split_axis`, and joins what arrives along `concat_axis`.",
    Movement(split="split_axis", concat="concat_axis"),
    split_axis=AXIS(0),
    concat_axis=AXIS(0),
)
broadcast = collective(
    "broadcast",
    "x",
    "Gives every member the operand of `root`. The others' operands only give the type.",
    Movement(_from_root, is_ring=True),
    root=COUNT,
)
reduce_ = collective(
    "reduce",
    "x",
    "Gives `root` the reduction of the members' operands, and the others zeros.",
    Movement(_to_root, reduces=True),
    root=COUNT,
    reduce=_REDUCE,
)
gather = collective(
    "gather",
    "x",
    "Gives `root` the operands joined along `axis`, in group order, and the others zeros of that shape. "
    "`sizes` lists uneven shards.",
    Movement(_to_root, concat="axis"),
    root=COUNT,
    axis=AXIS(0),
    sizes=SIZES(None),
)
scatter = collective(
    "scatter",
    "x",
    "Gives each member its shard, along `axis`, of the operand of `root`. The others' operands only give the type. "
    "`sizes` lists uneven shards.",
    Movement(_from_root, split="axis"),
    root=COUNT,
    axis=AXIS(0),
    sizes=SIZES(None),
)

send = communication("send", "x", "Sends x to `peer`, and waits until it is received.", peer=COUNT)
send.types(lambda x, **attrs: ())
send.received(lambda results, x, **attrs: 0)

recv = communication("recv", "", "The next tensor that `peer` sends to this rank.", peer=COUNT)
recv.declared(check_one_tensor)
recv.received(lambda results, **attrs: results[0].nbytes)

exchange = communication(
    "exchange",
    "xs?...",
    "Posts several transfers together: boxes of the operands to peers, and boxes of the results from peers. The "
    "`recvs` fill each result exactly once. A transfer's `tensor` numbers its operand or result, and is 0 if absent. "
    "A rank keeps a box by naming itself on both sides.",
    sends=TRANSFERS(()),
    recvs=TRANSFERS(()),
)


@exchange.declared
def _(
    results: tuple[TensorType, ...],
    *operands: TensorType,
    sends: tuple[Transfer, ...],
    recvs: tuple[Transfer, ...],
    **attrs: Any,
) -> None:
    if (recvs and not results) or not all(isinstance(result, TensorType) for result in results):
        raise IllFormed("needs the shape and dtype of each result written out")
    for listed, tensors, side in ((sends, operands, "operand"), (recvs, results, "result")):
        for _, box, index in listed:
            if index >= len(tensors) or not fits(box, tensors[index].shape):
                raise IllFormed(f"the box {list(map(list, box))} lies outside the {side}")
    for number, result in enumerate(results):
        boxes = [transfer.box for transfer in recvs if transfer.tensor == number]
        if any_overlap(boxes) or sum(map(volume, boxes)) != result.size:
            raise IllFormed("the boxes of `recvs` must fill the result exactly once")


@exchange.received
def _(results: tuple[TensorType, ...], *xs: TensorType, rank: int, recvs: tuple[Transfer, ...], **attrs: Any) -> int:
    return sum(results[index].reshaped(extent(box)).nbytes for peer, box, index in recvs if peer != rank)


barrier = collective(
    "barrier",
    "x?",
    "Waits for the whole group. Given an i32 tensor, it yields the members' sum.",
    Movement(reduces=True),
)


@barrier.types
def _(*xs: TensorType, rank: int, group: Group, **attrs: Any) -> tuple[TensorType, ...]:
    place_in(group, rank)
    if any(x.dtype != "i32" for x in xs):
        raise IllFormed("takes an i32 tensor, or nothing")
    return xs


monitored_barrier = collective(
    "monitored_barrier",
    "",
    "Waits for the whole group, as barrier does, but meets only its own kind.",
    Movement(reduces=True),
)
connect = collective(
    "connect",
    "",
    "Creates the communicator `comm`, and waits until all members do. `by` says what made a captured script do that.",
    Movement(reduces=True),
    by=one_of("new_group", "first_call", "first_transfer", "split")("new_group"),
)

misuse = OpDef(
    "misuse",
    "",
    "Marks where a captured script broke a `rule` of its backend, as `how` says. The `comm` check fails on it.",
    {"rule": STRING, "how": STRING},
    effects=True,
)
misuse.types(lambda rule, how: ())

wait = OpDef(
    "wait",
    "xs?...",
    "Waits for the asynchronous ops that yield one of xs, or that yield nothing and send one, and for all on "
    "`comm`. With neither it waits for all.",
    {"comm": COUNT(None)},
    communicates=True,
)
wait.types(lambda *xs, **attrs: ())
