"""Splitting global tensors into the shards that ranks read, and putting together those that they yield."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy as np

from ircli.ir import Input, Shape, Term
from ircli.ir.ports import Holder, Result, global_type, group_by_term, shard_of
from ircli.runtime.arrays import Array, dtype_of, scale_of, shard_index
from ircli.runtime.inputs.partials import reduce_partials, split_into_partials
from ircli.support.errors import RankFault

# How far replicas may differ, relative to their scale.
ROUNDING = {"f64": 1e-13, "f32": 1e-5, "f16": 4e-3, "bf16": 3e-2}


class Sharder:
    """Hands out shards. Ranks that hold the same term of a tensor get the same numbers."""

    def __init__(self, tensors: Mapping[str, Array]) -> None:
        self._tensors = tensors
        self._terms: dict[str, list[Array]] = {}

    def shard(self, entry: Input) -> Array:
        shard = shard_of(entry)
        tensor, path = self._tensors[entry.name], entry.name
        for reduction, term, count in sorted(shard.pending):
            path += f"/{reduction} of {count}"
            if path not in self._terms:
                rng = np.random.default_rng(crc32(path.encode()))
                self._terms[path] = split_into_partials(tensor, reduction, count, rng)
            tensor = self._terms[path][term]
            path += f"/{term}"
        return np.asarray(tensor[shard_index(shard, entry.value.shape)]).reshape(entry.value.shape)


def assemble_shards(result: Result, held: Mapping[Holder, Array], slack: float = 0) -> Array:
    """The global tensor, from shards in which `shard_faults` finds nothing. Replicas must agree, but for `slack`."""
    first, sample = next(iter(held.items()))
    tensor = np.zeros(global_type(first.output).shape, sample.dtype)
    writers = np.full(tensor.shape, -1, np.int32)
    written: list[Holder] = []
    for terms in group_by_term(held):
        shape = next(iter(terms.values()))[0].output.value.shape
        parts = {each: held[each].reshape(shape) for replicas in terms.values() for each in replicas}
        for holder, *replicas in terms.values():
            for replica in replicas:
                if (place := _disagreement(parts[holder], parts[replica], slack)) is not None:
                    raise _mismatch_fault(result, place, holder, parts[holder], replica, parts[replica])
        part = _complete_reductions({shard.pending: parts[replicas[0]] for shard, replicas in terms.items()})
        holder = next(iter(terms.values()))[0]
        index = shard_index(shard_of(holder.output), shape)
        before = np.where(writers[index] >= 0, tensor[index], part)
        if (place := _disagreement(before, part, slack)) is not None:
            earlier = written[np.reshape(writers[index], shape)[place]]
            raise _mismatch_fault(result, place, earlier, before, holder, part)
        tensor[index], writers[index] = before, len(written)
        written.append(holder)
    return tensor


def _complete_reductions(terms: Mapping[tuple[Term, ...], Array]) -> Array:
    """Completes the partial reductions one at a time, from the last."""
    while () not in terms:
        groups: dict[tuple[Term, ...], list[Array]] = {}
        for partial in sorted(terms):
            groups.setdefault(partial[:-1], []).append(terms[partial])
        reduction = next(iter(terms))[-1].reduce
        terms = {rest: reduce_partials(reduction, group) for rest, group in groups.items()}
    return terms[()]


def _disagreement(first: Array, second: Array, slack: float) -> tuple[int, ...] | None:
    """The first index at which two replicas differ by more than rounding."""
    differs = first != second
    if differs.any() and (rounding := ROUNDING.get(dtype_of(first))):
        wide = first.astype(np.float64), second.astype(np.float64)
        differs = ~np.isclose(*wide, rtol=rounding, atol=rounding * scale_of(wide[0]) + slack, equal_nan=True)
    return tuple(map(int, np.argwhere(differs)[0])) if differs.any() else None


def _global_index(holder: Holder, place: Sequence[int], shape: Shape) -> list[int]:
    shard = shard_of(holder.output)
    if shard.elements:
        return [int(along[tuple(place)]) for along in shard_index(shard, shape)]
    return [start + offset for (start, _), offset in zip(shard.box, place)]


def _mismatch_fault(
    result: Result, place: tuple[int, ...], first: Holder, ours: Array, second: Holder, theirs: Array
) -> RankFault:
    at = f" at {_global_index(second, place, theirs.shape)}" if place else ""
    values = f"rank {first.rank} has {ours[place].item():.9g} and rank {second.rank} has {theirs[place].item():.9g}"
    hint = "a reduction may be missing, or the output must say which shard or term it is"
    message = f"replicas of {result} differ{at}: {values}"
    return RankFault("replicas-differ", message, [first.rank, second.rank], second.output.location, hint)
