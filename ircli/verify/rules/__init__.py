"""Tests a plug-in's rules against its kernel, since the proof and the backward pass take them on trust."""

from __future__ import annotations

from collections.abc import Sequence

from ircli.ir import Program
from ircli.verify.rules.uses import plugin_uses
from ircli.verify.verdict import Finding, Outcome


def check_plugin_rules(programs: Sequence[Program]) -> Outcome:
    """`failed` if a rule contradicts its op, `undecided` if one could not be tested, and otherwise `passed`.

    A gradient rule is tested where the plan's `train.loss` leads through it, so `programs` holds the whole program
    as it was read, beside its reference and the rank programs.
    """
    uses = plugin_uses(programs)
    if not uses:
        return Outcome("passed")
    from ircli.verify.rules.examining import examine  # only this needs numpy

    found: dict[object, Finding] = {}  # one finding for each rule
    for use, need in uses.items():
        for rule, finding in examine(use, need).items():
            found.setdefault((finding.code, use.kind, rule), finding)
    wrong = tuple(finding for finding in found.values() if finding.code == "wrong-rule")
    notes = dict.fromkeys(
        f"the gradient rule of {use.kind} is declared a surrogate, and is taken as written"
        for use, need in uses.items()
        if need.gradients and use.kind.surrogate
    )
    return Outcome(
        "failed" if wrong else "undecided" if found else "passed", wrong or tuple(found.values()), tuple(notes)
    )
