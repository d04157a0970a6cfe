"""A communication op that a rank has posted."""

from typing import NamedTuple

from ircli.ir import Op
from ircli.support.text import format_group


class PostedOp(NamedTuple):
    """A rank, and the op in which it waits."""

    rank: int
    op: Op

    def __str__(self) -> str:
        attrs, origin = self.op.attrs, self.op.origin
        group = f" over {format_group(attrs['group'])}" if self.op.kind.is_collective else ""
        is_captured = attrs.get("backend") and origin.reason  # which names the group as the script does
        comm = "" if attrs.get("comm") is None or is_captured else f" on comm {attrs['comm']}"
        places = dict.fromkeys(filter(None, (origin.written_at, origin.location)))
        lines = ", from ".join(place.with_instance for place in places)
        return f"{self.op.kind.name}{group}{comm}" + (f" ({lines})" if lines else "")
