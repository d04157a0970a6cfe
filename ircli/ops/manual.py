"""The ops of a manual region, such as JAX's `shard_map`: code for one rank, within a whole program.

Between `manual.split` and `manual.join` a value has one rank's shape, and may *vary* over the mesh axes that `over`
names (major first, as in `dp*tp`, with `size` ranks in all). Layouts still shard it over the other axes. `groups`
divides the ranks along `over`, by their index, into smaller groups of one size.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ircli.ir import REDUCTIONS, Factors, IllFormed, Op, OpDef, TensorType
from ircli.ir.attrs import AXIS, PAIRS, POSITIVE, RANKS, STRING, Attr, one_of
from ircli.ir.factors import Dim, every_dim
from ircli.ops.collectives import check_reduction
from ircli.ops.shape import resize_dim

Groups = tuple[tuple[int, ...], ...]

MANUAL: set[OpDef] = set()
_GROUPS = Attr("a list of lists of indices", lambda value, ndim: tuple(RANKS.convert(g, 0) for g in value))(None)
_REDUCE = one_of(*REDUCTIONS)("sum")
_RANK = "rank"  # the factor that counts the ranks along `over`


def _manual(name: str, operands: str, doc: str, **attrs: Attr) -> OpDef:
    kind = OpDef(f"manual.{name}", operands, doc, {"over": STRING, "size": POSITIVE, **attrs})
    kind.factors(_factors)
    MANUAL.add(kind)
    return kind


def _factors(y: TensorType, *xs: TensorType, over: str, size: int, **attrs: Any) -> Factors:
    """The dimensions along which ranks trade parts must be unsharded."""
    dims = every_dim(y.ndim, [attrs[name] for name in ("axis", "split_axis", "concat_axis") if name in attrs])
    return Factors([dims] * len(xs), [dims], sizes={_RANK: size}, pinned={_RANK: over})


def axis_names(op: Op) -> list[str]:
    return str(op.attrs["over"]).split("*")


def tells_ranks_apart(op: Op) -> bool:
    """Whether a rank's part in the op is more than a shift of the first rank's."""
    return op.kind in MANUAL and (op.kind in (axis_index, permute) or bool(op.attrs.get("groups")))


def groups_of(attrs: Mapping[str, Any]) -> Groups:
    """The ranks that communicate, by their index along `over`."""
    groups: Groups = attrs.get("groups") or (tuple(range(attrs["size"])),)
    if sorted(sum(groups, ())) != list(range(attrs["size"])) or len(set(map(len, groups))) > 1:
        raise IllFormed(f"the groups must be of one size, and name each of the {attrs['size']} ranks once")
    return groups


def _divided(x: TensorType, axis: int, parts: int) -> TensorType:
    if x.shape[axis] % parts:
        raise IllFormed(f"{parts} ranks cannot have equal shards of {x.shape[axis]} elements")
    return x.reshaped(resize_dim(x.shape, axis, x.shape[axis] // parts))


def _joined(x: TensorType, axis: int, parts: int) -> TensorType:
    return x.reshaped(resize_dim(x.shape, axis, x.shape[axis] * parts))


def _reduced(x: TensorType, reduce: str, **attrs: Any) -> TensorType:
    check_reduction(x, reduce)
    groups_of(attrs)
    return x


def _members(attrs: Mapping[str, Any]) -> int:
    return len(groups_of(attrs)[0])


def _global_dims(ndim: int, axis: int) -> list[Dim]:
    return [(_RANK, dim) if dim == axis else dim for dim in range(ndim)]


split = _manual("split", "x", "Each rank's own shard of x along `axis`.", axis=AXIS)
split.types(lambda x, over, size, axis: _divided(x, axis, size))
join = _manual("join", "x", "The tensor of which each rank has the shard x along `axis`.", axis=AXIS)
join.types(lambda x, over, size, axis: _joined(x, axis, size))


@split.factors
def _(y: TensorType, x: TensorType, over: str, size: int, axis: int) -> Factors:
    return Factors([_global_dims(x.ndim, axis)], [every_dim(x.ndim)], sizes={_RANK: size}, pinned={_RANK: over})


@join.factors
def _(y: TensorType, x: TensorType, over: str, size: int, axis: int) -> Factors:
    return Factors([every_dim(x.ndim)], [_global_dims(x.ndim, axis)], sizes={_RANK: size}, pinned={_RANK: over})


replicated = _manual(
    "replicated", "x", "Declares that all ranks have the same x, which `verify` checks. One device takes the first's."
)
replicated.types(lambda x, over, size: x)

axis_index = _manual("axis_index", "", "The rank's index along `over`, as an i32.")
axis_index.types(lambda over, size: TensorType((), "i32"))

all_reduce = _manual("all_reduce", "x", "As `all_reduce`: JAX's `psum` and `pmax`.", reduce=_REDUCE, groups=_GROUPS)
all_reduce.types(_reduced)

all_gather = _manual("all_gather", "x", "As `all_gather`.", axis=AXIS, groups=_GROUPS)
all_gather.types(lambda x, axis, **attrs: _joined(x, axis, _members(attrs)))

reduce_scatter = _manual(
    "reduce_scatter", "x", "As `reduce_scatter`: JAX's `psum_scatter`.", axis=AXIS, reduce=_REDUCE, groups=_GROUPS
)
reduce_scatter.types(lambda x, axis, **attrs: _divided(_reduced(x, **attrs), axis, _members(attrs)))

all_to_all = _manual("all_to_all", "x", "As `all_to_all`.", split_axis=AXIS, concat_axis=AXIS, groups=_GROUPS)


@all_to_all.types
def _(x: TensorType, split_axis: int, concat_axis: int, **attrs: Any) -> TensorType:
    return _joined(_divided(x, split_axis, _members(attrs)), concat_axis, _members(attrs))


permute = _manual(
    "permute",
    "x",
    "For each of the `pairs`, the second rank gets the x of the first; the others get zeros: JAX's `ppermute`.",
    pairs=PAIRS._replace(what="a list of [source, target] pairs"),
)


@permute.types
def _(x: TensorType, over: str, size: int, pairs: tuple[tuple[int, int], ...]) -> TensorType:
    if any(len(set(side)) < len(side) or max(side) >= size for side in zip(*pairs)):
        raise IllFormed(f"each of the {size} ranks can be a source once, and a target once")
    return x
