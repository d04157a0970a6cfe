"""Makes one finding of a difference: the shape of the error in words, and the line that it leads to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ircli.capture.observations import Frames
from ircli.check.comparing import EXACT, Difference, Part, fit_factors, list_updates
from ircli.check.describing import list_some
from ircli.check.divergence import Divergence
from ircli.check.model import Entry, Model
from ircli.check.runs import Rank, Runs
from ircli.ir import Op
from ircli.runtime.arrays import magnitude
from ircli.support.errors import Location
from ircli.support.text import format_count, name_ranks
from ircli.verify.verdict import Finding

# A clipped gradient is scaled by any fault in another, so a mere factor says least.
_SHAPES = ("not finite", "stale", "missing", "unreduced", "multiple", "some ranks", "other", "factor")
_SUBJECTS = {
    "read": "{}, as the ranks read it,",
    "gradient": "the gradient of {}",
    "update": "the update of {}",
    "left": "{}, as the script leaves it,",
}


class _Error(NamedTuple):
    shape: str
    words: str
    members: Sequence[int] = ()  # that hold the terms
    factor: float = 1.0


def _size_of(parts: Sequence[Part]) -> float:
    error = max(magnitude(part.got - part.expected) for part in parts)
    return error / (max(magnitude(part.expected) for part in parts) or error or 1)


class Explainer:
    def __init__(self, runs: Runs, model: Model, difference: Difference) -> None:
        self._runs, self._model, self._difference = runs, model, difference
        self._step = difference.step

    @cached_property
    def _divergence(self) -> Divergence:
        return Divergence(self._runs, self._step)

    def explain(self) -> Finding:
        difference = self._difference
        errors = {entry: self._classify(difference.parts[entry]) for entry in difference.list_wrong()}
        shape = min((error.shape for error in errors.values()), key=_SHAPES.index)
        alike = [entry for entry, error in errors.items() if error.shape == shape]
        entry = max(alike, key=lambda entry: (round(_size_of(difference.parts[entry]), 3), -entry.start))
        error, parts = errors[entry], difference.parts[entry]
        wrong = next(part for part in parts if part.is_wrong)
        cause, frames, hint = self._find_cause(entry, wrong, error)
        lines = [f"in step {self._step}, {_SUBJECTS[difference.kind].format(entry.name)} {error.words}{cause}"]
        if callers := list(dict.fromkeys(frames))[1:4]:
            lines.append(f"that line is reached from {', from '.join(map(str, callers))}")
        if others := [each.name for each in alike if each is not entry]:
            lines.append(f"the same holds of {list_some(others)}")
        if len(errors) > len(alike):
            lines.append(f"{format_count(len(errors) - len(alike), 'other parameter')} too, perhaps as a result")
        ranks = tuple(sorted({part.holder.rank for each in alike for part in difference.parts[each] if part.is_wrong}))
        location = frames[0] if frames else None
        return Finding("wrong-value", "\n  ".join(lines), ranks, location, hint, step=self._step, tensor=entry.name)

    def _classify(self, parts: Sequence[Part]) -> _Error:
        wrong = [part for part in parts if part.is_wrong]
        ranks = sorted({part.holder.rank for part in wrong})
        right = sorted({part.holder.rank for part in parts} - set(ranks))
        only = f"is right on {name_ranks(right)} only, and elsewhere " if right else ""
        if not all(np.isfinite(part.got).all() for part in wrong):
            return _Error("not finite", f"is NaN or infinite on {name_ranks(ranks)}")
        if self._difference.kind == "read" and all(map(self._is_stale, wrong)):
            return _Error("stale", f"is stale: on {name_ranks(ranks)} it has not got all of the last update")
        if not any(part.got.any() for part in wrong):
            return _Error("missing", f"is zero on {name_ranks(ranks)}")
        replicas: defaultdict[bytes, list[Part]] = defaultdict(list)
        for part in parts:
            replicas[part.indices.tobytes()].append(part)
        apart = [held for held in replicas.values() if not all(np.allclose(x.got, held[0].got, 1e-6, 0) for x in held)]
        for held in apart if not right else ():
            distinct = list({part.got.round(12).tobytes(): part for part in reversed(held)}.values())[::-1]
            scaled = fit_factors([distinct[0].got], held[0].expected)
            if scaled is None and fit_factors([part.got for part in distinct], held[0].expected) is not None:
                members = [part.holder.rank for part in distinct]
                return _Error(
                    "unreduced",
                    f"has replicas that differ: never reduced over {self._runs.name_group(members)}",
                    members,
                )
        factors = [fit_factors([part.expected], part.got) for part in wrong if np.count_nonzero(part.expected) > 1]
        if factors and all(factor is not None for factor in factors) and self._difference.kind != "read":
            return self._describe_factors([float(factor[0]) for factor in factors if factor is not None], only)
        words = only + ("has replicas that differ" if apart and not right else "differs from one rank's")
        return _Error("some ranks" if right else "other", f"{words}, by up to {_size_of(wrong):.2%} of its size")

    def _describe_factors(self, factors: Sequence[float], only: str) -> _Error:
        factor = factors[0]
        if max(factors) - min(factors) > EXACT * abs(factor):
            words = f"is scaled by {min(factors):.4g} to {max(factors):.4g}, differently on different ranks"
            return _Error("factor", only + words)
        times, side = (factor, "large") if abs(factor) > 1 else (1 / factor, "small")
        if abs(times - round(times)) <= EXACT * times and times > 1.5:
            return _Error("multiple", f"{only}is exactly {round(times)} times too {side}", factor=factor)
        return _Error("factor", f"{only}is {factor:.4g} times what one rank has")

    def _is_stale(self, part: Part) -> bool:
        step = self._step - (self._step in part.holder.parameter.reads)
        older = self._model.after(step - 1) if step > 1 else self._model.initial
        is_new = np.isclose(part.got, part.expected, 1e-6, 0)
        return any(
            (is_new | np.isclose(part.got, old[part.indices], 1e-6, 0)).all() for old in (older, self._model.initial)
        )

    def _find_cause(self, entry: Entry, part: Part, error: _Error) -> tuple[str, Frames, str | None]:
        """More words for the message, the lines, and a hint."""
        rank, kind = self._runs.ranks[part.holder.rank], self._difference.kind
        if kind == "update" and (found := self._find_other_setting(entry, part)):
            return found
        if kind == "read":
            hint = "the new values must be gathered into the memory that the model reads"
            return "", self._find_last_gather(rank) or self._find_update(rank), hint
        if kind == "left":
            made = rank.find_ancestors([part.value])
            writes = [op for op in rank.program.ops if not op.kind.is_view and any(x.name in made for x in op.results)]
            return "", _frames_of(writes[-1:]), "it is changed after the last step"
        if error.shape == "unreduced":
            return self._explain_unreduced(rank, part, error)
        result = self._find_result(entry)
        first = self._divergence.find_first(result) if result else None
        if error.shape == "multiple" and (found := self._explain_multiple(rank, part, error, first is None)):
            return found
        if first is None:
            return "", self._find_reader(rank, part.value) or self._find_update(rank), None
        op, frames = first
        where = f" in the module {op.origin.module}" if op.origin.module else ""
        where += " of the backward pass" if op.origin.phase == "backward" else ""
        operator = op.results[0].name.partition(".")[0].replace("view", op.kind.name)  # values are named for PyTorch's
        is_norm = "batch_norm" in operator
        advice = "BatchNorm takes each rank's own statistics: use SyncBatchNorm" if is_norm else None
        return f"\n  the first value that parts ways is that of {operator}{where}", frames, advice

    def _find_result(self, entry: Entry) -> str | None:
        """The value of the one-rank run that the ranks miss."""
        for holder in sorted(self._model.holders, key=lambda each: not each.is_updated):
            snapshot = (holder.gradient if self._difference.kind == "gradient" else holder.after)(self._step)
            if snapshot and holder.indices is not None and entry.start in holder.indices:
                return snapshot.value
        return None

    def _find_other_setting(self, entry: Entry, part: Part) -> tuple[str, Frames, None] | None:
        theirs = [x for x in self._model.holders if x.indices is not None and part.indices[0] in x.indices]
        for ours, wanted in zip(list_updates([part.holder], self._step), list_updates(theirs, self._step)):
            for name, value in ours.settings.items():
                if wanted.settings.get(name, value) != value:
                    words = f": the optimizer's {name} is {value}, and on one rank {wanted.settings[name]}"
                    return words, (ours.location,) if ours.location else (), None
        return None

    def _explain_unreduced(self, rank: Rank, part: Part, error: _Error) -> tuple[str, Frames, str | None]:
        if name := self._divergence.find_first_partial(rank, part.value, list(error.members)):
            hint = "the input of a layer with sharded outputs needs an all-reduce in the backward pass"
            return "\n  it is a partial sum from the backward pass of this call on", self._find_caller(rank, name), hint
        for op in self._list_skipped(rank, part):
            if op.kind.communicates and op.origin.location:
                return f"\n  other gradients pass this {op.kind.name}", (op.origin.location,), None
        frames = self._find_reader(rank, part.value) or self._find_update(rank)
        return "\n  it is used here as it is", frames, "all-reduce it after the backward pass"

    def _find_caller(self, rank: Rank, name: str) -> Frames:
        """The line that gives a layer its input, and not the one in the layer."""
        frames, module = rank.frames_of(name), rank.producers[name].origin.module
        inside = (op for op in rank.program.ops if op.origin.phase == "forward" and op.origin.module != module)
        is_shared = any(op.origin.location == frames[0] for op in inside) if frames[1:] else False
        return frames[is_shared:]

    def _explain_multiple(
        self, rank: Rank, part: Part, error: _Error, is_only_fault: bool
    ) -> tuple[str, Frames, None] | None:
        count = round(max(error.factor, 1 / error.factor))
        ops = self._list_after_backward(rank, part.value, with_backward=True)
        reduction = next(
            (op for op in reversed(ops) if len(op.attrs.get("group", ())) == count and "reduce" in op.attrs), None
        )
        group = reduction and self._runs.name_group(reduction.attrs["group"])
        if error.factor > 1:
            skipped = [
                op for op in self._list_skipped(rank, part) if not op.kind.communicates and not op.kind.rearranges
            ]
            if skipped and (location := skipped[-1].origin.location):
                return ": it is not divided, as other gradients are here", (location,), None
            if reduction and reduction.origin.location and is_only_fault:
                return f": summed over {group} and never divided", (reduction.origin.location,), None
        elif reduction and is_only_fault:
            scalings = [op for op in ops if op.kind.name in ("divide", "multiply") and op.origin.phase != "backward"]
            location = (scalings or [reduction])[-1].origin.location
            return (
                f": averaged over {group}, not summed, or divided twice",
                (location,) if location else (),
                None,
            )
        return None

    def _list_after_backward(self, rank: Rank, name: str, with_backward: bool = False) -> list[Op]:
        """The ops between the backward pass and a value, in order."""
        ops = [op for op in rank.program.ops if op.origin.step == self._step]
        first = next((index for index, op in enumerate(ops) if op.origin.phase == "backward"), 0)
        ops = [op for op in ops[first:] if with_backward or op.origin.phase != "backward"]
        inside = {value.name for op in ops for value in op.results}
        path = rank.find_ancestors([name], rank.producers.keys() - inside)
        return [op for op in ops if any(value.name in path for value in op.results)]

    def _list_skipped(self, rank: Rank, part: Part) -> Iterator[Op]:
        """What is done to a right gradient after the backward pass, at lines that this one does not pass."""
        passed = {op.origin.location for op in self._list_after_backward(rank, part.value)}
        right = (x for parts in self._difference.parts.values() for x in parts if x.holder is not part.holder)
        other = next((x for x in right if x.holder.rank == rank.number and not x.is_wrong), None)
        return (
            op
            for op in (self._list_after_backward(rank, other.value) if other else ())
            if op.origin.location not in passed
        )

    def _find_reader(self, rank: Rank, name: str) -> Frames:
        """The line that first uses a gradient, in the function that has run the backward pass."""
        ops = [op for op in self._list_after_backward(rank, name) if not op.kind.rearranges]
        frames = rank.frames_of(ops[0].results[0].name) if ops else ()
        backward = next((each for step, _, each in rank.observed.losses if step == self._step), ())
        outermost = next((ours for ours, theirs in zip(frames[::-1], (*backward[::-1], None)) if ours != theirs), None)
        return (outermost,) if outermost else frames

    def _find_update(self, rank: Rank) -> Frames:
        ops = [op for op in rank.program.ops if op.origin.step == self._step]
        return _frames_of([op for op in ops if op.origin.phase == "optimizer"] or ops[-1:])

    def _find_last_gather(self, rank: Rank) -> Frames:
        """What follows the last update and brings a tensor."""
        ops = [op for op in rank.program.ops if op.origin.step in (self._step - 1, self._step)]
        updated = next((index for index, op in enumerate(ops) if op.origin.phase == "optimizer"), len(ops))
        later = [op for op in ops[updated:] if op.origin.step == ops[updated].origin.step]
        brings = [op for op in later if op.kind.is_collective and op.results and "reduce" not in op.attrs]
        return _frames_of(brings or later)


def _frames_of(ops: Sequence[Op]) -> tuple[Location, ...]:
    return (ops[0].origin.location,) if ops and ops[0].origin.location else ()
