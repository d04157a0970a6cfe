"""The `proof` check of a script whose numbers agree. It can only add to the verdict, so where it stops is a note.

All conditions are granted: the numbers would not agree if the script's data broke one that the proof needs.
"""

from __future__ import annotations

from ircli.check.functions import Functions
from ircli.support.errors import prefix_location
from ircli.support.text import format_count
from ircli.verify.proof import check_proof
from ircli.verify.structure import interface_findings
from ircli.verify.verdict import CONDITIONS, Outcome


def prove(functions: Functions) -> Outcome:
    if functions.doubt:
        return Outcome("undecided", notes=(functions.doubt,))
    whole, ranks = functions.whole, functions.ranks
    faults = interface_findings(whole, ranks)
    proof = Outcome("undecided", faults) if faults else check_proof(whole, ranks, CONDITIONS)
    if proof.status == "passed":
        return proof._replace(
            notes=(f"of the first {format_count(functions.steps, 'step')}, on the path that was recorded",)
        )
    first = proof.findings[0]
    sources = {op.location: op.origin.location for program in ranks for op in program.ops}
    return Outcome("undecided", notes=(prefix_location(sources.get(first.location, first.location), first.message),))
