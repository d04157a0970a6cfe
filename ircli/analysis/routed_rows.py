"""Which ops treat each row alone and all rows alike, so that they give the same wherever a row has been routed.

The rows of a tensor are its first dimensions.
"""

from __future__ import annotations

from collections.abc import Sequence

from ircli.analysis.dimensions import link_of
from ircli.ir import Attrs, Op, Shape, Site, TensorType, Value, rule_of
from ircli.ir.attrs import freeze
from ircli.ir.boxes import full_box
from ircli.ops.shape import reshape


def find_row_operands(op: Op, value: Value, rows: Shape) -> list[bool] | None:
    """Which operands have the `rows` of the operand `value`. None unless the op is row by row, in all its results."""
    tensors, count = op.operands + op.results, len(rows)
    if op.regions or op.kind.effects or op.kind.is_random or op.kind.accepts_stacks or not op.results:
        return None
    if any(type(each.type) is not TensorType for each in tensors) or value.shape[:count] != rows:
        return None
    found: set[tuple[bool, ...]] = {(True, True)} if op.kind is reshape else set()
    for dim in (dim for dim in range(count) if rows[dim] > 1 and op.kind is not reshape):
        link = link_of(op, value, dim) if op.kind.is_reshard or _is_a_factor(op, value, dim) else None
        if link is None or link.reduces or not set(link.dims) <= {None, dim}:
            return None
        found.add(tuple(each is not None for each in link.dims))
    if len(found) != 1:
        return None
    has_rows = found.pop()
    if not all(has_rows[len(op.operands) :]):
        return None
    if any(each.shape[:count] != rows for each, has in zip(tensors, has_rows) if has):
        return None
    operands = list(has_rows[: len(op.operands)])
    ones = (1,) * count
    first, last = (_attrs_at(op, operands, ones, start) for start in ((0,) * count, [size - 1 for size in rows]))
    return operands if first == last else None


def _is_a_factor(op: Op, value: Value, dim: int) -> bool:
    """A dimension that passes only through the op's decomposition may meet its own index there."""
    rule = rule_of(op)
    factors = rule.operands[op.operands.index(value)][dim]
    return len(factors) == 1 and not any(factors[0] in each for each in (rule.whole, *rule.compound))


def attrs_for_rows(op: Op, has_rows: Sequence[bool], rows: Shape) -> Attrs:
    """The attributes with which an op that is row by row takes other `rows`."""
    return _attrs_at(op, has_rows, rows, (0,) * len(rows))


def with_rows(tensor: TensorType, rows: Shape) -> TensorType:
    return TensorType((*rows, *tensor.shape[len(rows) :]), tensor.dtype, tensor.layout)


def _attrs_at(op: Op, has_rows: Sequence[bool], rows: Shape, starts: Sequence[int]) -> Attrs:
    if op.kind.local_rule is None:
        return op.attrs
    spans = tuple((start, start + size) for start, size in zip(starts, rows))
    tensors = zip(op.operands + op.results, (*has_rows, *(True for _ in op.results)))
    boxes = tuple((*spans, *full_box(x.shape)[len(rows) :]) if has else full_box(x.shape) for x, has in tensors)
    site = Site(tuple(x.shape for x in op.operands), boxes[: len(op.operands)], boxes[len(op.operands) :])
    return Attrs(op.attrs | freeze(op.kind.local_rule(site, **op.attrs)))
