"""The whole program cut into its layers, with nodes for only the first layer of each kind.

To a kind, all that its layers read from outside is unknown, so what is derived of its nodes holds in each of them.
A fact is therefore always about some layer, and goes to another only through a value that the two share.
Where the cuts lie is a guess that can cost a proof, but never make one: kinds are told by the ops themselves.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ircli.analysis.repetition import Cut, LayerOps
from ircli.ir import Block, Program, Value
from ircli.ir.ports import Result
from ircli.ir.signatures import signature_of
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.facts import AbstractValue
from ircli.verify.proof.partial_sums import Partial, Share, is_linear, multiply_share
from ircli.verify.proof.reference import CONSTANTS, Ref, Reference, input_ref
from ircli.verify.structure import counterparts


class _Shared:
    """The values that two layers share, as the one and the other know them, and whether the first is their home."""

    def __init__(self, refs: Iterable[tuple[Ref, Ref, bool]]) -> None:
        self.refs = list(refs)
        self.moved: dict[AbstractValue, AbstractValue | None] = {}


class LayeredReference(Reference):
    """For a program in which no two inputs have one name. `refs` has the values that each layer makes or reads."""

    def __init__(self, cut: Cut, world: int) -> None:
        super().__init__(Program(), world)
        self.cut, program, homes = cut, cut.program, cut.homes
        self.refs: dict[LayerOps, dict[Value, Ref]] = {}
        self._shared: dict[Hashable, _Shared] = {}
        self._interned: dict[Hashable, AbstractValue] = {}
        kinds: dict[Hashable, list[Ref]] = {}
        for layer in (cut.rest, *cut.layers):
            self._add_layer(layer, kinds)

        self.input_layers: dict[str, LayerOps | None] = {}
        for entry in program.inputs:
            home = homes[entry.value]
            for name in (entry.name, *entry.aliases):
                self.inputs[name] = self.refs[home][entry.value]
                self.input_layers[name] = home if entry.is_weight or home is not cut.rest else None
        yielded = {Result(output.name, output.update): output.value for output in program.outputs}
        yielded |= {name: yielded[own] for name, own in counterparts(program).items()}
        self.output_layers = {result: homes[value] for result, value in yielded.items()}
        self.outputs = {result: self.refs[homes[value]][value] for result, value in yielded.items()}

    def _add_layer(self, layer: LayerOps, kinds: dict[Hashable, list[Ref]]) -> None:
        """Layers of one kind have ops of the same signatures, which are wired alike and read the same constants."""
        outer = map(self.refs.get(self.cut.rest, {}).get, layer.args)
        constants = tuple([ref if ref and ref.node in CONSTANTS else None for ref in outer])
        key = layer.structure(signature_of), tuple([value.type for value in layer.args]), constants
        if key not in kinds:
            args = [ref or input_ref(value.name, value) for value, ref in zip(layer.args, constants)]
            kinds[key] = self.add_block(Block(tuple(layer.ops), tuple(layer.values), tuple(layer.args)), args)
        self.refs[layer] = dict(zip(layer.values, kinds[key], strict=True))

    def move(
        self, known: AbstractValue, source: LayerOps, target: LayerOps, equalities: Equalities
    ) -> AbstractValue | None:
        """What facts about one layer say about another, if anything."""
        if (source, target) not in self._shared:
            theirs, ours = self.refs[source], self.refs[target]
            both = dict.fromkeys(x for x in (*source.args, *target.args) if x in theirs and x in ours)
            refs = tuple((theirs[x], ours[x], self.cut.homes[x] is source) for x in both)
            self._shared[source, target] = self._shared.setdefault(refs, _Shared(refs))
        shared = self._shared[source, target]
        if known not in shared.moved:
            shared.moved[known] = self._move(known, shared, equalities)
        return shared.moved[known]

    def _move(self, known: AbstractValue, shared: _Shared, equalities: Equalities) -> AbstractValue | None:
        moved = AbstractValue(known.type)
        for node in CONSTANTS & known.facts.keys():
            moved.facts[node] = [fact for fact in known.facts[node] if not isinstance(fact[1], Partial)]
        for theirs, ours, is_home in shared.refs:
            if theirs.node in CONSTANTS or ours.node in CONSTANTS:
                continue
            for place, share in known.of(theirs) if theirs.node in known.facts else ():
                moved.add(ours.node, place, self._move_share(share, ours, is_home))
            for elements, share in equalities.list_within(known, theirs) if known.maps else ():
                moved.add_map(ours.node, elements, self._move_share(share, ours, is_home))
        return self.intern(moved) if (moved.facts or moved.maps) and all(moved.facts.values()) else None

    def _move_share(self, share: Share, ours: Ref, is_home: bool) -> Share | None:
        """A term is wrapped as it leaves its home. Else the reductions of two layers of one kind could be confused."""
        if isinstance(share, Partial):
            if not (is_home and is_linear(share) and ours.node.op is None):
                return None
            share = self.reduction(ours.node, "moved", "sum", ()).share([((), (share,))])
        return multiply_share(share, ours.scale)

    def intern(self, known: AbstractValue) -> AbstractValue:
        """One object for equal facts, by which later steps are looked up. Only for what has nothing but facts."""
        facts = tuple([(node, *each) for node, each in known.facts.items()])
        return self._interned.setdefault((known.type, facts, *known.maps), known)
