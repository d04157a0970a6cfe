"""Puts compute between the start of a data-parallel collective and its wait, with only so many under way at once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ircli.analysis.activations import Activations
from ircli.analysis.batch_rows import crosses_meshes
from ircli.analysis.layers import find_layers
from ircli.ir import Attrs, Op, Program, Value
from ircli.ir.rewriting.calls import inline_calls
from ircli.ir.rewriting.rewriter import builder_for
from ircli.ops.scheduling import call, function
from ircli.ops.structure import mesh_all_gather, mesh_all_reduce, mesh_reduce_scatter, mesh_wait

REDUCTIONS = (mesh_all_reduce, mesh_reduce_scatter)


class Windows(NamedTuple):
    """How many may be under way."""

    gathers: int
    reductions: int


def overlap_collectives(program: Program) -> Program:
    return _Overlapper(program, _one_layer(program)).run()


def _one_layer(program: Program) -> Windows:
    """How many weights a repeated layer gathers, and how many it trains. Without layers, one weight stands for one."""
    first = (op for op in program.ops if op.kind is not call or not op.attrs["micro_batch"])
    program = inline_calls(program.replace(ops=tuple(first), outputs=()))
    weights = Activations(program).weights
    trained = {entry.value for entry in program.inputs if entry.is_trained}
    gathers = reductions = 1
    for layer in find_layers(program):
        ops = program.ops[layer.ops.start : layer.ops.stop]
        gathers = max(gathers, sum(op.kind is mesh_all_gather and op.operands[0] in weights for op in ops))
        reductions = max(reductions, len(trained & {weights.get(value) for op in ops for value in op.operands}))
    return Windows(gathers, reductions)


class _Overlapper:
    """Every collective is waited for in the block that starts it, and before any call or region."""

    def __init__(self, program: Program, windows: Windows) -> None:
        self.program, self.windows = program, windows
        self.builder = builder_for(program)
        self.weights = _forms_of_weights(program)

    def run(self) -> Program:
        ops = []
        for op in self.program.ops:
            if op.kind is function:
                op = op.replace(regions=[body._replace(ops=self.reorder(body.ops)) for body in op.regions])
            ops.append(op)
        return self.program.replace(ops=self.reorder(ops))

    def reorder(self, ops: Sequence[Op]) -> tuple[Op, ...]:
        critical = _lead_to_products(ops)
        reordered: list[Op] = []
        for run in _runs(ops):
            reordered += self.delay_reductions(self.prefetch(run), critical)
        return tuple(reordered)

    def split(self, op: Op) -> tuple[Op, Op]:
        """The collective's start, and the wait that yields its results."""
        started = tuple(self.builder.value(value.type, value.name) for value in op.results)
        origin = op.origin.because("the collective ran beside other ops until here")
        return op.replace(results=started), Op(mesh_wait, started, op.results, Attrs(), origin)

    def prefetch(self, ops: Sequence[Op]) -> list[Op]:
        """A gather starts, with the ops that prepare its shard, where the one a window earlier is waited for."""
        weights = self.weights
        producers = {op.results[0]: op for op in ops if _is_plain(op) and op.results[0] in weights}
        gathers = defaultdict(list)  # each stage fetches ahead by itself
        for op in ops:
            if op.kind is mesh_all_gather and all(value in weights for value in op.operands):
                gathers[op.mesh].append(op)
        made = {value: op for op in ops for value in op.results}

        def preparation(op: Op) -> list[Op] | None:
            """None if the operands need more than a rank has in hand."""
            chain: list[Op] = []
            for value in op.operands:
                while value in producers:
                    chain.append(producers[value])
                    value = next(each for each in chain[-1].operands if each in weights)
                if value in made:
                    return None
            return chain[::-1]

        ahead: defaultdict[Op, list[Op]] = defaultdict(list)
        waits, moved = {}, set()
        for own in gathers.values():
            chains = {op: chain for op in own if (chain := preparation(op)) is not None}
            order = list(chains)
            for index, op in enumerate(order):
                start, waits[op] = self.split(op)
                ahead[order[max(index - self.windows.gathers, 0)]] += [*chains[op], start]
        reordered = []
        for op in ops:
            for each in (*ahead.get(op, ()), waits.get(op, op)):
                if each not in moved:
                    moved.add(each)
                    reordered.append(each)
        return reordered

    def delay_reductions(self, ops: Sequence[Op], critical: Collection[Value]) -> Iterator[Op]:
        """What depends on a reduction is held back with its wait, until a window of later ones has started."""
        held: list[list[Op]] = []
        behind: dict[Value, int] = {}  # the last reduction that a value depends on
        released = 0
        for op in ops:
            last = max((behind.get(value, -1) for value in op.reads()), default=-1)
            if last >= released:
                held[last].append(op)
                behind.update(dict.fromkeys(op.results, last))
            elif op.kind in REDUCTIONS and op.origin.phase == "backward" and op.results[0] not in critical:
                if len(held) - released == self.windows.reductions:
                    yield from held[released]
                    released += 1
                start, wait = self.split(op)
                behind.update(dict.fromkeys(op.results, len(held)))
                held.append([wait])
                yield start
            else:
                yield op
        for each in held[released:]:
            yield from each


def _forms_of_weights(program: Program) -> Collection[Value]:
    """A function reads a weight by name, so its body can be followed as if it stood at the top level."""
    ops = [inner for op in program.ops for inner in (op.regions[0].ops if op.kind is function else [op])]
    return Activations(program.replace(ops=tuple(ops))).weights


def _is_plain(op: Op) -> bool:
    return len(op.results) == 1 and not (op.kind.is_reshard or op.regions or op.kind.effects)


def _runs(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """Nothing moves past a call, a region or a transfer between stages, nor from one pass into another."""
    run: list[Op] = []
    seen = {"forward"}
    for op in ops:
        phase = "backward" if op.origin.phase == "recompute" else op.origin.phase
        if op.regions or op.kind.effects or crosses_meshes(op):
            yield from (run, [op])
            run = []
            continue
        if phase not in seen:
            seen.add(phase)
            yield run
            run = []
        run.append(op)
    yield run


def _lead_to_products(ops: Sequence[Op]) -> set[Value]:
    """The gradient of an activation does, and that of a weight does not."""
    found: set[Value] = set()
    for op in reversed(ops):
        if op.kind.flop_rule or op.regions or not found.isdisjoint(op.results):
            found.update(op.reads())
    return found
