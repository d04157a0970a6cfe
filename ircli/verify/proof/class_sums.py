"""Sums and joins over all members of a class in one step, whatever their number.

Each function gives None unless every fact has the regular form that it knows. The members are then taken one by one.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ircli.ir import Box, TensorType
from ircli.ir.boxes import with_span
from ircli.verify.proof.facts import Known
from ircli.verify.proof.partial_sums import Cell, Share, Terms, share_at, terms, times
from ircli.verify.proof.reference import CONSTANTS
from ircli.verify.symmetry.affine import coordinate, names_in, substitute


def summed_over(known: Known, name: str, size: int) -> Known | None:
    """The sum of the tensors of the members that differ in the coordinate `name`."""
    if not _is_plain(known):
        return None
    result, summer = Known(known.type, sources=[known]), _Summer(name, size)
    for node, facts in known.facts.items():
        for place, share in facts:
            if name in names_in(place) or (total := summer.total(share)) is None:
                return None
            result.add(node, place, total)
    result.unsure |= known.flaw is not None and summer.met_replicas
    return result


def gathered(known: Known, type_: TensorType, axis: int, index: Any, names: Collection[str]) -> Known | None:
    """The members' tensors side by side. `index` is a member's place among them, in the coordinates `names`."""
    if not _is_plain(known) or known.type.dtype != type_.dtype:
        return None
    result, origin = Known(type_, sources=[known]), dict.fromkeys(names, 0)
    for node, facts in known.facts.items():
        for place, share in facts:
            if (span := place[axis]) is None:
                return None
            corner = span[0] - index * known.type.shape[axis]
            widened = (*place[:axis], (corner, corner + type_.shape[axis]), *place[axis + 1 :])
            if not names_in(widened).isdisjoint(names) or share_at(share, origin, {}) != share:
                return None
            result.add(node, widened, share)
    return result


def _is_plain(known: Known) -> bool:
    return bool(known.facts) and CONSTANTS.isdisjoint(known.facts) and not (known.neutral or known.empty or known.tiles)


class _Summer:
    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self.met_replicas = False
        self._totals: dict[Terms, Share | None] = {}
        self._at_first: dict[Terms, Share] = {}

    def total(self, share: Share) -> Share | None:
        if not isinstance(share, Terms):
            self.met_replicas |= share != 0
            return share * self._size
        if share not in self._totals:
            cells = self._cells(share) if share.kind == "sum" else None
            total = times(terms(share.tag, "sum", share.extents, cells), share.scale) if cells else None
            self._totals[share] = total
        return self._totals[share]

    def _cells(self, share: Terms) -> tuple[Cell, ...] | None:
        """Where all members cover the same boxes their shares add up. Where they have one share, their boxes do."""
        if not any(self._name in names_in(box) for box, _ in share.cells):
            totals = [[total for part in parts if (total := self.total(part)) is not None] for _, parts in share.cells]
            if any(len(found) < len(parts) for found, (_, parts) in zip(totals, share.cells)):
                return None
            return tuple((box, tuple(found)) for (box, _), found in zip(share.cells, totals))
        (box, parts), *others = share.cells
        if others or any(share_at(part, {self._name: 0}, self._at_first) != part for part in parts):
            return None
        tiled = self._tiled(box)
        return None if tiled is None else ((tiled, parts),)

    def _tiled(self, box: Box) -> Box | None:
        """The box that the members' fill, if along one dimension each begins where the one before ends."""
        first: Box = substitute(box, {self._name: 0})
        dim = next(dim for dim, span in enumerate(box) if span != first[dim])
        start, stop = first[dim]
        if names_in(length := stop - start) or length <= 0:
            return None
        shift = coordinate(self._name, self._size) * length
        if box != with_span(first, dim, (start + shift, stop + shift)):
            return None
        return with_span(first, dim, (start, start + length * self._size))
