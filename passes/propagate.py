"""Completes layouts from a few annotations, forwards and backwards.

Needs a whole program without in-place writes. Afterwards every value has a closed layout, and every op says in
which layouts it needs its operands, chosen so that few bytes move and no matrix product is repeated. A composite
is replaced by its decomposition where an operand is sharded along a dimension that it needs unsharded.

Before:
    program p mesh(tp=2) {
      input x : f32[4, 8]
      param w : f32[8@tp, 4]
      y = matmul(x, w)
      output y
    }
After:
    program p mesh(tp=2) {
      input x : f32[4, 8@tp]
      param w : f32[8@tp, 4]
      y = matmul(x, w) : f32[4, 4] whole partial(tp=sum) needs([-, tp], [tp, -])
      output y : f32[4, 4] whole
    }
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.analysis.varying import Varying
from ircli.ir import Block, Op, Program, Rewriter, Value, with_layout
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.pipeline import Pass
from ircli.sharding.propagation.chains import remove_reshards
from ircli.sharding.propagation.graph import LayoutGraph
from ircli.sharding.propagation.placement import place
from ircli.sharding.propagation.search import moved_bytes, refine

from ._lib.preconditions import require_manual_axes, require_placeable
from .zero import require_carried_out


class Propagate(Pass):
    name = "propagate"

    def run(self, program: Program) -> Program:
        require_placeable(program)
        require_carried_out(program)
        require_manual_axes(program, Varying(program))
        placed = place(remove_dead_ops(unpack_vectors(program)))
        graphs = [plain := _search_layouts(placed)]
        # Several users must leave a gather together, so each other way starts afresh.
        if any(node.has_detour() for node in plain.nodes):
            graphs.append(_search_layouts(placed, detours=True))
        if plain.could_exchange_halo:
            graphs.append(_search_layouts(placed, detours=True, halos=True))
        return _Annotator(min(graphs, key=lambda each: moved_bytes(each.nodes)) if graphs[1:] else plain).run()


def _search_layouts(program: Program, detours: bool = False, halos: bool = False) -> LayoutGraph:
    graph = LayoutGraph(program, detours, halos)
    refine(graph.nodes, graph.loop_ends)
    remove_reshards(graph.nodes)
    return graph


class _Annotator(Rewriter):
    """Writes the chosen layouts into the program."""

    def __init__(self, graph: LayoutGraph) -> None:
        super().__init__(graph.program)
        self.graph = graph

    def run(self) -> Program:
        inputs = tuple(entry._replace(value=self.annotate(entry.value)) for entry in self.program.inputs)
        program = super().run()
        outputs = (output._replace(layout=node.layout) for output, node in zip(program.outputs, self.graph.outputs))
        return program.replace(inputs=inputs, outputs=tuple(outputs))

    def annotate(self, value: Value) -> Value:
        return self.retype(value, with_layout(value.type, self.graph.layout(value)))

    def visit_block(self, block: Block) -> Block:
        for arg in block.args:
            self.annotate(arg)
        return super().visit_block(block)

    def visit_all(self, ops: Iterable[Op]) -> None:
        """`visit` replaces the operands too, so that each op is rebuilt once."""
        for op in ops:
            self.visit(op)

    def visit(self, op: Op) -> None:
        node = None if op.kind.is_reshard else self.graph.node_of.get(op.results)
        needs = None
        if node:
            needs = tuple([need if edge else None for edge, need in zip(node.operands, node.strategy.needs)])
        operands, results = tuple(map(self.current, op.operands)), tuple(map(self.annotate, op.results))
        self.keep(Op(op.kind, operands, results, op.attrs, op.origin, op.regions, needs))
