"""Undoes the reshapes that merge leading dimensions only for a product, a row-wise op or a loss.

PyTorch's `addmm`, `bmm` and `cross_entropy` take one leading dimension, so models flatten to [batch*tokens, ...] or
[batch*heads, ...]. A layout cannot shard the minor part of that, nor can a micro-batch be sliced from it.

Every value keeps its elements in their row-major order. A merged dimension is taken apart in all the values that have
it, or in none.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul
from string import ascii_letters
from typing import Any

from ircli.ir import Op, Program, Rewriter, Shape, TensorType, Value, rule_of
from ircli.ir.attrs import as_tuple
from ircli.ir.rewriting.rewriter import remove_dead_ops
from ircli.ir.rewriting.uses import users_of
from ircli.ir.signatures import once_per_signature
from ircli.ops.attention import attention
from ircli.ops.contraction import einsum, linear, matmul, subscripts
from ircli.ops.creation import full
from ircli.ops.indexing import argsort, embedding, take_along_axis, top_k
from ircli.ops.nn import cross_entropy, dropout, layer_norm, log_softmax, rms_norm, softmax
from ircli.ops.reduction import argmax, cumsum, max_, mean, min_, prod_, sum_
from ircli.ops.shape import broadcast_to, concat, flip, pad, padding, reshape, slice_, split, transpose

Place = tuple[Value, int]
Labels = Sequence[Sequence[Hashable]]  # for each dimension of each operand, and then of each result

_ALONG_AXIS = (softmax, log_softmax, cumsum, slice_, concat, split, flip, take_along_axis, argsort, top_k)
_REDUCTIONS = (sum_, mean, max_, min_, prod_)


def unmerge_dims(program: Program) -> Program:
    """A dimension that was merged in two steps comes apart in two rounds."""
    while parts := _Finder(program).run():
        program = remove_dead_ops(_Unmerger(program, parts).run())
    return program


@once_per_signature
def _label_dims(op: Op) -> Labels | None:
    """Dimensions with one label are the same, or broadcast. The op means the same with several in their place.

    That does not hold for a dimension whose label is None.
    """
    kind, attrs, tensors = op.kind, op.attrs, op.operands + op.results
    if kind.regions or any(type(value.type) is not TensorType for value in tensors):
        return None
    ndims = [len(value.shape) for value in tensors]
    first, last = ndims[0], ndims[-1]

    def aligned(but: Iterable[int] = (), of: int = last) -> list[list[Hashable]]:
        fixed = {dim - of for dim in but}
        return [[None if dim in fixed else dim for dim in range(-ndim, 0)] for ndim in ndims]

    if kind.is_pointwise or kind in (broadcast_to, full) or (kind is dropout and attrs["within"] is None):
        return aligned()
    if kind in _ALONG_AXIS and attrs["axis"] is not None:
        return aligned(as_tuple(attrs["axis"]))
    if kind in (layer_norm, rms_norm):
        return aligned(dim for dim, factors in enumerate(rule_of(op).operands[0]) if not factors)
    if kind is pad:
        return aligned(dim for dim, each in enumerate(padding(first, attrs["widths"], attrs["interior"])) if any(each))
    if kind is attention:
        q, k = op.operands[:2]
        return aligned(range(last - (2 if q.shape[-3] == k.shape[-3] else 3), last))
    if kind is linear or (kind is matmul and ndims[1] == 2):
        rows = [*range(first - 1), None]
        return [rows, *([None] * ndim for ndim in ndims[1:-1]), rows]
    if kind is matmul and min(ndims) >= 2:
        return aligned([last - 2, last - 1])
    if kind is einsum:
        terms, result = subscripts(attrs["equation"], tuple(ndims[:-1]))
        return [[letter if letter in result else None for letter in term] for term in (*terms, result)]
    if kind is embedding:
        return [[None] * first, range(ndims[1]), [*range(ndims[1]), *[None] * (first - 1)]]
    if kind is cross_entropy:
        return [[*range(first - 1), None], range(first - 1), range(last)]
    if kind is transpose:
        return [range(first), _order(op)]
    if kind in _REDUCTIONS or (kind is argmax and attrs["axis"] is not None):
        axes = as_tuple(attrs["axis"])
        dims = [None if kind is argmax and dim in axes else dim for dim in range(first)]
        return [dims, [label for dim, label in enumerate(dims) if attrs["keepdims"] or dim not in axes]]
    return None


def _order(op: Op) -> Sequence[int]:
    return op.attrs["axes"] or range(len(op.operands[0].shape))[::-1]


class _Finder:
    """Finds the sizes into which each merged dimension comes apart."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.producers = {value: op for op in program.ops for value in op.results}
        self.users = users_of(program.ops)
        self.params = {entry.value for entry in program.inputs if entry.param}

    def run(self) -> dict[Place, Shape]:
        parts: dict[Place, Shape] = {}
        refused: set[Place] = set()
        for op in self.program.ops:
            if op.kind is reshape:
                for place in [(op.results[0], dim) for dim, sizes in enumerate(_merged_sizes(op)) if sizes]:
                    if place not in parts and place not in refused:
                        places = {place}
                        if sizes := self.follow(places, refused):
                            parts.update(dict.fromkeys(places, sizes))
                        else:
                            refused |= places
        return parts

    def follow(self, places: set[Place], refused: set[Place]) -> Shape | None:
        """Adds the other places of the dimension, and gives its parts if every op can take them."""
        left, bounds, computes = list(places), {1}, False
        while left:
            value, dim = place = left.pop()
            producer = self.producers.get(value)
            if place in refused or not value.tensor.size or (not producer and (dim or value in self.params)):
                return None
            if producer and producer.kind is reshape:
                bounds.update(accumulate(_merged_sizes(producer)[dim], mul))
            for op in filter(None, (producer, *self.users[value])):
                if _states_layouts(op) or (same := _same_places(op, value, dim)) is None:
                    return None
                computes |= op.kind is not reshape
                left += same - places
                places |= same
        steps = list(pairwise(sorted(bounds)))
        if not computes or all(dim for _, dim in places) or any(stop % start for start, stop in steps):
            return None
        return tuple(stop // start for start, stop in steps)


def _states_layouts(op: Op) -> bool:
    return bool(op.needs) or any(value.layout for value in op.results)


@once_per_signature
def _merged_sizes(op: Op) -> list[Shape]:
    """The sizes that a reshape merges into each dimension of its result, if it does."""
    rule = rule_of(op)
    merged = (factors if factors[1:] and rule.whole.isdisjoint(factors) else () for factors in rule.results[0])
    return [tuple(rule.sizes[each] for each in factors) for factors in merged]


def _same_places(op: Op, value: Value, dim: int) -> set[Place] | None:
    """Where the op has that dimension of the value. None if it needs it as one."""
    tensors, same, found = op.operands + op.results, _same_dims(op), set[Place]()
    for index, tensor in enumerate(tensors):
        if tensor is value:
            if (others := same.get((index, dim))) is None:
                return None
            found.update([(tensors[other], its_dim) for other, its_dim in others])
    return found


@once_per_signature
def _same_dims(op: Op) -> dict[tuple[int, int], list[tuple[int, int]]]:
    """For each dimension that may come apart, those of its label with several elements. Tensors go by their index."""
    labels = rule_of(op).operands + rule_of(op).results if op.kind is reshape else _label_dims(op) or ()
    tensors = op.operands + op.results
    labelled = {(index, dim): label for index, dims in enumerate(labels) for dim, label in enumerate(dims)}
    long = [(index, dim) for index, dim in labelled if tensors[index].shape[dim] > 1]
    return {own: [x for x in long if labelled[x] == label] for own, label in labelled.items() if label is not None}


class _Unmerger(Rewriter):
    """Each op is visited with its operands as they were, since `parts` knows them so."""

    def __init__(self, program: Program, parts: dict[Place, Shape]) -> None:
        super().__init__(program)
        self.parts, self.changed = parts, {value for value, _ in parts}
        self.unmerged: dict[Value, Value] = {}
        self.sources: dict[Value, Value] = {}  # of the reshapes

    def run(self) -> Program:
        outputs = {output.value for output in self.program.outputs}
        for op in self.program.ops:
            if self.changed.isdisjoint(op.operands) and self.changed.isdisjoint(op.results):
                self.visit_all([op])
                continue
            self.stand_at(op)
            for value, made in zip(op.results, self.rebuild(op), strict=True):
                self.unmerged[value] = made = self.reshaped(made, self.shape_of(value))
                if value in outputs or value not in self.changed:
                    self.replace([value], [self.reshaped(made, value.shape)])
        return self.build_program()

    def keep(self, op: Op) -> None:
        super().keep(op)
        if op.kind is reshape and not _states_layouts(op):
            self.sources[op.results[0]] = self.sources.get(op.operands[0], op.operands[0])

    def shape_of(self, value: Value) -> Shape:
        return tuple(part for dim, size in enumerate(value.shape) for part in self.parts.get((value, dim), (size,)))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        source = self.sources.get(value, value)
        if shape in (value.shape, source.shape):
            return value if shape == value.shape else source
        (made,) = self.builder.emit(reshape, [source], {"shape": shape})
        self.sources[made] = source
        return made

    def rebuild(self, op: Op) -> Sequence[Value]:
        operands = [self.unmerged.get(value) or self.current(value) for value in op.operands]
        if op.kind is reshape:
            return operands
        tensors, labels = op.operands + op.results, _label_dims(op)
        assert labels is not None
        places = (((x, dim), label) for x, dims in zip(tensors, labels) for dim, label in enumerate(dims))
        parts = {label: self.parts[place] for place, label in places if place in self.parts}

        def sizes(label: Hashable, size: int) -> Shape:
            return (size,) if label not in parts else parts[label] if size > 1 else (1,) * len(parts[label])

        shapes = [[*map(sizes, dims, x.shape)] for x, dims in zip(tensors, labels)]
        operands = [self.reshaped(x, sum(shape, ())) for x, shape in zip(operands, shapes)]
        return self.builder.emit(op.kind, operands, _new_attrs(op, shapes), names=[value.name for value in op.results])


def _new_attrs(op: Op, shapes: Sequence[Sequence[Shape]]) -> dict[str, Any]:
    """`shapes` has the parts of each dimension of each operand, and then of each result."""
    attrs, kind = dict(op.attrs), op.kind
    dims = [range(*span) for span in pairwise(accumulate(map(len, shapes[0]), initial=0))]
    if kind in (broadcast_to, full):
        attrs["shape"] = sum(shapes[-1], ())
    elif kind is transpose:
        attrs["axes"] = [new for dim in _order(op) for new in dims[dim]]
    elif kind is pad:
        added = [each for new, each in zip(dims, padding(len(dims), attrs["widths"], attrs["interior"])) for _ in new]
        attrs["widths"], attrs["interior"] = [each[:2] for each in added], attrs["interior"] and [n for *_, n in added]
    elif kind is einsum:
        terms, result = subscripts(attrs["equation"], tuple(map(len, shapes[:-1])))
        spare = (letter for letter in ascii_letters if letter not in "".join(terms))
        more = {ord(old): old + "".join(next(spare) for _ in parts[1:]) for old, parts in zip(result, shapes[-1])}
        attrs["equation"] = f"{','.join(terms)}->{result}".translate(more)
    elif not kind.is_pointwise and (axis := attrs.get("axis")) is not None:
        attrs["axis"] = [new for dim in axis for new in dims[dim]] if isinstance(axis, tuple) else dims[axis].start
    return attrs
