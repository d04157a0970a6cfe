"""Which values share memory. The report predicts by these rules, and the simulator measures by them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import pairwise

from ircli.analysis.functions import Functions
from ircli.ir import Block, Op, Program, Value
from ircli.ir.rewriting.uses import users_of
from ircli.ops.collectives import is_asynchronous
from ircli.ops.elementwise import cast
from ircli.ops.indexing import update_slice
from ircli.ops.scheduling import call, function
from ircli.ops.shape import concat, slice_


def viewed_operands(op: Op, overwriting: Container[Value] = ()) -> tuple[Value, ...]:
    """The operands whose memory the results share, and keep alive. There are none if the results are new tensors."""
    kind = op.kind
    if kind is update_slice and op.results[0] in overwriting:
        return op.operands[:1]
    if kind is concat and op.results[0] in overwriting:
        return op.operands
    if kind.writes is not None:
        return (op.operands[kind.writes],)
    if kind.is_view or kind.forwards or (kind is cast and op.operands[0].dtype == op.results[0].dtype):
        return op.operands
    return ()


def buffer_owners(program: Program) -> dict[Value, Value]:
    """The first value in the buffer of each input, and of each result of a write or a reshard."""
    first: dict[object, Value] = {}  # copies of one outside tensor share its buffer
    found = {entry.value: first.setdefault((entry.name, entry.shard), entry.value) for entry in program.inputs}
    for op in program.walk():
        if op.kind.writes is not None or op.kind.is_reshard:
            source = op.operands[op.kind.writes or 0]
            found[op.results[0]] = found.get(source, source)
    return found


def written_in_place(program: Program, overwriting: Container[Value]) -> set[Value]:
    """The values that take the place of the inputs which they update. An `update_slice` that has to copy does not."""
    values = {output.value for output in program.outputs if output.update}
    for op in reversed(program.ops):
        if op.results and op.results[0] in values:
            shared = viewed_operands(op, overwriting)
            values.update(value for value in shared if nbytes(value) == nbytes(op.results[0]))
            if op.kind is update_slice and not shared:
                values.remove(op.results[0])
    return values


def find_overwriting(program: Program) -> set[Value]:
    """The results of `update_slice` that are written into their first operand, since nothing needs it any more.

    The caller keeps every input that has no update. Where micro-batches so write their slices of an input, the `concat`
    of those is among the results too: it is that input again.
    """
    if update_slice not in program.kinds():
        return set()
    updated = {output.name for output in program.outputs if output.update}
    given = [entry.value for entry in program.inputs if entry.name in updated]
    functions, slices = Functions(program), _find_slices(program, given)
    parts = {op.results[0] for ops in slices for op in ops}
    found = set(_Buffers(program.body(), functions, parts).find_overwriting(given))
    targets = {
        op.results[0]: op.operands[0] for op in program.walk() if op.kind is update_slice and op.results[0] in found
    }

    def first_target(value: Value) -> Value:
        while value in targets:
            value = targets[value]
        return value

    wholes = {(ops[0].attrs["axis"], *(op.results[0] for op in ops)) for ops in slices}
    for op in program.ops if slices else ():
        if op.kind is call:
            body = functions.body(op)
            passed = dict(zip(body.args, op.operands))
            targets |= {y: passed[x] for y, x in zip(op.results, map(first_target, body.yields)) if x in passed}
        elif op.kind is concat and (op.attrs["axis"], *map(first_target, op.operands)) in wholes:
            found.add(op.results[0])
    return found


def _find_slices(program: Program, inputs: Iterable[Value]) -> list[list[Op]]:
    """For each input that is only cut into consecutive slices, those slices in their order."""
    users, yielded, found = users_of(program.ops), {output.value for output in program.outputs}, []
    for value in inputs:
        ops = users[value]
        if value in yielded or not ops or any(op.kind is not slice_ or op.attrs["step"] != 1 for op in ops):
            continue
        axis = ops[0].attrs["axis"]
        spans = {op: slice(op.attrs["start"], op.attrs["stop"]).indices(value.shape[axis])[:2] for op in ops}
        ends = pairwise([(0, 0), *sorted(spans.values()), (value.shape[axis], 0)])
        if all(op.attrs["axis"] == axis for op in ops) and all(a[1] == b[0] for a, b in ends):
            found.append(sorted(ops, key=spans.__getitem__))
    return found


class _Buffers:
    """The memory of one block. What comes out of a region, a call or a stack may be anything that went in.

    The `disjoint` views share memory with nothing else that is read, so each counts as an input.
    """

    def __init__(self, block: Block, functions: Functions, disjoint: Container[Value] = ()) -> None:
        self.block, self.functions = block, functions
        self.owners: dict[Value, frozenset[Value]] = {}  # those whose memory a value may share
        self.same: dict[Value, Value] = {}  # the owner of a view that shows each of its elements once
        self.writable: set[Value] = set()
        for op in block.ops:
            viewed = viewed_operands(op)
            passes_on = op.regions or op.kind is call or op.kind.accepts_stacks
            if (not viewed and not passes_on) or (viewed and op.results[0] in disjoint):
                self.writable.update(op.results)
                continue
            self.owners |= dict.fromkeys(op.results, frozenset(self.count_uses(viewed or functions.reads(op))))
            if len(viewed) == len(op.results) == 1 and nbytes(*viewed) == nbytes(*op.results):
                self.same[op.results[0]] = self.same.get(viewed[0], viewed[0])

    def count_uses(self, values: Iterable[Value]) -> Counter[Value]:
        return Counter(owner for value in values for owner in self.owners.get(value, (value,)))

    def is_sole_user(self, value: Value, *uses: Counter[Value]) -> bool:
        owner = self.same.get(value, value)
        return owner in self.writable and sum(counts[owner] for counts in uses) == 1

    def find_overwriting(self, given: Iterable[Value]) -> Iterator[Value]:
        """`given` are the values from outside that the block may overwrite."""
        self.writable.update(given)
        in_flight = (value for op in self.block.ops if is_asynchronous(op) for value in op.operands)
        live = {*self.block.yields, *in_flight}
        later = self.count_uses(live)
        needed: set[Value] = set()  # the arguments of functions that some call must leave as they are
        for op in reversed(self.block.ops):
            later.subtract(self.count_uses(live.intersection(op.results)))
            reads = self.functions.reads(op)
            uses = self.count_uses(reads)
            spent = {value for value in reads if self.is_sole_user(value, uses, later)}
            if op.kind is update_slice and op.operands[0] in spent:
                yield op.results[0]
            if op.kind is call:
                needed.update(arg for arg, x in zip(self.functions.body(op).args, op.operands) if x not in spent)
            for region in op.regions:
                inner = _Buffers(region, self.functions)
                free = set(region.args) - needed if op.kind is function else spent
                yield from inner.find_overwriting(inner.find_spent_args(op, spent) if op.loops else free)
            later.update(self.count_uses(set(reads) - live))
            live.update(reads)

    def find_spent_args(self, loop: Op, spent: Container[Value]) -> list[Value]:
        """An argument of a loop's body is its first value, and then what the last iteration has yielded."""
        uses = self.count_uses(self.block.yields)
        carried = zip(self.block.args, loop.sources())
        return [arg for arg, (first, following) in carried if first in spent and self.is_sole_user(following, uses)]


def nbytes(*values: Value) -> int:
    total = 0
    for value in values:
        for tensor in value.type.tensors:
            total += tensor.nbytes
    return total
