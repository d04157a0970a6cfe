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

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import cache

from ircli.analysis.varying import Varying
from ircli.formats.plan.patterns import enclosing_modules
from ircli.ir import Block, Layout, Op, Program, Rewriter, Type, Value, with_layout
from ircli.ir.rewriting.rewriter import builder_for, decompose, remove_dead_ops
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.pipeline import LayerwisePass
from ircli.sharding.propagation.chains import remove_reshards
from ircli.sharding.propagation.graph import LayoutGraph
from ircli.sharding.propagation.placement import place
from ircli.sharding.propagation.search import moved_bytes, refine

from ._lib.preconditions import require_manual_axes, require_placeable
from .zero import require_carried_out

MANY_OPS = 2000  # in fewer, it is as quick to search all layers as to find their kinds


class Propagate(LayerwisePass):
    name = "propagate"

    def run(self, program: Program) -> Program:
        require_placeable(program)
        require_carried_out(program)
        require_manual_axes(program, Varying(program))
        placed = place(remove_dead_ops(unpack_vectors(program)))
        if len(placed.ops) >= MANY_OPS:
            from ircli.sharding.propagation.layers import shorten

            short = shorten(placed)
            if short and not (graph := _choose_graph(short.program, _count_copies(placed, short.like))).halos:
                return _Annotator(_take_apart_alike(placed, graph, short.like), graph, short.like).run()
        graph = _choose_graph(placed, _count_copies(placed, {}))
        return _Annotator(graph.program, graph, {}).run()


def _count_copies(program: Program, like: Mapping[Value, Value]) -> Counter[Value]:
    """How many others each value stands for: those that are `like` it, and those of layers that were left out."""
    copies = Counter(like.values())
    left_out = cache(lambda path: sum(program.left_out.get(module, 0) for module in enclosing_modules(path)))
    if program.left_out:
        named = [(value, op.origin.module) for op in program.ops for value in op.results]
        for value, path in named + [(entry.value, entry.name) for entry in program.inputs]:
            copies[like.get(value, value)] += left_out(path)
    return copies


def _choose_graph(program: Program, copies: Mapping[Value, int]) -> LayoutGraph:
    graphs = [plain := _search_layouts(program, copies)]
    # Several users must leave a gather together, so each other way starts afresh.
    if any(node.has_detour() for node in plain.nodes):
        graphs.append(_search_layouts(program, copies, detours=True))
    if plain.could_exchange_halo:
        graphs.append(_search_layouts(program, copies, detours=True, halos=True))
    return min(graphs, key=lambda each: moved_bytes(each.nodes)) if graphs[1:] else plain


def _search_layouts(
    program: Program, copies: Mapping[Value, int], detours: bool = False, halos: bool = False
) -> LayoutGraph:
    graph = LayoutGraph(program, copies, detours, halos)
    refine(graph.nodes, graph.loop_ends)
    remove_reshards(graph.nodes)
    return graph


def _take_apart_alike(program: Program, graph: LayoutGraph, like: dict[Value, Value]) -> Program:
    """Decomposes the composites that the graph has, and those that are `like` them. Their parts are added to that."""
    builder = builder_for(program)

    def take_apart(ops: Iterable[Op]) -> Iterator[Op]:
        for op in ops:
            if op.kind.expansion and (parts := graph.parts.get((op.kind, like.get(op.results[0], op.results[0])))):
                builder.mesh = op.mesh
                inside = decompose(op, builder)
                for ours, theirs in zip(inside, parts, strict=True):
                    like.update(zip(ours.results, theirs.results))
                yield from take_apart(inside)
            else:
                yield op

    return program.replace(ops=tuple(take_apart(program.ops)))


class _Annotator(Rewriter):
    """Writes the chosen layouts into the program. A value that the graph lacks takes that of the one it is `like`."""

    def __init__(self, program: Program, graph: LayoutGraph, like: Mapping[Value, Value]) -> None:
        super().__init__(program)
        self.graph, self.like = graph, like
        self.made: dict[tuple[Value, Type], tuple[list[Type], tuple[Layout | None, ...] | None]] = {}

    def run(self) -> Program:
        inputs = tuple(entry.with_value(self.annotate(entry.value)) for entry in self.program.inputs)
        program, graph = super().run(), self.graph
        chosen: dict[Value, list[Layout]] = {}  # one value may be yielded several times
        for output, node in zip(graph.program.outputs, graph.outputs):
            chosen.setdefault(output.value, []).append(node.layout)
        seen, outputs = Counter[Value](), []
        for value, output in zip((output.value for output in self.program.outputs), program.outputs):
            outputs.append(output._replace(layout=self.move(chosen[self.like.get(value, value)][seen[value]], value)))
            seen[value] += 1
        return program.replace(inputs=inputs, outputs=tuple(outputs))

    def move(self, layout: Layout, value: Value) -> Layout:
        """A layout of the value that this one is like, on this one's mesh."""
        own, theirs = value.layout, self.like.get(value, value).layout
        is_moved = own and theirs and own.mesh is not theirs.mesh
        return layout.on(own.mesh) if own and is_moved else layout

    def choose_type(self, value: Value) -> Type:
        return with_layout(value.type, self.move(self.graph.layout(self.like.get(value, value)), value))

    def annotate(self, value: Value) -> Value:
        return self.retype(value, self.choose_type(value))

    def visit_block(self, block: Block) -> Block:
        for arg in block.args:
            self.annotate(arg)
        return super().visit_block(block)

    def visit_all(self, ops: Iterable[Op]) -> None:
        """Each op is rebuilt once, so its operands are replaced here too."""
        replaced = self.replaced
        for op in ops:
            first = op.results[0] if op.results else op.operands[0]
            key = self.like.get(first, first), first.type
            if op.regions or key not in self.made:
                self.made[key] = [*map(self.choose_type, op.results)], self.choose_needs(op)
            types, needs = self.made[key]
            operands, results = tuple(map(replaced.get, op.operands, op.operands)), map(self.retype, op.results, types)
            self.keep(Op(op.kind, operands, tuple(results), op.attrs, op.origin, op.regions, needs))

    def choose_needs(self, op: Op) -> tuple[Layout | None, ...] | None:
        node = None if op.kind.is_reshard else self.graph.node_of.get(tuple([self.like.get(x, x) for x in op.results]))
        if node is None:
            return None
        reads = zip(node.operands, node.strategy.needs)
        return tuple([self.move(need, op.results[0]) if edge else None for edge, need in reads])
