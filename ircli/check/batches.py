"""Tells whether both runs trained on the same data in a step: their models' rows, and their random draws."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ircli.capture.observations import Batch, DrawKey, Leaf
from ircli.check.locating import find_places, narrow
from ircli.check.runs import Rank, Runs
from ircli.ir import matmul_flops
from ircli.ops.collectives import all_reduce
from ircli.runtime.arrays import Array
from ircli.support.errors import Location


class Rows(NamedTuple):
    """How the rows that the ranks take together stand to the `wanted` ones of one rank.

    `takers` has one rank for each distinct batch. If they are the same rows, `order` says where each wanted one lies.
    """

    relation: Literal["same", "more", "overlapping", "other"]
    wanted: int = 0
    taken: int = 0
    missed: int = 0
    takers: Sequence[int] = ()
    location: Location | None = None
    order: Sequence[int] = ()


def _list_arguments(rank: Rank, step: int) -> dict[str, list[Batch]]:
    """Those of the first model that the step calls, with a batch for each call."""
    batches = [batch for batch in rank.observed.batches if batch.step == step]
    batches = [batch for batch in batches if batch.callee] or batches
    arguments: dict[str, list[Batch]] = {}
    for batch in batches:
        if batch.callee == batches[0].callee:
            arguments.setdefault(batch.argument, []).append(batch)
    return arguments


def _list_rows(arrays: Sequence[Array], axis: int) -> list[bytes]:
    """Sequences may be padded to the longest in their batch."""
    rows = [row for array in arrays for row in np.moveaxis(narrow(array), axis, 0)]
    if arrays[0].ndim == 2 and arrays[0].dtype.kind == "i" and len({array.shape[1 - axis] for array in arrays}) > 1:
        rows = [row[: len(row) - np.argmax(row[::-1] != row[-1])] for row in rows]
    return [row.tobytes() for row in rows]


def _have_same_elements(ours: Sequence[Array], theirs: Sequence[Array]) -> bool:
    """However they are cut, and but for one value, which may be padding."""
    both = [np.concatenate([narrow(array).ravel() for array in arrays]) for arrays in (ours, theirs)]
    _, which = np.unique(np.concatenate(both), return_inverse=True)
    surplus = np.bincount(which, np.repeat([1, -1], list(map(len, both))))
    return int(np.count_nonzero(surplus)) <= 1


def compare_rows(runs: Runs, step: int) -> Rows:
    """They go by the argument that has the most distinct rows: tokens, and not their positions or their mask."""
    load = runs.arrays.load
    arguments = {name: [load(x.snapshot) for x in each] for name, each in _list_arguments(runs.reference, step).items()}
    name = max(arguments, key=lambda name: len(set(_list_rows(arguments[name], 0))), default="")
    distinct: dict[tuple[str, ...], tuple[Rank, list[Batch]]] = {}
    for rank in runs.ranks if arguments else ():
        batches, like = _list_arguments(rank, step).get(name), arguments[name][0]
        if batches and (first := load(batches[0].snapshot)).ndim == like.ndim and first.dtype == like.dtype:
            distinct.setdefault(tuple(batch.snapshot.digest for batch in batches), (rank, batches))
    if not distinct:
        return Rows("same")
    theirs, each = arguments[name], [[load(batch.snapshot) for batch in batches] for _, batches in distinct.values()]
    ours = [array for arrays in each for array in arrays]
    axis = next((axis for axis, sizes in enumerate(zip(ours[0].shape, theirs[0].shape)) if sizes[0] < sizes[1]), 0)
    rows = _list_rows([*theirs, *ours], axis)
    count = sum(array.shape[axis] for array in theirs)
    wanted, taken = Counter(rows[:count]), Counter(rows[count:])
    rank, batches = list(distinct.values())[-1]
    found = Rows("other", count, taken.total(), (wanted - taken).total(), [x.number for x, _ in distinct.values()])
    found = found._replace(location=_find_selection(rank, batches[0].snapshot.value))
    if wanted == taken or _have_same_elements(ours, theirs):
        places = {row: index for index, row in enumerate(rows[count:])}
        return found._replace(relation="same", order=[places[row] for row in rows[:count]] if wanted == taken else ())
    repeats = any(times > max(1, wanted[row]) for row, times in taken.items())
    is_fixed = len(each) > 1 and all(sum(array.shape[axis] for array in arrays) >= count for arrays in each)
    if taken.total() > count and (not repeats or (is_fixed and taken.keys() - wanted.keys())):
        return found._replace(relation="more")
    return found._replace(relation="overlapping" if repeats or taken < wanted else "other")


def _find_selection(rank: Rank, name: str) -> Location | None:
    """The line at which a batch is taken out of something larger, or else that at which it is made."""
    op = first = rank.producers[name]
    while op.operands and op.operands[0].name in rank.producers and op.origin.phase == "forward":
        if op.results[0].shape[:1] < op.operands[0].shape[:1] and len(op.results[0].shape) == len(op.operands[0].shape):
            return op.origin.location
        op = rank.producers[op.operands[0].name]
    return first.origin.location


def list_data(rank: Rank, step: int) -> Iterator[Leaf]:
    """The leaves on which a step may depend, but for the parameters. Integers may act through Python, unseen."""
    made = [value.name for op in rank.program.ops if op.origin.step == step for value in op.results]
    reached = rank.find_ancestors(made, weights := rank.list_weights()) - weights
    for name, leaf in rank.observed.leaves.items():
        value = rank.values.get(name)
        if value and (value.tensor.size > 1 or (leaf.key and name in reached and value.dtype != "i64")):
            is_index = leaf.key and value.dtype in ("i64", "i32") and rank.producers[name].origin.step <= step
            if name in reached or is_index:
                yield leaf


def find_own_data(runs: Runs, step: int, rows: Rows, fed: Container[DrawKey]) -> Leaf | None:
    """A random draw of some rank that one rank does not make or, if the rows differ, any data that it does not have.

    Ranks that shuffle the same data in different orders have none.
    """
    known = runs.reference.observed.leaves.values()
    digests, is_same = {leaf.snapshot.digest for leaf in known}, rows.relation == "same"
    for rank in runs.ranks:
        batches = rank.find_ancestors(x.snapshot.value for each in _list_arguments(rank, step).values() for x in each)
        for leaf in list_data(rank, step):
            is_batch = not is_same and leaf.snapshot.value in batches
            is_shuffle = rank.number > 0 and "randperm" in rank.producers[leaf.snapshot.value].attrs["target"]
            if leaf.snapshot.digest in digests or leaf.key in fed or is_shuffle or not (leaf.key or is_batch):
                continue
            if is_same or not any(True for _ in locate_leaf(runs, leaf)):
                return leaf
    return None


def locate_leaf(runs: Runs, leaf: Leaf) -> Iterator[tuple[Leaf, Array]]:
    """The larger leaves of the one-rank run, from the same line, of which this is a part."""
    arrays = runs.arrays
    for whole in runs.reference.observed.leaves.values() if arrays.has(leaf.snapshot) else ():
        ours, theirs = leaf.snapshot, whole.snapshot
        if (
            whole.location == leaf.location
            and ours.shape < theirs.shape
            and bool(whole.key) == bool(leaf.key)
            and arrays.has(theirs)
        ):
            for place in find_places(arrays.load(ours), arrays.load(theirs)):
                if place.min() >= 0:
                    yield whole, place


def find_mixed_rows(runs: Runs, step: int) -> list[int]:
    """Ranks that add up their activations in a forward pass, as tensor parallelism does, but take different rows."""
    batches = [
        [x.snapshot.digest for each in _list_arguments(rank, step).values() for x in each] for rank in runs.ranks
    ]
    for rank in runs.ranks:
        for op in rank.program.ops:
            is_forward = op.kind is all_reduce and (op.origin.step, op.origin.phase) == (step, "forward")
            adds_activations = is_forward and op.origin.module and len(op.operands[0].shape) > 1
            if adds_activations and len({tuple(batches[member]) for member in op.attrs["group"]}) > 1:
                return list(op.attrs["group"])
    return []


def all_repeat_the_work(runs: Runs) -> bool:
    """Whether every rank takes all the rows of the first step, and does all the work on them."""

    def count_flops(rank: Rank) -> int:
        return sum(matmul_flops(op) for op in rank.program.ops if (op.origin.step, op.origin.phase) == (1, "forward"))

    def list_batches(rank: Rank) -> list[str]:
        return [batch.snapshot.digest for batches in _list_arguments(rank, 1).values() for batch in batches]

    flops, batches = count_flops(runs.reference), list_batches(runs.reference)
    return bool(flops and batches) and all(list_batches(x) == batches and count_flops(x) >= flops for x in runs.ranks)
