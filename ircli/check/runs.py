"""A script's observed run: each rank's program as a graph, what it told, and the arrays behind that."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ircli.capture.observations import Frames, Observation, Snapshot
from ircli.ir import Op, Program, Value
from ircli.ops.collectives import broadcast
from ircli.runtime.arrays import Array
from ircli.support.text import name_ranks


class Arrays:
    """The folder in which the ranks keep arrays, each under its digest."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._load = lru_cache(maxsize=256)(np.load)

    def _path(self, digest: str) -> str:
        return os.path.join(self.folder, f"{digest}.npy")

    def has(self, snapshot: Snapshot) -> bool:
        return os.path.exists(self._path(snapshot.digest))

    def load(self, snapshot: Snapshot | str) -> Array:
        array: Array = self._load(self._path(snapshot if isinstance(snapshot, str) else snapshot.digest), "r")
        return np.asarray(array)

    def keep(self, name: str, array: Array) -> str:
        np.save(self._path(name), array)
        return name


class Rank:
    def __init__(self, program: Program, observation: Observation) -> None:
        self.number, self.program, self.observed = program.rank or 0, program, observation
        self.values: dict[str, Value] = {value.name: value for op in program.ops for value in op.results}
        self.producers: dict[str, Op] = {value.name: op for op in program.ops for value in op.results}

    def reads_of(self, op: Op) -> Sequence[Value]:
        """What a broadcast overwrites gives only its type."""
        return () if op.kind is broadcast and op.attrs["root"] != self.number else op.operands

    def find_ancestors(self, names: Iterable[str], stop: Container[str] = ()) -> set[str]:
        """These values and all that they are made of, but not what those in `stop` are made of."""
        found, ahead = set(), list(names)
        while ahead:
            if (name := ahead.pop()) not in found and name in self.producers:
                found.add(name)
                ahead += [] if name in stop else [value.name for value in self.reads_of(self.producers[name])]
        return found

    def frames_of(self, name: str) -> Frames:
        """The user's lines that made a value. For the backward pass, those of the forward op."""
        op, fingerprint = self.producers[name], self.observed.fingerprints.get(name)
        own = op.origin.location
        frames = fingerprint.frames if fingerprint and not op.kind.communicates else ()
        if frames and (op.origin.phase == "backward" or frames[0] == own):
            return frames
        return (own,) if own else ()

    def list_weights(self) -> set[str]:
        """The values that stand for parameters, at any time."""
        snapshots = (
            snapshot
            for each in self.observed.parameters
            for snapshot in (each.start, *each.reads.values(), *(update.before for update in each.updates.values()))
        )
        return {snapshot.value for snapshot in snapshots if snapshot}


class Runs(NamedTuple):
    """The same script on one rank, and on several."""

    reference: Rank
    ranks: Sequence[Rank]
    arrays: Arrays

    def name_group(self, members: Sequence[int]) -> str:
        groups = self.ranks[members[0]].program.groups
        label = next((label for label, ranks in groups.items() if sorted(ranks) == sorted(members)), None)
        return (
            "the world"
            if label == "world" or (label == "default" and len(members) == len(self.ranks))
            else label or name_ranks(members)
        )
