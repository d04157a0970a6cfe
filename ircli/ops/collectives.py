"""The communication ops of rank programs. Shapes are local, and ranks are global.

A collective's gradient is its transpose: that of the sum of all ranks' losses. Every member must take it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ircli.ir import REDUCTIONS, IllFormed, Op, OpDef, Shape, Sym, TensorType, Transfer, dtypes
from ircli.ir.attrs import AXIS, BOOL, COUNT, RANKS, SIZES, TRANSFERS, Attr, one_of
from ircli.ir.boxes import fits, full_box, overlap, volume
from ircli.ops.elementwise import equal
from ircli.ops.shape import resize_dim
from ircli.ops.structure import check_one_tensor
from ircli.support.errors import InputError

Group = tuple[int, ...]
_REDUCE = one_of(*REDUCTIONS)("sum")


def communication(
    name: str, operands: str, doc: str, variadic_results: bool = False, may_trap: bool = False, **attrs: Attr
) -> OpDef:
    """Declares an op that talks to other ranks. One with a `group` is a collective.

    `comm` tells apart two communicators over the same ranks. With `use_calc_stream=false` the op runs beside its
    rank until a `wait`.
    """
    attrs |= {"comm": COUNT(None), "use_calc_stream": BOOL(None)}
    return OpDef(name, operands, doc, attrs, variadic_results=variadic_results, communicates=True, may_trap=may_trap)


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


def same_communicator(attrs: dict[str, Any]) -> dict[str, Any]:
    """The attributes that put a gradient on the communicator of its op."""
    return {name: attrs[name] for name in ("group", "comm", "root") if name in attrs}


def _check_root(rank: int, group: Group, root: int) -> None:
    place_in(group, rank)
    place_in(group, root, "the root")


def _check_reduction(x: TensorType, reduce: str) -> None:
    if (reduce == "avg" and not dtypes.is_float(x.dtype)) or (x.dtype == "bool" and reduce not in ("max", "min")):
        raise IllFormed(f"cannot take the {reduce} of {x.dtype}")


def _term_gradient(g: Sym, reduce: str, group: Group) -> Sym:
    """The gradient of one term, from that of the reduction."""
    if reduce not in ("sum", "avg"):
        hint = "use an all_reduce with sum, avg, max or min, or put stop_gradient on the operand"
        raise InputError(f"this {reduce} over ranks has no gradient", g.builder.origin.place, hint)
    return g / len(group) if reduce == "avg" else g


def shard_sizes(size: int, group: Group, sizes: Shape | None) -> Shape:
    """Each member's share of a dimension: equal ones, unless `sizes` lists them."""
    if sizes is None and size % len(group):
        hint = "list each member's share in `sizes`"
        raise IllFormed(f"{size} elements do not make {len(group)} equal shards", hint=hint)
    if sizes is not None and (len(sizes) != len(group) or sum(sizes) != size):
        raise IllFormed(f"sizes {list(sizes)} must give {len(group)} shares of {size} elements")
    return (size // len(group),) * len(group) if sizes is None else sizes


def _length(x: TensorType, axis: int) -> int:
    if axis >= x.ndim:
        raise IllFormed(f"axis {axis} is outside a tensor of {x.ndim} dimensions")
    return x.shape[axis]


def _joined(x: TensorType, rank: int, group: Group, axis: int, sizes: Shape | None, **attrs: Any) -> TensorType:
    length = _length(x, axis)
    size = length * len(group) if sizes is None else sum(sizes)
    share = shard_sizes(size, group, sizes)[place_in(group, rank)]
    if share != length:
        raise IllFormed(f"sizes gives this rank {share} elements along axis {axis}, but it has {length}")
    return x.reshaped(resize_dim(x.shape, axis, size))


def _cut(x: TensorType, rank: int, group: Group, axis: int, sizes: Shape | None, **attrs: Any) -> TensorType:
    return x.reshaped(resize_dim(x.shape, axis, shard_sizes(_length(x, axis), group, sizes)[place_in(group, rank)]))


all_reduce = communication(
    "all_reduce",
    "xs...",
    "Gives every member the reduction of the members' operands. Several operands travel as one bucket.",
    variadic_results=True,
    group=RANKS,
    reduce=_REDUCE,
)


@all_reduce.types
def _(*xs: TensorType, rank: int, group: Group, reduce: str, **attrs: Any) -> tuple[TensorType, ...]:
    place_in(group, rank)
    for x in xs:
        _check_reduction(x, reduce)
    return xs


@all_reduce.gradient
def _(gs: list[Sym], ys: list[Sym], *xs: Sym, reduce: str, **attrs: Any) -> list[Sym]:
    totals = all_reduce.call(gs, **same_communicator(attrs))
    if reduce not in ("max", "min"):
        return [_term_gradient(total, reduce, attrs["group"]) for total in totals]
    wins = [equal(x, y).astype(x.dtype) for x, y in zip(xs, ys)]
    ties = all_reduce.call(wins, **same_communicator(attrs))
    return [total * won / tied for total, won, tied in zip(totals, wins, ties)]


all_gather = communication(
    "all_gather",
    "xs...",
    "Gives every member the operands joined along `axis`, in group order. `sizes` lists uneven shards. "
    "Several operands travel as one bucket.",
    variadic_results=True,
    group=RANKS,
    axis=AXIS(0),
    sizes=SIZES(None),
)
all_gather.types(lambda *xs, **attrs: [_joined(x, **attrs) for x in xs])


@all_gather.gradient
def _(gs: list[Sym], ys: list[Sym], *xs: Sym, axis: int, sizes: Shape | None, **attrs: Any) -> list[Sym]:
    return reduce_scatter.call(gs, axis=axis, sizes=sizes, **same_communicator(attrs))


reduce_scatter = communication(
    "reduce_scatter",
    "xs...",
    "Gives each member its shard, along `axis`, of the reduction of the operands. `sizes` lists uneven shards. "
    "Several operands travel as one bucket.",
    variadic_results=True,
    group=RANKS,
    axis=AXIS(0),
    reduce=_REDUCE,
    sizes=SIZES(None),
)


@reduce_scatter.types
def _(*xs: TensorType, reduce: str, **attrs: Any) -> list[TensorType]:
    for x in xs:
        _check_reduction(x, reduce)
    return [_cut(x, **attrs) for x in xs]


@reduce_scatter.gradient
def _(gs: list[Sym], ys: list[Sym], *xs: Sym, axis: int, reduce: str, sizes: Shape | None, **attrs: Any) -> list[Sym]:
    terms = [_term_gradient(g, reduce, attrs["group"]) for g in gs]
    return all_gather.call(terms, axis=axis, sizes=sizes, **same_communicator(attrs))


all_to_all = communication(
    "all_to_all",
    "x",
    "Sends member i the i-th equal shard along `split_axis`, and joins what arrives along `concat_axis`.",
    group=RANKS,
    split_axis=AXIS(0),
    concat_axis=AXIS(0),
)


@all_to_all.types
def _(x: TensorType, rank: int, group: Group, split_axis: int, concat_axis: int, **attrs: Any) -> TensorType:
    return _joined(_cut(x, rank, group, split_axis, None), rank, group, concat_axis, None)


@all_to_all.gradient
def _(g: Sym, y: Sym, x: Sym, split_axis: int, concat_axis: int, **attrs: Any) -> Sym:
    return all_to_all(g, split_axis=concat_axis, concat_axis=split_axis, **same_communicator(attrs))


broadcast = communication(
    "broadcast",
    "x",
    "Gives every member the operand of `root`. The others' operands only give the type.",
    group=RANKS,
    root=COUNT,
)
broadcast.gradient(lambda g, y, x, **attrs: reduce_(g, **same_communicator(attrs)))


@broadcast.types
def _(x: TensorType, rank: int, group: Group, root: int, **attrs: Any) -> TensorType:
    _check_root(rank, group, root)
    return x


reduce_: OpDef = communication(
    "reduce",
    "x",
    "Gives `root` the reduction of the members' operands, and the others zeros.",
    group=RANKS,
    root=COUNT,
    reduce=_REDUCE,
)


@reduce_.types
def _(x: TensorType, rank: int, group: Group, root: int, reduce: str, **attrs: Any) -> TensorType:
    _check_root(rank, group, root)
    _check_reduction(x, reduce)
    return x


@reduce_.gradient
def _(g: Sym, y: Sym, x: Sym, reduce: str, **attrs: Any) -> Sym:
    return broadcast(_term_gradient(g, reduce, attrs["group"]), **same_communicator(attrs))


gather = communication(
    "gather",
    "x",
    "Gives `root` the operands joined along `axis`, in group order, and the others zeros of that shape. "
    "`sizes` lists uneven shards.",
    group=RANKS,
    root=COUNT,
    axis=AXIS(0),
    sizes=SIZES(None),
)
gather.gradient(lambda g, y, x, axis, sizes, **attrs: scatter(g, axis=axis, sizes=sizes, **same_communicator(attrs)))


@gather.types
def _(x: TensorType, rank: int, group: Group, root: int, **attrs: Any) -> TensorType:
    _check_root(rank, group, root)
    return _joined(x, rank, group, **attrs)


scatter: OpDef = communication(
    "scatter",
    "x",
    "Gives each member its shard, along `axis`, of the operand of `root`. The others' operands only give the type. "
    "`sizes` lists uneven shards.",
    group=RANKS,
    root=COUNT,
    axis=AXIS(0),
    sizes=SIZES(None),
)
scatter.gradient(lambda g, y, x, axis, sizes, **attrs: gather(g, axis=axis, sizes=sizes, **same_communicator(attrs)))


@scatter.types
def _(x: TensorType, rank: int, group: Group, root: int, **attrs: Any) -> TensorType:
    _check_root(rank, group, root)
    return _cut(x, rank, group, **attrs)


send = communication("send", "x", "Sends x to `peer`, and waits until it is received.", peer=COUNT)
send.types(lambda x, **attrs: ())

recv = communication("recv", "", "The next tensor that `peer` sends to this rank.", peer=COUNT)
recv.declared(check_one_tensor)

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
        twice = any(overlap(box, other) is not None for index, box in enumerate(boxes) for other in boxes[:index])
        if twice or sum(map(volume, boxes)) != result.size:
            raise IllFormed("the boxes of `recvs` must fill the result exactly once")


barrier = communication(
    "barrier",
    "x?",
    "Waits for the whole group. Given an i32 tensor, it yields the members' sum.",
    group=RANKS,
)


@barrier.types
def _(*xs: TensorType, rank: int, group: Group, **attrs: Any) -> tuple[TensorType, ...]:
    place_in(group, rank)
    if any(x.dtype != "i32" for x in xs):
        raise IllFormed("takes an i32 tensor, or nothing")
    return xs


wait = OpDef(
    "wait",
    "xs?...",
    "Waits for the asynchronous ops that yield one of xs, or that yield nothing and send one, and for all on "
    "`comm`. With neither it waits for all.",
    {"comm": COUNT(None)},
    communicates=True,
)
wait.types(lambda *xs, **attrs: ())
