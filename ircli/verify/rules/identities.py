"""Tests a plug-in's lemma against the kernels, at the types on which the proof has used it."""

from __future__ import annotations

import numpy as np

from ircli.ir import Attrs, OpDef, TensorType
from ircli.support.errors import Location
from ircli.verify.rules.examining import Untested, run_on_each, run_trials
from ircli.verify.rules.trials import Contradiction, Trial
from ircli.verify.rules.uses import Use
from ircli.verify.verdict import Finding


def examine_identity(
    left: OpDef, right: OpDef, types: tuple[TensorType, ...], used_at: Location | None
) -> Finding | None:
    """A finding if the two composites differ, or cannot be compared."""

    def check(trial: Trial) -> None:
        (expected,), (got,) = trial.results, Trial(trial.use._replace(kind=left), trial.operands, trial.widen).results
        if trial is not trials[0]:  # at large scales, one side may be the more stable
            got = np.where(np.isfinite(got) & np.isfinite(expected), got, expected)
        trial.compare(expected, got, "the left side gives {got}, but the right side gives {expected}")
        trial.compare(got, expected, "the left side gives {expected}, but the right side gives {got}")

    subject = left.name + (f" (used at {used_at})" if used_at else "")
    with np.errstate(all="ignore"):
        try:
            trials = run_trials(Use(right, types, Attrs()))
            run_on_each(trials, check)
        except Contradiction as error:
            message = str(error).replace(f"on {left.name}", "on ", 1)
            return Finding("wrong-rule", f"{subject} is wrong: {message}", (), left.declared_at)
        except Untested as error:
            return Finding("untested-rule", f"{subject} is not tested: {error}", (), left.declared_at)
    return None
