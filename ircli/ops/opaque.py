"""What a capture or an export could not recover."""

from __future__ import annotations

from ircli.ir import IllFormed, OpDef, Sym, TensorType, Type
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


lost_gradient = OpDef(
    "lost_gradient", "x", "x itself. A backward pass through it is refused, for the given `cause`.", {"cause": STRING}
)
lost_gradient.types(lambda x, cause: TensorType(x.shape, x.dtype))
lost_gradient.factors(lambda y, x, cause: pointwise_factors(y, [x], [[0]]))
lost_gradient.decomposition(lambda x, cause: identity(x))


@lost_gradient.gradient
def _(g: Sym, y: Sym, x: Sym, cause: str) -> Sym:
    raise InputError(f"cannot train through this: {cause}", x.builder.origin.place)
