"""A value whose gradient a framework's export has lost."""

from __future__ import annotations

from ircli.ir import InputError, OpDef, Sym, TensorType
from ircli.ir.attrs import STRING
from ircli.ops.elementwise import identity, pointwise_factors

lost_gradient = OpDef(
    "lost_gradient", "x", "x itself. A backward pass through it is refused, for the given `cause`.", {"cause": STRING}
)
lost_gradient.types(lambda x, cause: TensorType(x.shape, x.dtype))
lost_gradient.factors(lambda y, x, cause: pointwise_factors(y, [x], [[0]]))
lost_gradient.decomposition(lambda x, cause: identity(x))


@lost_gradient.gradient
def _(g: Sym, y: Sym, x: Sym, cause: str) -> Sym:
    raise InputError(f"cannot train through this: {cause}", x.builder.origin.place)
