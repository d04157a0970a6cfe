"""A rank's own views, padding and casts, and its ops on buffers that hold several values."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ircli.ir import Literal, Op, TensorType, Value, dtypes
from ircli.ir.boxes import extent
from ircli.ops.convolution import per_dim, unfold
from ircli.ops.elementwise import add, cast, divide, multiply, subtract
from ircli.ops.reduction import sum_
from ircli.ops.shape import pad
from ircli.verify.proof.canonical.equalities import Equalities, holds, list_widths
from ircli.verify.proof.facts import AbstractValue, Step
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.matching import find_candidates
from ircli.verify.proof.partial_sums import Partial
from ircli.verify.proof.reductions import reduce_tensors
from ircli.verify.proof.reference import CONSTANTS, ONE, Node, element_type
from ircli.verify.proof.views import (
    VIEWS,
    assemble_tiles,
    broadcast_tensor,
    elements_of,
    find_tiling,
    pad_tensor,
    reshape_tensor,
    tile_of,
    view_tensor,
)

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver


@lemma("view", *VIEWS)
def _(step: Step, deriver: Deriver) -> Results:
    """A reshape, transpose, broadcast or strided slice takes elements by an index map, and two maps make one."""
    maps = [elements_of(step.op, index) for index in range(len(step.op.results))]
    return [view_tensor(step.operands[0], each, value.shape) for each, value in zip(maps, step.op.results) if each]


@lemma("padding", pad)
def _(step: Step, deriver: Deriver) -> Results:
    """Padding joins a tensor with constants."""
    widths = list_widths(step.op)
    return [pad_tensor(step.operands[0], widths, step.op.attrs["value"])] if widths else None


@lemma("windows", unfold)
def _(step: Step, deriver: Deriver) -> Results:
    """The windows of a box are windows of the whole tensor, if the box begins where one of those does."""
    (known,), (result,), attrs = step.operands, blank_results(step), step.op.attrs
    deriver.equalities.complete(known)
    count = len(known.type.shape) - 2
    steps = (1, 1, *per_dim(attrs["stride"], count))
    for theirs in find_candidates(deriver.reference, step.op, [known]):
        (ref,), (made,) = theirs.operands, theirs.results
        if any(per_dim(attrs[name], count) != per_dim(theirs.op.attrs[name], count) for name in attrs):
            continue
        for place, share in known.of(ref) if ref.type.dtype == known.type.dtype else ():
            starts = [span[0] for span in place if span]
            if len(starts) < len(place) or isinstance(share, Partial):
                continue
            if all(each == 1 or (type(start) is int and start % each == 0) for start, each in zip(starts, steps)):
                corner = [start if each == 1 else start // each for start, each in zip(starts, steps)] + [0] * count
                box = tuple((start, start + size) for start, size in zip(corner, result.type.shape))
                result.add(made.node, box, share * made.scale)
    return [result]


@lemma("cast", cast)
def _(step: Step, deriver: Deriver) -> Results:
    """Over the reals, a cast between floats does nothing.

    One that narrows counts only if the whole program has the same value in as narrow a dtype.
    """
    (known,), dtype = step.operands, step.op.results[0].dtype
    is_real = dtypes.is_float(dtype) and dtypes.is_float(known.type.dtype)
    return [_cast_tensor(deriver.equalities, known, dtype)] if is_real else None


def _cast_tensor(equalities: Equalities, known: AbstractValue, dtype: str) -> AbstractValue:
    def keeps(node: Node) -> bool:
        views = () if node in CONSTANTS else equalities.list_views(equalities.find_root(node).node)
        return holds(dtype, known.type.dtype) or any(holds(dtype, each.dtype) for each in views)

    result = AbstractValue(TensorType(known.type.shape, dtype), sources=[known])
    result.facts = {node: list(facts) for node, facts in known.facts.items() if keeps(node)}
    result.maps = [mapped for mapped in known.maps if keeps(mapped[0])]
    if known.number == 0:
        result.add(ONE, (), 0)
    result.follow_parts(known, lambda part: _cast_tensor(equalities, part, dtype))
    return result


@lemma("other form", when=lambda kind: True)
def _(step: Step, deriver: Deriver) -> Results:
    """An op is one of the whole program's if it combines the same elements in the same way.

    For pointwise ops, products and reductions, shapes do not matter, nor transposes, kept dimensions, or the order of
    operands that commute. Other ops may take a dimension at strides, unless they depend on the place. An attention
    with `stripes` is the plain one if each query and key is at the position that it says.
    """
    results = blank_results(step)
    for match in deriver.list_matches(step):
        deriver.add_facts(match, step, results)
    return results


@lemma("promotion", add, subtract, multiply, divide)
def _(step: Step, deriver: Deriver) -> Results:
    """Arithmetic in f32 or f64 first casts an integer operand, such as the count that a loss is divided by."""
    op, dtype = step.op, step.op.results[0].dtype
    exact = [i for i, x in enumerate(step.operands) if not dtypes.is_float(x.type.dtype) and x.number is None]
    if dtype not in ("f32", "f64") or not exact or not step.operands[exact[0]].is_known:
        return None
    index, values, operands = exact[0], list(op.operands), list(step.operands)
    values[index] = Value(values[index].name, TensorType(values[index].shape, dtype))
    casting = op.replace(kind=cast, operands=[op.operands[index]], results=[values[index]], attrs={"dtype": dtype})
    inner = step._replace(within=step.within or step)
    (operands[index],) = deriver.derive(inner._replace(op=casting, operands=[operands[index]]))
    if not operands[index].is_known:
        return None
    results = deriver.derive(step._replace(op=op.replace(operands=values), operands=operands))
    return None if results[0].flaw else results  # a later lemma may do without the flaw


@lemma("tile by tile", when=lambda kind: (kind.is_pointwise and not kind.expansion) or kind is sum_)
def _(step: Step, deriver: Deriver) -> Results:
    """A pointwise op on a bucket acts on each of its tiles, and the sum of a bucket is the sum of theirs."""
    op, type_ = step.op, element_type(step.op.results[0])
    is_sum = op.kind is sum_
    operands = step.operands if is_sum else [broadcast_tensor(known, type_.shape) for known in step.operands]
    if (tiling := find_tiling(operands)) is None or (
        is_sum and (type_.size > 1 or type_.dtype != operands[0].type.dtype)
    ):
        return None
    if not deriver.equalities.may_look(0):
        return None
    (frame, boxes), steps = tiling, []
    for box in boxes:
        tiles = [
            own if isinstance(x, Literal) else tile_of(known, frame, box)
            for x, own, known in zip(op.operands, step.operands, operands)
        ]
        result = type_.reshaped(() if is_sum else extent(box))
        steps.append(Step(step.rank, _resize_op(op, tiles, result), tiles, step.within or step, step.guards))
    with deriver.equalities.look_into_tiles():
        parts = [part for each in steps for part in deriver.derive(each)]
    if is_sum:
        return [reshape_tensor(reduce_tensors(parts, "sum"), type_.shape)]
    return [reshape_tensor(assemble_tiles(type_.reshaped(frame), list(zip(boxes, parts))), type_.shape)]


def _resize_op(op: Op, operands: list[AbstractValue], result: TensorType) -> Op:
    values = [x if isinstance(x, Literal) else Value(x.name, known.type) for x, known in zip(op.operands, operands)]
    attrs = {"axis": tuple(range(operands[0].type.ndim)), "keepdims": False} if op.kind is sum_ else op.attrs
    return op.replace(operands=values, results=[Value(op.results[0].name, result)], attrs=attrs)
