"""What `check` asks a rank to observe of its training steps, and what the rank tells it. Arrays pass as files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ircli.ir import Shape, Term
from ircli.support.errors import Location

Frames = tuple[Location, ...]  # the user's lines that led to a call, innermost first
DrawKey = tuple[Location | None, int]  # a line, and how many random draws it has made before


class Feed(NamedTuple):
    """What the run on one rank is given in place of its own, by digest, so that it can be compared."""

    parameters: Mapping[str, str] = {}
    draws: Mapping[DrawKey, str] = {}
    batch_factor: int = 1  # for its data loaders


class Watch(NamedTuple):
    """The first `steps` are observed. Each array is kept in `folder`, under its digest."""

    folder: str
    steps: int
    most_parameters: int
    feed: Feed = Feed()
    keeps_dropout: bool = False


class Placement(NamedTuple):
    """Where a DTensor's local elements lie: `indices` into the flattened `shape`. A partial one has a `term`."""

    shape: Shape
    indices: str
    term: Term | None = None
    ranks: tuple[int, ...] = ()  # that hold the other terms


class Snapshot(NamedTuple):
    """A tensor's elements at one moment, and the name of the `value` that stands for them in the rank program."""

    digest: str
    shape: Shape
    value: str
    placement: Placement | None = None


class Update(NamedTuple):
    """What an optimizer, which was made at `location`, did to one of its tensors in one step."""

    before: Snapshot
    gradient: Snapshot | None
    after: Snapshot
    settings: Mapping[str, object]
    location: Location | None
    communicates: bool


@dataclass
class Parameter:
    """A parameter of a model, or a tensor of an optimizer. One that no module holds has no `names`.

    `reads` has, by step, what the forward pass read. `start` is from before the first, and `end` from after the last.
    Where `end` could be stale by design there is `left` instead: what a script that runs to its end leaves.
    """

    names: tuple[str, ...] = ()
    variable: str | None = None
    start: Snapshot | None = None
    reads: dict[int, Snapshot] = field(default_factory=dict)
    updates: dict[int, Update] = field(default_factory=dict)
    end: Snapshot | None = None
    left: Snapshot | None = None


class Batch(NamedTuple):
    """A tensor that the script gave to an outermost module, which is of class `callee`, as its `argument`.

    Without a `callee`, it met a parameter in the first layer of a model that is no module.
    """

    step: int
    callee: str
    argument: str
    snapshot: Snapshot


class Leaf(NamedTuple):
    """A value that comes from outside: data, or with a `key` a random draw."""

    snapshot: Snapshot
    location: Location | None
    key: DrawKey | None = None


class Fingerprint(NamedTuple):
    """Shards add up to the tensor's `squares`, and partial sums to its `projection`.

    A value of the backward pass has the `frames` of its forward op.
    """

    squares: float
    projection: float
    frames: Frames


@dataclass
class Observation:
    """All that one rank tells. `steps` are those that it completed under observation."""

    steps: int = 0
    parameters: list[Parameter] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    losses: list[tuple[int, Snapshot, Frames]] = field(default_factory=list)
    leaves: dict[str, Leaf] = field(default_factory=dict)  # by value
    state: dict[str, Snapshot] = field(default_factory=dict)  # by value, the floats in memory as training starts
    fingerprints: dict[str, Fingerprint] = field(default_factory=dict)  # by value
    read_by_host: dict[str, Location | None] = field(default_factory=dict)  # by value
    dropouts: dict[str, str] = field(default_factory=dict)  # by an operand's digest, that of the generator's state
    rounded: dict[str, str] = field(default_factory=dict)  # the operators that had to round, with their dtypes
    has_halves: bool = False
    has_dropout: bool = False
