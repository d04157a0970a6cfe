"""The elements of each value on which a rank's outputs or its communication depend."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import prod

from ircli.comm.world import rank_of
from ircli.ir import Box, Op, Program, TensorType, Value, rule_of
from ircli.ir.boxes import Span, full_box, with_span
from ircli.ir.rewriting.calls import inline_calls
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.collectives import exchange
from ircli.ops.shape import slice_, split, split_bounds

_MOST_BOXES = 16  # of one value; beyond that, all of it counts as read


def boxes_read(program: Program) -> Mapping[Value, set[Box]]:
    """They may cover more than is really read, and never less."""
    program = unpack_vectors(inline_calls(program))
    read: defaultdict[Value, set[Box]] = defaultdict(set)
    for output in program.outputs:
        read[output.value].add(_all_of(output.value))
    for op in reversed(program.ops):
        for value, box in _read_by(op, read, rank_of(program)):
            read[value].add(box)
            if len(read[value]) > _MOST_BOXES:
                read[value] = {_all_of(value)}
    return read


def _all_of(value: Value) -> Box:
    return full_box(value.type.tensors[0].shape)


def _read_by(op: Op, read: Mapping[Value, set[Box]], rank: int) -> Iterator[tuple[Value, Box]]:
    if op.kind is exchange:
        yield from ((op.operands[transfer.tensor], transfer.box) for transfer in op.attrs["sends"])
    elif op.kind.movement and not op.kind.movement.reads_operands(rank, op.attrs):
        return
    elif op.has_effects or op.regions or not all(type(x.type) is TensorType for x in (*op.operands, *op.results)):
        if op.has_effects or any(read[value] for value in op.results):
            yield from ((value, _all_of(value)) for value in op.reads())
    else:
        for index, value in enumerate(op.results):
            for box in read[value]:
                yield from zip(op.operands, _operand_boxes(op, index, box))


def _operand_boxes(op: Op, index: int, box: Box) -> list[Box]:
    """What a box of one result is computed from. The factor rule says that, but for the axis of a slice."""
    if op.kind is split or (op.kind is slice_ and op.attrs["step"] == 1):
        axis, size = op.attrs["axis"], op.operands[0].shape[op.attrs["axis"]]
        if op.kind is split:
            first = split_bounds(size, op.attrs["sections"])[index][0]
        else:
            first = range(size)[op.attrs["start"] : op.attrs["stop"]].start
        return [with_span(box, axis, (first + box[axis][0], first + box[axis][1]))]
    rule = rule_of(op)
    spans: dict[int, Span] = {}  # of the major factor of each dimension
    for factors, (start, stop) in zip(rule.results[index], box):
        if factors and factors[0] not in rule.whole and (minor := prod(rule.sizes[f] for f in factors[1:])):
            spans[factors[0]] = start // minor, -(-stop // minor)

    def span_of(factors: tuple[int, ...], size: int) -> Span:
        if not factors or factors[0] not in spans:
            return 0, size
        (start, stop), minor = spans[factors[0]], prod(rule.sizes[factor] for factor in factors[1:])
        return start * minor, stop * minor

    return [tuple(map(span_of, dims, value.shape)) for dims, value in zip(rule.operands, op.operands)]
