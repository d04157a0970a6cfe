"""Moves the gathers and reductions that a step does once into calls, where there is compute to run beside them."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ircli.analysis.activations import Activations
from ircli.analysis.batch_rows import crosses_meshes
from ircli.analysis.functions import Functions
from ircli.ir import Attrs, Block, Op, Program, Value
from ircli.ir.rewriting.rewriter import builder_for, clone_ops
from ircli.ops.scheduling import call, function
from ircli.ops.structure import mesh_all_gather

from .windows import REDUCTIONS


def move_into_calls(program: Program) -> Program:
    """Each call that takes in any ops gets a function of its own.

    Whatever a call waits for holds up all later stages. With chunks, that adds up to more than it hides.
    """
    chunks = {op.attrs["chunk"] for op in program.ops if op.kind is call}
    return _Mover(program).run() if len(chunks) == 1 else program


class _Mover:
    def __init__(self, program: Program) -> None:
        self.program, self.functions = program, Functions(program)
        self.builder = builder_for(program)
        self.before, self.after = self.find_gathers(), self.find_reductions()
        self.reads = Counter(value for op in program.ops for value in self.functions.reads(op))
        self.reads.update(output.value for output in program.outputs)

    def find_gathers(self) -> dict[Op, list[Op]]:
        """For each call, the ops on a weight alone that it is the first to need, if a gather is among them."""
        weights = Activations(self.program).weights
        first_user: dict[Value, tuple[int, Op]] = {}
        found = defaultdict(list)
        for index, op in reversed(list(enumerate(self.program.ops))):
            user = index, op
            if _is_step(op) and op.results[0] in weights and op.results[0] in first_user:
                user = first_user[op.results[0]]
                found[user[1]].append(op)
            for value in self.functions.reads(op):
                first_user[value] = min(first_user.get(value, user), user, key=lambda each: each[0])
        return {
            user: ops[::-1]
            for user, ops in found.items()
            if user.kind is call and any(op.kind is mesh_all_gather for op in ops)
        }

    def find_reductions(self) -> dict[Op, list[Op]]:
        """For each call, the ops that lead from one of its results to a reduction of the backward pass."""
        source: dict[Value, Op] = {}
        steps = []
        for op in self.program.ops:
            if op.kind is call:
                source.update(dict.fromkeys(op.results, op))
            elif _is_step(op) and op.origin.phase == "backward" and op.operands[0] in source:
                source[op.results[0]] = source[op.operands[0]]
                steps.append(op)
        found, needed = defaultdict(list), set()
        for op in reversed(steps):
            if op.kind in REDUCTIONS or op.results[0] in needed:
                needed.add(op.operands[0])
                found[source[op.results[0]]].append(op)
        return {user: ops[::-1] for user, ops in found.items()}

    def run(self) -> Program:
        """A function is defined just before its first call, since it may read what an earlier call now yields."""
        moved = {op for found in (self.before, self.after) for ops in found.values() for op in ops}
        undefined = {op.attrs["name"]: op for op in self.program.ops if op.kind is function}
        definitions = dict(undefined)
        ops: list[Op] = []
        for op in self.program.ops:
            if op in self.before or op in self.after:
                ops += self.extend(op, definitions[op.attrs["function"]])
            elif op.kind is call and op.attrs["function"] in undefined:
                ops += [undefined.pop(op.attrs["function"]), op]
            elif op.kind is not function and op not in moved:
                ops.append(op)
        return self.program.replace(ops=tuple(ops))

    def extend(self, site: Op, definition: Op) -> tuple[Op, Op]:
        """The new function and its call. That yields the very values that the moved ops made, if others read them."""
        before, after, (body,) = self.before.get(site, []), self.after.get(site, []), definition.regions
        inner = dict(zip(site.results, body.yields))
        following = [op.replace(operands=[inner.get(value, value) for value in op.operands]) for op in after]
        ops = list(_interleave(before, body.ops, following))
        copies = {arg: self.builder.value(arg.type, arg.name) for arg in body.args}
        ops = clone_ops(ops, copies, self.builder)
        inside = Counter([*self.functions.reads(site), *(value for op in before + after for value in op.operands)])
        made = [*site.results, *(op.results[0] for op in before + after)]
        results = [value for value in made if self.reads[value] > inside[value]]
        yields = tuple(copies.get(own := inner.get(value, value), own) for value in results)
        name = f"{definition.attrs['name']}_mb{site.attrs['micro_batch']}"
        block = Block(tuple(ops), yields, tuple(copies[arg] for arg in body.args))
        return (
            definition.replace(attrs=Attrs(name=name), regions=(block,)),
            site.replace(attrs=Attrs(site.attrs | {"function": name}), results=results),
        )


def _is_step(op: Op) -> bool:
    """It makes one value of one, on one mesh."""
    return len(op.operands) == len(op.results) == 1 and not (op.regions or op.kind.effects or crosses_meshes(op))


def _interleave(before: Sequence[Op], body: Sequence[Op], after: Sequence[Op]) -> Iterator[Op]:
    """The steps `before` stand at their first use, and those `after` as soon as their operand is made."""
    producers = {op.results[0]: op for op in before}
    users = defaultdict(list)
    for op in after:
        users[op.operands[0]].append(op)

    def emit(op: Op) -> Iterator[Op]:
        for value in op.reads():
            if value in producers:
                yield from emit(producers.pop(value))
        yield op
        for value in op.results:
            for user in users.pop(value, ()):
                yield from emit(user)

    for op in body:
        yield from emit(op)
    yield from (op for op in before if op.results[0] in producers)
    while users:
        for op in users.pop(next(iter(users))):
            yield from emit(op)
