"""What a training step carries beside its weights: the optimizer's state, and the learning rate."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ircli.ir import Input, Program
from ircli.ir.ports import global_type
from ircli.ops.optimizers import adam, sgd
from ircli.runtime.arrays import Array
from ircli.support.errors import InputError

STEP, LEARNING_RATE = "optimizer.step", "optimizer.lr"
DEFAULT_RATE = 1e-3  # where a plan states none
_MOMENT = r".+\.(?:exp_avg|exp_avg_sq|momentum_buffer)"
_RATE = r"(?i)(?:.*[._/])?(?:lr|learning_?rate)(?:[._]\d+)?"
_PADDLE_STATE = r".*(?:_(?:moment\d(?:_max)?|velocity|beta\d_pow_acc|master)|^num_(?:good|bad)_steps|^loss_scaling)_\d+"


def is_rate_name(name: str) -> bool:
    return bool(re.fullmatch(_RATE, name))


def is_state_name(name: str) -> bool:
    """Whether a tensor of this name is an optimizer's, and no part of the model."""
    return name == STEP or is_rate_name(name) or any(re.fullmatch(form, name) for form in (_MOMENT, _PADDLE_STATE))


def learning_rates(programs: Sequence[Program]) -> list[Input]:
    """The single numbers among the inputs that are named as a learning rate, or that an optimizer takes as one."""
    ops = (op for program in programs for op in program.walk() if op.kind in (sgd, adam))
    taken = {op.operands[op.kind.operands.index("lr")] for op in ops}
    return [
        entry
        for program in programs
        for entry in program.inputs
        if entry.value in taken or (is_rate_name(entry.name) and global_type(entry).size == 1)
    ]


def require_complete_state(inputs: Iterable[Input], given: Mapping[str, Array]) -> None:
    """A step goes on from all of its optimizer's state, or starts it all afresh. Zeros are a fresh start too."""
    state = [entry for entry in inputs if entry.name == STEP or re.fullmatch(_MOMENT, entry.name)]
    missing = [entry for entry in state if entry.name not in given]
    begun = (entry.name for entry in state if entry.name in given and np.any(given[entry.name] != (entry.init or 0)))
    if missing and (first := next(begun, None)):
        absent = format_names(entry.name for entry in missing)
        message = f"only a part of the optimizer's state is given: {first}, but not {absent}"
        hint = "supply all of it with --inputs; or none of it, to start the optimizer afresh from the weights"
        raise InputError(message, missing[0].location, hint)


def format_names(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5} more" if len(listed) > 5 else "")
