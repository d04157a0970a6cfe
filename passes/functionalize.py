"""Resolves in-place writes, so that no later pass reasons about mutation.

Later users of a written buffer read the new value instead. A branch yields, and a loop carries, the outer
buffers that it writes. The result of a write or of a reshard shares its source's buffer, so a write to it reaches
the owner, and calls are inlined, so it reaches the caller. An input that was written gets an update. Vectors are
taken apart on the way, and the tensors that `load_combine` and `save_combine` name become inputs and outputs.
Calls that a whole program has by hand are always inlined, each into the call's module.

Before:
    program p {
      input x : f32[4]
      param total : f32[4]
      s = add(total, x)
      written = assign_out_(s, total)
      y = exp(total)
      output y
    }
After:
    program p {
      input x : f32[4]
      param total : f32[4]
      s = add(total, x)
      y = exp(s)
      output y
      update total = s
    }
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.analysis.aliasing import buffer_owners
from ircli.ir import Block, Literal, Op, Output, Program, Rewriter, Value, walk
from ircli.ir.ports import tied_names
from ircli.ir.rewriting.calls import inline_calls, inline_written_calls
from ircli.ir.rewriting.vectors import unpack_vectors
from ircli.ops.control import assign_out_
from ircli.ops.storage import turn_files_into_ports
from ircli.ops.structure import reshard
from ircli.pipeline import Pass
from ircli.support.errors import InputError


class Functionalize(Pass):
    name = "functionalize"

    def run(self, program: Program) -> Program:
        program = _unify_tied_names(turn_files_into_ports(unpack_vectors(inline_written_calls(program))))
        if not program.first_write():
            return program
        return _Resolver(inline_calls(program)).run()


def _unify_tied_names(program: Program) -> Program:
    """Inputs that are tied through an alias get the same name, by which later passes know them."""
    if program.rank is not None or not any(entry.aliases for entry in program.inputs):
        return program
    tied = tied_names([program])
    inputs = tuple(entry._replace(name=tied[entry.name][0], aliases=tied[entry.name][1:]) for entry in program.inputs)
    outputs = tuple(each._replace(name=tied[each.name][0]) if each.update else each for each in program.outputs)
    return program.replace(inputs=inputs, outputs=outputs)


class _Resolver(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.owners = buffer_owners(program)
        self.contents: dict[Value, Value] = {}  # of the buffers written so far, by owner
        # What the buffer held when each view of it was made.
        self.views = {entry.value: self.owner(entry.value) for entry in program.inputs}

    def owner(self, value: Value) -> Value:
        return self.owners.get(value, value)

    def current(self, value: Value) -> Value:
        owner = self.owner(value)
        content = self.contents.get(owner, owner)
        return value if self.views.get(value) is content else content

    def run(self) -> Program:
        program = super().run()
        updated = {output.name for output in program.outputs if output.update}
        updates = {
            entry.name: Output(entry.name, self.contents[entry.value], None, True, entry.shard, entry.location)
            for entry in program.inputs
            if entry.value in self.contents and entry.name not in updated
        }
        return program.replace(outputs=(*program.outputs, *updates.values()))

    def visit_all(self, ops: Iterable[Op]) -> None:
        for op in ops:
            operands = tuple(map(self.current, op.operands))
            current = op if operands == op.operands else op.with_operands(operands)
            if op.regions or op.kind.writes is not None:
                self.stand_at(op)
            if op.regions:
                self.visit_regions(current)
            elif op.kind.writes is not None:
                self.write(current, self.owner(op.results[0]))
            else:
                self.builder.ops.append(current)
                if op.kind.is_reshard:
                    owner = self.owner(op.results[0])
                    self.views[op.results[0]] = self.contents.get(owner, owner)

    def write(self, op: Op, owner: Value) -> None:
        if isinstance(owner, Literal):
            raise InputError(f"{op.kind.name} cannot write to the number {owner.name}", op.location)
        (result,) = op.results
        if op.kind is assign_out_:
            content = op.operands[0]
            if result.layout is not None and op.needs is None:
                (content,) = self.builder.emit(reshard, [content], types=[result.type])
        elif op.kind.expansion is None:
            hint = "give it a decomposition that computes what it writes"
            raise InputError(f"{op.kind.name} writes in place, and has no other form", op.location, hint)
        else:
            (content,) = self.builder.expand(op.kind, op.operands, op.attrs)
        self.contents[owner] = content

    def visit_regions(self, op: Op) -> None:
        inner = list(walk([op]))[1:]
        local = {value for each in inner for value in each.results}
        local.update(arg for each in (op, *inner) for region in each.regions for arg in region.args)
        targets = dict.fromkeys(self.owner(each.results[0]) for each in inner if each.kind.writes is not None)
        written = [owner for owner in targets if owner not in local]
        before = {owner: self.contents.get(owner, owner) for owner in written}

        def versions() -> dict[Value, Value]:
            return {owner: self.builder.value(owner.type.bare, owner.name) for owner in written}

        regions = []
        for region in op.regions:
            args = versions() if op.loops else {}
            self.contents |= before | args
            with self.builder.region() as ops:
                self.visit_all(region.ops)
            yields = tuple(map(self.current, (*region.yields, *written)))
            regions.append(Block(tuple(ops), yields, (*region.args, *args.values())))
        after = versions()
        self.contents |= after
        operands = (*op.operands, *before.values()) if op.loops else op.operands
        results = (*op.results, *after.values())
        self.builder.ops.append(op.replace(operands=operands, results=results, regions=tuple(regions), needs=None))
