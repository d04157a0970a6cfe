"""Sums in any order. Both sides are taken apart into their addends, and like addends are added up."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from ircli.ir import IndexMap, Shape, dtypes
from ircli.ops.elementwise import add, subtract
from ircli.verify.proof.canonical.loop_nests import lay_inside, nest_of_elements
from ircli.verify.proof.facts import AbstractValue, Mapped, scale_tensor
from ircli.verify.proof.partial_sums import Partial, Scale, Share, divide_share, is_linear, total_shares
from ircli.verify.proof.reference import ONE, Node
from ircli.verify.proof.views import broadcast_tensor, view_tensor

if TYPE_CHECKING:
    from ircli.verify.proof.canonical.equalities import Equalities

_MOST_ADDENDS = 2048  # that are looked at, for one sum
_MOST_SUMS = 512  # of the whole program that one is held against


class _Addends(NamedTuple):
    """No two are the same elements of one node, and none is zero."""

    mapped: list[Mapped]
    constant: Scale


def are_alike(first: str, second: str) -> bool:
    """Floats are all reals, but an integer sum wraps round in its own dtype."""
    return first == second != "bool" or (dtypes.is_float(first) and dtypes.is_float(second))


class Sums:
    def __init__(self, equalities: Equalities) -> None:
        self._equalities = equalities
        self._of_nodes: dict[Node, _Addends | None] = {}

    def resolve(self, known: AbstractValue) -> None:
        """Adds the facts that the tensor's addends make up."""
        ours = self._take_apart(known.addends() if known.addends else (), known.type.dtype)
        if ours is None:
            return
        if not ours.mapped and not ours.constant:
            known.add(ONE, (), 0)
        elif len(ours.mapped) == 1 and not ours.constant:
            known.add_map(*ours.mapped[0])
        elif ours.mapped and not any(isinstance(share, Partial) for *_, share in ours.mapped):
            for node in self._list_sums_above(ours.mapped[0][0]):
                theirs = self._of_node(node) if are_alike(node.dtype, known.type.dtype) else None
                if theirs and (found := _compare(ours, known.type.shape, theirs, node.shape)):
                    known.add_map(node, *found)

    def _list_sums_above(self, leaf: Node) -> Iterator[Node]:
        found = [leaf]
        for node in found:
            uses = self._equalities.list_uses(node) if len(found) < _MOST_SUMS else ()
            for made in (ref.node for theirs in uses for ref in theirs.results):
                joins = made.maker and made.maker.op.kind.rearranges and self._equalities.find_root(made).node is made
                if made not in found and (joins or self._list_operands(made)):
                    found.append(made)
                    yield from [] if joins else [made]

    def _of_node(self, node: Node) -> _Addends | None:
        if node not in self._of_nodes:
            self._of_nodes[node] = self._take_apart(self._list_operands(node), node.dtype)
        return self._of_nodes[node]

    def _list_operands(self, node: Node) -> list[AbstractValue]:
        """Those of a sum of the whole program, in its shape and with their signs."""
        maker = node.maker
        if maker is None or maker.op.kind not in (add, subtract) or 0 in node.shape:
            return []
        if not all(ref.node is ONE or are_alike(ref.type.dtype, node.dtype) for ref in maker.operands):
            return []
        first, second = (broadcast_tensor(self._equalities.value_of(ref), node.shape) for ref in maker.operands)
        return [first, scale_tensor(second, -1) if maker.op.kind is subtract else second]

    def _take_apart(self, addends: Sequence[AbstractValue], dtype: str) -> _Addends | None:
        shares: dict[tuple[Node, IndexMap], list[Share]] = {}
        ahead, constant = list(addends), Fraction(0)
        for _ in range(_MOST_ADDENDS):
            if not ahead:
                return _add_up(shares, constant) if addends else None
            known = ahead.pop()
            mapped = self._find_lowest(known)
            if known.number is not None:
                constant += known.number
            elif not are_alike(known.type.dtype, dtype):
                return None
            elif known.addends and (mapped is None or isinstance(mapped[2], Partial)):
                ahead += known.addends()
            elif mapped is None or not is_linear(mapped[2]):
                return None
            elif not isinstance(share := mapped[2], Partial) and (operands := self._list_operands(mapped[0])):
                ahead += [scale_tensor(view_tensor(x, mapped[1], known.type.shape), share) for x in operands]
            else:
                shares.setdefault(mapped[:2], []).append(mapped[2])
        return None

    def _find_lowest(self, known: AbstractValue) -> Mapped | None:
        """A fact about a root that is no join of it with others. A complete one comes first."""
        facts = sorted(known.list_maps(), key=lambda mapped: isinstance(mapped[2], Partial))
        lowest = facts[0] if facts else None
        while lowest:
            below = self._equalities.descend(lowest, known.type)
            if below.number is not None:
                known.add(ONE, (), below.number)
            deeper = min(below.list_maps(), key=_position, default=lowest)
            if _position(deeper) >= _position(lowest):
                break
            lowest = deeper
        return lowest


def _position(mapped: Mapped) -> int:
    """A node comes after all that it is made of."""
    return maker.number if (maker := mapped[0].maker) else -1


def _add_up(shares: dict[tuple[Node, IndexMap], list[Share]], constant: Scale) -> _Addends | None:
    mapped = []
    for (node, elements), each in shares.items():
        if (total := total_shares(each)) is None:
            return None
        mapped += [(node, elements, total)] if total != 0 else []
    return _Addends(mapped, constant)


def _compare(ours: _Addends, shape: Shape, theirs: _Addends, whole: Shape) -> tuple[IndexMap, Share] | None:
    """Which elements of their sum ours is, and at what scale."""
    if len(ours.mapped) != len(theirs.mapped):
        return None
    pairs = list(zip(*(sorted(x.mapped, key=lambda m: (id(m[0]), m[1].offset, m[1].dims)) for x in (ours, theirs))))
    if any(a[0] is not b[0] or isinstance(b[2], Partial) for a, b in pairs):
        return None
    ratios = [divide_share(a[2], b[2]) for a, b in pairs]
    scale = ratios[0]
    if isinstance(scale, Partial) or not scale or ours.constant != theirs.constant * scale:
        return None
    if any(ratio is None or divide_share(ratio, scale) != 1 for ratio in ratios):
        return None
    nests = nest_of_elements(shape, [a[1] for a, _ in pairs]), nest_of_elements(whole, [b[1] for _, b in pairs])
    found = nests[0] and nests[1] and lay_inside(nests[0], nests[1])
    return (found[0], scale) if found else None
