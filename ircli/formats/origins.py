"""Programs without what says where they came from, so that a written copy changes only when the program does."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from functools import cache

from ircli.ir import Op, Origin, Program

_STATES_ITS_NAME = re.compile(r"(?i)\.(ir|ya?ml|mlir)(\.gz)?$").search


def strip_origins(program: Program) -> Program:
    """Without locations, modules and reasons. Phases stay, since costs and `diff` depend on them.

    Modules also stay while there is a plan to carry out, which may name them.
    """
    has_plan = bool(program.plan.given)
    return _rewrite_origins(program, lambda old: Origin(module=old.module if has_plan else "", phase=old.phase))


def strip_locations(program: Program) -> Program:
    """Without anything that depends on the path or the lines of the source."""
    return _rewrite_origins(program, lambda old: old._replace(location=None, written_at=None))


def _rewrite_origins(program: Program, change: Callable[[Origin], Origin]) -> Program:
    change = cache(change)

    def rewrite(ops: Iterable[Op]) -> tuple[Op, ...]:
        return tuple(
            op.replace(origin=change(op.origin), regions=tuple([r._replace(ops=rewrite(r.ops)) for r in op.regions]))
            for op in ops
        )

    return program.replace(
        name=Program().name if _is_named_after_file(program) else program.name,
        inputs=tuple(entry._replace(location=None) for entry in program.inputs),
        ops=rewrite(program.ops),
        outputs=tuple(output._replace(location=None) for output in program.outputs),
    )


def _is_named_after_file(program: Program) -> bool:
    """PyTorch's and Paddle's programs have no name of their own."""
    file = os.path.basename(program.source)
    return file.partition(".")[0] == program.name and not _STATES_ITS_NAME(file)
