"""Expert parallelism: the weights of which each token chooses one."""

from __future__ import annotations

from ircli.ir import Value
from ircli.ops.experts import gather_matmul
from ircli.sharding.roles.model import Model


def find_experts(model: Model) -> dict[Value, int]:
    """Each such input, with the dimension that counts the experts."""
    chosen = [(weight, 0) for op, weight in model.products.items() if op.kind is gather_matmul]
    reach = model.flow.follow(chosen, spreads=lambda value: False)
    return {value: dim for value, dim in reach.dims.items() if value in model.inputs}
