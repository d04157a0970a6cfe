"""Walks all rank programs together, with facts in place of tensors.

Both sides of a branch are walked. A loop's body is walked once, under a hypothesis about its arguments: that each
is the whole program's carried value which it started as. What the body does not restore is given up, and the
walk is repeated until a hypothesis holds, which proves it for every iteration.
"""

from __future__ import annotations

from collections.abc import Collection, Generator, Sequence
from itertools import product
from typing import NamedTuple

from ircli.comm.async_ops import Finish, Start, body_of
from ircli.comm.matching import Network, Run
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Block, Input, Op, Program, Value, dtypes
from ircli.ir.ports import shard_of
from ircli.ops.scheduling import call, function
from ircli.support.errors import Location
from ircli.support.progress import advance_progress, report_progress
from ircli.verify.proof.canonical.equalities import Equalities
from ircli.verify.proof.collective_rules import FactTransport, Frame, OutOfStep, Payload
from ircli.verify.proof.deriving import Coverage, Deriver, read
from ircli.verify.proof.facts import AbstractValue, Flaw, Place, Step, meet
from ircli.verify.proof.lemmas.conditions import are_the_ranks_counts
from ircli.verify.proof.lemmas.identities import IDENTITIES
from ircli.verify.proof.partial_sums import Partial, Share, is_linear
from ircli.verify.proof.reference import Choice, Loop, Node, Ref, Reference, element_type
from ircli.verify.proof.traps import Guards, may_trap, runs_too
from ircli.verify.symmetry.quotient import PATTERN
from ircli.verify.verdict import EQUAL_COUNTS

Walk = Generator[tuple[Op, list[Payload]], list[Payload], list[AbstractValue]]
Claim = tuple[int, int, Place, Share]  # the rank's carried value is this box of the whole program's, at this share
Hypothesis = dict[Loop, set[Claim]]


class Walked(NamedTuple):
    """What is known of each rank's outputs. After a flaw or a trap, wherever it is, no fact proves anything."""

    outputs: dict[int, list[AbstractValue]]
    flaw: Flaw | None
    trap: Step | None
    coverage: Coverage
    assumed: dict[str, Location | None]


def walk_ranks(equalities: Equalities, ranks: Sequence[Program], granted: Collection[str]) -> Walked:
    """Raises OutOfStep or RankFault where ranks cannot be followed."""
    bodies = {rank_of(program): body_of(program, keep_calls=True) for program in ranks}
    hypotheses: dict[PostedOp, Hypothesis] = {}
    while True:
        transport, coverage = FactTransport(), Coverage({}, {})
        walkers = [_Walker(Deriver(equalities, coverage, granted), program, transport, hypotheses) for program in ranks]
        network = Network(
            {walker.rank: walker.run(bodies[walker.rank]) for walker in walkers}, transport, same_shapes=True
        )
        with report_progress("proof", sum(op.kind is call for body in bodies.values() for op in body.ops) or None):
            network.advance()
        if network.waiting:
            raise OutOfStep(next(iter(network.waiting.values())))
        if not any(walker.revised for walker in walkers):
            if not are_the_ranks_counts(walker.deriver.counts for walker in walkers):
                return walk_ranks(equalities, ranks, set(granted) - {EQUAL_COUNTS})
            outputs = {rank: [payload.known for payload in payloads] for rank, payloads in network.finished.items()}
            flaw = next((walker.flaw for walker in walkers if walker.flaw), None)
            trap = next((step for walker in walkers for step in walker.deriver.traps), None)
            assumed = {name: at for walker in reversed(walkers) for name, at in walker.deriver.assumed.items()}
            return Walked(outputs, flaw, trap, coverage, assumed)


def input_facts(reference: Reference, entry: Input) -> AbstractValue:
    known, (shape, box, terms, elements) = AbstractValue(element_type(entry.value)), shard_of(entry)
    ref = reference.inputs.get(entry.name)
    if not dtypes.is_float(known.type.dtype) and any(term.reduce == "avg" for term in terms):
        return known  # integers wrap round, so the average of such terms does not pass through linear ops
    if ref is not None and ref.type is known.type.reshaped(shape):
        terms = tuple(sorted(terms))
        kind = next((term.reduce for term in terms if term.reduce != "avg"), "sum")
        variant, extents = tuple((term.reduce, term.of) for term in terms), tuple(term.of for term in terms)
        weight = next((term.of for term in terms if term.reduce == "avg"), 1)
        cell = tuple((term.term, term.term + 1) for term in terms), (weight,)
        share = reference.reduction(ref.node, variant, kind, extents).share([cell])
        if elements is None:
            known.add(ref.node, box, share)
        elif not known.empty:
            known.add_map(ref.node, elements, share)
    return known


class _Walker:
    def __init__(
        self, deriver: Deriver, program: Program, transport: FactTransport, hypotheses: dict[PostedOp, Hypothesis]
    ) -> None:
        self.deriver, self.reference = deriver, deriver.reference
        self.program, self.transport, self.hypotheses = program, transport, hypotheses
        self.rank = rank_of(program)
        self.scope: dict[Value, AbstractValue] = {}
        self.functions: dict[str, Block] = {}
        self.revised = False
        self.flaw: Flaw | None = None

    def run(self, body: Block) -> Run[Payload]:
        results = yield from self.block(body, [input_facts(self.reference, entry) for entry in self.program.inputs], ())
        return [Payload(known) for known in results]

    def block(self, block: Block, args: Sequence[AbstractValue], frames: tuple[Frame, ...]) -> Walk:
        self.scope.update(zip(block.args, args, strict=True))
        guards: Guards = frozenset().union(*(frame.follows for frame in frames))
        for op in block.ops:
            step = Step(self.rank, op, read(self.scope, op.operands, op), None, guards)
            if op.kind is function:
                self.functions[op.attrs["name"]] = op.regions[0]
                continue
            if op.kind is call:
                results = yield from self.block(self.functions[op.attrs["function"]], step.operands, frames)
                advance_progress()
            elif op.regions:
                results = yield from (self.loop if op.loops else self.branch)(step, frames)
                for result in results:
                    result.lost = None if result.facts else result.lost or step
            elif op.kind.communicates:
                self.transport.frames[PostedOp(self.rank, op.op if isinstance(op, Start | Finish) else op)] = frames
                payloads = yield op, [Payload(known, frames, op.attrs.get(PATTERN)) for known in step.operands]
                results = [payload.known for payload in payloads]
                for result in results:
                    if result.addends and not result.facts:
                        self.deriver.equalities.complete(result)
                if may_trap(op) and not any(result.routed for result in results):
                    self.deriver.traps.append(step)
            else:
                results = self.deriver.derive(step)
                for result in results:
                    self.flaw = self.flaw or result.flaw
                    if IDENTITIES:
                        result.made_by = step
            self.scope.update(zip(op.results, results))
        return read(self.scope, block.yields)

    def branch(self, step: Step, frames: tuple[Frame, ...]) -> Walk:
        op, (condition,) = step.op, step.operands
        same_as = [
            (node, share) for node, facts in condition.facts.items() for _, share in facts if _is_one_element(node)
        ]
        sides = []
        for side, region in enumerate(op.regions):
            frame = Frame(op, frozenset((side, *each) for each in same_as))
            sides.append((yield from self.block(region, (), (*frames, frame))))
        choices = [c for node in condition.facts for c in self.reference.choices[node] if _is(condition, c.condition)]
        results = []
        for value, (then, otherwise) in zip(op.results, zip(*sides)):
            result = AbstractValue.about(value, [condition, then, otherwise])
            for choice in choices:
                if choice.result.type.dtype == result.type.dtype:
                    self.add_choice_facts(result, choice, then, otherwise)
            # No input may ever take the side that has the fault.
            result.unsure |= any(side.flaw or not _is_complete(side) for side in (then, otherwise))
            results.append(result)
        return results

    def add_choice_facts(
        self, result: AbstractValue, choice: Choice, then: AbstractValue, otherwise: AbstractValue
    ) -> None:
        """Under one condition, a branch is linear in its two sides, as a sum is in its addends."""
        reduction = self.reference.reduction(choice, (), "sum", ())
        for (first, a), (second, b) in product(then.of(choice.sides[0]), otherwise.of(choice.sides[1])):
            parts = tuple(share for share, ref in zip((a, b), choice.sides) if ref.scale) or (1,)
            if (place := meet(first, second)) is not None and all(map(is_linear, parts)):
                result.add(choice.result.node, place, reduction.share([((), parts)]))

    def loop(self, step: Step, frames: tuple[Frame, ...]) -> Walk:
        op, (condition, *starts), post = step.op, step.operands, PostedOp(self.rank, step.op)
        assumed = self.hypothesis(step, frames)
        args = [AbstractValue.about(arg, [condition, start]) for arg, start in zip(op.regions[0].args, starts)]
        for loop, claims in assumed.items():
            for ours, theirs, place, share in sorted(claims, key=repr):
                args[ours].add(loop.args[theirs].node, place, share)
        again, *nexts = yield from self.block(op.regions[0], args, (*frames, Frame(op, frozenset(assumed))))
        held = {
            loop: _common_claims(claims, _claims(nexts, loop.nexts[1:]))
            for loop, claims in assumed.items()
            if _is(again, loop.nexts[0])
        }
        self.revised |= held != assumed
        self.hypotheses[post] = held
        if not runs_too((loop.guards for loop in held), step.guards):
            self.deriver.traps.append(step)
        results = [AbstractValue.about(value, [again, arg, last]) for value, arg, last in zip(op.results, args, nexts)]
        for loop, claims in held.items():
            for ours, theirs, place, share in sorted(claims, key=repr):
                results[ours].add(loop.results[theirs].node, place, share)
        return results

    def hypothesis(self, step: Step, frames: tuple[Frame, ...]) -> Hypothesis:
        """What holds as the loop begins, less what an earlier walk has given up."""
        condition, *starts = step.operands
        # Nesting must agree, or one node would stand for the arguments of two different iterations at once.
        around = next((frame.follows for frame in reversed(frames) if frame.op.loops), {None})
        loops = (loop for loop in self.reference.loops if loop.parent in around and _is(condition, loop.starts[0]))
        at_first = {loop: _claims(starts, loop.starts[1:]) for loop in loops}
        earlier = self.hypotheses.get(PostedOp(self.rank, step.op))
        if earlier is None:
            return at_first
        return {loop: _common_claims(claims, at_first[loop]) for loop, claims in earlier.items() if loop in at_first}


def _is_one_element(node: Node) -> bool:
    """Whether a fact about a single element leaves no doubt which of the node's elements that is."""
    return all(size == 1 for size in node.shape)


def _is_complete(known: AbstractValue) -> bool:
    return not any(isinstance(share, Partial) for facts in known.facts.values() for _, share in facts)


def _is(known: AbstractValue, ref: Ref) -> bool:
    return any(share == 1 for _, share in known.of(ref))


def _claims(ours: Sequence[AbstractValue], theirs: Sequence[Ref]) -> set[Claim]:
    return {
        (i, j, place, share)
        for i, known in enumerate(ours)
        for j, ref in enumerate(theirs)
        if known.type.dtype == ref.type.dtype
        for place, share in known.of(ref)
        if share != 0 and not isinstance(share, Partial)
    }


def _common_claims(first: set[Claim], second: set[Claim]) -> set[Claim]:
    places: dict[tuple[int, int, Share], list[Place]] = {}
    for i, j, place, share in second:
        places.setdefault((i, j, share), []).append(place)
    met = ((i, j, meet(a, b), share) for i, j, a, share in first for b in places.get((i, j, share), ()))
    return {(i, j, place, share) for i, j, place, share in met if place is not None}
