"""A look-up of each row's label, where only one of the two programs has flattened its rows."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TYPE_CHECKING

from ircli.ir import Attrs, IndexMap, Shape, Value
from ircli.ops.indexing import sum_along_axis, take_along_axis
from ircli.verify.proof.canonical.equalities import Equalities, locate
from ircli.verify.proof.facts import AbstractValue, Step
from ircli.verify.proof.lemmas.table import Results, blank_results, lemma
from ircli.verify.proof.views import view_tensor

if TYPE_CHECKING:
    from ircli.verify.proof.deriving import Deriver


@lemma("merged rows", take_along_axis, sum_along_axis)
def _(step: Step, deriver: Deriver) -> Results:
    """Along the last axis, a look-up or a scatter treats each row alike, in whatever shape the rows are arranged."""
    op, (result,) = step.op, blank_results(step)
    x, ids = op.operands
    if op.attrs["axis"] != len(x.shape) - 1 or x.shape[:-1] != ids.shape[:-1] or not x.tensor.size:
        return None
    for rows in dict.fromkeys(_list_row_shapes(deriver.equalities, step)):
        if rows != x.shape[:-1] and prod(rows) == prod(x.shape[:-1]):
            *operands, y = (Value(v.name, v.tensor.reshaped((*rows, v.shape[-1]))) for v in op.operands + op.results)
            other = step._replace(
                op=op.replace(operands=operands, results=[y], attrs=Attrs(op.attrs | {"axis": len(rows)})),
                operands=[_reshape(known, value.shape) for known, value in zip(step.operands, operands)],
            )
            (found,) = blank_results(other)
            for match in deriver.list_matches(other):
                deriver.add_facts(match, other, [found])
            result.learn(_reshape(found, result.type.shape))
    return [result]


def _list_row_shapes(equalities: Equalities, step: Step) -> Iterator[Shape]:
    """The shapes that our rows have among those of the whole program's ops that read one of the same operands."""
    for index, known in enumerate(step.operands):
        for node, elements, _ in equalities.list_rooted(known):
            for ref in (x.operands[index] for x in equalities.list_uses(node) if x.op.kind is step.op.kind):
                root = equalities.root_of(ref)
                inside = locate(elements, root.elements) if root.node is node else None
                if slices := inside and inside._replace(offset=0).to_slices(ref.type.shape):  # it may be a symbol
                    yield tuple(map(len, slices[:-1]))


def _reshape(known: AbstractValue, shape: Shape) -> AbstractValue:
    return view_tensor(known, IndexMap.of_all(prod(shape)), shape)
