"""Ops on the bits of numbers."""

from __future__ import annotations

from ircli.ir import IllFormed, OpDef, TensorType, dtypes
from ircli.ir.attrs import one_of
from ircli.ops.elementwise import elementwise, integral, numeric, pointwise_factors


def _integer(*given: str) -> str:
    return numeric(integral(*given))


left_shift = elementwise("left_shift", "x, count", "x << count; a count outside the width gives 0.", _integer)
right_shift = elementwise(
    "right_shift", "x, count", "x >> count, keeping the sign; a count outside the width leaves only that.", _integer
)

# Not of the kind DTYPE, which a run in f64 widens: these name formats of bits.
_FORMAT = one_of(*(dtype for dtype in dtypes.LONG_NAMES if dtype != "bool"))

bitcast = OpDef(
    "bitcast",
    "x",
    "The bits that x has as a `source`, read as a `target` of the same width.",
    {"source": _FORMAT, "target": _FORMAT},
    is_pointwise=True,
)
bitcast.factors(lambda y, x, source, target: pointwise_factors(y, [x]))
bitcast.gradient(lambda g, y, x, source, target: None)


@bitcast.types
def _(x: TensorType, source: str, target: str) -> TensorType:
    if dtypes.WIDTH[source] != dtypes.WIDTH[target]:
        raise IllFormed(f"{source} and {target} differ in width")
    return TensorType(x.shape, target)
