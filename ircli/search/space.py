"""The plans that are open: what the user has fixed is kept, and the rest takes every value that suits the model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import product
from math import isqrt, prod
from typing import Any, NamedTuple, TypeVar

from ircli.ir.plan import Plan, Stages, Zero
from ircli.search.choices import ROLES, Choice, Variant
from ircli.search.model import ShortModel, Starts
from ircli.support.errors import InputError
from ircli.support.limits import MAX_MICRO_BATCHES

T = TypeVar("T")
Keys = dict[str, Any]  # a plan as plain data

_SEARCHED = (
    "parallel.sequence", "stages.chunks", "stages.starts", "train.micro_batches", "train.schedule", "train.zero.stage",
    "train.recompute", "train.overlap",
)  # fmt: skip
_MOST_TP = 64
_CHUNKS = (1, 2, 3, 4, 6, 8, 12, 16)


class Given(NamedTuple):
    """The `plan` has all keys, and the `mesh` the program's axes. Of the keys, those at the paths in `fixed` stay."""

    plan: Plan
    mesh: Mapping[str, int]
    fixed: Collection[tuple[str, ...]]

    @property
    def axes(self) -> dict[str, str]:
        """The name of each role's axis."""
        parallel, stages = self.plan.parallel, self.plan.stages
        data = next((axis for axis in parallel.data if axis != parallel.expert), None)
        named = stages.axis if stages else None, data, parallel.expert, parallel.context, parallel.tensor
        return {role: name or role for role, name in zip(ROLES, named)}

    def complete_plan(self) -> Plan:
        """The keys that need an axis, where the user has left that to the search."""
        plan, axes = self.plan, self.axes
        if plan.stages:
            plan = plan.replace(stages=Stages.of({"axis": axes["pp"]} | plan.stages.to_table()))
        if "zero" in plan.train.given:
            zero = Zero.of({"stage": 0, "axis": [axes["dp"]]} | plan.train.zero.to_table())
            plan = plan.replace(train=plan.train.replace(zero=zero))
        return plan.replace(parallel=plan.parallel.replace(tensor=axes["tp"]))


class _Degrees(NamedTuple):
    pp: int
    dp: int
    micro_batches: int


class Space:
    """`allows` says which choices the trainer can run."""

    def __init__(self, model: ShortModel, given: Given, devices: int, allows: Callable[[Choice], bool]) -> None:
        self.model, self.given, self.devices, self.allows = model, given, devices, allows
        self.axes = {role: axis for role, axis in given.axes.items() if role != "ep" or self._has_experts(axis)}
        self.data = [*given.plan.parallel.data] if self.is_fixed("parallel", "data") else self.name_axes("dp", "ep")
        self.others = {axis: size for axis, size in given.mesh.items() if axis not in self.axes.values()}
        self._degrees: defaultdict[tuple[int, int, int, int, bool], list[_Degrees]] = defaultdict(list)
        meshes = [*self._list_meshes()]
        even = [mesh for mesh in meshes if model.rows % self.count_data_ranks(mesh) == 0]
        for mesh in even or meshes:
            rows = -(-model.rows // self.count_data_ranks(mesh))
            counts = [count for count in _divisors(rows) if count <= MAX_MICRO_BATCHES]
            for count in self.options(("train", "micro_batches"), given.plan.train.micro_batches, counts):
                if count <= rows:
                    key = mesh.tp, mesh.cp, mesh.ep, -(-rows // count), count > 1
                    self._degrees[key].append(_Degrees(mesh.pp, mesh.dp, count))

    def _has_experts(self, axis: str) -> bool:
        return self.model.experts > 1 or axis in self.given.mesh

    def is_fixed(self, *path: str) -> bool:
        return path in self.given.fixed

    def list_fixed(self) -> list[str]:
        """The keys that would else be searched."""
        paths = [("mesh", axis) for axis in self.axes.values()] + [(*key.split("."),) for key in _SEARCHED]
        return [".".join(path) for path in paths if path in self.given.fixed]

    def options(self, path: tuple[str, ...], given: T, others: Sequence[T]) -> Sequence[T]:
        return [given] if path in self.given.fixed else others

    def name_axes(self, *roles: str) -> list[str]:
        return [self.axes[role] for role in roles if role in self.axes]

    def mesh(self, choice: Choice) -> dict[str, int]:
        """The program's own axes keep their order, and come first, as they do when it is read."""
        sizes = {axis: choice.degrees[role] for role, axis in self.axes.items()}
        return {**self.given.mesh, **sizes} if self.given.mesh else sizes

    def count_data_ranks(self, choice: Choice) -> int:
        return prod(self.mesh(choice)[axis] for axis in self.data)

    def _list_meshes(self) -> Iterator[Choice]:
        model, left = self.model, self.devices // prod(self.others.values())
        suits: dict[str, Callable[[int], bool]] = {
            "pp": lambda size: size <= max(model.layers, 1),
            "ep": lambda size: model.experts % size == 0,
            "cp": lambda size: model.tokens % size == 0,
            "tp": lambda size: size <= _MOST_TP,
            "dp": lambda size: True,
        }
        sizes = {role: [*filter(suits[role], _divisors(left))] if role in self.axes else [1] for role in ROLES}
        sizes |= {role: [self.given.mesh[axis]] for role, axis in self.axes.items() if self.is_fixed("mesh", axis)}
        for pp, ep, cp, tp in product(sizes["pp"], sizes["ep"], sizes["cp"], sizes["tp"]):
            dp, rest = divmod(self.devices, pp * ep * cp * tp * prod(self.others.values()))
            mesh = Choice(pp, dp, ep, cp, tp)
            if not rest and dp in sizes["dp"] and self.count_data_ranks(mesh) <= model.rows:
                yield mesh

    def list_variants(self) -> list[Variant]:
        """Some may turn out to have no choices."""
        train, parallel = self.given.plan.train, self.given.plan.parallel
        named = {(): "none", ("selective",): "selective", ("full",): "full"}.get(tuple(train.recompute), "given")
        policies = ["none", "selective", "full"] if self.model.layers else ["none", "selective"]
        recomputes = self.options(("train", "recompute"), named, policies)
        zeros = self.options(("train", "zero", "stage"), int(train.zero.stage), range(4))
        splits = self.options(("train", "schedule"), train.schedule == "zero-bubble", [False, True])
        variants = []
        for tp, cp, ep, rows, accumulates in self._degrees:
            can_shard = tp > 1 and self.model.tokens % (tp * cp) == 0
            sequences = self.options(("parallel", "sequence"), parallel.sequence, [False, True][: 1 + can_shard])
            for recompute, zero, sequence, split in product(recomputes, zeros, sequences, splits):
                if accumulates or not split or len(splits) == 1:
                    variants.append(Variant(recompute, zero, tp, cp, ep, rows, accumulates, sequence, split))
        return variants

    def list_choices(self, variant: Variant) -> Iterator[Choice]:
        """With the chunks that a plan gets by itself, or that the user has named."""
        recompute, zero, tp, cp, ep, rows, accumulates, sequence, _ = variant
        for pp, dp, count in self._degrees[tp, cp, ep, rows, accumulates]:
            has_data = dp * ep * cp > 1
            if zero and not has_data and not self.is_fixed("train", "zero", "stage"):
                continue
            overlaps = self.options(("train", "overlap"), self.given.plan.train.overlap, [False, True][: 1 + has_data])
            for (schedule, chunks, starts), overlap in product(self._list_pipelines(variant, pp, count), overlaps):
                named = self.is_fixed("stages", "starts") and bool(starts)
                degrees = pp, dp, ep, cp, tp
                choice = Choice(*degrees, sequence, count, zero, recompute, overlap, schedule, chunks, starts, named)
                if self.allows(choice):
                    yield choice

    def _list_pipelines(self, variant: Variant, pp: int, count: int) -> Iterator[tuple[str, int, Starts]]:
        """Interleaved stages take the micro-batches in groups, which trainers want to be whole."""
        stages, train = self.given.plan.stages, self.given.plan.train
        usual = _CHUNKS if pp > 1 and count % pp == 0 else [1]
        for chunks in self.options(("stages", "chunks"), stages.chunks if stages else 1, usual):
            if (starts := self._find_starts(pp * chunks) if pp > 1 else ()) is None:
                continue
            schedules = ["interleaved"] if chunks > 1 else ["1f1b", "gpipe"][: 1 + (pp > 1 and count > 1)]
            if variant.splits_backward:
                schedules = ["zero-bubble"] * (pp > 1)
            for schedule in self.options(("train", "schedule"), str(train.schedule), schedules):
                yield schedule, chunks, starts

    def _find_starts(self, count: int) -> Starts | None:
        stages, model = self.given.plan.stages, self.model
        if not (stages and stages.starts and self.is_fixed("stages", "starts")):
            return model.balance(count) if count <= len(model.units) else None
        ops = [min(span.start for _, span in model.calls.find(name)) for name in stages.starts]
        if (starts := model.units_at(ops, len(ops) + 1)) is None:
            hint = "name whole layers, in their order, or leave `starts` out"
            raise InputError("the search needs stages that start between layers", stages.where("starts"), hint)
        return starts if len(ops) == count - 1 else None

    def write_keys(self, choice: Choice) -> Keys:
        """All of the plan, so that it also replaces what a program says of the keys that were searched."""
        keys: Keys = {"mesh": {}, "parallel": {}, "stages": {}} | _as_data(self.given.plan.to_table())
        axes, train = self.axes, keys["train"]
        keys["mesh"] = self.mesh(choice)
        keys["parallel"] |= {"data": [*self.data], "context": axes["cp"], "tensor": axes["tp"]}
        keys["parallel"] |= {"sequence": choice.sequence} | ({"expert": axes["ep"]} if "ep" in axes else {})
        keys["stages"] |= {"axis": axes["pp"], "chunks": choice.chunks}
        if not self.is_fixed("stages", "starts") and (choice.are_named or "starts" in keys["stages"]):
            modules = self.model.modules
            keys["stages"]["starts"] = [modules[unit] for unit in choice.starts] if choice.are_named else None
        shards = train["zero"]["axis"] if self.is_fixed("train", "zero", "axis") else [*self.data, axes["cp"]]
        train |= {"zero": {"stage": choice.zero, "axis": shards}, "micro_batches": choice.micro_batches}
        train |= {"schedule": choice.schedule, "overlap": choice.overlap}
        if choice.recompute != "given":
            train["recompute"] = [] if choice.recompute == "none" else [choice.recompute]
        return keys


def _as_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_data(entry) for key, entry in value.items()}
    return [*map(_as_data, value)] if isinstance(value, list | tuple) else value


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})
