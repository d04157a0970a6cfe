"""Functions and their calls. They keep a scheduled program short, and mean just what their inlined bodies do."""

from __future__ import annotations

from ircli.ir.graph import Block, Op, walk
from ircli.ir.program import Program
from ircli.ir.rewriting.rewriter import Rewriter, clone_ops
from ircli.support.errors import IllFormed, InputError, Location, suggest
from ircli.support.limits import MAX_INLINED_OPS

FUNCTION, CALL = "function", "call"


def check_calls(program: Program) -> None:
    """Functions and calls stand at the top level, and a call follows its function and has its types."""
    bodies: dict[str, Block] = {}
    for op in program.ops:
        for region in op.regions:
            if inner := next((each for each in walk(region.ops) if each.kind.name in (FUNCTION, CALL)), None):
                raise IllFormed(f"a {inner.kind.name} cannot stand inside a region", inner.location)
        if op.kind.name == FUNCTION:
            if op.attrs["name"] in bodies:
                raise IllFormed(f"there are two functions named {op.attrs['name']!r}", op.location)
            bodies[op.attrs["name"]] = op.regions[0]
        elif op.kind.name == CALL:
            name = op.attrs["function"]
            if name not in bodies:
                raise IllFormed(f"no function {name!r} stands before this call", op.location, suggest(name, bodies))
            body = bodies[name]
            for verb, ours, theirs in (("takes", op.operands, body.args), ("yields", op.results, body.yields)):
                if [value.type.bare for value in ours] != (types := [value.type.bare for value in theirs]):
                    raise IllFormed(f"the call does not fit {name}, which {verb} {types}", op.location)


def inline_calls(program: Program) -> Program:
    """The same program with a copy of its function's body in place of each call."""
    sizes = {op.attrs["name"]: sum(1 for _ in walk([op])) for op in program.ops if op.kind.name == FUNCTION}
    if not sizes:
        return program
    count = sum(sizes[op.attrs["function"]] for op in program.ops if op.kind.name == CALL)
    check_inlined(count, Location(program.source))
    return _Inliner(program).run()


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
            copies = dict(zip(body.args, op.operands))
            self.builder.ops += clone_ops(body.ops, copies, self.builder)
            self.replace(op.results, [copies.get(value, value) for value in body.yields])
        else:
            self.keep(op)
