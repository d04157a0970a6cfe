"""Asynchronous ops, split into their start and their finish. Whatever walks a rank then sees plain SSA: the
results are defined where they become readable.

An op finishes at its `wait`, before a region that communicates, or else at the end of its block.
"""

from __future__ import annotations

from collections.abc import Iterable

from ircli.comm.backends import backend_of
from ircli.comm.faults import comm_fault
from ircli.comm.posted import PostedOp
from ircli.ir import Block, Op, Origin, Program, Value, walk
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops.collectives import completes, is_asynchronous, wait
from ircli.ops.scheduling import call

_NO_COMM = wait.bind({}, 0)


class Start(Op):
    """Posts `op`, and yields nothing."""

    __slots__ = ("op",)

    def __init__(self, op: Op) -> None:
        super().__init__(op.kind, op.operands, (), op.attrs, op.origin)
        self.op = op


class Finish(Op):
    """Waits for `op`, and yields its results."""

    __slots__ = ("op",)

    def __init__(self, op: Op) -> None:
        super().__init__(wait, (), op.results, _NO_COMM, op.origin)
        self.op = op


def body_of(program: Program, keep_calls: bool = False) -> Block:
    """A program as a block from inputs to outputs, with each asynchronous op split in two.

    Calls are inlined, unless the caller can follow them and nothing runs beside them.
    """
    if not keep_calls or not waits_between_calls(program.ops):
        program = inline_calls(program)
    return program.body() if program.rank is None else _split_asynchronous(program, program.body())


def waits_between_calls(ops: Iterable[Op]) -> bool:
    """Whether each asynchronous op is a collective, and is waited for before any call or region, or its block's end."""
    in_progress: list[Op] = []
    for op in ops:
        if op.kind is wait:
            in_progress = [started for started in in_progress if not completes(op, started)]
        elif op.regions or op.kind is call:
            if in_progress or not all(waits_between_calls(region.ops) for region in op.regions):
                return False
        elif op.kind.communicates and is_asynchronous(op):
            if not op.kind.is_collective or op.attrs["backend"]:
                return False
            in_progress.append(op)
    return not in_progress


def _split_asynchronous(program: Program, body: Block) -> Block:
    """Raises RankFault if the program reads a result before it has waited for it."""
    if not any(op.kind is wait or is_asynchronous(op) for op in walk(body.ops)):
        return body
    rank = program.rank or 0
    unready = _check_reads(body, {}, rank)
    for output in program.outputs:
        _check_read([output.value], unready, rank, f"output {output.name!r}", Origin(output.location))
    return _split(body)


def _split(block: Block) -> Block:
    ops: list[Op] = []
    in_progress: list[Op] = []
    for op in block.ops:
        if op.kind is wait:
            ops += [Finish(started) for started in in_progress if completes(op, started)]
            in_progress = [started for started in in_progress if not completes(op, started)]
        elif is_asynchronous(op):
            ops.append(Start(op))
            in_progress.append(op)
        elif op.regions and op.communicates:
            ops += [*map(Finish, in_progress), op.replace(regions=tuple(map(_split, op.regions)))]
            in_progress = []
        else:
            ops.append(op)
    return block._replace(ops=(*ops, *map(Finish, in_progress)))


def _check_reads(block: Block, outer: dict[Value, Op], rank: int) -> dict[Value, Op]:
    """Gives the results that may still be unready after the block, each with its op."""
    unready = dict(outer)
    for op in block.ops:
        if op.kind is wait:
            unready = {value: started for value, started in unready.items() if not completes(op, started)}
            continue
        _check_read(op.operands, unready, rank, op.kind.name, op.origin)
        after = [_check_reads(region, unready, rank) for region in op.regions]
        for region, left in zip(op.regions, after):
            _check_read(region.yields, left, rank, f"the end of {op.kind.name}", op.origin)
        if after and not op.loops:  # a loop may not run at all
            unready = {value: started for value, started in unready.items() if any(value in left for left in after)}
        if is_asynchronous(op):
            unready.update(dict.fromkeys(op.results, op))
    return unready


def _check_read(values: Iterable[Value], unready: dict[Value, Op], rank: int, user: str, at: Origin) -> None:
    for value in values:
        if value in unready:
            post = PostedOp(rank, unready[value])
            reader, hint = f"{user} reads {value.name}", f"put wait({value.name}) before it"
            if post.op.attrs["backend"]:
                reader, hint = "the script reads a tensor", "wait for the call first"
            message = f"on rank {rank}, {reader} while {post} may still be writing it"
            raise comm_fault("read-before-wait", message, [post], [rank], hint, backend_of(post.op).of_waits, at)
