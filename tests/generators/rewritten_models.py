"""Small random models, each written for one device or for one rank as a person would, without ircli's passes."""

from fractions import Fraction
from math import prod

from rewriting_writer import Tensor, resized

ROWS, COLUMNS = 0, 1
FACTORS = (1, 1, Fraction(1, 2), Fraction(1, 4), 3, Fraction(3, 2))
ACTIVATIONS = ("tanh", "sigmoid", "relu", "sin", "gelu")


class Model:
    """Layers on a matrix `h` of the global `shape`, whose dimension `axis` is sharded, or none.

    `rng` decides what is computed, so no draw from it may depend on the writer `w`.
    """

    def __init__(self, rng, world, w):
        self.rng, self.w = rng, w
        self.sizes = [world * count for count in rng.sample(range(2, 12), 10)]
        self.axis, self.strided = rng.choice((ROWS, ROWS, COLUMNS, None)), rng.random() < 0.3
        self.shape = self.sizes.pop(), self.sizes.pop()
        self.h = self.input(self.shape, self.axis, is_batch=True)

    def write(self):
        layers = [self.linear, self.linear, self.activation, self.terms, self.center, self.fold, self.gather]
        for layer in self.rng.choices(layers, k=self.rng.randint(1, 3)):
            layer()
        if self.axis is None:
            self.linear()
        if self.rng.random() < 0.5:
            self.output(self.h, self.shape, self.axis)
        self.gradients()
        return self.w

    def piece(self, shape, axis, is_batch):
        rank, world = self.w.rank, self.w.world
        if rank is None:
            return ""
        if axis == ROWS and is_batch and self.strided:
            self.w.rewrites.add("strided rows")
            rows, width = shape
            return f" piece({list(shape)} from {rank * width}, {rows // world} by {world * width}, {width} by 1)"
        spans = [(rank * n // world, (rank + 1) * n // world) if i == axis else (0, n) for i, n in enumerate(shape)]
        return f" piece[{', '.join(f'{start}:{stop} of {n}' for (start, stop), n in zip(spans, shape))}]"

    def declare(self, shape, piece):
        name = f"x{len(self.w.inputs)}"
        self.w.inputs.append(f"input {name} : f32{list(shape)}{piece}")
        return Tensor(name, tuple(shape))

    def input(self, shape, axis=None, is_batch=False):
        """The rank's shard of a new input. With `is_batch`, its rows are those of `h`."""
        w = self.w
        if w.rank is None or axis is None:
            return self.declare(shape, self.piece(shape, None, is_batch))
        size = shape[axis] // w.world
        if not w.rewrite("slice of a replicated input", 0.5):
            return self.declare(resized(shape, axis, size), self.piece(shape, axis, is_batch))
        whole, shift = self.input(shape), w.slip("start off by one")
        if axis == ROWS and is_batch and self.strided:
            w.rewrites.add("strided rows")
            return w.slice(whole, axis, max(w.rank - shift, 0), shape[axis], w.world)
        start = max(w.rank * size - shift, 0)
        return w.slice(whole, axis, start, start + size)

    def weight(self, shape):
        """A replicated weight, of which each rank may store only a range of the elements."""
        w = self.w
        if w.rank is None or not w.rewrite("flat all-gather of a weight", 2):
            return self.input(shape)
        size = prod(shape) // w.world
        flat = w.all_gather(self.declare([size], f" piece({list(shape)} from {w.rank * size}, {size} by 1)"))
        return w.unflatten(flat, shape)

    def output(self, x, shape, axis=None):
        self.w.outputs.append(f"output y{len(self.w.outputs)} = {x.name}{self.piece(shape, axis, is_batch=True)}")

    def linear(self):
        """Data-parallel on sharded rows, row-parallel on sharded columns, and else column-parallel."""
        w, width = self.w, self.sizes.pop()
        factor, biased, shape = self.rng.choice(FACTORS), self.rng.random() < 0.6, (self.shape[1], width)
        if self.axis == COLUMNS:
            h = w.matmul(self.h, self.input(shape, ROWS), factor)
            bias, self.axis = biased and self.input([width]), None
            if bias and w.rank is not None and w.rewrite("bias on one rank", 2):
                h, bias = w.add_on_one_rank(h, bias), None
            (h,) = w.all_reduce([h])
        elif self.axis == ROWS:
            h, bias = w.matmul(self.h, self.weight(shape), factor), biased and self.weight([width])
        else:
            h, bias = w.matmul(self.h, self.input(shape, COLUMNS), factor), biased and self.input([width], 0)
            self.axis = COLUMNS
        self.h, self.shape = w.binary("add", h, bias) if bias else h, (self.shape[0], width)

    def activation(self):
        self.h = self.w.activation(self.rng.choice(ACTIVATIONS), self.h)

    def terms(self):
        first, *others = (self.input(self.shape, self.axis, is_batch=True) for _ in range(self.rng.randint(3, 4)))
        self.h = self.w.add_all([self.w.binary(self.rng.choice(("multiply", "subtract")), self.h, first), *others])

    def center(self):
        """Subtracts a reduction from `h`."""
        w, kind, axis = self.w, self.rng.choice(("sum", "mean", "max")), self.rng.choice((ROWS, COLUMNS))
        reduced = w.reduce(kind, self.h, [axis], keepdims=axis == COLUMNS or self.rng.random() < 0.5)
        if axis == self.axis:
            factor = Fraction(1, w.world) if kind == "mean" else 1
            (reduced,) = w.all_reduce([reduced], "max" if kind == "max" else "sum", factor)
        self.h = w.binary("subtract", self.h, reduced)

    def fold(self):
        """Reduces each pair of columns, by way of a reshape and a transpose, as is done to attention heads."""
        w, width = self.w, self.sizes.pop()
        if self.axis == COLUMNS:
            self.linear()
        self.sizes.append(2 * width)
        self.linear()
        rows, columns = self.h.shape
        pairs = w.transpose_back(w.reshape(self.h, (rows, columns // 2, 2)), (2, 0, 1))
        self.h = w.reduce(self.rng.choice(("sum", "max")), w.pointwise("tanh", pairs), [0], keepdims=False)
        self.shape = self.shape[0], width

    def gather(self):
        w, axis, self.axis = self.w, self.axis, None
        if w.rank is None or axis is None:
            return
        if axis == COLUMNS and w.rewrite("transpose around a collective", 2):
            self.h = w.transpose_back(w.all_gather(w.transpose(self.h)))
        elif axis == ROWS and self.strided:
            by_rank = w.reshape(w.all_gather(self.h), (w.world, *self.h.shape))
            self.h = w.reshape(w.transpose_back(by_rank, (1, 0, 2)), self.shape)
        else:
            self.h = w.all_gather(self.h, axis)

    def gradients(self):
        """Outputs that sum over the sharded dimension, and are reduced over the ranks together."""
        w, partial = self.w, []
        for kind in self.rng.sample(("product", "sum", "loss"), self.rng.randint(1, 3)):
            if kind == "product" and self.axis == ROWS:
                other = self.input((self.shape[0], self.sizes.pop()), ROWS, is_batch=True)
                partial.append(w.matmul(w.transpose(self.h), other))
            elif kind == "product":
                partial.append(w.matmul(self.h, self.input((self.shape[1], self.sizes.pop()), ROWS)))
            elif kind == "sum":
                partial.append(w.reduce("sum", self.h, [self.axis], keepdims=self.rng.random() < 0.5))
            else:
                partial.append(w.reduce("sum", w.pointwise("square", self.h), [0, 1], keepdims=False))
        factor = self.rng.choice((*FACTORS, Fraction(1, self.shape[self.axis])))
        for total in w.all_reduce(partial, factor=factor, then=self.rng.choice((None, "sin", "square"))):
            self.output(total, total.shape)
