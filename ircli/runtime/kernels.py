"""The kernel registry: which function computes an op on a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from ircli.ir import REGISTRY, OpDef, lookup
from ircli.ir.dtypes import LONG_NAMES, parse
from ircli.runtime.backends import BUILT_IN, load_built_in
from ircli.support.plugin_faults import PluginFault, check_parameters
from ircli.support.plugins import load_installed

Kernel = Callable[..., Any]
K = TypeVar("K", bound=Kernel)

ANY = "any"  # as a backend: the kernel never looks inside a tensor

_KERNELS: dict[tuple[str, str, str], dict[str, Kernel]] = {}


class KernelEntry(NamedTuple):
    op: str
    backend: str
    layout: str
    dtypes: tuple[str, ...]


def kernel(
    op: OpDef | str, backend: str = "numpy", layout: str = "dense", dtypes: Iterable[str] = tuple(LONG_NAMES)
) -> Callable[[K], K]:
    """Registers `function(*tensors, **attrs)` for the uses of an op whose first result has one of `dtypes`.

    The function returns a tensor, or a list with one per result, and never changes its operands. The caller
    converts what it returns to the declared dtype. A later kernel replaces an earlier one.

    In the simulator a collective's kernel is `function(members, **attrs)`: from each member's list of operands,
    in group order, to each member's list of results.
    """
    load_built_in(backend)
    kind = lookup(op) if isinstance(op, str) else op

    if kind.movement and kind.declared_at and backend == "numpy":  # the proof goes by the movement
        hint = "drop this kernel, or declare the op with `communication`"
        raise PluginFault(f"the numpy kernel of {kind} follows from its movement", hint=hint)

    def register(function: K) -> K:
        if not kind.communicates or backend == "numpy":  # a backend with real ranks calls collectives its own way
            operands = ("members",) if kind.communicates else kind.operands
            check_parameters(function, f"the kernel of {kind}", (), operands, kind.attrs)
        _KERNELS.setdefault((kind.name, backend, layout), {}).update(dict.fromkeys(map(parse, dtypes), function))
        return function

    return register


def find_kernel(op: OpDef, dtype: str, backend: str = "numpy", layout: str = "dense") -> Kernel | None:
    load_built_in("numpy")
    if op.movement:
        _derive_kernel(op)
    own = _KERNELS.get((op.name, backend, layout), {})
    return own.get(dtype) or _KERNELS.get((op.name, ANY, "dense"), {}).get(dtype)


def _derive_kernel(collective: OpDef) -> None:
    from ircli.runtime.array_movement import move_arrays  # which imports numpy

    kernels = _KERNELS.setdefault((collective.name, "numpy", "dense"), {})
    if collective.movement and len(kernels) < len(LONG_NAMES):
        kernels |= dict.fromkeys(LONG_NAMES.keys() - kernels.keys(), partial(move_arrays, collective.movement))


def kernel_table() -> list[KernelEntry]:
    """The kernels of every backend that is installed, sorted by op."""
    for name in filter(find_spec, BUILT_IN):
        load_built_in(name)
    load_installed()
    for kind in REGISTRY.values():
        if kind.movement:
            _derive_kernel(kind)
    return [KernelEntry(*key, tuple(d for d in LONG_NAMES if d in _KERNELS[key])) for key in sorted(_KERNELS)]
