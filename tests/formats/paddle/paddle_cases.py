"""Small Paddle programs, for `record.py` to dump and run. Needs Paddle.

A case is a function and a description of each of its inputs. A shape stands for floats that are multiples of 1/4,
so that ties and kinks occur; B in a shape is a dynamic batch.
"""

from functools import partial
from typing import NamedTuple

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.incubate.nn.functional import swiglu

B = -1


class Spec(NamedTuple):
    """Whole numbers from `low` up to `high`, times `unit`."""

    shape: tuple
    low: int = -12
    high: int = 13
    unit: float = 0.25
    dtype: str = "float32"


class Case(NamedTuple):
    """`mode` is "grad" (outputs and gradients), "forward", or a function that makes an optimizer.

    Where Paddle cannot run its own program, the values come from `twin`, which computes the same in another way.
    """

    build: object
    inputs: tuple
    mode: object
    twin: object = None


def positive(*shape):
    return Spec(shape, 1)


def chances(*shape):
    return Spec(shape, 1, 16, 1 / 16)


def ints(high, *shape, low=0, dtype="int64"):
    return Spec(shape, low, high, 1, dtype)


def flags(*shape):
    return ints(2, *shape, dtype="bool")


CASES = {}


def case(name, build, *inputs, mode="grad", twin=None):
    assert name not in CASES
    CASES[name] = Case(build, tuple(x if isinstance(x, Spec) else Spec(x) for x in inputs), mode, twin)


def forward(name, build, *inputs):
    case(name, build, *inputs, mode="forward")


def layer(name, make, *inputs, training=False, mode="grad"):
    def build(*xs):
        module = make()
        module.train() if training else module.eval()
        return module(*xs)

    case(name, build, *inputs, mode=mode)


X, ROW, SEQUENCE, IMAGE, VOLUME = (B, 6), (6,), (B, 4, 6), (B, 4, 5, 6), (B, 2, 3, 4, 4)
LAST = (B, 5, 6, 4)

for name in [
    "abs",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "exp",
    "expm1",
    "floor",
    "neg",
    "round",
    "sign",
    "sin",
    "sinh",
    "square",
    "tan",
    "tanh",
    "trunc",
    "atan",
    "assign",
    "stanh",
]:
    case(name, getattr(paddle, name), X)
for name in ["log", "log1p", "log2", "log10", "sqrt", "rsqrt", "reciprocal"]:
    case(name, getattr(paddle, name), positive(*X))
for name in ("asin", "acos"):
    case(name, getattr(paddle, name), chances(*X))
for name in [
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "swish",
    "gelu",
    "elu",
    "celu",
    "selu",
    "leaky_relu",
    "hardtanh",
    "hardsigmoid",
    "hardswish",
    "hardshrink",
    "softshrink",
    "tanhshrink",
    "thresholded_relu",
    "softplus",
    "log_sigmoid",
    "mish",
    "softsign",
    "softmax",
    "log_softmax",
    "glu",
    "normalize",
]:
    case(name, getattr(F, name), Spec((B, 24), -8, 15, 0.5))
for name in ["add", "subtract", "multiply", "maximum", "minimum"]:
    case(name, getattr(paddle, name), Spec(SEQUENCE, -3, 3), Spec(ROW, -3, 3))
for name in ("divide", "remainder"):
    case(name, getattr(paddle, name), SEQUENCE, positive(*ROW))
case("atan2", paddle.atan2, (2, 6), positive(*ROW))
case("powers", lambda x, y: [x**y, x**3, x**-0.5, 2**y], positive(*X), ROW)
case("scalars", lambda x: [2 - x, x / 3, x * 1, -x, paddle.scale(x, 2.0, 3.0, bias_after_scale=False)], X)
case("gelu_tanh", lambda x: F.gelu(x, approximate=True), X)
case("steep_softplus", lambda x: F.softplus(x, 3, 4), X)
case("maxout", lambda x: F.maxout(x, 2), IMAGE)
case("swiglu", lambda x, y: [swiglu(x, y), swiglu(x)], X, X)
case("clip", lambda x: [paddle.clip(x, -1, 1.5), paddle.clip(x, min=0.0)], SEQUENCE)
case("where", lambda x, y: [paddle.where(x > y, x, y), x.masked_fill(y > 0, -1e4)], SEQUENCE, SEQUENCE)
case("lerp", lambda x, y: paddle.lerp(x, y, 0.25), X, X)
case("cast", lambda x: [x.astype("float64") * 2, x.astype("int32"), x.astype("bool")], X)
case("add_n", lambda x, y: paddle.add_n([x, y, x]), X, X)
case("detach", lambda x: x.detach() * x, X)
forward("comparisons", lambda x, y: [x == y, x != y, x < y, x <= 1, x > 0.25, x >= y], SEQUENCE, ROW)
forward("logic", lambda a, b: [a & b, a | b, a ^ b, ~a, a.logical_and(b), a.any(1), a.all()], flags(*X), flags(*X))
forward(
    "integers",
    lambda i: [i // 4, i % 4, i * 3 + 1, i / 2, i.sum(), i**2, i.clip(min=2)],
    ints(9, *X, low=-9, dtype="int32"),
)
forward("integer_scale", lambda i: paddle.scale(i, 2.5, 1.5), ints(9, *X, low=-9))
forward("specials", lambda x: [(1 / x).isinf(), x.log().isnan(), x.log().isfinite()], Spec(SEQUENCE, -2, 3))
forward("rrelu", lambda x: F.rrelu(x, training=False), X)
case("dropout_off", lambda x: [F.dropout(x, 0.25, training=False, mode=m) for m in DROPOUT_MODES], X)
DROPOUT_MODES = ("upscale_in_train", "downscale_in_infer")
layer("prelu", lambda: nn.PReLU(), IMAGE)
layer("prelu_channels", lambda: nn.PReLU(4), IMAGE)
layer("prelu_last", lambda: nn.PReLU(4, data_format="NHWC"), LAST)

forward("far_hyperbolic", lambda x: [x.sinh().log(), x.cosh().log()], Spec(X, 350, 357))
case("arcs_at_the_ends", lambda x: x.asin() - x.acos(), Spec(X, -2, 3, 0.5))
forward("nearly_equal", lambda x: [x * 1e-20 == 0, x * 1e-20 != 0, x * 1e-8 == 0], X)
forward("wrapped_bound", lambda i: [i > 300, i == 256], ints(99, *X, dtype="uint8"))
forward("rounded_half", lambda x: (x / 10).astype("float16") == paddle.full([1], 0.1, "float16"), Spec(X, 3, 6))
forward("absent_bound", lambda i: i.clip(max=1), ints(-(2**31) + 9, *X, low=-(2**31), dtype="int32"))
forward("whole_linspace", lambda x: paddle.linspace(0, 100, 23, "int32"), X)
case("tied_norms", lambda x: [paddle.norm(x, p, 1) for p in (float("inf"), -float("inf"))], Spec(X, -2, 3))
forward("unread_addend", lambda x: paddle.addmm((-x.exp()).log()[:, :2], x, x.T, beta=0.0), (2, 6))
case("scalars_along_an_axis", lambda x: [F.softmax(x), F.log_softmax(x), x.cumsum(0), x.sort(), *x.topk(1)], ())
case("fewer_indices", lambda x, i: x.take_along_axis(i, 0, broadcast=False), (3, 4), ints(3, 2, 1))
forward("empty_indices", lambda x, i, none: [
    x.scatter(i, x[:0]), x.put_along_axis(none.T[:, :1], x[:0], 0), x.gather_nd(none), *x[:0].split(2),
    paddle.norm(x[:0], float("inf"), 0),
], (2, 3), ints(2, 0), ints(2, 2, 0))  # fmt: skip

case("matmul", lambda x, w, v: [x @ w, x @ v, v @ w, paddle.matmul(x, x, True), paddle.matmul(w, x, True, True)],
     SEQUENCE, (6, 3), ROW)  # fmt: skip
case("bmm", paddle.bmm, SEQUENCE, (B, 6, 2))
case("dot_mv", lambda x, v: [paddle.dot(x, x), paddle.mv(x, v), paddle.outer(v, v)], X, ROW)
case("addmm", lambda c, x, w: paddle.addmm(c, x, w, 0.5, 2.0), (1, 3), (2, 6), (6, 3))
case("einsum", lambda x, y: paddle.einsum("bij,bkj->bik", x, y), SEQUENCE, (B, 3, 6))
layer("linear", lambda: nn.Linear(6, 3), SEQUENCE)
layer("bilinear", lambda: nn.Bilinear(6, 6, 3), X, X, mode="forward")

for name in ["sum", "mean", "max", "min", "amax", "amin", "logsumexp", "var", "std"]:
    reduce = getattr(paddle, name)
    case(name, lambda x, f=reduce: [f(x), f(x, -1), f(x, [0, 2], keepdim=True)], Spec((B, 2, 3), -3, 4))
case("prod", lambda x: [x.prod(), x.prod(1)], positive(B, 3))
case("norms", lambda x: [paddle.norm(x, p, 1) for p in (1, 2, 3, float("inf"))] + [paddle.norm(x)], X)
case("cumsum", lambda x: [x.cumsum(1), x.cumsum()], SEQUENCE)
forward("argmax", lambda x: [x.argmax(), x.argmax(1), x.argmin(-1, keepdim=True, dtype="int32")], SEQUENCE)
case("topk", lambda x: [*paddle.topk(x, 2), *paddle.topk(x, 3, 1, largest=False)], Spec(SEQUENCE, -999, 999, 1 / 64))
case("sort", lambda x: [x.sort(1, descending=True), x.argsort()], Spec(SEQUENCE, -999, 999, 1 / 64))
case("distances", lambda x, y: [F.cosine_similarity(x, y), F.pairwise_distance(x, y), paddle.dist(x, y)], X, X)

case(
    "reshape",
    lambda x: [x.reshape([0, -1]), x.reshape([paddle.shape(x)[0], 6, 4]), x.flatten(), x.flatten(1)],
    SEQUENCE,
)
case("squeeze", lambda x: [x.squeeze(), x.squeeze([1, 2]), x.unsqueeze([0, -1])], (2, 1, 3, 1))
case("transpose", lambda x: [x.transpose([2, 0, 1]), x.T, x.moveaxis(0, -1)], SEQUENCE)
case("expand", lambda x, v: [v.expand([3, -1]), v.expand_as(x), v.tile([2, 2]), x.tile([3])], (2, 6), ROW)
case("repeat", lambda x: [x.repeat_interleave(2, 1), x.flip([0, -1]), x.roll(2, 1), x.roll(-3)], SEQUENCE)
case("concat", lambda x, y: [paddle.concat([x, y, x], -1), paddle.stack([x, y], -1), paddle.stack([x], 1)], X, X)
case("split", lambda x: [*x.split([1, -1, 2], 2), x.chunk(2, 1)[1], *x.unbind(1), *x.unstack(-1)], SEQUENCE)
case("meshgrid", lambda a, b: list(paddle.meshgrid(a, b)), (2,), (3,))
case("triangles", lambda x: [x.tril(), x.triu(1), x.tril(-1)], SEQUENCE)
case("pixels", lambda x: [F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)], (2, 4, 2, 4))
case("slices", lambda x: [x[:, -1], x[0], x[..., 1:4], x[:, None, 1:], x[-1, -2], x[:, :-1, -3:]], SEQUENCE)
case("strided", lambda x: [x[..., ::2], x[:, ::-1], x[:, 1, 4:0:-2], x[..., -2::-3], x[:, -1, 1::2]], SEQUENCE)
case("dynamic_slice", lambda x, table: x + table[: paddle.shape(x)[0]] / paddle.shape(x)[0], X, (5, 6))
case("fancy_index", lambda x, i: [x[i], x[:, i], x[i, i]], (4, 4, 2), ints(4, 3, low=-4))
case("setitem", lambda x, v: set_items(x * 2, v), SEQUENCE, (3,))
case("gather", lambda x, i: [x.gather(i, 1), x.index_select(i, 2), x.transpose([1, 0, 2]).gather(i)],
     SEQUENCE, ints(4, 5))  # fmt: skip
case("gather_nd", paddle.gather_nd, (3, 3, 2), ints(3, 4, 2, low=-3))
case("take_along_axis", lambda x, i: [x.take_along_axis(i, 1), x.index_sample(i)], (2, 6), ints(6, 2, 4))
case("scatter", lambda x, i, u: [x.scatter(i, u), x.scatter(i, u, False)], (5, 2), ints(3, 4), (4, 2))
case("scatter_nd_add", paddle.scatter_nd_add, (3, 3, 2), ints(3, 5, 2), (5, 2))
case("index_add", lambda x, i, u: x.index_add(i, 1, u), (2, 4), ints(4, 3), (2, 3))
case("put_along_axis", lambda x, i, u: [x.put_along_axis(i, u, 1, r) for r in ("assign", "add")],
     (2, 4), ints(4, 2, 3), (2, 3))  # fmt: skip
forward("one_hot", lambda i: [F.one_hot(i, 5), F.sequence_mask(i, 6), F.label_smooth(F.one_hot(i, 5))], ints(5, B, 3))
forward("creation", lambda x: [
    paddle.arange(paddle.shape(x)[0]), paddle.arange(1, 3, 0.5), paddle.zeros([paddle.shape(x)[0], 2]),
    paddle.ones_like(x), x.numel(),
    paddle.eye(2, 3), paddle.linspace(0, 1, 5), paddle.to_tensor([[1.5, 2], [3, 4]]), paddle.full([2], -float("inf")),
], X)  # fmt: skip
layer("embedding", lambda: nn.Embedding(5, 3), ints(5, B, 4))
layer("embedding_padded", lambda: nn.Embedding(5, 3, padding_idx=-2), ints(5, B, 9))


def set_items(x, v):
    x[:, 1] = 7.0
    x[0, ::2, 1:4] = v
    x[-1, -1, ::-2] = v
    return x


for mode in ("constant", "reflect", "replicate", "circular"):
    case(f"pad_{mode}", lambda x, m=mode: F.pad(x, [1, 2, 2, 0], m, 0.5), (B, 2, 3, 4))
case("pad_all", lambda x: [F.pad(x, [0, 1, 2, 0, 1, 1], value=2.0), F.pad(x, [1, 2], data_format="NLC")], SEQUENCE)
for mode, shape in {"nearest": (B, 1, 5, 3), "bilinear": (B, 1, 5, 3), "bicubic": (B, 1, 5, 3), "linear": SEQUENCE,
                    "trilinear": (B, 1, 2, 3, 2), }.items():  # fmt: skip
    options = [{"scale_factor": 2}, {"scale_factor": 1.7}, {"size": [3, 7, 1][: len(shape) - 2]}]
    options += [{**options[2], "align_corners": True}, {**options[1], "align_mode": 1}] * (mode[-2:] in "ar ic")
    case(f"interpolate_{mode}", lambda x, m=mode, o=options: [F.interpolate(x, mode=m, **k) for k in o], shape)
case("interpolate_last", lambda x: F.interpolate(x, [2, 7], mode="bilinear", data_format="NHWC"), (B, 3, 4, 2))
for mode in ("nearest", "bilinear", "bicubic"):
    options = [{"size": [1, 4]}, {"size": [2, 1]}, {"size": [1, 1]}, {"scale_factor": [0.3, 0.5]}]
    case(f"one_row_{mode}", lambda x, m=mode, o=options: [F.interpolate(x, mode=m, **k) for k in o], (B, 1, 5, 3))
forward("one_row_linear", lambda x: F.interpolate(x, [1], mode="linear"), SEQUENCE)

layer("conv1d", lambda: nn.Conv1D(4, 2, 3, 2, 1), SEQUENCE)
layer("conv2d", lambda: nn.Conv2D(4, 2, (2, 3), (1, 2), [1, 0, 2, 1], 2), IMAGE)
layer("conv2d_same", lambda: nn.Conv2D(4, 2, 2, 2, "SAME", 2, groups=2), IMAGE)
layer("conv2d_last", lambda: nn.Conv2D(4, 2, 3, padding="VALID", data_format="NHWC"), LAST)
layer("conv2d_depthwise", lambda: nn.Conv2D(4, 8, 3, 2, 1, groups=4, padding_mode="reflect"), IMAGE)
layer("conv3d", lambda: nn.Conv3D(2, 2, 2, 2, 1), VOLUME)
layer("conv1d_transpose", lambda: nn.Conv1DTranspose(4, 2, 3, 2, 1, 1), SEQUENCE)
layer("conv2d_transpose", lambda: nn.Conv2DTranspose(4, 2, 3, 2, 1, 1, groups=2), (B, 4, 2, 3))
layer("conv2d_transpose_same", lambda: nn.Conv2DTranspose(4, 1, 3, 2, "SAME", data_format="NHWC"), (B, 2, 3, 4))
layer("conv2d_transpose_depthwise", lambda: nn.Conv2DTranspose(2, 2, 2, 2, dilation=2, groups=2), (B, 2, 2, 3))
layer("conv3d_transpose", lambda: nn.Conv3DTranspose(2, 1, 2, 2, 1), (B, 2, 2, 2, 3))
case(
    "conv_transpose_sized",
    lambda x, w: F.conv2d_transpose(x, w, stride=2, output_size=[6, 7]),
    (B, 2, 2, 3),
    (2, 1, 3, 3),
)
case("unfold", lambda x: F.unfold(x, [2, 3], [1, 2], [1, 0, 0, 1]), (B, 2, 3, 4))
case("area", lambda x: F.interpolate(x, [3, 2], mode="area"), (B, 1, 5, 3))
case("long_nearest", lambda x: [F.interpolate(x, [1, n]) for n in (41, 47, 55, 82, 94)], (1, 1, 1, 94))
case("long_scaled", lambda x: [F.interpolate(x, scale_factor=[1, s]) for s in (0.7, 1.1, 1.3, 3.3)], (1, 1, 1, 30))
case("fold", lambda x: F.fold(x, [3, 4], 2, 2, 1), (2, 8, 6))

PLANE = (B, 2, 5, 6)
for kind, pool in {"max": F.max_pool2d, "avg": F.avg_pool2d}.items():
    case(f"{kind}_pool", lambda x, f=pool: [f(x, 2), f(x, 3, 2, 1), f(x, 3, 2, "SAME"), f(x, 2, 1, "VALID")], PLANE)
    case(f"{kind}_pool_ceil", lambda x, f=pool: [f(x, 3, 2, p, ceil_mode=True) for p in (0, 1)], PLANE)
    case(f"{kind}_pool_last", lambda x, f=pool: f(x, 2, 2, [1, 0, 0, 1], data_format="NHWC"), LAST)
case("avg_pool_inclusive", lambda x: [
    F.avg_pool2d(x, 3, 2, p, ceil_mode=c, exclusive=False) for p in (1, [1, 0, 0, 1]) for c in (False, True)
], PLANE)  # fmt: skip
case("pool1d", lambda x: [F.max_pool1d(x, 2), F.avg_pool1d(x, 3, 2, 1), F.adaptive_avg_pool1d(x, 4)], SEQUENCE)
case("pool3d", lambda x: [F.max_pool3d(x, 2), F.avg_pool3d(x, 2, 1), F.adaptive_avg_pool3d(x, 2)], VOLUME)
case("lp_pool", lambda x: [F.lp_pool2d(x, 2, 2), F.lp_pool2d(x, 3, 3, 2, 1, True)], positive(*PLANE))
case("adaptive_avg", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (5, 3), (3, 4), 7)], PLANE)
case("adaptive_max", lambda x: [F.adaptive_max_pool2d(x, size) for size in (1, (3, 4))], PLANE)
case("pool_of_padding", lambda x: [F.max_pool2d(x, 1, 3, ceil_mode=True), F.avg_pool2d(x, 1, 3, ceil_mode=True)],
     (B, 1, 2, 4))  # fmt: skip
case("pool_of_a_part", lambda x: [F.max_pool2d(x, 3), F.avg_pool2d(x, 3, exclusive=False)], (B, 1, 2, 4))
forward("adaptive_infinite", lambda x: F.adaptive_avg_pool1d(1 / x.abs(), 4), Spec((B, 4, 7), -2, 3))

case("batch_norm_of_one", lambda x, w: F.batch_norm(x, paddle.zeros([6]), paddle.ones([6]), w, w, True), (1, 6), ROW)
for training in (False, True):
    suffix = "_training" * training
    layer(f"batch_norm{suffix}", lambda: nn.BatchNorm2D(4), IMAGE, training=training)
    layer(f"batch_norm_flat{suffix}", lambda: nn.BatchNorm1D(6, 0.5), (5, 6), training=training)
    layer(f"batch_norm_last{suffix}", lambda: nn.BatchNorm2D(4, data_format="NHWC"), LAST, training=training)
layer("layer_norm", lambda: nn.LayerNorm([4, 6]), SEQUENCE)
layer("layer_norm_bias", lambda: nn.LayerNorm(6, weight_attr=False), SEQUENCE)
layer("group_norm", lambda: nn.GroupNorm(2, 4), IMAGE)
layer("group_norm_last", lambda: nn.GroupNorm(2, 4, data_format="NHWC"), LAST)
layer("instance_norm", lambda: nn.InstanceNorm2D(4), IMAGE)
layer("local_response_norm", lambda: nn.LocalResponseNorm(3, 0.1), (B, 4, 2, 3))

LABELS = ints(6, B)
case("cross_entropy", lambda x, y: [F.cross_entropy(x, y, ignore_index=2, reduction=r) for r in ("mean", "none")],
     SEQUENCE, ints(6, B, 4))  # fmt: skip
case("cross_entropy_axis", lambda x, y: F.cross_entropy(x, y, axis=1), SEQUENCE, ints(4, B, 1, 6))
case("cross_entropy_weighted", lambda x, y, w: F.cross_entropy(x, y, w.detach()), X, LABELS, positive(6))
case("cross_entropy_soft", lambda x, y: F.cross_entropy(x, y.detach(), soft_label=True), X, chances(*X))
case("cross_entropy_of_chances", lambda x, y: F.cross_entropy(x, y, use_softmax=False), chances(*X), LABELS)
forward("cross_entropy_of_no_chance", lambda x, y: F.cross_entropy(x, y, reduction="none", use_softmax=False),
        Spec((7, 6), 0, 2), ints(6, 7))  # fmt: skip
case("nll_loss", lambda x, y, w: [F.nll_loss(x, y), F.nll_loss(x, y, w.detach(), 1, "sum")], (7, 6), ints(6, 7), ROW)
for name in [
    "mse_loss",
    "l1_loss",
    "smooth_l1_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "kl_div",
    "log_loss",
    "sigmoid_focal_loss",
    "soft_margin_loss",
]:
    shape = (B, 1) if name == "log_loss" else X
    case(name, lambda x, y, n=name: getattr(F, n)(x, y.detach()), chances(*shape), chances(*shape))

layer("attention", lambda: nn.MultiHeadAttention(6, 2), SEQUENCE, SEQUENCE, SEQUENCE, flags(B, 1, 4, 4))
layer("encoder", lambda: nn.TransformerEncoderLayer(6, 2, 4, activation="gelu"), SEQUENCE, (1, 1, 4, 4))
case("sdpa", lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), *[(B, 3, 2, 4)] * 3)
for name, make in {"rnn": nn.SimpleRNN, "lstm": nn.LSTM, "gru": nn.GRU}.items():
    layer(name, lambda m=make: m(2, 2, 2, "bidirect"), (B, 3, 2), training=True)
case("lstm_lengths", lambda x, n: nn.LSTM(2, 3, 1, "bidirect")(x, None, n), (3, 4, 2), ints(5, 3, low=1))
layer("cells", lambda: nn.LSTMCell(6, 2), X)


def transformer(source, target):
    model = nn.Transformer(4, 2, 1, 1, 4, normalize_before=True)
    model.eval()
    return model(source, target, tgt_mask=model.generate_square_subsequent_mask(3))


forward("transformer", transformer, (B, 2, 4), (B, 3, 4))


def branch(x, w):
    return paddle.static.nn.cond(
        x.mean() > 0, lambda: (x @ w).tanh().reshape([-1, 3]), lambda: (x * 2).reshape([-1, 3])
    )


def repeat(count, step, x):
    start = paddle.full([1], 0, "int64")
    return paddle.static.nn.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, step(i, h)), [start, x])[1]


def unrolled(count, step, x):
    for index in range(count):
        x = step(index, x)
    return x


def branch_in_loop(x, w):
    return repeat(3, lambda i, h: paddle.static.nn.cond(i == 1, lambda: (h @ w).tanh(), lambda: h.sin() * h), x)


def loop_in_branch(x, w, repeat=repeat):
    return paddle.static.nn.cond(x.mean() > 0, lambda: repeat(2, lambda i, h: (h @ w).tanh(), x), lambda: x * w[0])


def branch_in_branch(x, w):
    return paddle.static.nn.cond(w.mean() > 0, lambda: branch(x, w).exp(), lambda: branch(-x, w))


def loop_in_loop(x, w, repeat=repeat):
    return repeat(2, lambda i, h: repeat(3, lambda j, k: (k @ w).tanh(), h.cos()).sin(), x)


def loop_with_vectors(x, w):
    return repeat(2, lambda i, h: paddle.concat((h @ w).tanh().split(2, 1)[::-1], 1), x)


def overwritten(x):
    copy, zeros = x.clone(), paddle.zeros([2, 6])
    same = copy * 1
    paddle.assign(x + zeros + 1, zeros)
    paddle.assign(zeros * 2, copy)
    return [same + 0.5, zeros + copy, x * 3]


for build in (branch, branch_in_loop, branch_in_branch, loop_with_vectors):
    case(build.__name__, build, Spec((2, 6), -2, 6), Spec((6, 6), -2, 4))
case("other_branch", branch_in_branch, Spec((2, 6), -2, 6), Spec((6, 6), -4, 2))
case("loop_skipped", loop_in_branch, Spec((2, 6), -6, 2), (6, 6))
for build in (loop_in_branch, loop_in_loop):
    case(build.__name__, build, Spec((2, 6), -2, 6), Spec((6, 6), -2, 4), twin=partial(build, repeat=unrolled))
forward("overwritten", overwritten, (2, 6))


def scaled_step(x, y, scale, good, bad, stop=False):
    """The gradients overflow where y is 0."""
    grads, state = [x * 1, x / y], [paddle.assign(each) for each in (scale, good, bad)]
    _, found = paddle._C_ops.check_finite_and_unscale_(grads, state[0])
    paddle._C_ops.update_loss_scaling_(grads, found, *state, 3, 2, 2.0, 0.25, stop)
    return [found, *(each + 0 for each in (*grads, *state))]


def loss_scaling(x, y, scale, zero):
    """Each count of good and of bad steps, a scale that cannot grow and one that cannot shrink, and a frozen state."""
    counts = [(zero + good, zero + bad) for good, bad in ((0, 0), (1, 0), (2, 0), (0, 1))]
    steps = [scaled_step(x, y, scale, *count) for count in counts]
    limits = [scaled_step(x, y, scale * 0 + limit, zero + 2, zero + 1) for limit in (2.0, 3e38)]
    return [steps, limits, scaled_step(x, y, scale, zero + 2, zero + 1, stop=True)]


for name, divisor in (("loss_scaling", positive(6)), ("loss_scaling_overflow", Spec((6,), 0, 2))):
    forward(name, loss_scaling, Spec((6,), 1), divisor, Spec((1,), 32, 64), ints(1, 1, dtype="int32"))

OPTIMIZERS = {
    "sgd": lambda: paddle.optimizer.SGD(0.1, weight_decay=0.1, grad_clip=nn.ClipGradByNorm(0.5)),
    "momentum": lambda: paddle.optimizer.Momentum(0.1, weight_decay=0.1),
    "nesterov": lambda: paddle.optimizer.Momentum(0.1, use_nesterov=True),
    "adam": lambda: paddle.optimizer.Adam(0.1, grad_clip=nn.ClipGradByGlobalNorm(0.5)),
    "adamw": lambda: paddle.optimizer.AdamW(0.1, weight_decay=0.5),
    "amsgrad": lambda: paddle.optimizer.AdamW(0.1, weight_decay=0.5, amsgrad=True),
}
for name, optimizer in OPTIMIZERS.items():
    layer(f"step_{name}", lambda: nn.Linear(6, 2), X, mode=optimizer)
