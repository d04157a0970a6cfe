"""Uses of every op that computes. The tests of values, factor rules and gradients all run over this table."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import ircli.ops
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import REGISTRY, Builder, Input, Literal, Output, Program, TensorType, dtypes
from ircli.runtime import run_program
from ircli.verify.rules.trials import Trial
from ircli.verify.rules.uses import Use


class Tensor(NamedTuple):
    shape: tuple
    dtype: str
    low: float
    high: float

    def draw(self, rng):
        if dtypes.is_float(self.dtype):
            return rng.uniform(self.low, self.high, self.shape).astype(numpy_dtype(self.dtype))
        return rng.integers(self.low, self.high, self.shape).astype(numpy_dtype(self.dtype))


def real(*shape):
    return Tensor(shape, "f64", -2, 2)


def positive(*shape):
    return Tensor(shape, "f64", 0.2, 0.9)


def whole(*shape, low=-9, high=10, dtype="i32"):
    return Tensor(shape, dtype, low, high)


def ids(*shape, below):
    return Tensor(shape, "i64", 0, below)


def truth(*shape):
    return Tensor(shape, "bool", 0, 2)


class Example:
    """Operands are tensors to draw, arrays, or numbers that stand as literals."""

    def __init__(self, *operands, **attrs):
        self.operands, self.attrs = operands, attrs

    def draw(self, seed=0):
        rng = np.random.default_rng(seed)
        return [x.draw(rng) if isinstance(x, Tensor) else x for x in self.operands]

    def trial(self, kind):
        operands = self.draw()
        return Trial(Use.of(Applied(kind, operands, self.attrs).op), operands, tolerance=1e-10)


E = Example
UNARY = [E(real(3, 5)), E(real()), E(real(0, 2))]
ON_POSITIVES = [E(positive(3, 5)), E(positive()), E(whole(4, low=1, dtype="i8"))]
BINARY = [
    E(real(3, 5), real(3, 5)),
    E(real(2, 1, 5), real(3, 1)),
    E(real(4), 0.5),
    E(2, real()),
    E(real(0, 3), real(1)),
]
INTEGERS = [E(whole(3, 4), whole(4, low=1, dtype="i64")), E(whole(5), -2), E(whole(5), real(5))]
TRUTHS = [E(truth(3, 4), truth(4)), E(truth(5), True)]
REDUCING = [
    E(real(3, 4, 5), axis=1),
    E(real(3, 4, 5), axis=[0, -1], keepdims=True),
    E(real(3, 4)),
    E(real()),
    E(real(0, 3), axis=1),
    E(whole(3, 4, low=-3, high=4), axis=0),
    E(truth(3, 4), axis=-1),
]
OF_NOTHING = [E(real(3, 0), axis=1), E(whole(0, 2), axis=0), E(truth(0))]
LABELS = np.array([[1, -100, 4], [-100, -100, 0]])
BLIND_ROW = np.array([[True, False, True, True], [False] * 4, [True, True, False, False]])
ADAM = (real(3, 4), real(3, 4), real(3, 4), positive(3, 4), positive(), positive(), positive())

EXAMPLES = {
    **dict.fromkeys(("add", "multiply", "maximum", "minimum"), BINARY + INTEGERS + TRUTHS),
    **dict.fromkeys(("subtract", "divide", "floor_divide", "remainder", "arctan2"), BINARY + INTEGERS),
    **dict.fromkeys(
        ("greater", "greater_equal", "less", "less_equal", "equal", "not_equal"),
        (*BINARY, *INTEGERS, E(whole(9, low=0, high=3), 1), E(np.array([156, 3], np.uint8), -100)),
    ),
    **dict.fromkeys(("logical_and", "logical_or", "logical_xor"), (*TRUTHS, E(whole(6, low=-1, high=2), real(6)))),
    **dict.fromkeys(("bitwise_and", "bitwise_or", "bitwise_xor"), TRUTHS + INTEGERS[:2]),
    **dict.fromkeys(("logical_not", "invert"), (E(truth(3, 4)), E(whole(6, low=-1, high=2)))),
    **dict.fromkeys(
        (
            *("identity", "stop_gradient", "negative", "abs", "sign", "floor", "ceil", "round", "square", "relu"),
            *("exp", "expm1", "sin", "cos", "tanh", "sigmoid", "erf", "gelu", "gelu_tanh", "silu"),
        ),
        (*UNARY, E(whole(4, dtype="i8"))),
    ),
    "lost_gradient": [E(real(3, 4), cause="erased")],
    **dict.fromkeys(("sqrt", "rsqrt", "log", "log1p"), ON_POSITIVES),
    "power": [
        E(positive(3, 4), real(4)),
        E(real(5), 2),
        E(real(5), 3.0),
        E(positive(5), -0.5),
        E(real(5), 0),
        E(real(5), 1),
        E(2.0, real(5)),
        E(real(6), whole(6, low=0, high=4)),
        E(whole(5), whole(5, low=0, high=4)),
    ],
    "where": [E(truth(3, 1), real(3, 4), real(4)), E(truth(5), real(5), 0.0), E(truth(), 1, whole(3))],
    "cast": [
        E(real(3, 4), dtype="i32"),
        E(real(4), dtype="f64"),
        E(Tensor((4,), "f32", -2, 2), dtype="f64"),
        E(whole(6, low=-1, high=2), dtype="bool"),
        E(truth(4), dtype="f64"),
    ],
    "full": [E(shape=[3, 4], value=0.1, dtype="f64"), E(shape=[], value=True, dtype="bool"), E(shape=[0], value=1)],
    "arange": [E(size=5), E(size=4, offset=-2, dtype="f64"), E(size=0)],
    "constant": [E(values=[1, 2.5, 3, 4], shape=[2, 2], dtype="f64"), E(values=[], shape=[0, 2], dtype="i32")],
    "matmul": [
        E(real(3, 4), real(4, 5)),
        E(real(2, 3, 4), real(4, 5)),
        E(real(2, 1, 3, 4), real(3, 4, 2)),
        E(real(4), real(2, 4, 5)),
        E(real(2, 3, 4), real(4)),
        E(real(4), real(4)),
        E(real(2, 3, 0), real(0, 2)),
        E(real(3, 1), real(1, 2)),
        E(whole(3, 4), whole(4, 2)),
    ],
    "linear": [
        E(real(2, 3, 4), real(5, 4)),
        E(real(2, 3, 4), real(5, 4), real(5)),
        E(real(4), real(1, 4), real(1)),
        E(real(3, 0), real(2, 0), real(2)),
        E(whole(3, 4), whole(2, 4), real(2)),
    ],
    "einsum": [
        E(real(2, 3, 4), real(2, 4, 5), equation="bij,bjk->bki"),
        E(real(3, 4), real(4, 5), real(5, 2), equation="ij,jk,kl"),
        E(real(2, 3, 4), real(1, 4, 2), equation="...ij,...jk->...ik"),
        E(real(3, 3, 2), real(2, 4), equation="iij,jk->ik"),
        E(real(3, 3), equation="ii"),
        E(real(3, 4), equation="ij->j"),
        E(real(3, 4), real(5), equation="ij,k->ik"),
        E(real(3, 1), real(4, 2), equation="ij,jk->ik"),
        E(real(1, 1), real(3), equation="ii,i->i"),
        E(real(), real(3), equation=",i->i"),
        E(real(3, 0), real(0, 2), equation="ij,jk->ik"),
    ],
    **dict.fromkeys(("sum", "prod", "max", "min"), REDUCING + OF_NOTHING),
    **dict.fromkeys(("mean", "argmax", "argmin"), REDUCING),
    "cumsum": [E(real(3, 4), axis=1), E(real(3, 4)), E(real()), E(truth(2, 5), axis=-1), E(real(0, 2), axis=0)],
    "reshape": [
        E(real(4, 6), shape=[24]),
        E(real(3, 8), shape=[3, 2, -1]),
        E(real(4, 6), shape=[6, 4]),
        E(real(2, 3, 4), shape=[3, 2, 4]),
        E(real(8, 1, 3), shape=[2, 12, 1]),
        E(real(6, 10, 4), shape=[4, 15, 2, 2]),
        E(real(1), shape=[]),
        E(real(0, 4), shape=[2, 0, 2]),
    ],
    "transpose": [E(real(2, 3, 4), axes=[1, 2, 0]), E(real(2, 3)), E(real())],
    "broadcast_to": [E(real(3, 1), shape=[2, 3, 4]), E(real(), shape=[3]), E(real(1, 2), shape=[0, 2])],
    "concat": [E(real(3, 2), real(3, 0), real(3, 4), axis=1), E(real(2, 3), real(2, 3)), E(whole(2), real(3))],
    "split": [E(real(3, 6), sections=3, axis=1), E(real(7, 2), sections=[2, 2, -1]), E(real(4), sections=1)],
    "slice": [
        E(real(7, 3), start=1, stop=6, step=2),
        E(real(3, 7), axis=1, start=-2, step=-3),
        E(real(3, 4), axis=1),
        E(real(3, 4), step=-1),
        E(real(3, 4), start=2, stop=1),
        E(real(3, 12), axis=1, start=1, step=2),
        E(real(12, 2), start=-11, stop=-1, step=3),
    ],
    "pad": [
        E(real(3, 4), widths=[[0, 0], [1, 2]]),
        E(real(3, 2), widths=[1, 2], value=1.5),
        E(real(3, 4), widths=[[1, 0], [0, 0]], interior=[2, 0]),
        E(real(0, 2), widths=[[1, 1], [0, 0]], interior=[1, 0]),
        E(real(3, 6), widths=[[0, 0], [1, 1]], interior=[0, 2]),
        E(real(4, 2), widths=[[0, 1], [0, 0]], interior=[1, 0], value=2),
    ],
    "join_slices": [
        E(real(3, 6), axis=1, starts=[-1, 2, 9], lengths=[5, 5, 1]),
        E(real(2, 3), starts=[-1, -4], lengths=[5, 2], value=1.5),
    ],
    "flip": [E(real(3, 4), axis=1), E(real(3, 4)), E(real())],
    "roll": [E(real(3, 5), shift=2, axis=1), E(real(3, 4), shift=-5), E(real(2, 3, 4), shift=[1, -1], axis=[2, 1])],
    "embedding": [
        E(real(7, 4), ids(2, 5, below=7)),
        E(real(5), ids(below=5)),
        E(real(4, 2, 3), ids(9, below=9), offset=3),
        E(real(5, 2), 3),
        E(truth(5, 2), ids(4, below=5)),
        E(real(5, 2), ids(0, below=5)),
    ],
    "segment_sum": [
        E(real(2, 5, 3), ids(2, 5, below=7), size=7),
        E(real(9), ids(9, below=9), size=4, offset=3),
        E(real(3), ids(below=4), size=4),
        E(real(0, 3), ids(0, below=2), size=2),
    ],
    "take_along_axis": [
        E(real(3, 7), ids(3, 4, below=7)),
        E(real(5, 1, 3), ids(4, 2, 1, below=5), axis=0),
        E(real(3, 4), ids(3, 6, below=9), offset=2),
        E(truth(3, 5), ids(3, 2, below=5)),
    ],
    **dict.fromkeys(("left_shift", "right_shift"), (E(whole(3, 4), whole(4, low=0)), E(whole(5, dtype="i64"), 3))),
    "bitcast": [E(whole(3, 4), source="i32", target="u32"), E(whole(4, low=1), source="i32", target="f32")],
    "erfc": UNARY,
    "erfinv": [E(Tensor((3, 5), "f64", -0.9, 0.9)), E(positive())],
    "reduce_along_axis": [
        E(real(3, 7), ids(3, 7, below=3), size=3, reduce="prod"),
        E(whole(6, 2), ids(6, 1, below=9), axis=0, size=4, offset=2, reduce="max"),
        E(real(2, 4), np.array([[0, 1, 1, 0]]), size=2, reduce="min"),
    ],
    "route.count": [E(ids(2, 5, below=4), size=4)],
    "route.sort": [E(real(2, 3, 4), ids(2, 3, below=3)), E(real(6), ids(6, below=2))],
    "route.unsort": [E(real(6, 4), ids(2, 3, below=3)), E(real(6), ids(6, below=2))],
    "route.ids": [E(ids(6, below=3), members=2, shape=[2, 7])],
    "gather_matmul": [
        E(real(2, 3, 4), real(3, 4, 2), ids(2, 3, below=3)),
        E(real(5, 3), real(4, 3, 2), ids(5, below=4)),
        E(real(6, 2), real(3, 2, 3), ids(6, below=7), offset=2),
    ],
    "segment_matmul": [
        E(real(2, 3, 4), real(2, 3, 2), ids(2, 3, below=3), size=3),
        E(real(5, 3), real(5, 2), ids(5, below=4), size=4),
        E(real(6, 2), real(6, 3), ids(6, below=7), size=3, offset=2),
    ],
    "sum_along_axis": [
        E(real(3, 6), ids(3, 6, below=4), size=4),
        E(real(5, 3), ids(5, 1, below=4), axis=0, size=4),
        E(real(3, 6), ids(3, 6, below=9), size=4, offset=2),
    ],
    "argsort": [
        E(real(3, 5)),
        E(whole(9, 2, low=0, high=3), axis=0, descending=True),
        E(np.array([1, math.nan, 0, 1]), descending=True),
    ],
    "top_k": [
        E(real(3, 5), k=2),
        E(whole(9, 2, low=0, high=3), k=4, axis=0, largest=False),
        E(whole(2, 6, low=0, high=2), k=6),
        E(real(2, 3), k=0),
    ],
    "update_slice": [
        E(real(3, 7, 2), real(3, 2, 2), axis=1, start=4),
        E(real(5, 3), real(2, 3), start=9, clamp=True),
        E(real(3, 2), real(3, 2), start=0),
        E(real(2, 9, 3), real(2, 1, 3), ids(below=9), axis=1),
        E(real(3, 9), real(3, 4), whole(low=0, high=6, dtype="u8"), axis=-1),
        E(real(6, 2), real(3, 2), -2, clamp=True),
        E(truth(6, 2), truth(3, 2), whole(low=4), clamp=True),
        E(real(4, 2), real(0, 2), 1),
    ],
    "unfold": [E(real(2, 3, 7), size=3, stride=2), E(real(2, 2, 5, 6), size=[2, 3], stride=[2, 1], dilation=2)],
    "fold": [
        E(real(2, 3, 3, 3), space=[8], stride=2),
        E(real(2, 2, 2, 2, 2, 3), space=[5, 6], stride=[2, 1], dilation=2),
    ],
    "unfold_padded": [
        E(real(2, 3, 7), size=3, stride=2, padding=1),
        E(real(2, 2, 4, 5), size=2, dilation=2, padding=[[1, 0], [0, 2]], value=3),
    ],
    "fold_padded": [E(real(2, 3, 4, 3), space=[8], stride=2, padding=1)],
    "conv": [
        E(real(2, 3, 5, 4), real(4, 3, 3, 2), padding=1, stride=[2, 1]),
        E(real(2, 8, 7), real(12, 2, 2), groups=4, dilation=2, padding=[[1, 0]]),
        E(real(1, 3, 4), real(3, 1, 2), groups=3),
        E(real(1, 2, 3, 3, 3), real(2, 2, 2, 2, 2)),
    ],
    "conv_transpose": [
        E(real(2, 3, 3, 2), real(3, 4, 3, 2), stride=2, padding=[1, 0], extra=1),
        E(real(2, 8, 4), real(8, 3, 2), groups=4, dilation=2),
    ],
    "max_pool": [E(real(2, 3, 4, 5), size=2), E(real(2, 3, 7), size=3, stride=2, padding=1, dilation=2)],
    "avg_pool": [
        E(real(2, 3, 4, 5), size=2),
        E(real(2, 3, 7), size=3, stride=2, padding=1),
        E(real(2, 3, 4, 4), size=3, stride=1, padding=1, count_padding=False),
    ],
    **dict.fromkeys(("softmax", "log_softmax"), (E(real(3, 5)), E(real(3, 4, 2), axis=1), E(real(0, 3)))),
    "layer_norm": [
        E(real(2, 3, 5), real(5), real(5)),
        E(real(2, 3, 4), real(3, 4), eps=0.1),
        E(real(3, 4)),
        E(real(2, 3, 4), axis=1),
        E(real(2, 3, 4), real(3, 4), real(4), axis=2),
    ],
    "rms_norm": [E(real(2, 3, 5), real(5)), E(real(3, 4), eps=0.1), E(real(2, 3, 4), real(4), axis=1)],
    "cross_entropy": [
        *(E(real(2, 3, 5), LABELS, reduction=reduction) for reduction in ("mean", "sum", "none")),
        E(real(6, 3), ids(6, below=3), ignore_index=1),
        E(real(4), ids(below=4)),
    ],
    "attention_grad": [
        E(real(2, 3, 4, 3), real(2, 3, 4, 2), real(2, 3, 5, 2), real(2, 3, 5, 3)),
        E(real(4, 3, 2), real(4, 3, 2), real(2, 3, 2), real(2, 3, 2), causal=True, scale=0.3),
        E(real(3, 3, 2), real(3, 3, 2), real(1, 4, 2), real(1, 4, 2), BLIND_ROW),
        E(real(2, 4, 2), real(2, 4, 2), real(1, 6, 2), real(1, 6, 2), causal=True, offset=1, window=3, stripes=3),
    ],
    "attention_logsumexp": [
        E(real(2, 4, 2), real(1, 3, 2), causal=True, offset=1, window=2),
        E(real(2, 3, 4, 2), real(2, 3, 5, 2)),
        E(real(4, 3, 2), real(2, 3, 2), causal=True, scale=0.3),
        E(real(3, 3, 2), real(1, 4, 2), BLIND_ROW),
    ],
    "attention": [
        E(real(2, 3, 4, 2), real(2, 3, 5, 2), real(2, 3, 5, 3)),
        E(real(4, 3, 2), real(2, 3, 2), real(2, 3, 2), causal=True, scale=0.3),
        E(real(3, 3, 2), real(1, 4, 2), real(1, 4, 2), BLIND_ROW),
        E(real(2, 4, 3, 2), real(2, 2, 4, 2), real(2, 2, 4, 2), real(4, 1, 4)),
        E(real(2, 4, 2), real(1, 3, 2), real(1, 3, 2), causal=True, offset=1, window=2),
        E(real(2, 6, 2), real(2, 6, 2), real(2, 6, 2), causal=True, stripes=2),
    ],
    "rotary": [
        E(real(2, 3, 5, 4)),
        E(real(5, 6), base=50, interleaved=True, offset=3),
        E(real(2, 3, 4), ids(below=9), inverse=True),
        E(real(2, 3, 4), 7, offset=1),
        E(real(2, 3, 4), whole(3, dtype="i8"), offset=126),
        E(real(3, 3, 4, 2), ids(3, 4, below=9), interleaved=True),
        E(real(2, 3, 4, 2), ids(1, 3, 4, below=9)),
        E(real(2, 0, 4)),
    ],
    "dropout": [
        E(real(5, 7), rate=0.4, seed=3),
        E(real(3, 4), ids(below=9), rate=0.5),
        E(real(3, 4), rate=0.3, offset=[2, 1], within=[6, 5]),
        E(real(4), rate=1),
        E(real(), rate=0),
    ],
    "iteration_step": [E(ids(below=9)), E(ids(below=9), whole(), depth=2)],
    "sgd": [E(real(3, 4), real(3, 4), positive()), E(real(3), real(3), 0.1)],
    "adam": [E(*ADAM), E(*ADAM, weight_decay=0.1, beta1=0.8), E(*ADAM, weight_decay=0.1, decoupled=True, eps=0.01)],
    "assign_out_": [E(real(3), real(3))],
}


def computes(kind):
    """Other ops are the interpreter's or the simulator's own, and are tested with those."""
    if (
        kind.forwards
        or kind.is_reshard
        or kind.communicates
        or kind.regions
        or kind.accepts_stacks
        or kind.result_check
        or kind.name in ("misuse", "allocate", "free", "on_stream")
    ):
        return False
    if kind.name.startswith(("mesh.", "manual.")):  # `to-local` replaces these
        return False
    rule = kind.type_rule or kind.expansion
    return rule.__module__.startswith(ircli.ops.__name__)


COMPUTING = [kind for kind in REGISTRY.values() if computes(kind)]


def over_examples(kinds=COMPUTING):
    cases = [(kind, number, example) for kind in kinds for number, example in enumerate(EXAMPLES.get(kind.name, ()))]
    params = [pytest.param(kind, example, id=f"{kind.name}-{number}") for kind, number, example in cases]
    return pytest.mark.parametrize(("kind", "example"), params)


class Applied:
    """One op on some operands, ready to be run or built upon."""

    def __init__(self, kind, operands, attrs):
        self.builder, self.tensors = Builder(), {}
        values = [self.input(x) if isinstance(x, np.ndarray) else Literal(x) for x in operands]
        self.builder.emit(kind, values, attrs)
        (self.op,) = self.builder.ops

    def input(self, array):
        value = self.builder.value(TensorType(array.shape, dtypes.parse(array.dtype.name)))
        self.tensors[value] = array
        return value

    def run(self, values=None, widen=False):
        inputs = tuple(Input(value.name, value) for value in self.tensors)
        values = self.op.results if values is None else values
        outputs = tuple(Output(f"out{number}", value) for number, value in enumerate(values))
        program = Program(inputs=inputs, ops=tuple(self.builder.ops), outputs=outputs)
        return list(run_program(program, {value.name: x for value, x in self.tensors.items()}, widen=widen).values())


def evaluate(kind, operands, attrs, widen=True):
    return Applied(kind, operands, attrs).run(widen=widen)
