"""A module as it is written: operations with their operands still names, and their attributes as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ircli.ir import TensorType

DTYPES = {name: name for name in ("i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64")}
DTYPES |= {"i1": "bool", "ui8": "u8", "ui32": "u32"}

# ircli lacks these, but `jax.random` counts in them. Their bits are held in a signed dtype.
HELD_AS_SIGNED = {"ui16": "i16", "ui64": "i64"}


class Written(NamedTuple):
    """A written type. None is a dynamic size. `element` is MLIR's name, or all of a type that is no tensor."""

    shape: tuple[int | None, ...]
    element: str
    dtype: str | None  # None if ircli cannot hold the type
    static: TensorType | None

    @staticmethod
    def of(shape: tuple[int | None, ...], element: str) -> Written:
        dtype = DTYPES.get(element) or HELD_AS_SIGNED.get(element)
        sizes = tuple(size for size in shape if size is not None)
        return Written(shape, element, dtype, TensorType(sizes, dtype) if dtype and sizes == shape else None)

    def admits(self, type_: TensorType) -> bool:
        if type_.dtype != self.dtype or type_.ndim != len(self.shape):
            return False
        return all(size in (None, found) for size, found in zip(self.shape, type_.shape))

    def __str__(self) -> str:
        return f"tensor<{''.join(f'{size}x' for size in self.shape).replace('None', '?')}{self.element}>"


class Dense(NamedTuple):
    """The still undecoded text of `dense<...>`."""

    text: str
    type: Written


class Operation(NamedTuple):
    """Attributes go by their names in the generic form. `loc` is the text within `loc(...)`."""

    results: tuple[str, ...]
    operands: tuple[str, ...]
    line: int
    loc: str
    name: str
    attrs: Mapping[str, Any]
    operand_types: tuple[Written, ...]
    result_types: tuple[Written, ...]
    regions: tuple[Region, ...]


class Region(NamedTuple):
    """One block. The last operation is its terminator."""

    args: tuple[str, ...]
    ops: tuple[Operation, ...]

    def captures(self) -> set[str]:
        """The outer values that its own ops read."""
        defined = {*self.args, *(name for op in self.ops for name in op.results)}
        return {name for op in self.ops for name in op.operands} - defined


class Port(NamedTuple):
    """An argument or a result of a function."""

    type: Written
    attrs: Mapping[str, Any]


class Function(NamedTuple):
    args: tuple[Port, ...]
    results: tuple[Port, ...]
    body: Region
    line: int


class Module(NamedTuple):
    """`meshes` holds the text and the line of each Shardy mesh, and `locs` the text of each `#loc`."""

    name: str
    attrs: Mapping[str, Any]
    functions: Mapping[str, Function]
    meshes: Mapping[str, tuple[str, int]]
    locs: Mapping[str, str]
