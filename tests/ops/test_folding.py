"""Every fold rule gives exactly what the op's kernel does."""

import math
import random

import numpy as np
import pytest
from ops.examples import COMPUTING, EXAMPLES, Applied

from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import IllFormed, TensorType, dtypes, lookup
from ircli.ir.rewriting.folding import Elements, fold, fold_op

FOLDING = [kind for kind in COMPUTING if kind.fold_rule]
INTEGERS = [0, 1, -1, 2, -3, 7, 100, 255, 300, 2049]
FLOATS = [0.0, -0.0, 0.1, -0.5, 1.0, 2.5, -7.3, 1e-7, 300.0, 65504.0, math.inf, -math.inf, math.nan]


def draw_tensor(rng, shape, dtype):
    numbers = FLOATS if dtypes.is_float(dtype) else [*INTEGERS, *dtypes.limits(dtype)]
    drawn = [dtypes.convert(rng.choice(numbers), dtype) for _ in range(math.prod(shape))]
    return np.array(drawn, numpy_dtype(dtype)).reshape(shape)


def draw_operand(rng):
    if rng.random() < 0.2:
        return rng.choice([True, *INTEGERS, *FLOATS])
    return draw_tensor(rng, rng.choice([(), (1,), (2,), (1, 2)]), rng.choice(list(dtypes.LONG_NAMES)))


def draw_use(kind, rng):
    """Operands and attributes: any dtypes and corner values for a pointwise op, and short vectors for the others."""
    dtype = rng.choice(list(dtypes.LONG_NAMES))
    if kind.is_pointwise:
        return [draw_operand(rng) for _ in kind.operands], dict.fromkeys(kind.attrs, dtype)
    x, y = (draw_tensor(rng, (rng.randint(1, 4),), dtype) for _ in range(2))
    example = rng.choice(EXAMPLES[kind.name])
    small = {
        "broadcast_to": ([x], {"shape": (1, 4)}),
        "concat": ([x, y], {}),
        "embedding": ([x, np.array([rng.randrange(-1, 4), 0])], {"offset": rng.choice([None, None, 1])}),
        "full": ([], {"shape": (2,), "value": rng.choice(INTEGERS), "dtype": dtype}),
        "reshape": ([x], {"shape": (-1, 1)}),
        "slice": ([x], {"start": rng.randint(-3, 3), "step": rng.choice([1, 2, -1])}),
        **{name: ([x], {}) for name in ("sum", "prod", "max", "min")},
    }
    return rng.choice([small.get(kind.name), None]) or (example.draw(rng.randrange(100)), example.attrs)


def fold_applied(applied):
    return fold_op(applied.op, lambda value: tuple(applied.tensors[value].ravel().tolist()))


@pytest.mark.parametrize("kind", FOLDING, ids=repr)
def test_a_fold_is_what_the_kernel_computes(kind):
    rng, folds = random.Random(kind.name), 0
    for _ in range(150):
        operands, attrs = draw_use(kind, rng)
        try:
            applied = Applied(kind, operands, attrs)
        except IllFormed:
            continue
        if (folded := fold_applied(applied)) is None:
            continue
        folds += 1
        (expected,) = applied.run()
        expected, numbers = expected.ravel().tolist(), folded.expand().numbers
        if not kind.is_pointwise and dtypes.is_float(folded.type.dtype):  # these keep floats as they were written
            numbers = [dtypes.convert(number, folded.type.dtype) for number in numbers]
        if kind.name in ("maximum", "minimum"):  # either of two zeros may win
            expected, numbers = ([number + 0 for number in side] for side in (expected, numbers))
        assert repr(list(numbers)) == repr(expected), (operands, attrs)
    assert folds >= 20


def test_integers_wrap_round():
    highest = np.array([2**31 - 1], np.int32)
    assert fold_applied(Applied(lookup("add"), [highest, highest], {})).numbers == (-2,)


def test_a_filled_tensor_of_any_size_stays_one_number():
    huge = TensorType((10**6, 10**6), "i32")
    assert fold(lookup("add"), [Elements(huge, (3,)), Elements(huge, (4,))], {}, huge) == (huge, (7,))
