"""Walks rank programs with facts that are each about one layer, and derives a step only the first time it is met."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterable, Sequence
from functools import cache

from ircli.analysis.repetition import LayerOps
from ircli.comm.async_ops import body_of
from ircli.comm.matching import Message, Network, Run
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Attrs, Block, Literal, Op, Program, TensorType, Value
from ircli.ir.ports import Result
from ircli.ir.signatures import signature_of
from ircli.ops.collectives import meets_nobody
from ircli.ops.scheduling import call, function
from ircli.support.progress import advance_progress, report_progress
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.collective_rules import FactTransport, Payload
from ircli.verify.proof.deriving import Coverage, Deriver
from ircli.verify.proof.facts import AbstractValue, Step, literal_tensor
from ircli.verify.proof.interpreter import Walked, input_facts
from ircli.verify.proof.layers.reference import LayeredReference
from ircli.verify.proof.traps import may_trap
from ircli.verify.symmetry.quotient import PATTERN

_Walk = Generator[tuple[Op, list[Payload]], list[Payload], None]


class NotByLayer(Exception):
    """This walk has nothing to show. Only the one through every layer says why."""


def walk_by_layer(equalities: Equalities, ranks: Sequence[Program]) -> Walked:
    """The facts of each output are about the layer that makes it in the whole program."""
    bodies = {rank_of(program): body_of(program, keep_calls=True) for program in ranks}
    deriver, steps = Deriver(equalities, Coverage({}, {})), dict[Hashable, list[AbstractValue]]()
    runs = {rank_of(program): _Walker(deriver, program, steps).run(bodies[rank_of(program)]) for program in ranks}
    network = Network(runs, _Transport(), same_shapes=True)
    with report_progress("proof", sum(op.kind is call for body in bodies.values() for op in body.ops) or None):
        network.advance()
    if network.waiting:
        raise NotByLayer
    outputs = {rank: [payload.known for payload in payloads] for rank, payloads in network.finished.items()}
    return Walked(outputs, None, None, deriver.coverage, {})


class _Walker:
    """`layers` has the layer that each value's facts are about. Those that need no weight are about the rest."""

    def __init__(self, deriver: Deriver, program: Program, steps: dict[Hashable, list[AbstractValue]]) -> None:
        assert isinstance(deriver.reference, LayeredReference)
        self.deriver, self.reference, self.program, self.steps = deriver, deriver.reference, program, steps
        self.cut = deriver.reference.cut
        self.facts: dict[Value, AbstractValue] = {}
        self.layers: dict[Value, LayerOps | None] = {}
        self.functions: dict[str, Block] = {}

    def run(self, body: Block) -> Run[Payload]:
        reference = self.reference
        for entry, value in zip(self.program.inputs, body.args):
            key = reference.inputs.get(entry.name), entry.value.type, entry.shard
            if key not in self.steps:
                self.steps[key] = [input_facts(reference, entry)]
            self.facts[value], self.layers[value] = self.steps[key][0], reference.input_layers.get(entry.name)
        yield from self.walk(body.ops)
        homes = (reference.output_layers[Result(output.name, output.update)] for output in self.program.outputs)
        outputs = [self.read(value, home) for value, home in zip(body.yields, homes)]
        return [Payload(_require(known)) for known in outputs]

    def walk(self, ops: Sequence[Op]) -> _Walk:
        for op in ops:
            if op.kind is call:
                body = self.functions[op.attrs["function"]]
                self.pass_on(op.operands, body.args)
                yield from self.walk(body.ops)
                self.pass_on(body.yields, op.results)
                advance_progress()
            elif op.kind is function:
                self.functions[op.attrs["name"]] = op.regions[0]
            elif op.regions:
                raise NotByLayer
            elif not op.kind.communicates:
                self.compute(op)
            elif type(op) is Op and meets_nobody(op) and len(op.operands) == len(op.results):
                yield from self.communicate_alone(op)
            else:
                yield from self.communicate(op)

    def communicate(self, op: Op) -> _Walk:
        pattern, reads = op.attrs.get(PATTERN), [(x, self.layers.get(x)) for x in op.operands]
        sent = [Payload(_require(self.read(value, layer)), (), pattern, layer) for value, layer in reads]
        self.receive(op, (yield op, sent))

    def communicate_alone(self, op: Op) -> _Walk:
        """The results follow from the rank's own operands, as those of a computation do."""
        key = signature_of(op), *map(self.facts.get, op.operands)
        if key not in self.steps:
            yield from self.communicate(op)
            self.steps[key] = [self.facts[value] for value in op.results]
        for operand, value, known in zip(op.operands, op.results, self.steps[key]):
            self.facts[value], self.layers[value] = known, self.layers.get(operand)

    def pass_on(self, sources: Sequence[Value], targets: Sequence[Value]) -> None:
        if not self.facts.keys() >= set(sources):
            raise NotByLayer
        self.facts.update(zip(targets, [*map(self.facts.__getitem__, sources)]))
        self.layers.update(zip(targets, [*map(self.layers.__getitem__, sources)]))

    def receive(self, op: Op, payloads: Sequence[Payload]) -> None:
        if may_trap(op):
            raise NotByLayer
        for value, (known, _, _, layer) in zip(op.results, payloads):
            if known.addends and not known.facts:
                self.deriver.equalities.complete(known)
            self.facts[value], self.layers[value] = known, layer

    def read(self, value: Value, layer: LayerOps | None, user: Op | None = None) -> AbstractValue | None:
        if isinstance(value, Literal):
            return self.reference.intern(literal_tensor(value, user))
        rest = self.cut.rest
        known, source, target = self.facts[value], self.layers[value] or rest, layer or rest
        return known if source is target else self.reference.move(known, source, target, self.deriver.equalities)

    def compute(self, op: Op) -> None:
        """A step that needs a weight is about the layer of its module, if all its operands have facts there."""
        facts, layers = self.facts, self.layers
        layer: LayerOps | None = self.cut.by_module[op.origin.module]
        for value in op.operands:
            if layers.get(value, layer) is not layer:
                layer, operands = self.move_operands(op, layer)
                break
        else:
            operands = [*map(facts.get, op.operands)]
            layer = layer if any(operands) else None
        key = op.signature or signature_of(op), *operands
        results = self.steps.get(key)
        if results is None:
            results = self.steps[key] = self.derive(op, operands)
        for value, known in zip(op.results, results):
            facts[value], layers[value] = known, layer

    def move_operands(self, op: Op, wanted: LayerOps | None) -> tuple[LayerOps | None, list[AbstractValue | None]]:
        own = [layer for layer in map(self.layers.get, op.operands) if layer]
        for layer in (wanted, *own) if own else [None]:
            operands = [self.read(value, layer) for value in op.operands if type(value) is not Literal]
            if None not in operands:
                return layer, [None if type(value) is Literal else operands.pop(0) for value in op.operands]
        raise NotByLayer

    def derive(self, op: Op, operands: Sequence[AbstractValue | None]) -> list[AbstractValue]:
        """None stands for a literal, which the op's signature has."""
        given = [known or _require(self.read(value, None, op)) for known, value in zip(operands, op.operands)]
        results = self.deriver.derive(Step(rank_of(self.program), op, given))
        if self.deriver.traps or any(known.flaw or known.routed for known in results):
            raise NotByLayer
        return results


def _require(known: AbstractValue | None) -> AbstractValue:
    if known is None:
        raise NotByLayer
    return known


class _Transport(FactTransport):
    """Tensors that meet must be about one layer."""

    def __init__(self) -> None:
        super().__init__()
        self._found: dict[Hashable, Sequence[AbstractValue]] = {}

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Payload]]) -> Payload:
        layer = _common_layer(message.tensor for message in messages)
        return super().assemble(post, result, messages)._replace(layer=layer)

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Payload]]) -> list[list[Payload]]:
        results = super().collective(posts, operands)
        for index in range(len(posts[0].op.results)):
            layer = _common_layer(payloads[index] for payloads in operands if index < len(payloads))
            for own in results:
                own[index] = Payload(own[index].known, layer=layer)
        return results

    def move(self, op: Op, members: Sequence[AbstractValue], types: Sequence[TensorType]) -> Sequence[AbstractValue]:
        if (key := (op.kind, _without_ranks(op.attrs), *members, *types)) not in self._found:
            self._found[key] = super().move(op, members, types)
        return self._found[key]


@cache
def _without_ranks(attrs: Attrs) -> Attrs:
    """To a collective's facts, a class counts only by its place in the group. So all stages have the same."""
    if PATTERN not in attrs or attrs[PATTERN].root:
        return attrs
    group, pattern = attrs["group"], attrs[PATTERN]
    members = tuple([(group.index(first), where) for first, where in pattern.members])
    places = tuple([(group.index(first), place) for first, place in pattern.places])
    return Attrs(attrs | {"group": len(group), "comm": None, PATTERN: (members, places)})


def _common_layer(payloads: Iterable[Payload]) -> LayerOps | None:
    layers = {payload.layer for payload in payloads}
    if len(layers) > 1:
        raise NotByLayer
    return layers.pop() if layers else None
