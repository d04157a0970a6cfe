"""Decides on which mesh each value lives."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product

from ircli.ir import Block, Layout, Mesh, Op, Program, TensorType, Type, Value, walk, with_layout
from ircli.ir.rewriting.rewriter import builder_for
from ircli.sharding.axes import covering_mesh


def home_mesh(program: Program) -> Mesh:
    """Where values go whose place nothing constrains."""
    named = program.named_meshes()
    return named[0] if named and not program.mesh.all_axes else program.mesh


def condition_layout(op: Op, condition: Value, default: Mesh) -> Layout:
    """The condition is replicated on every rank that takes any part in the regions of `op`."""
    meshes = [
        layout.mesh
        for inner in walk([op])
        for value in (*inner.results, *(arg for region in inner.regions for arg in region.args))
        if (layout := value.layout)
    ]
    return Layout.replicated(covering_mesh(meshes or [default]), len(condition.shape))


def place(program: Program) -> Program:
    """Gives every value a layout, if only an open one, that says where it lives. The program has no vectors.

    An op runs with its weights, or else with its latest operand. What is unconstrained goes where it is
    read: inputs, weights, masks and tables are repeated on each mesh that reads them, which moves no bytes, while
    anything computed from weights goes to its first user alone. A program on one mesh is left as it is.
    """
    meshes = {layout.mesh for layout in program.layouts()}
    home = home_mesh(program)
    if meshes <= {home} or (program.mesh not in meshes and all(type_.layout for type_ in program.types())):
        return program
    return _Placer(program, home, meshes).run()


class _Placer:
    def __init__(self, program: Program, home: Mesh, meshes: Iterable[Mesh]) -> None:
        self.program, self.home = program, home
        self.fixed_axes = {name for mesh in meshes for name, _ in mesh.at}
        self.builder = builder_for(program)
        self.stated_mesh, self.move_type = cache(self._stated_mesh), cache(self._move_type)
        self.assigned: dict[Value, tuple[bool, int, Mesh]] = {}  # ranked: weights first, then the latest
        self.from_weights: set[Value] = set()
        self.single: set[Value] = set()
        self.read_on: dict[Value, dict[Mesh, None]] = {}  # by users from the last to the first
        self.copies: dict[Value, dict[Mesh, Value]] = {}
        self.moved: set[Value] = set()  # those with a copy that is another value

    def run(self) -> Program:
        program = self.program
        updated = {output.name for output in program.outputs if output.update}
        for entry in program.inputs:
            self.assign(entry.value, self.stated_mesh(entry.value.layout), weight=entry.is_weight)
            if entry.is_weight:
                self.from_weights.add(entry.value)
            if entry.name in updated:
                self.single.add(entry.value)
        self.assign_forwards(program.ops)
        for output in program.outputs:
            self.read(output.value, self.stated_mesh(output.layout))
        self.place_backwards(program.ops)
        inputs = [entry.with_value(copy) for entry in program.inputs for copy in self.make_copies(entry.value).values()]
        ops = self.rebuild(program.ops)
        outputs = []
        for output in program.outputs:
            value = self.copy_for(output.value, self.stated_mesh(output.layout))
            layout = output.layout and value.layout and self.move_layout(output.layout, value.layout.mesh)
            outputs.append(output._replace(value=value, layout=layout or output.layout))
        return program.replace(inputs=tuple(inputs), ops=ops, outputs=tuple(outputs))

    def _stated_mesh(self, layout: Layout | None) -> Mesh | None:
        """The mesh that a layout insists on. One without `at` fits any slice whose axes it does not use."""
        if layout is None:
            return None
        spans_slices = any(axis.name in self.fixed_axes for axis in layout.axes)
        return layout.mesh if layout.mesh is not self.program.mesh or spans_slices else None

    def move_layout(self, layout: Layout | None, mesh: Mesh) -> Layout:
        if layout is None or (not layout.axes and not self.stated_mesh(layout)):
            return Layout(mesh, layout.dims if layout else None)
        movable = not self.stated_mesh(layout) and mesh.root is layout.mesh
        return layout.on(mesh) if movable else layout

    def _move_type(self, type_: Type, mesh: Mesh) -> Type:
        return with_layout(type_, self.move_layout(type_.tensors[0].layout, mesh))

    def assign(self, value: Value, mesh: Mesh | None, weight: bool = False) -> None:
        if mesh is not None:
            self.assigned[value] = (weight, len(self.assigned), mesh)

    def strongest_mesh(self, values: Iterable[Value]) -> Mesh | None:
        found = [self.assigned[value] for value in values if value in self.assigned]
        return max(found)[2] if found else None

    def assign_forwards(self, ops: Sequence[Op]) -> None:
        for op in ops:
            if op.regions:
                self.assign_through_regions(op)
                continue
            mesh = None
            for value in op.results:
                mesh = mesh or self.stated_mesh(value.type.layout)
            mesh = mesh or self.strongest_mesh(op.operands)
            weighty = not self.from_weights.isdisjoint(op.operands)
            for value in op.results:
                self.assign(value, mesh)
                if weighty:
                    self.from_weights.add(value)
                if weighty or op.kind.accepts_stacks or not isinstance(value.type, TensorType):
                    self.single.add(value)

    def assign_through_regions(self, op: Op) -> None:
        for region in op.regions:
            for arg, first in zip(region.args, op.operands[1:]):
                self.assign(arg, self.strongest_mesh([first]))
            self.from_weights.update(region.args)
            self.assign_forwards(region.ops)
        for value, sources in zip(op.results, op.sources()):
            self.assign(value, self.stated_mesh(value.layout) or self.strongest_mesh(sources))
        self.single.update(op.results)
        self.from_weights.update(op.results)

    def read(self, value: Value, mesh: Mesh | None) -> None:
        if mesh is not None and value not in self.assigned:
            meshes = self.read_on.setdefault(value, {})
            meshes.pop(mesh, None)
            meshes[mesh] = None

    def meshes_of(self, values: Sequence[Value]) -> list[Mesh]:
        """Where values are made, which one op makes together. All their users must have been seen."""
        if values and values[0] in self.assigned:
            return [self.assigned[values[0]][2]]
        meshes = list(dict.fromkeys(mesh for value in values for mesh in reversed(self.read_on.get(value, {}))))
        return (meshes if self.single.isdisjoint(values) else meshes[:1]) or [self.home]

    def place_backwards(self, ops: Sequence[Op]) -> None:
        for op in reversed(ops):
            if not op.regions:
                if unassigned := [value for value in op.operands if value not in self.assigned]:
                    for mesh, value in product(reversed(self.meshes_of(op.results)), unassigned):
                        self.read(value, mesh)
                continue
            meshes = [self.meshes_of([value])[0] for value in op.results]
            for mesh, sources in zip(meshes, op.sources()):
                for value in sources:
                    self.read(value, mesh)
            for region in op.regions:
                for arg, mesh in zip(region.args, meshes):
                    self.assign(arg, mesh)
                self.place_backwards(region.ops)

    def make_copies(self, value: Value, meshes: Sequence[Mesh] | None = None) -> dict[Mesh, Value]:
        copies = self.copies[value] = {}
        for mesh in meshes or self.meshes_of([value]):
            type_ = self.move_type(value.type, mesh)
            if copies:
                copies[mesh] = self.builder.value(type_, value.name)
            else:
                copies[mesh] = value if type_ is value.type else Value(value.name, type_)
            if copies[mesh] is not value:
                self.moved.add(value)
        return copies

    def copy_for(self, value: Value, mesh: Mesh | None) -> Value:
        if value not in self.moved:
            return value
        copies = self.copies[value]
        return (copies.get(mesh) if mesh else None) or next(iter(copies.values()))

    def is_placed(self, op: Op) -> bool:
        """Whether the op says where it runs, and what it reads stays as it is."""
        if len(op.results) != 1 or not self.moved.isdisjoint(op.operands):
            return False
        return self.stated_mesh(op.results[0].type.layout) is not None

    def rebuild(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        built = []
        for op in ops:
            if op.regions:
                built.append(self.rebuild_regions(op))
                continue
            if self.is_placed(op):
                built.append(op)
                continue
            meshes = self.meshes_of(op.results)
            copies = [self.make_copies(value, meshes) for value in op.results]
            for mesh in meshes:
                operands = tuple([self.copy_for(value, mesh) for value in op.operands])
                results = tuple([each[mesh] for each in copies])
                is_same = operands == op.operands and results == op.results
                built.append(op if is_same else Op(op.kind, operands, results, op.attrs, op.origin, (), op.needs))
        return tuple(built)

    def rebuild_regions(self, op: Op) -> Op:
        meshes = [self.meshes_of([value])[0] for value in op.results]

        def for_results(values: Sequence[Value]) -> tuple[Value, ...]:
            """A condition, if there is one, and then a value per result."""
            wanted = [None] * (len(values) - len(meshes)) + meshes
            return tuple(map(self.copy_for, values, wanted))

        regions = []
        for region in op.regions:
            args = tuple(self.make_copies(arg, [mesh])[mesh] for arg, mesh in zip(region.args, meshes))
            regions.append(Block(self.rebuild(region.ops), for_results(region.yields), args))
        results = tuple(self.make_copies(value, [mesh])[mesh] for value, mesh in zip(op.results, meshes))
        operands = for_results(op.operands) if len(op.operands) > 1 else (self.copy_for(op.operands[0], None),)
        return op.replace(operands=operands, results=results, regions=tuple(regions))
