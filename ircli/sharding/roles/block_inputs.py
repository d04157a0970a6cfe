"""Gives the products that read one activation, such as q, k and v, a value of their own to read.

Their partial gradients are then added up before they meet that of the residual stream, and so are reduced once.
"""

from __future__ import annotations

from collections import defaultdict

from ircli.ir import Op, Rewriter, Value
from ircli.ops.elementwise import identity
from ircli.sharding.roles.model import Model


def separate_block_inputs(model: Model) -> Model:
    readers: defaultdict[Value, list[Op]] = defaultdict(list)
    for product in model.products:
        if product.operands[0] in model.activations:
            readers[product.operands[0]].append(product)
    products = {op for x, ops in readers.items() if 1 < len(ops) < len(model.flow.users[x]) for op in ops}
    return Model(_Separator(model, products).run()) if products else model


class _Separator(Rewriter):
    def __init__(self, model: Model, products: set[Op]) -> None:
        super().__init__(model.program)
        self.products = products
        self.own: dict[Value, Value] = {}

    def visit(self, op: Op) -> None:
        if op in self.products:
            x, *others = op.operands
            if x not in self.own:
                builder = self.stand_at(op)
                builder.stem = x.name
                (self.own[x],) = builder.emit(identity, [x])
            op = op.replace(operands=[self.own[x], *others])
        self.builder.ops.append(op)
