"""The whole program cut into its layers, with nodes for only the first layer of each kind.

To a kind, all that its layers read from outside is unknown, so what is derived of its nodes holds in each of them.
A fact is therefore always about some layer, and goes to another only through a value that the two share.
Where the cuts lie is a guess that can cost a proof, but never make one: kinds are told by the ops themselves.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from ircli.ir import Block, Literal, Op, Program, Value
from ircli.ir.ports import Result
from ircli.ir.signatures import signature_of
from ircli.verify.proof.facts import AbstractValue
from ircli.verify.proof.partial_sums import Partial, is_linear, multiply_share
from ircli.verify.proof.reference import CONSTANTS, Ref, Reference, input_ref
from ircli.verify.structure import counterparts


class Layer:
    """Ops of all phases, or the `rest` of the program. `refs` has their results, and the values that they read."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.args: dict[Value, None] = {}
        self.refs: dict[Value, Ref] = {}


class _Shared:
    """The values that two layers share, as the one and the other know them, and whether the first is their home."""

    def __init__(self, refs: Iterable[tuple[Ref, Ref, bool]]) -> None:
        self.refs = list(refs)
        self.moved: dict[AbstractValue, AbstractValue | None] = {}


class LayeredReference(Reference):
    """For a program without regions in which no two inputs have one name. `modules` gives each module's layer."""

    def __init__(self, program: Program, world: int, modules: Mapping[str, int]) -> None:
        super().__init__(Program(), world)
        layers = {number: Layer() for number in modules.values()}
        self.rest, self.by_module = Layer(), {module: layers[number] for module, number in modules.items()}
        self._homes: dict[Value, Layer] = {}
        self._shared: dict[Hashable, _Shared] = {}
        self._interned: dict[Hashable, AbstractValue] = {}
        self._cut(program)
        kinds: dict[Hashable, list[Ref]] = {}
        for layer in (self.rest, *layers.values()):
            self._add_layer(layer, kinds)

        self.input_layers: dict[str, Layer | None] = {}
        for entry in program.inputs:
            home = self._homes[entry.value]
            for name in (entry.name, *entry.aliases):
                self.inputs[name] = home.refs[entry.value]
                self.input_layers[name] = home if entry.is_weight or home is not self.rest else None
        yielded = {Result(output.name, output.update): output.value for output in program.outputs}
        yielded |= {name: yielded[own] for name, own in counterparts(program).items()}
        self.output_layers = {result: self._homes[value] for result, value in yielded.items()}
        self.outputs = {result: self._homes[value].refs[value] for result, value in yielded.items()}

    def _cut(self, program: Program) -> None:
        """What needs no weight is in no layer, since ranks share one mask or table of positions among all."""
        heavy, homes = {entry.value for entry in program.inputs if entry.is_weight}, self._homes
        readers: dict[Value, Layer] = {}
        for op in program.ops:
            layer = self.rest
            if not heavy.isdisjoint(op.operands):
                heavy.update(op.results)
                layer = self.by_module.get(op.origin.module, layer)
            layer.ops.append(op)
            for value in op.operands:
                if homes.get(value) is not layer and type(value) is not Literal:
                    layer.args[value] = None
                    readers[value] = layer if readers.get(value, layer) is layer else self.rest
            for value in op.results:
                homes[value] = layer
        for entry in program.inputs:
            homes[entry.value] = readers.get(entry.value, self.rest)
            homes[entry.value].args[entry.value] = None

    def _add_layer(self, layer: Layer, kinds: dict[Hashable, list[Ref]]) -> None:
        """Layers are of one kind if their ops have the same signatures, and are wired alike."""
        values = [*layer.args, *(value for op in layer.ops for value in op.results)]
        numbers = {value: number for number, value in enumerate(values)}
        outer = map(self.rest.refs.get, layer.args)
        constants = tuple([ref if ref and ref.node in CONSTANTS else None for ref in outer])
        key = (
            tuple(map(signature_of, layer.ops)),
            tuple([numbers.get(value) for op in layer.ops for value in op.operands]),
            tuple([value.type for value in layer.args]),
            constants,
        )
        if key not in kinds:
            args = [ref or input_ref(value.name, value) for value, ref in zip(layer.args, constants)]
            kinds[key] = self.add_block(Block(tuple(layer.ops), tuple(values), tuple(layer.args)), args)
        layer.refs = dict(zip(values, kinds[key]))

    def move(self, known: AbstractValue, source: Layer, target: Layer) -> AbstractValue | None:
        """What facts about one layer say about another, if anything."""
        if (source, target) not in self._shared:
            both = [value for value in (*source.args, *target.args) if value in source.refs and value in target.refs]
            refs = tuple((source.refs[x], target.refs[x], self._homes[x] is source) for x in dict.fromkeys(both))
            self._shared[source, target] = self._shared.setdefault(refs, _Shared(refs))
        shared = self._shared[source, target]
        if known not in shared.moved:
            shared.moved[known] = self._move(known, shared)
        return shared.moved[known]

    def _move(self, known: AbstractValue, shared: _Shared) -> AbstractValue | None:
        """A term is wrapped as it leaves its home. Else the reductions of two layers of one kind could be confused."""
        moved = AbstractValue(known.type)
        for node in CONSTANTS & known.facts.keys():
            moved.facts[node] = [fact for fact in known.facts[node] if not isinstance(fact[1], Partial)]
        for theirs, ours, is_home in shared.refs:
            if theirs.node not in known.facts or theirs.node in CONSTANTS or ours.node in CONSTANTS:
                continue
            for place, share in known.of(theirs):
                if isinstance(share, Partial):
                    if not (is_home and is_linear(share) and ours.node.op is None):
                        continue
                    share = self.reduction(ours.node, "moved", "sum", ()).share([((), (share,))])
                moved.add(ours.node, place, multiply_share(share, ours.scale))
        return self.intern(moved) if moved.facts and all(moved.facts.values()) else None

    def intern(self, known: AbstractValue) -> AbstractValue:
        """One object for equal facts, by which later steps are looked up. Only for what has nothing but facts."""
        facts = tuple([(node, *each) for node, each in known.facts.items()])
        return self._interned.setdefault((known.type, facts, *known.maps), known)
