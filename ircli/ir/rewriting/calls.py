"""Functions and their calls. They keep a scheduled program short, and mean just what their inlined bodies do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from ircli.ir.attrs import Attrs
from ircli.ir.graph import Block, Op, Value, walk
from ircli.ir.opdef import lookup
from ircli.ir.program import Program
from ircli.ir.rewriting.rewriter import Rewriter, clone_ops
from ircli.support.errors import IllFormed, InputError, Location, suggest
from ircli.support.limits import MAX_INLINED_OPS

FUNCTION, CALL = "function", "call"


def check_calls(program: Program) -> None:
    """Functions stand at the top level, and a call follows its function and has its types.

    Only a call that is inlined before anything else, one that is written by hand in a whole program, may be nested.
    """
    bodies: dict[str, Block] = {}
    for op in program.ops:
        for inner in walk([op]) if op.regions else [op]:
            is_call = inner.kind.name == CALL
            if inner is not op and (inner.kind.name == FUNCTION or (is_call and not _is_written(inner, program))):
                raise IllFormed(f"a {inner.kind.name} cannot stand inside a region", inner.location)
            if is_call:
                _check_call(inner, bodies)
        if op.kind.name == FUNCTION:
            if op.attrs["name"] in bodies:
                raise IllFormed(f"there are two functions named {op.attrs['name']!r}", op.location)
            bodies[op.attrs["name"]] = op.regions[0]


def _is_written(call: Op, program: Program) -> bool:
    return program.rank is None and call.attrs["task"] is None


def find_function(bodies: Mapping[str, Block], name: str, location: Location | None = None) -> Block:
    if name not in bodies:
        raise IllFormed(f"no function {name!r} stands before this call", location, suggest(name, bodies))
    return bodies[name]


def _check_call(op: Op, bodies: Mapping[str, Block]) -> None:
    name = op.attrs["function"]
    body = find_function(bodies, name, op.location)
    for verb, ours, theirs in (("takes", op.operands, body.args), ("yields", op.results, body.yields)):
        if [value.type.bare for value in ours] != (types := [value.type.bare for value in theirs]):
            raise IllFormed(f"the call does not fit {name}, which {verb} {types}", op.location)


def inline_calls(program: Program) -> Program:
    """The same program with a copy of its function's body in place of each call."""
    sizes: dict[str, int] = {}

    def count(ops: Iterable[Op]) -> int:
        return sum(1 + sizes[op.attrs["function"]] if op.kind.name == CALL else 1 for op in walk(ops))

    for op in program.ops:
        if op.kind.name == FUNCTION:
            sizes[op.attrs["name"]] = count(op.regions[0].ops)
            check_inlined(sizes[op.attrs["name"]], Location(program.source))
    if not sizes:
        return program
    check_inlined(count(op for op in program.ops if op.kind.name != FUNCTION), Location(program.source))
    return _Inliner(program).run()


def inline_written_calls(program: Program) -> Program:
    """As `inline_calls`, unless this is a rank program or a schedule has made its calls."""
    if program.rank is None and all(_is_written(op, program) for op in program.ops if op.kind.name == CALL):
        return inline_calls(program)
    return program


def check_inlined(count: int, location: Location) -> None:
    if count > MAX_INLINED_OPS:
        raise InputError(f"with its calls inlined, this program is beyond the limit of {MAX_INLINED_OPS} ops", location)


class _Inliner(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.bodies: dict[str, Block] = {}

    def visit(self, op: Op) -> None:
        if op.kind.name == FUNCTION:
            self.bodies[op.attrs["name"]] = self.visit_block(op.regions[0])
        elif op.kind.name == CALL:
            body = self.bodies[op.attrs["function"]]
            copies = dict(zip(body.args, self.lay_out_operands(op, body)))
            ops = clone_ops(body.ops, copies, self.builder)
            results = [copies.get(value, value) for value in body.yields]
            if _is_written(op, self.program):
                self.add_written_call(op, ops, results)
            else:
                self.builder.ops += ops
                self.replace(op.results, results)
        else:
            self.keep(op)

    def lay_out_operands(self, call: Op, body: Block) -> Iterator[Value]:
        """A function that is written by hand may state the layouts of its arguments."""
        for arg, operand in zip(body.args, call.operands):
            if arg.layout is not None and _is_written(call, self.program):
                laid_out = self.builder.value(arg.type, arg.name)
                self.builder.ops.append(Op(lookup("reshard"), (operand,), (laid_out,), Attrs(), call.origin))
                operand = laid_out
            yield operand

    def add_written_call(self, call: Op, ops: list[Op], results: list[Value]) -> None:
        """A plan may name the call's module and its results, and those may have layouts."""
        self.builder.ops += _move_into(call.origin.module, ops)
        made = {value for op in ops for value in op.results}
        for old, new in zip(call.results, results):
            if old.layout is not None:
                self.builder.ops.append(Op(lookup("reshard"), (new,), (old,), Attrs(), call.origin))
                continue
            if new in made:  # a copy, which is part of no program yet
                new.name = old.name
            self.replace([old], [new])


def _move_into(module: str, ops: Iterable[Op]) -> tuple[Op, ...]:
    return tuple(
        op.replace(
            origin=op.origin._replace(module=".".join(filter(None, (module, op.origin.module)))),
            regions=tuple(region._replace(ops=_move_into(module, region.ops)) for region in op.regions),
        )
        for op in ops
    )
