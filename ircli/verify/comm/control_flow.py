"""Matches communication that stands under a condition, or runs beside its rank.

Each rank is walked once, with value numbers in place of tensors. At an `if` or a `while` that communicates,
the ranks that it names must stand at such an op too, with a condition known to be the same, and then their regions
are matched on their own. Real ranks do not wait for each other there, so whatever passes here passes for them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from ircli.comm.async_ops import Start, body_of
from ircli.comm.matching import Network, Run
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of
from ircli.ir import Block, Input, Literal, Op, Program, Value, walk
from ircli.ir.ports import shard_of
from ircli.ops.collectives import partners
from ircli.ops.control import if_
from ircli.support.errors import RankFault
from ircli.support.text import name_ranks
from ircli.verify.comm.value_numbering import Numbering
from ircli.verify.verdict import Finding

Numbers = dict[int, list[int]]  # by rank


class _Undecided(Exception):
    """Matching cannot go on, and has noted why."""


def match_control_flow(ranks: Sequence[Program], inputs_are_global: bool) -> list[Finding]:
    """The places where that is in doubt. Raises RankFault if ops do not match, or ranks hang."""
    matcher = _Matcher(ranks)
    inputs = {rank_of(each): [matcher.input(entry, inputs_are_global) for entry in each.inputs] for each in ranks}
    with suppress(_Undecided):
        matcher.match({rank_of(program): body_of(program) for program in ranks}, inputs, depth=0)
    return list(matcher.doubts.values())


class _Matcher:
    def __init__(self, ranks: Sequence[Program]) -> None:
        self.doubts: dict[PostedOp, Finding] = {}
        self.numbering = Numbering()
        self._scopes: dict[int, dict[Value, list[int]]] = {rank_of(program): {} for program in ranks}
        self._named: dict[Op, frozenset[int]] = {}
        self._overwritten = {value for program in ranks for value in program.overwritten()}

    def input(self, entry: Input, is_global: bool) -> int:
        """Only the whole program can vouch that an input which names no shard is the same on all ranks."""
        if entry.shard is None and not is_global:
            return self.numbering.new_number()
        return self.numbering.number((entry.name, shard_of(entry), entry.value.type))

    def match(self, blocks: Mapping[int, Block], args: Numbers, depth: int) -> Numbers:
        """Walks one block on each of these ranks, and gives what the blocks yield."""
        runs = {rank: self._walk(rank, block, args.get(rank, []), depth) for rank, block in blocks.items()}
        network = Network(runs, self.numbering)
        network.advance()
        while network.waiting:
            ready = list(self._ready_regions(network.waiting))
            if not ready:
                raise network.standstill() or self._unmatched_region(network)
            for posts in ready:
                for rank, results in self._enter(posts, depth).items():
                    network.resume(rank, results)
            network.advance()
        return network.finished

    def _walk(self, rank: int, block: Block, args: list[int], depth: int) -> Run[int]:
        self._store(rank, block.args, args)
        for op in block.ops:
            if op.regions and self._named_in(op) <= {rank}:
                results = self._enter([PostedOp(rank, op)], depth)[rank]
            elif op.regions or op.kind.communicates:
                results = yield op, self._load(rank, op.operands)
            else:
                results = self.numbering.number_results(op, self._load(rank, op.operands))
            self._store(rank, op.results, results)
        return self._load(rank, block.yields)

    def _load(self, rank: int, values: Sequence[Value]) -> list[int]:
        numbers = []
        for value in values:
            if isinstance(value, Literal):
                numbers.append(self.numbering.number(value.name))
            elif value in self._overwritten:
                numbers.append(self.numbering.new_number())
            else:
                numbers += self._scopes[rank][value]
        return numbers

    def _store(self, rank: int, values: Sequence[Value], numbers: list[int]) -> None:
        flat = iter(numbers)
        for value in values:
            self._scopes[rank][value] = list(islice(flat, len(value.type.tensors)))

    def _named_in(self, op: Op) -> frozenset[int]:
        if op not in self._named:
            inside = (inner.op if isinstance(inner, Start) else inner for inner in walk([op]))
            named = {tuple(partners(inner)) for inner in inside if inner.kind.communicates}
            self._named[op] = frozenset().union(*named)
        return self._named[op]

    def _ready_regions(self, waiting: Mapping[int, PostedOp]) -> Iterator[list[PostedOp]]:
        """Each set of ranks that stand at one kind of op with regions, and name only each other."""
        unseen = {rank for rank, post in waiting.items() if post.op.regions}
        for first in sorted(unseen):
            if first not in unseen:
                continue
            unseen.remove(first)
            members, complete = [first], True
            for rank in members:
                op = waiting[rank].op
                for peer in self._named_in(op) - {rank}:
                    other = waiting[peer].op if peer in waiting else None
                    if other is None or other.kind is not op.kind or rank not in self._named_in(other):
                        complete = False
                    elif peer in unseen:
                        unseen.remove(peer)
                        members.append(peer)
            if complete:
                yield [waiting[rank] for rank in sorted(members)]

    def _unmatched_region(self, network: Network[int]) -> Exception:
        at_regions = [post for _, post in sorted(network.waiting.items()) if post.op.regions]
        for post in at_regions:
            if gone := sorted(self._named_in(post.op) & network.finished.keys()):
                message = f"rank {post.rank} communicates inside {post} with {name_ranks(gone)}, "
                message += "where no op is left to meet it"
                return RankFault("missing-participant", message, [post.rank, *gone], post.op.location)
        post = at_regions[0]
        involved = sorted({post.rank, *self._named_in(post.op)})
        lines = "".join(f"\n  rank {rank} stands at {network.waiting[rank]}" for rank in involved[:8])
        message = f"ranks that communicate inside a region do not reach such a region together:{lines}"
        hint = "put both sides of each message in the same branch or loop"
        self.doubts[post] = Finding("regions-differ", message, tuple(involved), post.op.location, hint)
        return _Undecided()

    def _enter(self, posts: Sequence[PostedOp], depth: int) -> Numbers:
        """Matches the regions of ops that ranks reach together, and gives their results."""
        operands = {rank: self._load(rank, op.operands) for rank, op in posts}
        agreed = self._agree(posts, operands, "the condition")
        match_regions = self._branch if posts[0].op.kind is if_ else self._loop
        try:
            return match_regions(posts, operands, depth)
        except RankFault:
            if agreed:
                raise
            raise _Undecided from None  # these two regions may never run together

    def _agree(self, posts: Sequence[PostedOp], numbers: Numbers, what: str) -> bool:
        """Whether the first of each rank's `numbers` is the same. If not, that is noted."""
        first = posts[0]
        other = next((post for post in posts if numbers[post.rank][0] != numbers[first.rank][0]), None)
        if other is not None:
            message = (
                f"ranks communicate inside a region, but {what} may differ between them:"
                f"\n  rank {first.rank} in {first}\n  rank {other.rank} in {other}"
            )
            hint = "compute it from replicated values, reduce it over these ranks, or send it from one to the others"
            ranks = tuple(post.rank for post in posts)
            self.doubts.setdefault(first, Finding("condition-may-differ", message, ranks, first.op.location, hint))
        return other is None

    def _branch(self, posts: Sequence[PostedOp], operands: Numbers, depth: int) -> Numbers:
        then, otherwise = (self.match({rank: op.regions[side] for rank, op in posts}, {}, depth) for side in (0, 1))
        return {
            rank: [self.numbering.number_branch_result(condition, *sides) for sides in zip(then[rank], otherwise[rank])]
            for rank, (condition,) in operands.items()
        }

    def _loop(self, posts: Sequence[PostedOp], operands: Numbers, depth: int) -> Numbers:
        """Takes carried values that start equal to stay so, and tells more of them apart until that holds."""
        numbering, bodies = self.numbering, {rank: op.regions[0] for rank, op in posts}
        args = {
            rank: [numbering.number_carried(depth, start) for start in starts[1:]] for rank, starts in operands.items()
        }
        while True:
            yields = self.match(bodies, args, depth + 1)
            pairs = {rank: list(zip(args[rank], yields[rank][1:])) for rank in args}
            steps = {pair for listed in pairs.values() for pair in listed}
            if len(step_of := dict(steps)) == len(steps):
                break
            args = {rank: [numbering.number_carried(depth, *pair) for pair in pairs[rank]] for rank in args}
        self._agree(posts, yields, "the condition of later iterations")
        return {
            rank: [numbering.number_loop_result(operands[rank][0], yields[rank][0], arg, step_of) for arg in args[rank]]
            for rank in args
        }
