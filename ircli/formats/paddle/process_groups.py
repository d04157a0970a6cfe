"""Where a rank dump stands in its world. Printing loses that, so `groups.json` beside the dump supplies it."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ircli.ir import IllFormed
from ircli.support.decoding import decode
from ircli.support.documents.json import load_json
from ircli.support.errors import InputError, Location
from ircli.support.files import read_bytes
from ircli.support.limits import MAX_RANKS

GROUPS_FILE = "groups.json"
RANK_DUMP_HINT = f"a rank's dump is called rank<N>.pir, and has {GROUPS_FILE} beside it"
_GROUPS_HINT = 'it lists each rank, its ring ids and their members: {"0": {"12": [0, 1]}, "1": {"12": [0, 1]}}'

Rings = Mapping[int, tuple[int, ...]]


class Ring(NamedTuple):
    """A communicator. Paddle knows it by its members and its id together, so all members must use one id."""

    comm: int
    group: tuple[int, ...]

    def member(self, index: int) -> int:
        """Paddle's `peer` and `root` count within the ring."""
        if not 0 <= index < len(self.group):
            raise IllFormed(f"ring {self.comm} is {list(self.group)}, and has no member {index}")
        return self.group[index]


class RankContext(NamedTuple):
    """A rank, and the members of each ring id as that rank knows it."""

    rank: int
    world: int
    rings: Rings

    def ring(self, ring_id: int) -> Ring:
        group = self.rings.get(ring_id)
        if group is None:
            known = ", ".join(map(str, self.rings)) or "none"
            raise IllFormed(f"rank {self.rank} has no ring {ring_id}", hint=f"{GROUPS_FILE} gives it these: {known}")
        if self.rank not in group:
            raise IllFormed(f"ring {ring_id} is {list(group)}, and rank {self.rank} is no member of it")
        return Ring(ring_id, group)


def find_rank_context(file: str) -> RankContext | None:
    """None unless the file is named for a rank, and has the table of groups beside it."""
    path = Path(file)
    named, table = re.match(r"rank([0-9]+)\.", path.name), path.parent / GROUPS_FILE
    if named is None or not table.is_file():
        return None
    rank, rings = int(named[1]), _rings_by_rank(read_bytes(table), str(table))
    if rank not in rings:
        raise InputError(f"there is no entry for rank {rank}", Location(str(table)), _GROUPS_HINT)
    return RankContext(rank, max(rings) + 1, rings[rank])


@lru_cache(maxsize=1)  # every rank of a folder asks for the same table
def _rings_by_rank(content: bytes, file: str) -> dict[int, Rings]:
    document = load_json(decode(content, file), file, _GROUPS_HINT)
    try:
        return {
            rank: {ring_id: _members(members) for ring_id, members in _parse_numbered(rings).items()}
            for rank, rings in _parse_numbered(document).items()
        }
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is no table of groups: {error}", Location(file), _GROUPS_HINT) from None


def _parse_numbered(table: Any) -> dict[int, Any]:
    if not isinstance(table, dict) or not all(key.isdecimal() and int(key) < MAX_RANKS for key in table):
        raise ValueError("ranks and ring ids must be the keys of objects, as integers")
    numbered = {int(key): value for key, value in table.items()}
    if len(numbered) < len(table):
        raise ValueError("a rank or a ring id is given twice")
    return numbered


def _members(members: Any) -> tuple[int, ...]:
    ranks = isinstance(members, list) and all(type(member) is int and member >= 0 for member in members)
    if not ranks or len(set(members)) < len(members):
        raise ValueError(f"{json.dumps(members)[:60]} is no list of different ranks")
    return tuple(members)
