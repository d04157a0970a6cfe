"""A program as the nodes and edges among which `search` chooses layouts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence

from ircli.analysis.varying import Varying
from ircli.ir import Axis, Layout, Mesh, Op, OpDef, Output, Program, Shape, StackType, Value, rule_of
from ircli.ir.mesh import count_shards
from ircli.ir.op_rules import types_of
from ircli.ir.ports import PortKey
from ircli.ir.rewriting.blocks import cut_into_blocks, trace_blocks
from ircli.ir.rewriting.rewriter import builder_for, decompose
from ircli.ir.signatures import signature_of
from ircli.ops.attention import attention, attention_grad, has_large_scores
from ircli.ops.contraction import linear
from ircli.ops.elementwise import cast
from ircli.ops.indexing import embedding, segment_sum
from ircli.sharding.propagation.placement import condition_layout, home_mesh
from ircli.sharding.propagation.search import Computation, Edge, Node, ShardingGroup
from ircli.sharding.propagation.strategies import least_work, linear_groups, lost_dims

_ASSUMED_TRIPS = 4


class LayoutGraph:
    """The program as nodes that choose layouts. Each takes a first choice as it is added."""

    def __init__(self, program: Program, copies: Mapping[Value, int], detours: bool, halos: bool) -> None:
        """`copies` says how many others a value stands for."""
        self.copies = dict(copies)
        self.home = home_mesh(program)
        self.builder = builder_for(program)
        self.varying = Varying(program)
        self.nodes: list[Node] = []
        self.loop_ends: dict[Node, list[tuple[Node, Edge]]] = {}
        self.repeats = 1
        self.edges: dict[Value, Edge] = {}
        self.node_of: dict[tuple[Value, ...], Node] = {}  # by an op's results
        self.stack_of: dict[Value, Value] = {}  # towards the one value that stands for all states of a stack
        self.table_axes: dict[Shape, list[Axis]] = {}  # that shard the rows of a table of this shape
        self.stacks: dict[Value, Node] = {}
        self.parts: dict[tuple[OpDef, Value], list[Op]] = {}  # of each op that was taken apart, by its first result
        self.choices: dict[Hashable, tuple[Computation, bool]] = {}  # of ops that are alike, and if `constrained`
        self.users = Counter(value for op in program.walk() for value in op.operands)
        inputs = [self.add_group(entry.value.layout, results=[entry.value]) for entry in program.inputs]
        self.given = {entry.value for entry in program.inputs}
        self.weights = {entry.value for entry in program.inputs if entry.is_weight}
        data = [self.layout(entry.value) for entry in program.inputs if not entry.param]
        self.batch_axes = {axis.name for layout in data for axes in layout.dim_axes[:1] for axis in axes}
        self.accumulates = program.plan.train.micro_batches > 1
        widths = [axis.name for axis in program.mesh.axes] if self.accumulates else program.plan.train.regather
        self.width_axes = set(widths).difference(axis.name for layout in data for axis in layout.axes)
        self.first_free_dim = 1 if self.accumulates else 0  # micro-batches split dimension 0
        self.detours_from = self.first_free_dim if detours else None
        self.halos, self.could_exchange_halo = halos, False
        self.program = program.replace(ops=self.add_all(program.ops))
        owners: dict[PortKey, list[Node]] = {}
        for entry, node in zip(program.inputs, inputs):
            owners.setdefault((entry.name, entry.shard), []).append(node)
        self.outputs = [self.add_output(output, owners) for output in program.outputs]

    def add_output(self, output: Output, inputs: Mapping[PortKey, list[Node]]) -> Node:
        if not output.update or output.layout is not None:
            return self.add_group(output.layout or Layout(self.layout(output.value).mesh), [output.value])
        # An input keeps its layout from step to step. Each stage updates its own copy of a tied weight.
        copies, mesh = inputs[output.name, output.shard], self.layout(output.value).mesh
        node = next((copy for copy in copies if copy.layout.mesh is mesh), copies[0])
        copies.append(copies.pop(copies.index(node)))  # copies may end up on one mesh, and each needs its update
        node.attach(operands=[self.edges[output.value]])
        return node

    def layout(self, value: Value) -> Layout:
        if isinstance(value.type, StackType):
            node = self.stacks.get(self.find_root(value))
            return node.layout if node else Layout.replicated(self.home, value.type.element.ndim)
        held = self.edges[value].held
        assert held is not None
        return held

    def add_edge(self, value: Value) -> Edge:
        self.edges[value] = edge = Edge(
            value.tensor.bare, self.users[value], self.repeats, 1 + self.copies.get(value, 0)
        )
        return edge

    def add_node(self, node: Node) -> Node:
        node.start()
        self.nodes.append(node)
        return node

    def add_group(
        self, constraint: Layout | None, operands: Sequence[Value] = (), results: Sequence[Value] = ()
    ) -> Node:
        choices = ShardingGroup(constraint or Layout(self.home), self.barred((*operands, *results)))
        return self.add_node(Node(choices, [*map(self.edges.get, operands)], [*map(self.add_edge, results)]))

    def barred(self, values: Sequence[Value]) -> frozenset[str]:
        return self.varying.of(values) if self.varying else frozenset()

    def add_all(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        added: list[Op] = []
        for op in ops:
            if len(op.operands) == 1 and op.operands[0] in self.weights:
                self.weights.update(op.results)
            elif len(op.operands) == 1 and op.operands[0] in self.given:
                self.given.update(op.results)
            if op.regions:
                op = self.add_regions(op)
            elif op.kind.is_reshard:
                self.node_of[op.results] = self.add_group(op.results[0].layout, op.operands, op.results)
            elif op.kind.accepts_stacks or isinstance(op.results[0].type, StackType):
                self.add_stack_op(op)
            elif inside := self.take_apart(op):
                if axes := self.barred(op.results):
                    self.varying.update((value, axes) for inner in inside for value in inner.results)
                self.copies |= {x: self.copies.get(op.results[0], 0) for inner in inside for x in inner.results}
                self.users.subtract(op.operands)
                self.users.update(value for inner in inside for value in inner.operands)
                if op.needs is not None:
                    inside = [inner.replace(needs=(None,) * len(inner.operands)) for inner in inside]
                self.parts[op.kind, op.results[0]] = inside
                added += self.add_all(inside)
                continue
            else:
                self.add_computation(op)
            added.append(op)
        return tuple(added)

    def take_apart(self, op: Op) -> list[Op]:
        """The ops that stand for one that cannot run on its operands' shards, if there are such."""
        self.builder.mesh = op.mesh
        if op.kind.block_rule and op.operands[0] in self.edges and not (self.accumulates and op.kind.flop_rule):
            layout = self.layout(op.operands[0])
            for along in lost_dims(rule_of(op), 0, layout):
                count = count_shards(layout.dim_axes[along])
                if count > op.operands[0].shape[along]:
                    continue
                if along >= self.first_free_dim and trace_blocks(
                    op.kind, types_of(op.operands), op.attrs, along, count
                ):
                    self.could_exchange_halo = True
                    if self.halos:
                        return cut_into_blocks(op, along, count, self.builder)
        return decompose(op, self.builder) if op.kind.expansion and self.must_decompose(op) else []

    def must_decompose(self, op: Op) -> bool:
        if self.exchanges_halo(op) or has_large_scores(op) or rule_of(op).routed:
            return False
        if op.kind.selects:  # an all-reduce of what it selects must be cheaper than one gather for all users
            (x,), (y,) = op.operands, op.results
            if 2 * y.tensor.size * self.users[x] >= x.tensor.size:
                return False
        elif self.accumulates and not op.kind.flop_rule and op.results[0].tensor.size < op.operands[0].tensor.size:
            return True  # it may reduce over the batch, which is split into micro-batches
        if op.kind is linear and op.operands[2:] and any(self.layout(value).partial for value in op.operands):
            return True  # a partial sum may flow through the product, and be smaller there
        rule = rule_of(op)
        return any(
            value in self.edges and lost_dims(rule, i, self.layout(value)) for i, value in enumerate(op.operands)
        )

    def exchanges_halo(self, op: Op) -> bool:
        seam = rule_of(op).seam
        if seam is None or seam.axis < self.first_free_dim:
            return False
        is_sharded = any(self.layout(value).dim_axes[seam.axis] for value in op.operands)
        self.could_exchange_halo |= is_sharded
        return self.halos and is_sharded

    def add_computation(self, op: Op) -> None:
        """Beside `needs`, the layouts of the results are a dump's hints. Without, they are constraints."""
        operands = [self.edges.get(value) for value in op.operands]
        seen = [edge and (edge.held, value in self.weights) for edge, value in zip(operands, op.operands)]
        key = signature_of(op), op.needs, op.origin.phase, self.barred(op.results), *seen
        if op.kind in (embedding, segment_sum) or key not in self.choices:  # these two depend on each other
            is_constrained = op.needs is None and any(_is_constraint(value.layout) for value in op.results)
            self.choices[key] = self.find_choices(op), is_constrained
        choices, constrained = self.choices[key]
        results = [*map(self.add_edge, op.results)]
        for edge in results if constrained else ():
            edge.users = 1
        self.node_of[op.results] = self.add_node(Node(choices, operands, results))
        if constrained:
            for value, made in zip(op.results, results):
                group = ShardingGroup(value.layout or Layout(choices.mesh), self.barred(op.results))
                self.add_node(Node(group, [made], [self.add_edge(value)]))

    def find_choices(self, op: Op) -> Computation:
        rule, mesh = rule_of(op), op.mesh or self.home
        written = [*zip(rule.operands, op.needs or ()), *zip(rule.results, [value.layout for value in op.results])]
        if op.kind is segment_sum and (axes := self.table_axes.get(op.results[0].shape)):
            written.append((rule.results[0], Layout(mesh, (tuple(axes), *[()] * (len(op.results[0].shape) - 1)))))
        hints = tuple([(dims, layout) for dims, layout in written if layout and layout.dims])
        held = tuple([edge and edge.held for edge in map(self.edges.get, op.operands)])
        limit = least_work(rule, mesh, held) if op.kind.flop_rule else None
        halos = rule.seam is not None and self.exchanges_halo(op)
        choices = Computation(
            rule, mesh, linear_groups(op), hints, limit, self.axes_that_stay(op), self.detours_from, halos
        )
        if op.kind is embedding and self.is_table(op.operands[0]) and op.operands[1] in self.edges:
            # The ids are the cheapest to gather, but all that follows would then lose the shards of the batch.
            sharded = enumerate(self.layout(op.operands[1]).dim_axes)
            choices = choices._replace(stays_at_first=tuple((1, dim, axis) for dim, axes in sharded for axis in axes))
        if barred := self.barred(op.results):
            choices = choices._replace(barred=barred.difference(*(over.split("*") for over in rule.pinned.values())))
        return choices

    def is_table(self, value: Value) -> bool:
        """A StableHLO program does not say which of its inputs are weights."""
        return value in self.weights or value in self.given

    def axes_that_stay(self, op: Op) -> tuple[tuple[int, int | None, Axis], ...]:
        """A product leaves its weights where they are, unless their axis shards the batch too, as in FSDP.

        Gathering one weight can look cheaper than gathering an activation, but several products share the
        activation, and the weight's gradient would have to travel back. With micro-batches, rows stay on their
        ranks, and a gradient is widened before it is reduced, since it is accumulated in between. A table
        whose look-up is declared partial stays too, and so does its gradient.
        """
        stays: list[tuple[int, int | None, Axis]] = []
        if op.kind is embedding and op.needs is None and (declared := op.results[0].layout) and declared.partial:
            self.table_axes[op.operands[0].shape] = [axis for axis, _ in declared.partial]
            stays += [(0, 0, axis) for axis, _ in declared.partial]
        if op.kind in (attention, attention_grad):  # heads that are declared sharded stay so, which balances the work
            declared = op.operands[index := int(op.kind is attention_grad)].layout
            stays += [(index, -3, axis) for axis in declared.dim_axes[-3]] if declared and declared.dims else []
        if op.kind is segment_sum:
            stays += [(len(op.operands), 0, axis) for axis in self.table_axes.get(op.results[0].shape, ())]
        if op.kind.flop_rule and op.origin.phase == "backward" and self.weights.isdisjoint(op.operands):
            stays += self.widths_that_stay(op)
        if not op.kind.flop_rule and not self.accumulates:
            return tuple(stays)
        for index, value in enumerate(op.operands):
            if value not in self.edges:
                continue
            layout, weight = self.layout(value), value in self.weights
            sharded = [(index, dim, axis) for dim, axes in enumerate(layout.dim_axes) for axis in axes]
            if weight and op.kind.flop_rule:
                stays += [each for each in sharded if each[2].name not in self.batch_axes]
            elif not weight and self.accumulates:
                stays += [each for each in sharded if each[2].name in self.batch_axes]
                if op.kind is cast:
                    stays += [(index, None, axis) for axis, _ in layout.partial if axis.name in self.batch_axes]
        return tuple(stays)

    def widths_that_stay(self, op: Op) -> Iterator[tuple[int, int, Axis]]:
        """A weight's gradient is made in shards: as a partial sum it would be whole on every rank."""
        if len(op.results) > 1 or len(op.results[0].shape) != 2:
            return
        rule = rule_of(op)
        for index, value in enumerate(op.operands):
            for dim, axes in enumerate(self.layout(value).dim_axes if value in self.edges else ()):
                if rule.operands[index][dim] in rule.results[0]:
                    yield from ((index, dim, axis) for axis in axes if axis.name in self.width_axes)

    def add_regions(self, op: Op) -> Op:
        """All that may become one result has one layout, in every branch and iteration."""
        carried = {}
        for region in op.regions:
            for first, arg, result in zip(op.operands[1:], region.args, op.results):
                if isinstance(arg.type, StackType):
                    self.unite(first, arg)
                else:
                    carried[result] = self.add_group(result.layout, [first], [arg, result])
        outer, self.repeats = self.repeats, self.repeats * (_ASSUMED_TRIPS if op.loops else 1)
        for arg in filter(self.edges.__contains__, op.regions[0].args):
            self.edges[arg].repeats = self.repeats
        op = op.replace(regions=tuple(region._replace(ops=self.add_all(region.ops)) for region in op.regions))
        self.repeats = outer
        for result, sources in zip(op.results, op.sources()):
            if isinstance(result.type, StackType):
                self.unite(result, *sources)
            elif result in carried:
                carried[result].attach(operands=[self.edges[sources[-1]]])
            else:
                self.add_group(result.layout, sources, [result])
        for condition in (op.operands[0], *(r.yields[0] for r in op.regions if op.loops)):
            if condition in self.edges:
                self.add_group(condition_layout(op, condition, self.home), [condition])
        if carried:
            self.loop_ends[self.nodes[-1]] = [(node, self.edges[result]) for result, node in carried.items()]
        return op

    def add_stack_op(self, op: Op) -> None:
        """All that passes through one stack has one layout."""
        self.unite(*(value for value in (*op.operands, *op.results) if isinstance(value.type, StackType)))
        pushed, popped, root = op.operands[1:], op.results[1:], self.find_root(op.results[0])
        if root in self.stacks:
            self.stacks[root].attach([self.edges[value] for value in pushed], [*map(self.add_edge, popped)])
        elif pushed or popped:
            mesh: Mesh = self.layout(pushed[0]).mesh if pushed else op.mesh or self.home
            self.stacks[root] = self.add_group(Layout(mesh), pushed, popped)

    def find_root(self, stack: Value) -> Value:
        while stack in self.stack_of:
            stack = self.stack_of[stack]
        return stack

    def unite(self, *stacks: Value) -> None:
        first, *others = sorted(dict.fromkeys(map(self.find_root, stacks)), key=lambda root: root not in self.stacks)
        for root in others:
            self.stack_of[root] = first
            if root in self.stacks:
                self.stacks[first].absorb(self.stacks.pop(root))


def _is_constraint(layout: Layout | None) -> bool:
    return layout is not None and (layout.dims is not None or bool(layout.partial))
