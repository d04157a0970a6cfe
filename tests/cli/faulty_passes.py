"""A plug-in for the tests of blame: passes that are wrong, each in its own way, and some that are right."""

from ircli.passes.cse import CommonSubexpressionElimination
from ircli.passes.to_local import ToLocal

import ircli
from ircli.ir import Literal, Rewriter, lookup


def edit(program, kind, change, module="layers.1"):
    def visit(op):
        if op.regions:
            return op.replace(regions=[body._replace(ops=tuple(map(visit, body.ops))) for body in op.regions])
        is_hit = op.kind.name == kind and op.origin.module.startswith(module) and op.origin.phase == "forward"
        return change(op) if is_hit else op

    return program.replace(ops=tuple(map(visit, program.ops)))


def look_ahead(program):
    return edit(program, "attention", lambda op: op.replace(attrs={"causal": False}))


class FuseAttention(ircli.Pass):
    name = "fuse-attn"

    def run(self, program):
        return look_ahead(program)


class OnOneRank(ircli.RankPass):
    name = "on-one-rank"

    def run_for(self, program, rank):
        return look_ahead(program) if rank == 1 else program


class Replacement(CommonSubexpressionElimination):
    name = "cse"
    wrong: bool = False

    def run(self, program):
        return super().run(look_ahead(program) if self.wrong else program)


class Rebuilder(Rewriter):
    """Emits each op of a kind afresh, under new names. In layer 1 it may become another op, or none."""

    def __init__(self, program, kind, becomes):
        super().__init__(program)
        self.kind, self.becomes = kind, becomes

    def visit(self, op):
        kind = self.becomes if op.origin.module.startswith("layers.1") else self.kind
        if op.kind.name != self.kind:
            self.keep(op)
        elif kind == "nothing":
            self.replace(op.results, op.operands)
        else:
            types = [value.type for value in op.results]
            built = self.stand_at(op).emit(lookup(kind), op.operands, op.attrs, types=types, needs=op.needs)
            self.replace(op.results, built)


class Rebuild(ircli.Pass):
    name = "rebuild"
    kind: str = "silu"
    becomes: str = "silu"

    def run(self, program):
        return Rebuilder(program, self.kind, self.becomes).run()


class Harmless(Rebuild):
    name = "harmless"


class DropOnRank(ircli.RankPass):
    name = "drop-on-rank"

    def run_for(self, program, rank):
        return Rebuilder(program, "all_reduce", "nothing").run() if rank == 2 else program


class Halver(Rewriter):
    def visit(self, op):
        if op.kind.name != "silu" or not op.origin.module.startswith("layers.1"):
            return self.keep(op)
        builder = self.stand_at(op)
        (again,) = builder.emit(op.kind, op.operands)
        self.replace(op.results, builder.emit(lookup("multiply"), [again, Literal(0.5)]))


class Halve(ircli.Pass):
    name = "halve"

    def run(self, program):
        return Halver(program).run()


class DerivedToLocal(ToLocal):
    name = "derived-to-local"
    wrong: bool = False

    def run_for(self, program, rank):
        return super().run_for(look_ahead(program) if self.wrong else program, rank)


class OwnToLocal(ircli.RankPass):
    """There are no rank programs without it, and nothing says which built-in pass could take its place."""

    name = "own-to-local"

    def run_for(self, program, rank):
        return ToLocal().run_for(program, rank)


class Fussy(ircli.Pass):
    """It holds on to what a pass before it did."""

    name = "fussy"

    def run(self, program):
        assert not all(op.attrs["causal"] for op in program.walk() if op.kind.name == "attention")
        return program


class WriteEarly(ircli.Pass):
    name = "write-early"

    def run(self, program):
        return program.replace(ops=tuple(sorted(program.ops, key=lambda op: op.kind.name != "assign_out_")))


class InPlace(ircli.Pass):
    name = "in-place"
    field: bool = False

    def run(self, program):
        op = next(op for op in program.ops if op.kind.name == ("silu" if self.field else "attention"))
        if self.field:
            op.kind = lookup("tanh")
        else:
            op.attrs["causal"] = False
        return program


class Misspell(ircli.Pass):
    name = "misspell"

    def run(self, program):
        return edit(program, "attention", lambda op: op.replace(attrs={"casual": False}))
