"""Follows one dimension through a program by the ops' factor rules: the batch, the tokens, the heads of a layer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from ircli.analysis.activations import Activations
from ircli.ir import Attrs, Op, OpDef, Program, Rule, TensorType, Type, Value, rule_of, trace
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.uses import users_of
from ircli.ir.signatures import once_per_signature


class Link(NamedTuple):
    """Where each operand, and then each result, of an op has one dimension, as its own or as the major part of one.

    `size` counts that major part, such as the heads among features. The op `reduces` over it, anywhere inside.
    """

    dims: tuple[int | None, ...]
    size: int
    reduces: bool


class Reach(NamedTuple):
    """The values that have a dimension, and the ops that keep it apart. The `blocked` ops need all of it."""

    dims: dict[Value, int]
    links: dict[Op, Link]
    blocked: list[Op]
    twice: set[Value]  # these have it in two places, as attention's scores have the tokens


class Dataflow:
    def __init__(self, ops: Sequence[Op]) -> None:
        self.producers = {value: op for op in ops for value in op.results}
        self.users = users_of(ops)

    def follow(
        self,
        seeds: Iterable[tuple[Value, int]],
        spreads: Callable[[Value], bool] = lambda value: True,
        crosses: Callable[[Op], bool] = lambda op: True,
    ) -> Reach:
        """Goes to the producer of every value that is reached, and to the users of those that it `spreads` from."""
        reach = Reach(dict(seeds), {}, [], set())
        left = list(reach.dims)
        while left:
            value = left.pop()
            producer = self.producers.get(value)
            for op in (*([producer] if producer else ()), *(self.users.get(value, ()) if spreads(value) else ())):
                if op in reach.links or not crosses(op):
                    continue
                tensors = op.operands + op.results
                if (link := link_of(op, value, reach.dims[value])) is None:
                    reach.blocked.append(op)
                    continue
                reach.links[op] = link
                for other, dim in zip(tensors, link.dims):
                    if dim is not None and other not in reach.dims:
                        reach.dims[other] = dim
                        left.append(other)
        for op, link in reach.links.items():
            if tuple(map(reach.dims.get, tensors := op.operands + op.results)) != link.dims:
                reach.twice.update(x for x, dim in zip(tensors, link.dims) if reach.dims.get(x) != dim)
        return reach


def link_of(op: Op, value: Value, dim: int) -> Link | None:
    """None if the op cannot work on shards of that dimension of the value."""
    if op.regions or not _is_on_tensors(op):
        return None
    if op.kind.is_reshard:
        return Link((dim, dim), value.shape[dim], False)
    position = (op.operands + op.results).index(value)
    link = link_by_rule(rule_of(op), position, dim)
    if link is None and op.kind.expansion and not op.kind.selects:
        link = _link_inside(op.kind, types_of(op.operands), op.attrs, position, dim)
    return link


@once_per_signature
def _is_on_tensors(op: Op) -> bool:
    return all(type(value.type) is TensorType for value in op.operands + op.results)


@cache
def link_by_rule(rule: Rule, position: int, dim: int) -> Link | None:
    def major(factors: tuple[int, ...]) -> int | None:
        return next((factor for factor in factors if rule.sizes[factor] > 1), factors[0] if factors else None)

    tensors = [[*map(major, dims)] for dims in rule.operands + rule.results]
    factor = tensors[position][dim]
    if factor is None or factor in rule.whole or any(factor in dim and major(dim) != factor for dim in rule.compound):
        return None
    dims = tuple(majors.index(factor) if factor in majors else None for majors in tensors)
    return Link(dims, rule.sizes[factor], factor in rule.reduced)


@cache
def _link_inside(kind: OpDef, operands: tuple[Type, ...], attrs: Attrs, position: int, dim: int) -> Link | None:
    inside = trace(kind, operands, attrs)
    tensors = inside.args + inside.yields
    reach = Dataflow(inside.ops).follow([(tensors[position], dim)])
    if reach.blocked or reach.twice:
        return None
    links = reach.links.values()
    size = min((link.size for link in links), default=tensors[position].shape[dim])
    return Link(tuple(map(reach.dims.get, tensors)), size, any(link.reduces for link in links))


def find_batch(program: Program, flow: Dataflow, activations: Activations) -> dict[Value, int]:
    """The dimension of each value that holds the rows of the batch. The main input comes first.

    Of that input it is the first dimension that is never mixed, or else the first. Other inputs get it by their use.
    One that meets the main input in no row, as that of a second loss, has a batch too if the sizes agree.
    """

    def list_unmixed(value: Value, size: int | None = None) -> Iterator[Reach]:
        dims = (dim for dim, own in enumerate(value.shape) if size in (None, own))
        reaches = (_follow_data(flow, activations, [(value, dim)]) for dim in dims)
        return (reach for reach in reaches if not _mixes(program, reach, activations))

    data = _rank_inputs(program, activations)
    if not data:
        return {}
    main = data[0]
    found = (next(list_unmixed(main), None) or _follow_data(flow, activations, [(main, 0)])).dims
    for value in data[1:]:
        reach = None if value in found else next(list_unmixed(value, main.shape[found[main]]), None)
        if reach and any(map(activations.__contains__, reach.dims)) and found.keys().isdisjoint(reach.dims):
            found |= reach.dims
    return found


def _rank_inputs(program: Program, activations: Activations) -> list[Value]:
    """The data, first that on which most depends. Ids come before a mask, and before positions that all rows share."""
    data = [entry.value for entry in program.inputs if entry.value in activations.data and entry.value.shape]
    sources = {value: 1 << index for index, value in enumerate(data)}
    meeting_weights = 0
    for op in program.ops:
        mask = reduce(or_, filter(None, map(sources.get, op.reads())), 0)
        sources.update(dict.fromkeys(op.results, mask))
        if activations.values.isdisjoint(op.operands) and activations.weight_read_by(op):
            meeting_weights |= mask
    counts = Counter(sources[value] for value in activations.values or sources)

    def importance(x: Value) -> tuple[int, ...]:
        reach = sum(count for mask, count in counts.items() if mask & sources[x])
        return 4 * reach // counts.total(), bool(meeting_weights & sources[x]), x.shape[0] > 1, reach, len(x.shape)

    return sorted(data, key=importance, reverse=True)


def _mixes(program: Program, reach: Reach, activations: Activations) -> bool:
    """A sum over the dimension mixes it only if a product with a weight follows, as after pooling the tokens."""
    if reach.twice or any(activations.weights.get(value) is value for value in reach.dims):
        return True
    if any(value in activations for op in reach.blocked if not op.kind.is_view for value in op.operands):
        return True
    reduced = {y for op, link in reach.links.items() if link.reduces for y in op.results if y in activations}
    for op in program.ops if reduced else ():
        if not reduced.isdisjoint(op.reads()):
            if op.kind.flop_rule and activations.weight_read_by(op):
                return True
            reduced.update(op.results)
    return False


def find_tokens(
    program: Program, flow: Dataflow, activations: Activations, batch: dict[Value, int]
) -> dict[Value, int]:
    """The dimension that holds the tokens of a sequence: beside the batch, the rows of products with weights.

    Where the products have no rows but the batch, it is the batch.
    """
    seeds: dict[int, list[tuple[Value, int]]] = {}
    for op in program.ops:
        if op.kind.flop_rule and (weight := activations.weight_read_by(op)):
            y, position = op.results[0], op.operands.index(weight)
            links = [link_of(op, y, dim) for dim in range(len(y.shape))]
            rows = [dim for dim, link in enumerate(links) if link and link.dims[position] is None]
            if tokens := [dim for dim in rows if dim != batch.get(y)] or rows:
                seeds.setdefault(len(rows), []).append((y, max(tokens, key=y.shape.__getitem__)))
    if not seeds:
        return {}

    def keeps_tokens(op: Op) -> bool:
        """A product of two activations would take the queries' tokens to the keys'."""
        return not op.kind.flop_rule or bool(activations.weight_read_by(op))

    reach = _follow_data(flow, activations, seeds[max(seeds)], keeps_tokens)
    return {value: dim for value, dim in reach.dims.items() if value not in reach.twice or value in activations}


def _follow_data(
    flow: Dataflow,
    activations: Activations,
    seeds: Sequence[tuple[Value, int]],
    crosses: Callable[[Op], bool] = lambda op: True,
) -> Reach:
    """A range of positions may serve the batch and the tokens alike, so only data spreads a dimension."""
    return flow.follow(seeds, activations.from_data.__contains__, crosses)
