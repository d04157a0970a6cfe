"""What both writers share: which facts need writing, and those facts as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ircli.formats.dropout_masks import DROPOUTS
from ircli.formats.native.expressions import Expression, evaluate_size, names_in_size, substitute_sizes
from ircli.ir import Attrs, Block, IllFormed, Input, Mesh, NamedSize, Op, OpDef, Program, Transfer, VectorType
from ircli.ir.attrs import RANKS, REQUIRED, Attr
from ircli.ir.op_rules import types_of
from ircli.support.errors import InternalError


def format_flow(value: Any, scalar: Callable[[Any], str], key: Callable[[Any], str] | None = None) -> str:
    """Plain data on one line. The two forms differ only in how they format scalars and keys."""
    if isinstance(value, list | tuple):
        return f"[{', '.join([format_flow(entry, scalar, key) for entry in value])}]"
    if isinstance(value, dict | Mapping):
        entries = [f"{(key or scalar)(name)}: {format_flow(entry, scalar, key)}" for name, entry in value.items()]
        return f"{{{', '.join(entries)}}}"
    return scalar(value)


def listed_ranks(mesh: Mesh) -> tuple[int, ...] | None:
    """The ranks of a mesh, if they need writing."""
    return mesh.grid if mesh.name or mesh.grid != tuple(range(len(mesh.grid))) else None


def named_meshes(program: Program) -> list[Mesh]:
    """The meshes to declare. A file knows meshes by name, so two of one name would be read back as one."""
    meshes = {"": program.mesh}
    for layout in program.layouts():
        mesh = layout.mesh.root
        if meshes.setdefault(mesh.name, mesh) is not mesh or (mesh.name and not mesh.name.isidentifier()):
            raise InternalError(f"the mesh {mesh.sizes} needs a plain name of its own, not {mesh.name!r}")
    return list(meshes.values())[1:]


class Facts:
    """Decides what to write about the parts of one program. `format_attrs` turns an op's attributes into text."""

    def __init__(self, program: Program, format_attrs: Callable[[dict[str, Any]], str]) -> None:
        self.local = program.rank is not None
        dims = {} if self.local else program.dims
        self.dims = {name: size for name, size in dims.items() if name not in program.settled_dims}
        self.settled = {name: size for name, size in dims.items() if name in program.settled_dims}
        self.groups = {tuple(ranks): name for name, ranks in reversed(list(program.groups.items()))}
        self.format_attrs = format_attrs
        self.formatted: dict[object, tuple[Attrs, str]] = {}

    def size(self, size: int, text: str | None) -> int | str:
        """A size goes by its name or its expression only while that still gives the size."""
        if text is None or not self.dims:
            return int(size)
        if text in self.dims or text in self.settled:
            return text if self.dims.get(text) == size else int(size)
        text = substitute_sizes(text, self.settled)
        with suppress(IllFormed, KeyError):
            if names_in_size(text) and evaluate_size(text, self.dims.__getitem__) == size:
                return Expression(text)
        return int(size)

    def written_dims(self) -> dict[str, int | str]:
        return {name: self.plain(size) for name, size in self.dims.items()}

    def input_shape(self, entry: Input) -> list[int | str]:
        shape = entry.value.shape
        return list(map(self.size, shape, entry.dims if len(entry.dims) == len(shape) else [None] * len(shape)))

    def shows_types(self, op: Op) -> bool:
        """Whether the result types are written: in a whole program, only if they say more than the op does."""
        if self.local or op.kind.result_check:
            return bool(op.results)
        for value in op.results:
            type_ = value.type
            if type_.bare is not type_:
                return True
            if type(type_) is VectorType and (len(op.results) > 1 or len(type_.tensors) == 1 or op.regions):
                return True
        return False

    def typed_args(self, op: Op, region: Block) -> list[bool]:
        """For each argument, whether its type is written: it differs from that of the operand it stands for."""
        operands = types_of(op.operands)
        if not operands:  # a function
            return [True] * len(region.args)
        carried = operands[len(operands) - len(region.args) :]
        return [self.local or arg.type is not type_ for arg, type_ in zip(region.args, carried, strict=True)]

    def attrs(self, op: Op) -> str:
        if not op.attrs:
            return ""
        first = op.operands[0].type.tensors if op.operands else ()
        ndim = first[0].ndim if first else 0
        # By identity, because equal attributes may differ in the names of their sizes. The entry keeps them alive.
        key = (op.kind, id(op.attrs), ndim)
        if key not in self.formatted:
            self.formatted[key] = (op.attrs, self.format_attrs(self.plain_attrs(op.kind, op.attrs, ndim)))
        return self.formatted[key][1]

    def plain_attrs(self, kind: OpDef, attrs: Attrs, ndim: int) -> dict[str, Any]:
        """Those that are not at their default. Communication and a whole program's seeds are always written."""
        written = {}
        for key, value in attrs.items():
            attr = kind.attrs[key]
            plain = self.groups.get(value, value) if attr.convert is RANKS.convert else self.plain(value)
            always = kind.communicates or (key == "seed" and kind in DROPOUTS and not self.local)
            if value is not None and (always or not _is_default(attr, plain, ndim)):
                written[key] = plain
        return written

    def plain(self, value: Any) -> Any:
        if isinstance(value, NamedSize):
            return self.size(value, value.name)
        if isinstance(value, Transfer):
            return {"peer": value.peer, "box": value.box} | ({"tensor": value.tensor} if value.tensor else {})
        return tuple(map(self.plain, value)) if isinstance(value, tuple) else value


def _is_default(attr: Attr, value: Any, ndim: int) -> bool:
    if attr.default is REQUIRED or attr.default is None:
        return False
    try:
        return repr(attr.convert(attr.default, ndim)) == repr(value)  # `==` would take -0.0 for 0
    except IllFormed:
        return False
