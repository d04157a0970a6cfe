"""Turns written types and layouts into real ones, given a program's meshes and sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ircli.formats.native.draft import UNWRITTEN, LayoutDraft, StackDraft, TensorDraft, TypeDraft, VectorDraft
from ircli.formats.native.sizes import Sizes
from ircli.ir import IllFormed, Layout, Mesh, StackType, TensorType, Type, VectorType, dtypes
from ircli.ir.mesh import check_mesh_ranks
from ircli.ir.types import with_layout
from ircli.support.documents.located import Table, as_counts, as_name
from ircli.support.documents.scalars import parse_count
from ircli.support.errors import InputError, suggest


class Annotations:
    def __init__(self, header: Table, resized_axes: Mapping[str, int], sizes: Sizes) -> None:
        self.sizes = sizes
        self.mesh = _mesh(header, "mesh", "", resized_axes)
        self.meshes = {"": self.mesh}
        listed, ranks = header.table("meshes", "{m1: {axes: {x: 2}, ranks: [2, 3]}}"), 0
        for name in listed:
            if not as_name(name, "a key of `meshes`", listed.where(name)).isidentifier():
                raise InputError(f"{name!r} cannot name a mesh", listed.where(name), "use a plain name such as m1")
            entry = listed.table(name, "{axes: {x: 2}, ranks: [2, 3]}")
            entry.allow(("axes", "ranks"), f"mesh {name}")
            self.meshes[name] = _mesh(entry, "axes", name, {})
            ranks += len(self.meshes[name].grid)
            check_mesh_ranks(ranks, listed.where(name))

    def layout(self, draft: LayoutDraft | None) -> Layout | None:
        if draft is None:
            return None
        if draft.mesh not in self.meshes:
            raise IllFormed(f"unknown mesh {draft.mesh!r}", hint=suggest(draft.mesh, filter(None, self.meshes)))
        at = {axis: self.sizes.settle(index) for axis, index in draft.at}
        return Layout.parse(self.meshes[draft.mesh].slice(at), draft.shard, dict(draft.partial))

    def type(self, draft: TypeDraft, inferred: Type | None = None) -> Type:
        """The type that `draft` declares, completed from `inferred`. The caller checks that the two agree."""
        known: Sequence[TensorType | None] = inferred.tensors if inferred else ()
        if isinstance(draft, VectorDraft):
            known = known if len(known) == len(draft.tensors) else [None] * len(draft.tensors)
            return VectorType(tuple(map(self.tensor, draft.tensors, known)))
        if isinstance(draft, StackDraft):
            return StackType(self.tensor(draft.element, known[0] if known else None))
        if inferred is not None and draft._replace(layout=None) == UNWRITTEN:
            return with_layout(inferred, self.layout(draft.layout))
        return self.tensor(draft, known[0] if known else None)

    def tensor(self, draft: TensorDraft, inferred: TensorType | None) -> TensorType:
        shape = inferred.shape if inferred else None
        if draft.shape is not None:
            shape = self.sizes.result_shape(draft.shape, shape)
        if shape is None:
            raise IllFormed("the shape cannot be inferred here", hint="write the shape and the dtype")
        dtype = inferred.dtype if inferred else "f32"
        if draft.dtype is not None:
            dtype = dtypes.parse(draft.dtype)
        return TensorType(shape, dtype, self.layout(draft.layout))


def _mesh(table: Table, key: str, name: str, resized_axes: Mapping[str, int]) -> Mesh:
    axes = table.table(key, "{dp: 2, tp: 4}")
    ranks = None if table.get("ranks") is None else as_counts(table["ranks"], "`ranks`", table.where("ranks"))
    try:
        return Mesh.of({axis: parse_count(size) for axis, size in axes.items()} | dict(resized_axes), ranks, name)
    except IllFormed as error:
        raise error.at(table.where(key)) from None
