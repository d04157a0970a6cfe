"""An op's attributes, result types and needs: what is written of them, completed and checked."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ircli.formats.native.attrs import normalize_attrs
from ircli.formats.native.draft import UNWRITTEN, OpDraft, VectorDraft
from ircli.formats.native.sizes import INDEX
from ircli.formats.native.types import Annotations
from ircli.ir import Attrs, Block, IllFormed, Layout, Op, OpDef, Type, Value, VectorType
from ircli.ir.attrs import RANKS
from ircli.ir.builder import infer
from ircli.ir.op_rules import types_of
from ircli.ir.rewriting.calls import find_function
from ircli.ir.well_formed import check_needs
from ircli.ops.scheduling import call
from ircli.support.errors import suggest
from ircli.support.text import format_count

Signature = tuple[Attrs, Sequence[Type], tuple[Layout | None, ...] | None]


class Signatures:
    """`functions` has the body of each function that has been read so far."""

    def __init__(self, annotations: Annotations, groups: Mapping[str, tuple[int, ...]], rank: int | None) -> None:
        self.annotations, self.groups, self.rank = annotations, groups, rank
        self.sizes = annotations.sizes
        self.functions: dict[str, Block] = {}
        self.known: dict[object, Signature] = {}

    def of(self, kind: OpDef, draft: OpDraft, operands: tuple[Value, ...], regions: tuple[Block, ...]) -> Signature:
        """All but the names is the same from layer to layer, so it is worked out once."""
        key = (kind, draft.attrs, draft.types, draft.needs, len(draft.names), *[value.type for value in operands])
        signature = None if regions else self.known.get(key)
        if signature is None:
            index_reads = self.sizes.index_reads
            signature = self._infer(kind, draft, operands, regions)
            if index_reads == self.sizes.index_reads and INDEX not in self.sizes.dims:  # a repeat would hide that one
                self.known[key] = signature
        return signature

    def _infer(self, kind: OpDef, draft: OpDraft, operands: tuple[Value, ...], regions: tuple[Block, ...]) -> Signature:
        flat = types_of(operands)
        ndim = flat[0].tensors[0].ndim if flat else 0
        written = normalize_attrs(kind, draft.attrs, ndim)
        written = Attrs(written | self._named_groups(kind, written))
        named = self.sizes.named_attrs(kind, written, ndim)
        given = Attrs(written | named)
        if kind is call and not draft.types and "function" in given:
            body = find_function(self.functions, kind.bind(given, ndim)["function"])
            declared = list(types_of(body.yields))
        elif kind.result_check:
            declared = [self.annotations.type(each) for each in draft.types]
        else:
            inferred = _pack_vectors(kind, draft, infer(kind, operands, given, None, regions, self.rank)[1])
            declared = list(map(self.annotations.type, draft.types or [UNWRITTEN] * len(inferred), inferred))
        attrs, _ = infer(kind, operands, given, declared, regions, self.rank)
        if draft.names and len(draft.names) != len(declared):
            raise _count_error(kind, len(declared), len(draft.names), "name")
        needs = None if draft.needs is None else tuple(map(self.annotations.layout, draft.needs))
        check_needs(Op(kind, operands, (), attrs, draft.origin, regions, needs))
        return self.sizes.restore_names(attrs, named) if named else attrs, declared, needs

    def _named_groups(self, kind: OpDef, attrs: Attrs) -> dict[str, Any]:
        found = {}
        for key, name in attrs.items():
            if isinstance(name, str) and key in kind.attrs and kind.attrs[key].convert is RANKS.convert:
                if name not in self.groups:
                    hint = suggest(name, self.groups) if self.groups else "declare it, or give the list of ranks"
                    raise IllFormed(f"unknown group {name!r}", hint=hint)
                found[key] = self.groups[name]
        return found


def _pack_vectors(kind: OpDef, draft: OpDraft, flat: Sequence[Type]) -> Sequence[Type]:
    """An op's flat result types, packed into the vectors that its names and written types ask for."""
    widths = [len(written.tensors) if isinstance(written, VectorDraft) else 1 for written in draft.types]
    count = len(draft.names) or len(widths) or len(flat)
    if widths and len(widths) != count:
        raise _count_error(kind, count, len(widths), "type")
    if kind.variadic_results and not kind.regions and count == 1 != len(flat):
        return [_vector(flat)]
    if (sum(widths) if widths else count) != len(flat):
        raise _count_error(kind, len(flat), sum(widths) or count, "name" if draft.names else "type")
    grouped, start = [], 0
    for written, width in zip(draft.types, widths):
        grouped.append(_vector(flat[start : start + width]) if isinstance(written, VectorDraft) else flat[start])
        start += width
    return grouped or flat


def _vector(types: Sequence[Type]) -> VectorType:
    return VectorType(tuple(type_.tensors[0] for type_ in types))


def _count_error(kind: OpDef, results: int, given: int, what: str) -> IllFormed:
    message = f"{kind.name} has {format_count(results, 'result')} here, not {given}"
    return IllFormed(message, hint=f"give one {what} per result")
