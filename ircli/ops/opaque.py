"""What a capture or an export could not recover."""

from __future__ import annotations

import re

from ircli.ir import IllFormed, Op, OpDef, Sym, TensorType, Type
from ircli.ir.attrs import STRING
from ircli.ops.elementwise import identity, pointwise_factors
from ircli.support.errors import InputError

opaque = OpDef(
    "opaque",
    "xs?...",
    "What `target` made of xs in a captured script. Only its types are known: it cannot run, and it equals no other.",
    {"target": STRING},
    effects=True,
)

opaque_pure = OpDef(
    "opaque_pure",
    "xs?...",
    "As opaque, but a function of xs and of the other `arguments` alone. It cannot run, and it equals only itself "
    "on equal operands.",
    {"target": STRING, "arguments": STRING},
    gives_way=True,
)
OPAQUE_OPS = (opaque, opaque_pure)


@opaque.declared
@opaque_pure.declared
def _(results: tuple[Type, ...], *operands: Type, **attrs: str) -> None:
    if not results or not all(isinstance(result, TensorType) for result in results):
        raise IllFormed("needs the shapes and dtypes of its results written out")


_PRODUCTS = re.compile(
    r"mm(?![a-z])|mv\b|dot|matmul|conv(?!ert)|attention|linear\b|rnn|lstm|gru|linalg|dist|transformer"
)


def may_hide_products(op: Op) -> bool:
    """ATen's operators tell by their names, and another library's may do anything. Data and draws have no namespace."""
    if op.kind not in OPAQUE_OPS:
        return False
    library, found, name = op.attrs["target"].partition("::")
    return bool(found) and (library not in ("aten", "profiler") or bool(_PRODUCTS.search(name)))


def is_uninitialised(op: Op) -> bool:
    """Whether the op stands for memory that is there already, and so takes no time."""
    return op.kind is opaque and bool(re.fullmatch(r"data|aten::(new_)?empty.*", op.attrs["target"]))


lost_gradient = OpDef(
    "lost_gradient", "x", "x itself. A backward pass through it is refused, for the given `cause`.", {"cause": STRING}
)
lost_gradient.types(lambda x, cause: TensorType(x.shape, x.dtype))
lost_gradient.factors(lambda y, x, cause: pointwise_factors(y, [x], [[0]]))
lost_gradient.decomposition(lambda x, cause: identity(x))


@lost_gradient.gradient
def _(g: Sym, y: Sym, x: Sym, cause: str) -> Sym:
    raise InputError(f"cannot train through this: {cause}", x.builder.origin.place)
