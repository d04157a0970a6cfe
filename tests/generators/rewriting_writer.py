"""Writes a whole program or a rank program as text, choosing at random among forms that mean the same.

Each choice is a `rewrite`, and each place where a person could get it wrong is a `slip`. Neither may depend on the
rank, so that all ranks of a case choose alike. A slip keeps the shapes, so that its program is still well formed.
"""

from fractions import Fraction
from itertools import accumulate
from math import prod
from typing import NamedTuple

import numpy as np


class Tensor(NamedTuple):
    name: str
    shape: tuple


class Writer:
    """`rank` is None for the whole program. `slipping` is the index in `slips` of the one to make."""

    def __init__(self, rng, chance, rank=None, world=1, slipping=None):
        self.rng, self.chance, self.rank, self.world, self.slipping = rng, chance, rank, world, slipping
        self.inputs, self.ops, self.outputs = [], [], []
        self.rewrites, self.slips = set(), []

    def text(self):
        head = "whole {" if self.rank is None else f"main rank({self.rank}) world({self.world}) {{"
        return "\n  ".join([f"program {head}", *self.inputs, *self.ops, *self.outputs]) + "\n}\n"

    def rewrite(self, kind, weight=1):
        if chosen := self.rng.random() < self.chance * weight:
            self.rewrites.add(kind)
        return chosen

    def slip(self, kind):
        self.slips.append(kind)
        return len(self.slips) - 1 == self.slipping

    def op(self, kind, operands, result_shape, /, **attrs):
        name = f"v{len(self.ops)}"
        arguments = [x.name if isinstance(x, Tensor) else repr(x) for x in operands]
        arguments += [f"{key}={value}" for key, value in attrs.items()]
        self.ops.append(f"{name} = {kind}({', '.join(arguments)})")
        return Tensor(name, tuple(result_shape))

    def pointwise(self, kind, *operands, **attrs):
        shape = np.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
        return self.op(kind, operands, shape, **attrs)

    def reshape(self, x, shape):
        return self.op("reshape", [x], shape, shape=list(shape))

    def transpose(self, x, axes=(1, 0)):
        return self.op("transpose", [x], [x.shape[axis] for axis in axes], axes=list(axes))

    def slice(self, x, axis, start, stop, step=1):
        shape = resized(x.shape, axis, len(range(start, stop, step)))
        return self.op("slice", [x], shape, axis=axis, start=start, stop=stop, step=step)

    def collective(self, kind, x, shape, **attrs):
        return self.op(kind, [x], shape, group=list(range(self.world)), **attrs)

    def all_gather(self, x, axis=0):
        return self.collective("all_gather", x, resized(x.shape, axis, x.shape[axis] * self.world), axis=axis)

    def transpose_back(self, x, axes=(1, 0)):
        if self.slip("missing transpose"):
            return self.reshape(x, [x.shape[axis] for axis in axes])
        return self.transpose(x, axes)

    def unflatten(self, flat, shape):
        if len(shape) == 2 and self.slip("swapped shape"):
            return self.transpose(self.reshape(flat, shape[::-1]))
        return self.reshape(flat, shape)

    def activation(self, kind, x):
        if len(x.shape) == 2 and self.rewrite("transpose there and back", 0.5):
            return self.transpose_back(self.pointwise(kind, self.transpose(x)))
        return self.pointwise(kind, x)

    def binary(self, kind, x, y):
        swap = self.slip("commuted subtract") if kind == "subtract" else self.rewrite("commute")
        return self.pointwise(kind, *((y, x) if swap else (x, y)))

    def scale(self, x, factor):
        """Only powers of two are inverted, so that each constant is exact."""
        factor = Fraction(factor) * (2 if self.slip("wrong scale") else 1)
        if factor.denominator.bit_count() == 1:
            return x if factor == 1 else self.binary("multiply", x, float(factor))
        x = x if factor.numerator == 1 else self.binary("multiply", x, float(factor.numerator))
        return self.pointwise("divide", x, float(factor.denominator))

    def add_all(self, terms):
        terms = list(terms)
        if not self.rewrite("re-associate", 2):
            total = terms[0]
            for term in terms[1:]:
                total = self.binary("add", total, term)
            return total
        self.rng.shuffle(terms)
        if self.slip("dropped term"):
            terms[-1] = self.pointwise("multiply", terms[-1], 0.0)
        if self.slip("doubled term"):
            terms[-1] = self.pointwise("add", terms[-1], terms[-1])
        while len(terms) > 1:
            at = self.rng.randrange(len(terms) - 1)
            terms[at : at + 2] = [self.pointwise("add", *terms[at : at + 2])]
        return terms[0]

    def matmul(self, x, y, factor=1):
        if factor != 1 and self.rewrite("scale across a linear op"):
            x, y = (self.scale(x, factor), y) if self.rng.random() < 0.5 else (x, self.scale(y, factor))
            factor = 1
        shape = x.shape[0], y.shape[1]
        if self.rewrite("matmul as einsum"):
            i, j, k = self.rng.sample("abcdijkmn", 3)
            operands, letters = self.rng.choice((([x, y], f"{i}{k},{k}{j}"), ([y, x], f"{k}{j},{i}{k}")))
            if self.slip("swapped letters"):
                product = self.reshape(self.op("einsum", operands, shape, equation=f'"{letters}->{j}{i}"'), shape)
            else:
                product = self.op("einsum", operands, shape, equation=f'"{letters}->{i}{j}"')
        elif self.rewrite("matmul of transposes"):
            product = self.transpose_back(self.op("matmul", [self.transpose(y), self.transpose(x)], shape[::-1]))
        else:
            product = self.op("matmul", [x, y], shape)
        return product if factor == 1 else self.scale(product, factor)

    def reduce(self, kind, x, axes, keepdims):
        kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        dropped = [size for axis, size in enumerate(x.shape) if axis not in axes]
        if kind == "mean" and self.rewrite("mean as a scaled sum"):
            return self.scale(self.reduce("sum", x, axes, keepdims), Fraction(prod(kept), prod(x.shape)))
        if self.rewrite("keepdims as reshape"):
            kind = {"sum": "mean", "mean": "sum", "max": "min"}[kind] if self.slip("wrong reduction") else kind
            other = self.op(kind, [x], dropped if keepdims else kept, axis=axes, keepdims=str(not keepdims).lower())
            return self.reshape(other, kept if keepdims else dropped)
        return self.op(kind, [x], kept if keepdims else dropped, axis=axes, keepdims=str(keepdims).lower())

    def add_on_one_rank(self, x, bias):
        owner = self.rng.randrange(self.world)
        owners = {owner, (owner + 1) % self.world} if self.slip("bias on two ranks") else {owner}
        return self.pointwise("add", x, bias) if self.rank in owners else x

    def all_reduce(self, xs, reduce="sum", factor=1, then=None):
        """`then(factor * x)` for the reduction of each x over the ranks, where `then` names a pointwise op."""
        if self.rank is not None:
            if reduce == "sum" and self.rewrite("scale into avg", 1 if factor == 1 else 2):
                reduce, factor = "avg", factor * self.world
            if factor != 1 and self.rewrite("scale across a collective"):
                xs, factor = [self.scale(x, factor) for x in xs], 1
            if self.slip("wrong collective reduction"):
                reduce = {"sum": "avg", "avg": "sum", "max": "min"}[reduce]

        def finish(x):
            x = x if factor == 1 else self.scale(x, factor)
            return self.pointwise(then, x) if then else x

        if self.rank is None:
            return list(map(finish, xs))
        if self.rewrite("flat bucket", len(xs)):
            return self._in_bucket(xs, reduce, finish, bool(then))
        return [finish(self._all_reduce_one(x, reduce)) for x in xs]

    def _all_reduce_one(self, x, reduce):
        if len(x.shape) == 2 and self.rewrite("transpose around a collective"):
            return self.transpose_back(self._widened("all_reduce", self.transpose(x), x.shape[::-1], reduce))
        if x.shape and x.shape[0] % self.world == 0 and self.rewrite("reduce-scatter and all-gather"):
            shape = resized(x.shape, 0, x.shape[0] // self.world)
            return self.all_gather(self._widened("reduce_scatter", x, shape, reduce))
        return self._widened("all_reduce", x, x.shape, reduce)

    def _widened(self, kind, x, shape, reduce):
        if not self.rewrite("widen around a collective", 0.5):
            return self.collective(kind, x, shape, reduce=reduce)
        x = self.pointwise("cast", x, dtype="i64") if self.slip("cast through an integer") else x
        wide = self.pointwise("cast", x, dtype="f64")
        return self.pointwise("cast", self.collective(kind, wide, shape, reduce=reduce), dtype="f32")

    def _in_bucket(self, xs, reduce, finish, has_pointwise):
        order = self.rng.sample(range(len(xs)), len(xs))
        flats = [self.reshape(xs[index], [prod(xs[index].shape)]) for index in order]
        ends = list(accumulate(flat.shape[0] for flat in flats))
        if len(flats) > 1 and self.slip("bucket out of order"):
            flats.reverse()
        bucket = self.op("concat", flats, ends[-1:]) if len(flats) > 1 else flats[0]
        scatters = self.rewrite("reduce-scatter and all-gather", 2)
        padding = -ends[-1] % self.world if scatters else 0
        padding += self.world * self.rng.randint(1, 2) if self.rewrite("padded bucket") else 0
        if padding:
            self.rewrites.add("padded bucket")
            bucket = self._pad(bucket, padding)
        on_shard = scatters and has_pointwise and self.rewrite("pointwise on a flat shard", 3)
        if scatters:
            shard = self._widened("reduce_scatter", bucket, [bucket.shape[0] // self.world], reduce)
            bucket = self.all_gather(finish(shard) if on_shard else shard)
        else:
            bucket = self._widened("all_reduce", bucket, bucket.shape, reduce)
        results = list(xs)
        for index, start, stop in zip(order, [0, *ends], ends):
            step = -1 if start else int(stop < bucket.shape[0])
            shift = step if step and self.slip("offset off by one") else 0
            x = self.unflatten(self.slice(bucket, 0, start + shift, stop + shift), xs[index].shape)
            results[index] = x if on_shard else finish(x)
        return results

    def _pad(self, flat, count):
        shape, before = [flat.shape[0] + count], self.slip("padding on the wrong side")
        if self.rng.random() < 0.5:
            return self.op("pad", [flat], shape, widths=[[count, 0] if before else [0, count]])
        zeros = self.op("full", [], [count], shape=[count], value=0.0)
        return self.op("concat", [zeros, flat] if before else [flat, zeros], shape)


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
