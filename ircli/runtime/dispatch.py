"""What runs an op on a backend: its own kernel, else the op's decomposition, else the numpy kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ircli.ir import Op, OpDef, Program, Type, trace, walk
from ircli.ir.op_rules import types_of
from ircli.ops.opaque import OPAQUE_OPS
from ircli.runtime.arrays import Array, convert_array, storage_dtype
from ircli.runtime.backends import Backend, Tensor
from ircli.runtime.kernels import Kernel, find_kernel
from ircli.support.errors import InputError, Location
from ircli.support.plugins import load_installed
from ircli.support.warning_policy import warn


class NoKernel(InputError):
    """An op that nothing can compute."""


class Choice(NamedTuple):
    """No `kernel` means the decomposition. One that is `borrowed` is numpy's, and takes and gives arrays."""

    kernel: Kernel | None
    borrowed: bool = False


def dtype_key(op: Op, widen: bool = False) -> str:
    """The dtype under which the kernel of an op is found. A bare barrier counts as a sum of i32."""
    types = types_of(op.results) or types_of(op.operands)
    return storage_dtype(types[0].tensors[0].dtype, widen) if types else "i32"


def choose_kernel(kind: OpDef, dtype: str, backend: Backend) -> Choice:
    if kind in OPAQUE_OPS:
        raise NoKernel("an opaque op cannot run", hint="`ircli check -o` keeps a script as programs that can be run")
    own = find_kernel(kind, dtype, backend.name, backend.layout)
    if own is None and kind.expansion is None:
        load_installed()
        own = find_kernel(kind, dtype, backend.name, backend.layout)
    if own or kind.expansion:
        return Choice(own)
    if borrowed := find_kernel(kind, dtype):
        return Choice(borrowed, borrowed=True)
    hint = "register one with `ircli.runtime.kernel`, or give the op a decomposition"
    raise NoKernel(f"{kind.name} has no {backend.name} kernel for {dtype}", hint=hint)


def to_host(backend: Backend, tensors: Iterable[Tensor], types: Iterable[Type], widen: bool = False) -> list[Array]:
    """A device may hold a dtype in a wider one. A number keeps the dtype that it was given."""
    declared = (type_.tensors[0].dtype for type_ in types)
    return [
        backend.download(x)
        if dtype in ("int", "float")
        else convert_array(backend.download(x), storage_dtype(dtype, widen))
        for x, dtype in zip(tensors, declared, strict=True)
    ]


def announce_fallbacks(programs: Sequence[Program], backend: Backend, allowed: bool = True) -> None:
    """Names the ops that will run on numpy: in a notice or, if that is not `allowed`, in an error."""
    if backend.name == "numpy":
        return
    missing: dict[str, Location | None] = {}
    seen: set[object] = set()
    for op in (op for program in programs for op in program.walk()):
        try:
            for use in _find_fallbacks([op], backend, seen):
                missing.setdefault(use, op.location)
        except NoKernel as error:
            raise error.at(op.location) from None
    if missing and allowed:
        warn(
            "missing-kernel",
            f"the {backend.name} backend has no kernel for {', '.join(sorted(missing))}; numpy stands in",
        )
    elif missing:
        lines = "".join(f"\n  {use}" + (f", first at {at}" if at else "") for use, at in sorted(missing.items()))
        hint = "register them with `ircli.runtime.kernel`, or leave out --no-fallback"
        raise NoKernel(f"the {backend.name} backend has no kernel for:{lines}", hint=hint)


def _find_fallbacks(ops: Iterable[Op], backend: Backend, seen: set[object]) -> Iterator[str]:
    for op in ops:
        kind, dtype = op.kind, dtype_key(op)
        use = (kind, types_of(op.operands), op.attrs, dtype)
        is_transfer = kind.communicates and not kind.is_collective
        if use in seen or op.regions or kind.forwards or kind.is_reshard or is_transfer:
            continue
        seen.add(use)
        choice = choose_kernel(kind, dtype, backend)
        if choice.kernel is None:
            yield from _find_fallbacks(walk(trace(*use[:3]).ops), backend, seen)
        elif choice.borrowed:
            yield f"{kind.name} on {dtype}"
