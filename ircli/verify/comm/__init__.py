"""The `comm` check: matches all communication under its backend's rules, without running anything.

Where every rank has one fixed order of blocking ops, those alone are sent through the network. Otherwise
see `control_flow`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from ircli.comm.async_ops import body_of, waits_between_calls
from ircli.comm.backends import RULES
from ircli.comm.faults import describe_context
from ircli.comm.matching import Message, Network, Run
from ircli.comm.posted import PostedOp
from ircli.comm.world import rank_of, world_faults
from ircli.ir import Attrs, Op, Program, Value
from ircli.ops.collectives import is_asynchronous, meets_nobody, misuse, wait
from ircli.ops.scheduling import call, function
from ircli.support.errors import Location, RankFault
from ircli.support.text import name_ranks
from ircli.verify.comm.control_flow import match_control_flow
from ircli.verify.comm.missing_collective import find_missing_collective
from ircli.verify.structure import first_findings
from ircli.verify.verdict import Finding, Outcome


def check_comm(ranks: Sequence[Program], reference: Program | None = None) -> Outcome:
    """Needs rank programs in which `local_findings` finds nothing."""
    ranks = sorted(ranks, key=rank_of)
    if misuses := first_findings(_find_misuses(ranks)):
        return Outcome("failed", misuses)
    orders = {rank_of(program): order for program in ranks if (order := _fixed_order(program)) is not None}
    try:
        if len(orders) == len(ranks):
            return Outcome("passed" if _all_finish(orders) else "undecided")
        doubts = match_control_flow(ranks, inputs_are_global=reference is not None)
    except RankFault as fault:
        finding = Finding.of(fault)
        if lacking := find_missing_collective(orders, fault.ranks):
            finding = finding._replace(hint="; ".join(filter(None, [lacking, fault.rule])))
        return Outcome("failed", (finding,))
    return Outcome("undecided" if doubts else "passed", first_findings(doubts))


def _find_misuses(ranks: Sequence[Program]) -> Iterator[Finding]:
    """One finding for each line and rule, however many ranks and steps repeat it."""
    alike: defaultdict[tuple[str, Location | None], dict[int, Op]] = defaultdict(dict)
    for program in ranks:
        for op in program.walk():
            if op.kind is misuse:
                alike[op.attrs["rule"], op.origin.location].setdefault(rank_of(program), op)
    for (rule, location), ops in alike.items():
        first = next(iter(ops.values()))
        message = ", ".join(
            filter(None, [f"on {name_ranks(list(ops))}, {first.attrs['how']}", describe_context(first.origin)])
        )
        yield Finding("backend-rule", message, tuple(ops), location, str(RULES.get(rule, rule)))


def _fixed_order(program: Program) -> list[Op] | None:
    """All communication of a rank in order, if none of it waits on a condition.

    In a schedule, collectives may run beside the rank: on its one stream they meet as if they blocked it.
    """
    is_in_order = any(op.kind is function for op in program.ops) and _waits_before_reading(program)
    functions: dict[str, list[Op]] = {}
    alone: dict[Attrs, Op] = {}  # a collective that meets nobody goes the same way each time, so the first will do

    def collect(ops: Sequence[Op]) -> list[Op] | None:
        order: list[Op] = []
        for op in ops:
            if op.kind.communicates:
                if not is_in_order and (op.kind is wait or is_asynchronous(op)):
                    return None
                if op.kind is not wait and not (meets_nobody(op) and alone.setdefault(op.attrs, op) is not op):
                    order.append(op)
            elif op.kind is call:
                order += (inside := functions[op.attrs["function"]])
                functions[op.attrs["function"]] = [each for each in inside if not meets_nobody(each)]
            elif op.kind is function:
                if (body := collect(op.regions[0].ops)) is None:
                    return None
                functions[op.attrs["name"]] = body
            elif op.regions and op.communicates:
                return None
        return order

    return collect(program.ops)


def _waits_before_reading(program: Program) -> bool:
    with suppress(RankFault):
        return waits_between_calls(program.ops) and bool(body_of(program, keep_calls=True))
    return False


class _Nothing:
    """Carries nothing: all that matters is which ops meet."""

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[None]]) -> list[list[None]]:
        return [[]] * len(posts)

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[None]]) -> None:
        return None


def _all_finish(orders: Mapping[int, Sequence[Op]]) -> bool:
    """Raises RankFault if ops do not match, or ranks are sure to hang."""

    def run(order: Sequence[Op]) -> Run[None]:
        for op in order:
            yield op, [None] * len(op.operands)
        return []

    network = Network({rank: run(order) for rank, order in orders.items()}, _Nothing())
    network.advance()
    if network.waiting and (fault := network.standstill()):
        raise fault
    return not network.waiting


def require_matched(ranks: Sequence[Program]) -> None:
    """Raises CheckFailed on a fault that a real library would answer with a hang, or with wrong numbers."""
    for fault in world_faults(ranks):
        raise fault
    outcome = check_comm(ranks)
    if outcome.status == "failed":
        finding = outcome.findings[0]
        raise RankFault(finding.code, finding.message, finding.ranks, finding.location, finding.hint)
