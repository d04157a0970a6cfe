"""Sums and gathers over all members of a class in one step, whatever their number.

Each function gives None unless every fact has the regular form that it knows. The members are then taken one by one.
"""

from __future__ import annotations

from collections.abc import Collection, Generator
from typing import Any

from ircli.ir import Box, TensorType
from ircli.ir.boxes import with_span
from ircli.support.recursion import recurse
from ircli.verify.proof.facts import AbstractValue, at_member
from ircli.verify.proof.partial_sums import Cell, Partial, Share, multiply_share, share_at
from ircli.verify.proof.reductions import keep_addends
from ircli.verify.proof.reference import CONSTANTS
from ircli.verify.proof.views import assemble_tiles, reshape_tensor
from ircli.verify.symmetry.affine import coordinate, names_in, substitute

_Total = tuple[Share | None, bool]  # and whether replicas were added up in it
_Totalling = Generator[Share, _Total, _Total]


def sum_over_class(known: AbstractValue, name: str, size: int) -> AbstractValue | None:
    """The sum of the tensors of the members that differ in the coordinate `name`."""
    result, summer = AbstractValue(known.type, sources=[known]), _Summer(name, size)
    if tiled := known.reshaped or (known.tiles and known):
        tiles = [(box, sum_over_class(tile, name, size)) for box, tile in tiled.tiles]
        parts = [(box, tile) for box, tile in tiles if tile and name not in names_in(box)]
        return reshape_tensor(assemble_tiles(tiled.type, parts), known.type.shape) if len(parts) == len(tiles) else None
    if known.number == 0:
        return known
    if not (known.facts or known.maps) or not CONSTANTS.isdisjoint(known.facts) or known.neutral or known.empty:
        return None
    for node, facts in known.facts.items():
        for place, share in facts:
            if name in names_in(place) or (total := summer.total(share)) is None:
                return None
            result.add(node, place, total)
    for node, elements, share in known.maps:
        if name in names_in(elements) or (total := summer.total(share)) is None:
            return None
        result.add_map(node, elements, total)
    if known.addends:
        keep_addends(result, lambda: [at_member(known, {name: index}) for index in range(size)])
    result.unsure |= known.flaw is not None and summer.met_replicas
    return result


def gather_over_class(
    known: AbstractValue, type_: TensorType, axis: int, index: Any, names: Collection[str]
) -> AbstractValue | None:
    """The members' tensors side by side. `index` is a member's place among them, in the coordinates `names`."""
    if not _is_plain(known) or known.type.dtype != type_.dtype:
        return None
    result, origin = AbstractValue(type_, sources=[known]), dict.fromkeys(names, 0)
    for node, facts in known.facts.items():
        for place, share in facts:
            if (span := place[axis]) is None:
                return None
            corner = span[0] - index * known.type.shape[axis]
            widened = (*place[:axis], (corner, corner + type_.shape[axis]), *place[axis + 1 :])
            if not names_in(widened).isdisjoint(names) or share_at(share, origin) != share:
                return None
            result.add(node, widened, share)
    return result


def _is_plain(known: AbstractValue) -> bool:
    return bool(known.facts) and CONSTANTS.isdisjoint(known.facts) and not (known.neutral or known.empty or known.tiles)


class _Summer:
    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self.met_replicas = False

    def total(self, share: Share) -> Share | None:
        total, met_replicas = recurse(self._remembered, share, {})
        self.met_replicas |= met_replicas
        return total

    def _remembered(self, share: Share) -> _Totalling:
        if not isinstance(share, Partial):
            return share * self._size, share != 0
        if (key := (self._name, self._size)) not in share.totals:
            share.totals[key] = yield from self._total(share)
        return share.totals[key]

    def _total(self, share: Partial) -> _Totalling:
        """Where all members cover the same boxes their shares add up. Where they have one share, their boxes do."""
        if share.reduction.kind != "sum":
            return None, False
        cells, met_replicas = list[Cell](), False
        if any(self._name in names_in(box) for box, _ in share.cells):
            cells = self._tile_cells(share.cells)
        else:
            for box, parts in share.cells:
                totals = []
                for part in parts:
                    total, met_inside = yield part
                    if total is None:
                        return None, False
                    totals.append(total)
                    met_replicas |= met_inside
                cells.append((box, tuple(totals)))
        return (multiply_share(share.reduction.share(cells), share.scale) if cells else None), met_replicas

    def _tile_cells(self, cells: tuple[Cell, ...]) -> list[Cell]:
        (box, parts), *others = cells
        if others or any(share_at(part, {self._name: 0}) != part for part in parts):
            return []
        tiled = self._tile_box(box)
        return [] if tiled is None else [(tiled, parts)]

    def _tile_box(self, box: Box) -> Box | None:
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
