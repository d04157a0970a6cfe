"""Factor rules: all that the distributed passes know about an op."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ircli.ir.attrs import as_tuple
from ircli.ir.boxes import Shape, Span
from ircli.ir.layout import REDUCTIONS

Label = int | str
Dim = Label | tuple[Label, ...] | None
Dims = tuple[tuple[int, ...], ...]


class Factors(NamedTuple):
    """How an op describes its dimensions: `ik,kj->ij` is `Factors(["ik", "kj"], ["ij"])`.

    Dimensions with one label correspond: shard them alike, and the op computes that shard of its results.
    None marks a dimension that must be unsharded. A tuple is a dimension made of several factors, major first;
    `sizes` gives those that no plain dimension measures, and `whole` those that cannot be sharded. Sharding
    a factor that no result has makes the results partial, under `reduction`. One in `partial` may be in some results,
    and makes the others partial.

    Each entry of `linear` is a set of operands in which the op is jointly linear: if all of them are partial
    sums, so are the results.

    With a `seam`, that dimension may be sharded too, though it has no label: ranks then exchange what they lack.
    A `pinned` factor is always sharded, by the mesh axes that it names (`dp*tp`), and is never reduced.
    A `routed` factor is sharded by just the axes that it names, among which may be a pinned one's: its rows travel.
    """

    operands: Sequence[Sequence[Dim]]
    results: Sequence[Sequence[Dim]]
    linear: Sequence[Sequence[int]] = ()
    reduction: str = "sum"
    sizes: Mapping[Label, int] | None = None
    whole: Collection[Label] = ()
    seam: "Seam | None" = None
    pinned: Mapping[Label, str] | None = None
    partial: Collection[Label] = ()
    routed: Mapping[Label, str] | None = None


class Rule:
    """`Factors` applied to shapes, with the factors numbered. Equal ops share one Rule."""

    __slots__ = (
        "compound",
        "linear",
        "operands",
        "pinned",
        "reduced",
        "reduced_in",
        "reduction",
        "results",
        "routed",
        "seam",
        "sizes",
        "whole",
    )

    def __init__(self, factors: Factors, operands: Sequence[Shape], results: Sequence[Shape]) -> None:
        numbers: dict[Label, int] = {}
        sizes = dict(factors.sizes or {})

        if (len(factors.operands), len(factors.results)) != (len(operands), len(results)):
            raise ValueError("it needs one entry for each operand, and one for each result")
        if factors.reduction not in REDUCTIONS:
            raise ValueError(f"the reduction {factors.reduction!r} is none of {', '.join(REDUCTIONS)}")

        def number(dims: Sequence[Dim], shape: Shape) -> Dims:
            if len(dims) != len(shape):
                raise ValueError(f"{dims!r} labels {len(dims)} dimensions of the shape {list(shape)}")
            numbered = []
            for dim, size in zip(dims, shape, strict=True):
                labels = () if dim is None else as_tuple(dim)
                if len(labels) == 1 and sizes.setdefault(labels[0], size) != size:
                    raise ValueError(f"factor {labels[0]!r} has sizes {sizes[labels[0]]} and {size}")
                numbered.append(tuple(numbers.setdefault(label, len(numbers)) for label in labels))
            return tuple(numbered)

        self.operands = tuple(number(*pair) for pair in zip(factors.operands, operands, strict=True))
        self.results = tuple(number(*pair) for pair in zip(factors.results, results, strict=True))
        self.pinned = {numbers.setdefault(label, len(numbers)): over for label, over in (factors.pinned or {}).items()}
        self.routed = {numbers[label]: over for label, over in (factors.routed or {}).items()}
        self.sizes = tuple(sizes[label] for label in numbers)
        self.whole = frozenset(numbers[label] for label in factors.whole)
        self.compound = tuple(
            dict.fromkeys(dim for dims in self.operands + self.results for dim in dims if len(dim) > 1)
        )
        kept = {factor for dims in self.results for dim in dims for factor in dim}
        self.reduced = frozenset(range(len(numbers))).difference(kept, self.pinned)
        partial = frozenset(numbers[label] for label in factors.partial)
        self.reduced_in = tuple(self.reduced | partial.difference(*dims) for dims in self.results)  # each result
        self.reduction, self.seam = factors.reduction, factors.seam
        self.linear = tuple(tuple(group) for group in factors.linear)


def every_dim(ndim: int, but: Collection[int] = ()) -> list[Dim]:
    """A factor per dimension, except for those that must be unsharded."""
    return [None if dim in but else dim for dim in range(ndim)]


def broadcast_dims(shape: Shape, result: Shape, labels: Sequence[Dim] | None = None) -> list[Dim]:
    """The factors of an operand that is broadcast to `result`. A stretched dimension has none."""
    first = len(result) - len(shape)
    names = range(len(result)) if labels is None else labels
    return [names[dim] if size == result[dim] else None for dim, size in enumerate(shape, first)]


class Strip(NamedTuple):
    """The indices from `start` to `stop` of an operand or, without one, that many of the seam's `fill`."""

    operand: int | None
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Seam(NamedTuple):
    """Each result is its `strips`, joined along `axis`. All tensors agree in dtype, and in their other dimensions."""

    axis: int
    strips: tuple[tuple[Strip, ...], ...]
    fill: float = 0

    def length(self, result: int) -> int:
        return sum(strip.length for strip in self.strips[result])

    def within(self, result: int, span: Span) -> Iterator[tuple[int, Strip]]:
        """What makes up a span of a result, each strip with its distance from the span's start."""
        at = 0
        for operand, start, stop in self.strips[result]:
            first, last = max(at, span[0]), min(at + stop - start, span[1])
            if first < last:
                yield first - span[0], Strip(operand, start + first - at, start + last - at)
            at += stop - start
