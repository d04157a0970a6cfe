"""Recognises a shard of an op's result in the strips of its operands that a rank has joined along the op's seam.

An op in blocks is followed by its parts, which join the whole program's ops once a rank seems to need them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate

from ircli.ir import Seam, Strip
from ircli.ir.boxes import full_box, with_span
from ircli.ops.shape import concat, join_slices, pad, reshape, slice_
from ircli.verify.proof.facts import AbstractValue, Place, Step, meet
from ircli.verify.proof.partial_sums import multiply_share
from ircli.verify.proof.reference import CONSTANTS, Ref, Reference, ReferenceOp, constant
from ircli.verify.proof.views import slice_tensor
from ircli.verify.symmetry.affine import names_in

_BEGIN_BLOCKS = (concat, join_slices, pad, reshape, slice_)
Parts = Sequence[tuple[int, AbstractValue]]  # each with its distance from the start of the joined tensor


def add_blocks_read(reference: Reference, step: Step) -> None:
    """Each form in blocks is equal to its op whatever the ranks do, so this only saves work where none is used."""
    for known in step.operands if step.op.kind in _BEGIN_BLOCKS else ():
        for node in filter(reference.in_blocks.__contains__, known.facts):
            reference.add_blocks(node)


def add_facts_of_blocks(reference: Reference, result: AbstractValue) -> None:
    """What is known of the result of an op in blocks holds of the op's own result."""
    nodes = list(result.facts)
    for node in nodes:
        for other, scale in dict.fromkeys(reference.stands_for.get(node, ())):
            nodes += [] if other in nodes else [other]
            for place, share in list(result.facts.get(node, ())):
                result.add(other, place, multiply_share(share, scale))


def add_halo_facts(reference: Reference, result: AbstractValue, operands: Sequence[AbstractValue], axis: int) -> None:
    """Adds to `result`, which is the operands joined along `axis`, the results that it is a shard of."""
    starts = accumulate((known.type.shape[axis] for known in operands), initial=0)
    parts = [(at, known) for at, known in zip(starts, operands) if not known.empty]
    if any(known.type.dtype != result.type.dtype for _, known in parts):
        return
    telling = next((known for _, known in parts if CONSTANTS.isdisjoint(known.facts)), parts[0][1])
    length = result.type.shape[axis]
    for theirs in dict.fromkeys(theirs for node in telling.facts for theirs in reference.seams.get((node, axis), ())):
        seam = theirs.rule.seam
        assert seam is not None
        for index, ref in enumerate(theirs.results):
            if ref.type.dtype != result.type.dtype:
                continue
            for start in _starts(theirs, seam, index, parts, length):
                for place in _places(theirs, seam, index, parts, start):
                    result.add(ref.node, (*place[:axis], (start, start + length), *place[axis + 1 :]), ref.scale)


def _starts(theirs: ReferenceOp, seam: Seam, index: int, parts: Parts, length: int) -> list[int]:
    """Where in the result the parts may begin, by the first that tells. Else wherever a shard of their length would."""
    slack, strips = seam.length(index) - length, list(seam.within(index, (0, seam.length(index))))
    told: set[int] = set()
    for at, known in parts:
        if not told and CONSTANTS.isdisjoint(known.facts):
            told = {
                offset + span[0] - strip.start - at
                for offset, strip in strips
                for place, share in known.of(_source(theirs, seam, strip))
                if share == 1 and (span := place[seam.axis]) and not names_in(span)
            }
    return sorted(start for start in told or {*range(0, slack, length), slack} if 0 <= start <= slack)


def _places(theirs: ReferenceOp, seam: Seam, index: int, parts: Parts, start: int) -> list[Place]:
    """The places in the other dimensions at which every part is the strips that the result has there."""
    places: list[Place] = [(None,) * len(theirs.results[index].type.shape)]
    for at, known in parts:
        shape = known.type.shape
        for offset, strip in seam.within(index, (start + at, start + at + shape[seam.axis])):
            stretch = slice_tensor(known, with_span(full_box(shape), seam.axis, (offset, offset + strip.length)))
            found = list(_as_strip(stretch, _source(theirs, seam, strip), strip, seam.axis))
            places = [both for first in places for second in found if (both := meet(first, second)) is not None]
    return places


def _as_strip(known: AbstractValue, source: Ref, strip: Strip, axis: int) -> Iterator[Place]:
    for place, share in known.of(source):
        if share == 1 and (source.node in CONSTANTS or place[axis] in (None, (strip.start, strip.stop))):
            yield (*place[:axis], None, *place[axis + 1 :])


def _source(theirs: ReferenceOp, seam: Seam, strip: Strip) -> Ref:
    if strip.operand is not None:
        return theirs.operands[strip.operand]
    type_ = theirs.results[0].type
    return Ref(*constant(seam.fill, type_.dtype), type_)
