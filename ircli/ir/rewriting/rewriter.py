"""What passes share: rebuilding a program op by op, and dropping what nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress

from ircli.ir.builder import Builder, Names
from ircli.ir.graph import Block, Op, Value
from ircli.ir.opdef import lookup
from ircli.ir.program import Program
from ircli.ir.types import Type


def builder_for(program: Program) -> Builder:
    """A builder whose new names clash with none of the program's."""
    return Builder(Names(_list_names(program)), program.rank)


def _list_names(program: Program) -> Iterator[str]:
    yield from [value.name for value in program.values()]
    yield from program.left_out_names


class Rewriter:
    """Rebuilds a program in one walk. Subclasses override `visit`.

    `visit` gets each op with its operands already replaced, and keeps it, or emits others through `builder`
    and says with `replace` what its users should read.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.builder = builder_for(program)
        self.replaced: dict[Value, Value] = {}

    def run(self) -> Program:
        self.visit_all(self.program.ops)
        return self.build_program()

    def build_program(self) -> Program:
        """The program with the ops that were built, and outputs that read what has replaced their values."""
        outputs = tuple(output.with_value(self.current(output.value)) for output in self.program.outputs)
        return self.program.replace(ops=tuple(self.builder.ops), outputs=outputs)

    def visit(self, op: Op) -> None:
        self.keep(op)

    def visit_all(self, ops: Iterable[Op]) -> None:
        replaced = self.replaced
        for op in ops:
            if not replaced.keys().isdisjoint(op.operands):
                operands = tuple(map(replaced.get, op.operands, op.operands))
                if operands != op.operands:
                    op = op.with_operands(operands)
            self.visit(op)

    def visit_block(self, block: Block) -> Block:
        with self.builder.region() as ops:
            self.visit_all(block.ops)
        return Block(tuple(ops), tuple(map(self.current, block.yields)), tuple(map(self.current, block.args)))

    def keep(self, op: Op) -> None:
        if op.regions:
            op = op.replace(regions=tuple(map(self.visit_block, op.regions)))
        self.builder.ops.append(op)

    def current(self, value: Value) -> Value:
        return self.replaced.get(value, value)

    def replace(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        self.replaced.update(zip(old, new, strict=True))

    def retype(self, value: Value, type_: Type) -> Value:
        """A value of the same name and another type, which later users get."""
        self.replaced[value] = new = value if type_ is value.type else Value(value.name, type_)
        return new

    def stand_at(self, op: Op, reason: str = "") -> Builder:
        """Makes new ops inherit the line, module and phase of `op`, and the name of its result."""
        builder = self.builder
        builder.origin = op.origin.because(reason) if reason else op.origin
        builder.stem = op.results[0].name if op.results else op.kind.name
        return builder


def decompose(op: Op, builder: Builder) -> list[Op]:
    """Ops that define the very results of a composite, from one level of its decomposition."""
    builder.origin = op.origin.because(op.origin.reason or f"part of {op.kind.name}")
    builder.stem = op.results[0].name
    with builder.region() as ops:
        built = builder.expand(op.kind, op.operands, op.attrs)
        return adopt_results(ops, built, op.results, builder)


def adopt_results(ops: list[Op], built: Sequence[Value], results: Sequence[Value], builder: Builder) -> list[Op]:
    """`ops`, the builder's current list, made to define `results` in place of the values `built`."""
    made = {value for op in ops for value in op.results}
    renamed: dict[Value, Value] = {}
    for value, result in zip(built, results, strict=True):
        if value not in made or value in renamed:
            (value,) = builder.emit(lookup("identity"), [value])
        renamed[value] = result
    return [
        op.replace(
            operands=tuple(renamed.get(value, value) for value in op.operands),
            results=tuple(renamed.get(value, value) for value in op.results),
        )
        for op in ops
    ]


def live_ops(ops: Sequence[Op], live: set[Value], removable: Callable[[Op], bool] = lambda op: True) -> tuple[Op, ...]:
    """The ops that have effects or lead to a `live` value. All that they read is added to `live`."""
    kept = []
    for op in reversed(ops):
        if live.isdisjoint(op.results) and removable(op) and not op.has_effects:
            continue
        if op.regions:
            op = _trim_results(op, live, removable)
        live.update(op.operands)
        kept.append(op)
    return tuple(reversed(kept))


def _trim_results(op: Op, live: set[Value], removable: Callable[[Op], bool]) -> Op:
    """A branch or a loop without the results that nothing reads, not even a later iteration."""
    if not op.operands:  # a function: its callers take all that it yields
        (body,) = op.regions
        live.update(body.yields)
        ops = live_ops(body.ops, live, removable)
        return op if ops == body.ops else op.replace(regions=(body._replace(ops=ops),))
    needed = [value in live or not removable(op) for value in op.results]
    # An outer loop may come here again. Starting from what was read then keeps nested loops from taking 2^depth.
    needed[: len(op.regions[0].args)] = [need or arg in live for need, arg in zip(needed, op.regions[0].args)]

    def keep_needed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        """The values that stand for needed results, after the condition if there is one."""
        return tuple(compress(values, [True] * (len(values) - len(needed)) + needed))

    while True:
        regions = []
        for region in op.regions:
            yields = keep_needed(region.yields)
            live.update(yields)
            regions.append(Block(live_ops(region.ops, live, removable), yields, keep_needed(region.args)))
        carried = [arg in live for arg in op.regions[0].args]
        if all(need or not read for need, read in zip(needed, carried)):
            operands = keep_needed(op.operands) if op.loops else op.operands
            return op.replace(operands=operands, results=keep_needed(op.results), regions=tuple(regions), needs=None)
        needed = [need or read for need, read in zip(needed, carried)]


def clone_ops(ops: Iterable[Op], copies: dict[Value, Value], builder: Builder, phase: str = "") -> list[Op]:
    """Copies of `ops` with new results, perhaps in another phase. `copies` maps old values to new ones, and grows."""

    def fresh(values: tuple[Value, ...]) -> tuple[Value, ...]:
        copies.update((value, builder.value(value.type, value.name)) for value in values)
        return read(values)

    def read(values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple([copies.get(value, value) for value in values])

    def block(region: Block) -> Block:
        args = fresh(region.args)
        return Block(tuple(clone_ops(region.ops, copies, builder, phase)), read(region.yields), args)

    return [
        op.replace(
            operands=read(op.operands),
            regions=tuple(map(block, op.regions)),
            results=fresh(op.results),
            origin=op.origin._replace(phase=phase) if phase else op.origin,
        )
        for op in ops
    ]


def remove_dead_ops(program: Program, removable: Callable[[Op], bool] = lambda op: True) -> Program:
    live = {output.value for output in program.outputs}
    ops = live_ops(program.ops, live, removable)
    return program if ops == program.ops else program.replace(ops=ops)
