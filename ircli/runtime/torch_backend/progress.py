"""Where each rank stands, kept where another process or thread can read it."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Sequence

from ircli.comm.async_ops import Finish, Start
from ircli.comm.posted import PostedOp
from ircli.ir import Op, Program
from ircli.support.errors import Location, RankFault

_CONNECTING, _FINISHED = 0, -1
_SHOWN = 8


class Progress:
    """A number per rank in shared memory. It outlives a forked process, however that one ends."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._ops = list(dict.fromkeys(op for program in programs for op in program.walk()))
        self._numbers = {op: number for number, op in enumerate(self._ops, 1)}
        self._at = memoryview(mmap.mmap(-1, 8 * len(programs))).cast("q")

    def reach(self, rank: int, op: Op) -> None:
        """An op from a decomposition is not in the program, and leaves its composite standing."""
        self._at[rank] = self._numbers.get(op.op if isinstance(op, Start | Finish) else op, self._at[rank])

    def finish(self, rank: int) -> None:
        self._at[rank] = _FINISHED

    def place(self, rank: int) -> tuple[str, Location | None]:
        number = self._at[rank]
        if number in (_CONNECTING, _FINISHED):
            return "before its first op" if number == _CONNECTING else "after its last op", None
        op = self._ops[number - 1]
        return f"in {PostedOp(rank, op)}", op.location

    def describe_death(self, rank: int, how: str) -> RankFault:
        place, location = self.place(rank)
        return RankFault("rank-died", f"rank {rank} died {place}: {how}", [rank], location)

    def describe_timeout(self, ranks: Iterable[int], seconds: float) -> RankFault:
        """Ranks that still compute are named first, since the others may only be waiting for them."""

        def waits(rank: int) -> bool:
            return self._at[rank] > 0 and self._ops[self._at[rank] - 1].kind.communicates

        late = sorted(ranks, key=waits)
        lines = "".join(f"\n  rank {rank} is {self.place(rank)[0]}" for rank in late[:_SHOWN])
        more = f"\n  and {len(late) - _SHOWN} more" if len(late) > _SHOWN else ""
        message = f"the job has not ended after {seconds:g} s:{lines}{more}"
        return RankFault("timeout", message, late, self.place(late[0])[1], "if it only needs longer, raise --timeout")
