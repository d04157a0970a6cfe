"""Tensor parallelism: the dimensions that column-parallel products make and row-parallel ones contract.

Such are the heads of an attention and the width of an MLP. Between the two products nothing has to move. The
vocabulary is made by a head and ends in the loss, or is contracted by a look-up.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd
from typing import NamedTuple

from ircli.analysis.dimensions import Reach, link_of
from ircli.ir import Op, Value
from ircli.sharding.roles.model import Model


class Width(NamedTuple):
    """One dimension to shard: the `weights` that have it, as inputs, and the products at its two ends."""

    reach: Reach
    weights: dict[Value, int]
    columns: list[Op]
    rows: list[Op]

    @property
    def size(self) -> int:
        return max(weight.shape[dim] for weight, dim in self.weights.items())


def follow_width(model: Model, value: Value, dim: int) -> Width:
    """What the layers share, such as a position bias, does not join their heads into one dimension."""
    reach = model.flow.follow([(value, dim)], model.activations.__contains__)
    weights = {x: dim for x, dim in reach.dims.items() if x in model.inputs and x not in model.activations.data}
    ends = [op for op in reach.links if op in model.products and model.products[op] in reach.dims]
    rows = [op for op in ends if op.results[0] not in reach.dims]
    columns = [op for op in ends if not any(x in reach.dims and x in model.activations.from_data for x in op.operands)]
    return Width(reach, weights, columns, rows)


def output_dim(model: Model, product: Op) -> int | None:
    """The dimension of a product's result that only its weight has."""
    y, weight = product.results[0], product.operands.index(model.products[product])
    for dim in range(len(y.shape)):
        link = link_of(product, y, dim)
        if link and link.size > 1 and link.dims[weight] is not None and link.dims[1 - min(weight, 1)] is None:
            return dim
    return None


def list_widths(model: Model) -> Iterator[Width]:
    """The dimension that each product makes, and of several products that make one, once."""
    seen: set[Op] = set()
    for product in model.products:
        if product not in seen and (dim := output_dim(model, product)) is not None:
            width = follow_width(model, product.results[0], dim)
            seen.update(width.columns)
            if width.weights:
                yield width


def choose_widths(model: Model, trains: bool) -> list[Width]:
    """No two share a matrix. The widest come first, so an MLP is sharded within, and a LoRA's rank is left alone.

    Without a step to train, a table is sharded only if a head of its own is: its look-up costs an all-reduce.
    """
    order = {op: index for index, op in enumerate(model.program.ops)}
    widths = [width for width in list_widths(model) if _can_shard(model, width)]

    def is_residual(width: Width) -> bool:
        return bool(width.rows) and min(map(order.__getitem__, width.rows)) < max(map(order.__getitem__, width.columns))

    pairs = [width for width in widths if width.rows and not (is_residual(width) and _is_normalised(model, width))]
    heads, tables = _vocabularies(model, [width for width in widths if not width.rows])
    ranked = [*heads, *tables, *sorted(pairs, key=lambda width: (is_residual(width), -width.size))]
    chosen, taken = [], dict[Value, int]()
    used: set[Op] = set()
    for width in ranked:
        products = {*width.columns, *width.rows}
        if used.isdisjoint(products) and all(taken.get(x, dim) == dim for x, dim in width.weights.items()):
            chosen.append(width)
            taken |= width.weights
            used |= products
    looked_up = {weight for table in tables for weight in table.weights}
    if trains or any(looked_up.isdisjoint(head.weights) for head in heads):
        return chosen
    return [width for width in chosen if looked_up.isdisjoint(width.weights)]


def _can_shard(model: Model, width: Width) -> bool:
    """The features of the data and of an embedding are the residual stream's."""
    reach, activations = width.reach, model.activations
    if not width.columns or any(x in activations or x in activations.weights for x in reach.twice):
        return False
    if any(x in activations for op in reach.blocked for x in op.operands + op.results) and width.rows:
        return False
    looked_up = (op.results[0] for op in reach.links if op.kind.looks_up and op.operands[0] in activations.weights)
    embeds = any(y in activations and y in reach.dims and y not in _gathered_biases(model, width) for y in looked_up)
    return not embeds and not any(x in activations.data for op in width.rows for x in op.operands)


def _gathered_biases(model: Model, width: Width) -> set[Value]:
    """An expert's bias is looked up by an activation, and an embedding by the data."""
    return {op.results[0] for op in width.reach.links if op.kind.looks_up and op.operands[1] in model.activations}


def _is_normalised(model: Model, width: Width) -> bool:
    return any(link.reduces and not op.kind.flop_rule for op, link in width.reach.links.items())


def _vocabularies(model: Model, heads: list[Width]) -> tuple[list[Width], list[Width]]:
    """The heads of as many classes as the largest tables in which the data's ids are looked up, and those tables."""
    tables = list(_list_tables(model))
    tables = [table for table in tables if _is_given(model, table.rows[0].operands[1])] or tables
    size = max((table.size for table in tables), default=0)
    if tables:
        heads = [head for head in heads if head.size == size]
    else:
        heads = [head for head in heads if next(reversed(model.products)) in head.columns and _is_wide(head)]
    return heads, [table for table in tables if table.size == size]


def _list_tables(model: Model) -> Iterator[Width]:
    """The rows of each table in which data is looked up."""
    for op in model.program.ops:
        if op.kind.looks_up and model.activations.weight_read_by(op) and op.operands[1] not in model.activations:
            table = op.operands[0]
            for dim in range(len(table.shape)):
                if (link := link_of(op, table, dim)) and link.reduces:
                    width = follow_width(model, table, dim)
                    yield from [width._replace(rows=[op])] if width.weights else []


def _is_given(model: Model, ids: Value) -> bool:
    """Whether the ids are an input as it is. Positions may be computed from the padding."""
    while (op := model.flow.producers.get(ids)) and len(op.operands) == 1 and not op.kind.selects:
        ids = op.operands[0]
    return ids in model.activations.data


def _is_wide(head: Width) -> bool:
    """A classifier with no more classes than features gains nothing."""
    return all(weight.shape.count(head.size) == 1 and head.size == max(weight.shape) for weight in head.weights)


def count_units(model: Model, width: Width, product: Op) -> int | None:
    """How many heads the product makes or reads, if a reshape next to it says so. Each stays on one rank."""

    def is_plain(op: Op) -> bool:
        """Whether every tensor of the op has the dimension at one length."""
        dims = width.reach.links[op].dims
        return len({x.shape[dim] for x, dim in zip(op.operands + op.results, dims) if dim is not None}) == 1

    start = next(x for x in product.operands + product.results if x in width.reach.dims and x in model.activations)
    near = model.flow.follow(
        [(start, width.reach.dims[start])],
        model.activations.__contains__,
        lambda op: op in width.reach.links and is_plain(op) and not op.kind.flop_rule,
    )
    around = {op for x in near.dims for op in (model.flow.producers.get(x), *model.flow.users[x])}
    sizes = [link.size for op, link in width.reach.links.items() if op in around and not is_plain(op)]
    return gcd(*sizes) if sizes else None
