"""Results of a manual region that are declared replicated, though nothing makes them so."""

from __future__ import annotations

from ircli.analysis.varying import Varying
from ircli.ir import Op, Program, Value
from ircli.ir.rewriting.calls import inline_calls
from ircli.ops import manual
from ircli.verify.verdict import Finding, Outcome

NOT_REPLICATED = "not-replicated"
_AS_WRITTEN = (
    "manual regions are taken as written: to check what they compute, verify the ranks against the plain function"
)
_AGREED = "the ranks agreed on the inputs that were tried, but no collective makes them agree on others"


def with_replication(outcomes: dict[str, Outcome], program: Program) -> dict[str, Outcome]:
    """Names the cause of a difference. Where nothing was confirmed or run, dataflow alone gives the verdict."""
    if not any(op.kind in manual.MANUAL for op in program.walk()):
        return outcomes
    passed = next((name for name, outcome in outcomes.items() if outcome.status == "passed"), None)
    static = _check_dataflow(inline_calls(program), agreed=passed is not None)
    if passed == "numeric" and static.status == "failed":
        return outcomes | {passed: Outcome("undecided", static.findings, (_AGREED,))}
    if passed:
        return outcomes | {passed: outcomes[passed]._replace(notes=(*outcomes[passed].notes, _AS_WRITTEN))}
    if not static.findings:
        return outcomes
    name = next((name for name, outcome in outcomes.items() if outcome.status == "failed"), next(iter(outcomes)))
    outcome = outcomes[name]
    if outcome.status == "failed":
        return outcomes | {name: outcome._replace(findings=(*static.findings, *outcome.findings))}
    return outcomes | {name: static._replace(notes=outcome.notes)}


def _check_dataflow(program: Program, agreed: bool) -> Outcome:
    """Ranks that pass data round may come to agree, as in a ring, so that leaves it undecided.

    Of ranks that `agreed` in a run, the findings say only that they may differ.
    """
    varying, ops = Varying(program), [op for op in program.walk() if op.kind in manual.MANUAL]
    passing = (op for op in ops if op.kind in (manual.permute, manual.all_to_all) or op.attrs.get("groups"))
    passed_over = {name for op in passing for name in manual.axis_names(op)}
    sure: list[Finding] = []
    unsure: list[Finding] = []
    for op in ops:
        if op.kind is manual.replicated and (
            axes := [a for a in manual.axis_names(op) if a in varying[op.operands[0]]]
        ):
            is_sure = not passed_over.issuperset(axes)
            (sure if is_sure else unsure).append(_describe(program, op, axes, is_sure and not agreed))
    return Outcome("failed" if sure else "undecided" if unsure else "passed", (*sure, *unsure))


def _describe(program: Program, declaration: Op, axes: list[str], is_sure: bool) -> Finding:
    same: set[Value] = set(declaration.results)
    for op in program.walk():
        if (op.kind is manual.join or op.kind.is_reshard) and op.operands[0] in same:
            same.update(op.results)
    name = next((output.name for output in program.outputs if output.value in same), declaration.operands[0].name)
    over = " and ".join(axes)
    message = (
        f"{name} is declared replicated over {over}, but {'differs' if is_sure else 'may differ'} between those ranks"
    )
    hint = f"it depends on each rank's own shard or index: reduce it over {over} (psum), or name that in out_specs"
    return Finding(NOT_REPLICATED, message, location=declaration.location, hint=hint)
