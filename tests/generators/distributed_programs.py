"""Random programs on random meshes with random layouts, uneven and partial ones among them."""

from math import prod

from ircli.ir import (
    Block,
    Builder,
    IllFormed,
    Input,
    Layout,
    Mesh,
    Output,
    Program,
    TensorType,
    Value,
    lookup,
)
from ircli.ir.plan import Plan

SIZES = (1, 2, 3, 4, 4, 5, 6, 8)


def random_mesh(rng, wide=False):
    """A `wide` one has odd axes of over two ranks, along which a pattern must hold for more than one step."""
    if wide:
        return Mesh.of(dict(zip("abc", rng.choice(((3, 2), (2, 3), (3, 3), (3, 2, 2), (2, 2, 3), (2, 3, 4))))))
    while True:
        sizes = [rng.choice((2, 2, 2, 1, 3, 4)) for _ in range(rng.randint(1, 3))]
        if 1 < prod(sizes) <= 12:
            return Mesh.of(dict(zip("abc", sizes)))


def random_places(rng, mesh):
    """The mesh itself, and perhaps its slices or other lists of ranks."""
    kind = rng.choice(("one", "one", "slices", "slices", "lists"))
    if kind == "slices":
        axis = rng.choice(mesh.axes)
        return [mesh, *(mesh.slice({axis.name: index}) for index in range(axis.size))]
    if kind == "lists":
        shapes = [rng.choice(({"d0": 1}, {"d0": 2}, {"d0": 3}, {"d0": 4}, {"d0": 2, "d1": 2})) for _ in range(2)]
        return [Mesh.of(s, rng.sample(range(5), prod(s.values())), f"m{i}") for i, s in enumerate(shapes)]
    return [mesh]


def random_layout(rng, mesh, ndim, partial_chance=0.15, kinds=("sum", "sum", "avg")):
    axes = [part for axis in mesh.axes for part in (axis.split(2) if axis.size == 4 and rng.random() < 0.3 else [axis])]
    rng.shuffle(axes)
    dims, partial = [[] for _ in range(ndim)], []
    for axis in axes:
        if rng.random() < partial_chance:
            partial.append((axis, rng.choice(kinds)))
        elif ndim and rng.random() < 0.7:
            rng.choice(dims).append(axis)
    return Layout(mesh, tuple(map(tuple, dims)), tuple(partial))


class Generator:
    def __init__(self, rng, control=False, train=False, even=False, wide=False):
        self.rng = rng
        self.sizes = (6, 6, 12) if wide else (4, 4, 8) if even else SIZES
        self.control, self.train = control, train
        self.mesh = random_mesh(self.rng, wide)
        self.places = random_places(self.rng, self.mesh)
        self.builder = Builder()
        self.inputs, self.pool, self.weights = [], [], set()

    def layout(self, ndim, partial_chance=0.15):
        rng, mesh = self.rng, self.rng.choice(self.places)
        layout = random_layout(rng, mesh, ndim, partial_chance)
        if rng.random() < 0.15:
            return Layout(mesh, tuple(None if rng.random() < 0.5 else axes for axes in layout.dims))
        return Layout(mesh) if rng.random() < 0.1 else layout

    def input(self, shape, dtype="f32"):
        param = dtype == "f32" and (self.rng.random() < 0.5 or not self.inputs)
        partial_chance = 0.1 if dtype == "f32" and not param else 0
        layout = self.layout(len(shape), partial_chance) if self.rng.random() < 0.8 else None
        value = self.builder.value(TensorType(tuple(shape), dtype, layout), "in")
        self.inputs.append(Input(value.name, value, param))
        if param and self.train:
            self.weights.add(value)
        return self.builder.sym(value)

    def like(self, shape):
        known = [x for x in self.pool if x.shape == tuple(shape)]
        return self.rng.choice(known) if known and self.rng.random() < 0.7 else self.input(shape)

    def size(self):
        return self.rng.choice(self.sizes)

    def call(self, name, *operands, **attrs):
        return self.rng.choice(self.builder.call_many(lookup(name), *operands, **attrs))

    def indices(self, shape, size):
        return self.call("remainder", self.input(shape, "i64"), size)

    def regrouped(self, size):
        shape = []
        while size > 1 and len(shape) < 3:
            shape.append(self.rng.choice([n for n in range(1, size + 1) if size % n == 0]))
            size //= shape[-1]
        return [*shape, size]

    def computed(self, x, depth):
        rng, call = self.rng, self.call
        axis = rng.randrange(max(x.ndim, 1))
        some = rng.sample(range(x.ndim), rng.randint(0, x.ndim))
        n = x.shape[axis] if x.ndim else 1
        stretched = [rng.choice((size, size, 1)) for size in x.shape[rng.randint(0, x.ndim) :]]
        choices = [
            lambda: call(rng.choice(("tanh", "negative", "sigmoid", "gelu", "silu", "relu", "identity")), x),
            lambda: call(rng.choice(("add", "subtract", "multiply", "maximum")), x, self.like(stretched)),
            lambda: call(rng.choice(("add", "subtract", "multiply")), self.like(x.shape), x),
            lambda: call(rng.choice(("add", "multiply", "divide")), x, rng.choice((0.5, 2.0, 3))),
            lambda: call("where", self.like(x.shape) > 0.1, x, rng.choice((0.0, 1.0, self.like(x.shape)))),
            lambda: x @ self.like((*x.shape[-1:], self.size())),
            lambda: call("einsum", x, self.like(x.shape), equation="...i,...i->..."),
            lambda: call(rng.choice(("sum", "sum", "mean", "max", "min")), x, axis=some, keepdims=rng.random() < 0.5),
            lambda: call("prod", call("tanh", x), axis=axis),
            lambda: call("argmax", x + self.input(x.shape), axis=axis).astype("f32"),
            lambda: x.reshape(self.regrouped(x.type.size)),
            lambda: x.transpose(rng.sample(range(x.ndim), x.ndim)),
            lambda: x.broadcast_to((self.size(), *x.shape)),
            lambda: call("concat", x, self.like(x.shape), axis=axis),
            lambda: call("split", x, sections=[rng.randint(1, max(n - 1, 1))], axis=axis),
            lambda: call("slice", x, axis=axis, start=rng.randrange(n), step=rng.choice((1, 2, -1))),
            lambda: call("pad", x, widths=[(rng.randrange(2), 0) for _ in x.shape], value=rng.choice((0, 1))),
            lambda: call(rng.choice(("cumsum", "flip", "softmax", "log_softmax")), x, axis=axis),
            lambda: call("roll", x, shift=1, axis=axis),
            lambda: call("layer_norm", x, self.like(x.shape[-1:]), self.like(x.shape[-1:]), eps=0.1),
            lambda: call("rms_norm", x, self.like(x.shape[-1:]), eps=0.1),
            lambda: call("embedding", x, self.indices([self.size()], x.shape[0] if x.ndim else 1)),
            lambda: call("take_along_axis", x, self.indices(x.shape, n), axis=axis),
            lambda: call("cross_entropy", x, self.indices(x.shape[:-1], x.shape[-1] if x.ndim else 1)),
            lambda: call("dropout", x, rate=0.3, seed=rng.randrange(9)),
            lambda: x + call("arange", size=x.shape[-1] if x.ndim else 1, dtype="f32"),
            lambda: call("attention", x, *[self.like(x.shape)] * 2, causal=rng.random() < 0.5),
            lambda: call("conv", x, self.like((self.size(), *x.shape[1:2], 2)), padding=1),
            lambda: call("max_pool", x, size=2),
            lambda: self.resharded(x),
            lambda: self.resharded(x),
        ]
        if self.control and depth < 2:
            choices += [lambda: self.branch(x, depth), lambda: self.loop(x, depth), lambda: self.write(x)] * 2
        return rng.choice(choices)()

    def resharded(self, x):
        (value,) = self.builder.emit(lookup("reshard"), [x.value], types=[x.type.laid_out(self.layout(x.ndim))])
        if x.value in self.weights:
            self.weights.add(value)
        return self.builder.sym(value)

    def write(self, x):
        target = self.like(x.shape)
        return x if target.value in self.weights else self.call("assign_out_", x, target)

    def body(self, like, depth, args=()):
        """A region's ops, and a result in the shape of `like` that depends on them."""
        outer = list(self.pool)
        with self.builder.region() as ops:
            self.pool += args
            last = self.grow(self.rng.randint(1, 3), depth + 1)
            result = self.call("tanh", (last if last.shape == like.shape else self.call("mean", last)) + like)
        self.pool = outer
        return ops, result.value

    def branch(self, x, depth):
        condition = self.call("mean", self.rng.choice(self.pool)) > 0.05
        regions = tuple(Block(tuple(ops), (value,)) for ops, value in (self.body(x, depth) for _ in range(2)))
        return self.builder.sym(self.builder.emit(lookup("if"), [condition.value], regions=regions)[0])

    def loop(self, x, depth):
        builder, trips = self.builder, self.rng.randrange(4)
        zero = self.call("full", shape=(), value=0, dtype="i64")
        count, carried = (builder.sym(builder.value(first.type.bare)) for first in (zero, x))
        ops, value = self.body(carried, depth, [carried])
        with builder.region() as counting:
            following = count + 1
            yields = ((following < trips).value, following.value, value)
        body = Block((*ops, *counting), yields, (count.value, carried.value))
        return builder.sym(
            builder.emit(lookup("while"), [(zero < trips).value, zero.value, x.value], regions=(body,))[1]
        )

    def annotate_last(self, y):
        """Annotates the result of the last op, as a user might."""
        op = self.builder.ops[-1]
        if op.results != (y.value,) or op.kind.is_reshard:
            return y
        annotated = Value(y.value.name, y.type.laid_out(self.layout(y.ndim)))
        self.builder.ops[-1] = op.replace(results=(annotated,))
        return self.builder.sym(annotated)

    def grow(self, count, depth=0):
        while count:
            before, x = len(self.builder.ops), self.rng.choice(self.pool[-3:])
            try:
                y = self.computed(x, depth)
            except IllFormed:
                continue
            if 0 < y.type.size <= 600 and y.ndim <= 4 and len(self.builder.ops) > before:
                writes = self.builder.ops[-1].kind.writes is not None
                self.pool.append(self.annotate_last(y) if self.rng.random() < 0.15 and not writes else y)
                count -= 1
        return self.pool[-1]

    def program(self):
        rng = self.rng
        first = self.input([self.size() for _ in range(rng.randint(1, 3))])
        self.pool.append(first)
        self.grow(rng.randint(2, 8))
        plan = {}
        if self.train:
            loss = sum(self.call("mean", self.call("tanh", x)) for x in (self.call("sin", first), *self.pool[-2:]))
            outputs = [Output("loss", loss.value)]
            optimizer = rng.choice(({"kind": "sgd"}, {"kind": "sgd", "momentum": 0.9}, {"kind": "adamw", "eps": 0.1}))
            plan = {"train": {"loss": "loss", "optimizer": {"lr": 0.5, **optimizer}}}
            if rng.random() < 0.5:
                plan["train"]["clip_norm"] = 0.1
        else:
            outputs = [
                Output(f"out{index}", x.value, self.layout(x.ndim) if rng.random() < 0.5 else None)
                for index, x in enumerate((self.pool[-1], rng.choice(self.pool)))
            ]
        inputs, ops = tuple(self.inputs), tuple(self.builder.ops)
        return Program("random", inputs, ops, tuple(outputs), self.mesh, plan=Plan.of(plan))


def random_program(rng, control=False, train=False, even=False, wide=False):
    return Generator(rng, control, train, even, wide).program()
