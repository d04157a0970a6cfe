"""What each op should give, in plain Python, numpy and loops. Attributes come in their canonical form."""

import math
import operator
import struct
from itertools import product

import numpy as np


def each(function):
    """Applies a function of Python numbers element by element."""

    def answer(*xs):
        xs = np.broadcast_arrays(*xs)
        return np.reshape([function(*(x[at].item() for x in xs)) for at in np.ndindex(xs[0].shape)], xs[0].shape)

    return answer


def groups_of(x, axis, keepdims, function):
    kept = [1 if dim in axis else size for dim, size in enumerate(x.shape)]
    taken = ([slice(None) if dim in axis else i for dim, i in enumerate(at)] for at in np.ndindex(*kept))
    y = np.reshape([function(x[tuple(part)].ravel().tolist()) for part in taken], kept)
    return y if keepdims else y.squeeze(axis)


def reducing(function):
    return lambda x, axis, keepdims: groups_of(x, axis, keepdims, function)


def extreme(function, end):
    def answer(x, axis, keepdims):
        limits = {"f": (-math.inf, math.inf), "b": (False, True), "i": (-(2**31), 2**31 - 1)}[x.dtype.kind]
        return groups_of(x, axis, keepdims, lambda values: function(values, default=limits[end]))

    return answer


def einsum(*xs, equation):
    return np.einsum(equation, *xs)


def pad(x, widths, value, interior):
    for dim, between in enumerate(interior or ()):
        x = np.insert(x, np.repeat(np.arange(1, x.shape[dim]), between), value, dim)
    return np.pad(x, widths, constant_values=value)


def embedding(table, ids, offset):
    ids = np.asarray(ids) - (offset or 0)
    y = np.zeros(ids.shape + table.shape[1:], table.dtype)
    for at in np.ndindex(ids.shape):
        if 0 <= ids[at] < len(table):
            y[at] = table[ids[at]]
    return y


def segment_sum(x, ids, size, offset):
    rows = [x[ids == row + (offset or 0)].sum(0) for row in range(size)]
    return np.stack(rows)


def gather_matmul(x, w, ids, offset):
    return sum((x * (ids == i + (offset or 0))[..., None]) @ matrix for i, matrix in enumerate(w))


def segment_matmul(x, y, ids, size, offset):
    return np.stack([x[ids == i + (offset or 0)].T @ y[ids == i + (offset or 0)] for i in range(size)])


def places_by_id(ids):
    return [place for wanted in range(ids.max() + 1) for place in np.ndindex(ids.shape) if ids[place] == wanted]


def unsort_rows(x, ids):
    rows = dict(zip(places_by_id(ids), x))
    return np.reshape([rows[place] for place in np.ndindex(ids.shape)], ids.shape + x.shape[1:])


def routed_ids(counts, members, shape):
    own = counts.reshape(members, -1).sum(0)
    return np.repeat(np.arange(len(own) + 1), [*own, np.prod(shape) - own.sum()]).reshape(shape)


def take_along_axis(x, ids, axis, offset):
    return sum(np.take(x, [i], axis) * (ids == i + (offset or 0)) for i in range(x.shape[axis]))


def sum_along_axis(x, ids, axis, size, offset):
    return np.concatenate([(x * (ids == i + (offset or 0))).sum(axis, keepdims=True) for i in range(size)], axis)


def reduce_along_axis(x, ids, reduce, axis, size, offset):
    of_none = {"max": -(2**31), "min": math.inf, "prod": 1}[reduce]
    places = (np.where(ids == i + (offset or 0), x, of_none) for i in range(size))
    return np.stack([getattr(np, reduce)(chosen, axis) for chosen in places], axis)


def bitcast(x, source, target):
    codes = {"i32": "i", "u32": "I", "f32": "f"}
    return each(lambda number: struct.unpack(codes[target], struct.pack(codes[source], number))[0])(x)


def erfinv(x):
    low, high = np.full(x.shape, -6.0), np.full(x.shape, 6.0)
    for _ in range(60):
        below = each(math.erf)(middle := (low + high) / 2) < x
        low, high = np.where(below, middle, low), np.where(below, high, middle)
    return low


def argsort(x, axis, descending):
    def order(line):
        return sorted(range(len(line)), key=lambda i: math.inf if np.isnan(line[i]) else line[i], reverse=descending)

    return np.apply_along_axis(order, axis, x)


def spread(values, count):
    return np.array(values * (count // len(values)))


def taps(space, size, stride, dilation):
    """The number of positions, and each position and tap with the place that it reads."""
    size, stride, dilation = (spread(tuple(values), len(space)) for values in (size, stride, dilation))
    positions = tuple((np.array(space) - (size - 1) * dilation - 1) // stride + 1)
    pairs = product(np.ndindex(positions), np.ndindex(*size))
    return positions, [(at, tap, tuple(at * stride + tap * dilation)) for at, tap in pairs]


def padded(x, padding, value):
    return np.pad(x, [(0, 0), (0, 0), *spread(padding, x.ndim - 2)], constant_values=value)


def unfold(x, size, stride, dilation):
    positions, reads = taps(x.shape[2:], size, stride, dilation)
    y = np.zeros((*x.shape[:2], *positions, *spread(size, x.ndim - 2)))
    for at, tap, place in reads:
        y[:, :, *at, *tap] = x[:, :, *place]
    return y


def fold(x, space, stride, dilation):
    y = np.zeros(x.shape[:2] + space)
    for at, tap, place in taps(space, x.shape[-len(space) :], stride, dilation)[1]:
        y[:, :, *place] += x[:, :, *at, *tap]
    return y


def unfold_padded(x, padding, value, **attrs):
    return unfold(padded(x, padding, value), **attrs)


def fold_padded(x, space, padding, **attrs):
    inside = padded(np.ones(x.shape[:2] + space), padding, 0) == 1
    return fold(x, inside.shape[2:], **attrs)[inside].reshape(x.shape[:2] + space)


def join_slices(x, starts, lengths, axis, value):
    ids = [at if 0 <= at < x.shape[axis] else -1 for start, n in zip(starts, lengths) for at in range(start, start + n)]
    return np.insert(x, x.shape[axis], value, axis).take(ids, axis)


def conv(x, w, stride, dilation, padding, groups):
    x = padded(x, padding, 0)
    positions, reads = taps(x.shape[2:], w.shape[2:], stride, dilation)
    y = np.zeros((len(x), len(w), *positions))
    for out, channel, (at, tap, place) in product(range(len(w)), range(w.shape[1]), reads):
        source = out // (len(w) // groups) * w.shape[1] + channel
        y[:, out, *at] += x[:, source, *place] * w[out, channel, *tap]
    return y


def conv_transpose(x, w, stride, dilation, padding, groups, extra):
    stride, dilation, padding, extra = (spread(values, x.ndim - 2) for values in (stride, dilation, padding, extra))
    space = (np.array(x.shape[2:]) - 1) * stride + (np.array(w.shape[2:]) - 1) * dilation + 1 + extra
    y = np.zeros((len(x), w.shape[1] * groups, *space))
    for channel, out, at, tap in product(*map(range, w.shape[:2]), np.ndindex(x.shape[2:]), np.ndindex(w.shape[2:])):
        target = channel // (len(w) // groups) * w.shape[1] + out
        y[:, target, *(at * stride + tap * dilation)] += x[:, channel, *at] * w[channel, out, *tap]
    return y[:, :, *(slice(before, size - after) for size, (before, after) in zip(space, padding))]


def pooled(function, x, size, stride, padding, value, dilation=(1,)):
    windows = unfold(padded(x, padding, value), size, stride or size, dilation)
    return function(windows, axis=tuple(range(x.ndim, windows.ndim)))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def norm(centred):
    def answer(x, *affine, eps, axis):
        over = tuple(range(x.ndim - (affine[0].ndim if affine else 1) if axis is None else axis, x.ndim))
        if centred:
            y = (x - x.mean(over, keepdims=True)) / np.sqrt(x.var(over, keepdims=True) + eps)
        else:
            y = x / np.sqrt((x**2).mean(over, keepdims=True) + eps)
        gain, bias = (*affine, *(1, 0)[len(affine) :])
        return y * gain + bias

    return answer


def cross_entropy(logits, labels, ignore_index, reduction):
    losses = np.zeros(labels.shape)
    for at in np.ndindex(labels.shape):
        if labels[at] != ignore_index:
            losses[at] = -math.log(softmax(logits[at])[labels[at]])
    return {"none": losses, "sum": losses.sum(), "mean": losses[labels != ignore_index].mean()}[reduction]


def attention_weights(q, k, mask, scale, causal, window, offset, stripes):
    k = np.repeat(k, q.shape[-3] // k.shape[-3], axis=-3)
    weights = np.exp(q @ k.swapaxes(-1, -2) * (scale or 1 / math.sqrt(q.shape[-1])))
    if mask is not None:
        weights = weights * (mask if mask.dtype == bool else np.exp(mask))
    keys = np.concatenate([np.arange(first, k.shape[-2], stripes) for first in range(stripes)])
    queries = np.append(keys, np.arange(len(keys), offset + q.shape[-2]))[offset : offset + q.shape[-2]]
    behind = queries[:, None] - keys
    return weights * (behind >= 0) * (behind < (window or np.inf)) if causal else weights


def attention(q, k, v, mask=None, **attrs):
    weights, v = attention_weights(q, k, mask, **attrs), np.repeat(v, q.shape[-3] // v.shape[-3], axis=-3)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


def attention_logsumexp(q, k, mask=None, **attrs):
    total = attention_weights(q, k, mask, **attrs).sum(-1)
    return np.log(np.where(total == 0, 1, total))


def attention_grad(g, q, k, v, mask=None, *, scale, **attrs):
    group, factor = q.shape[-3] // k.shape[-3], scale or 1 / math.sqrt(q.shape[-1])
    identity = np.broadcast_to(np.eye(k.shape[-2]), (*k.shape[:-1], k.shape[-2]))
    weights = attention(q, k, identity, mask, scale=scale, **attrs)
    keys, values = (np.repeat(x, group, axis=-3) for x in (k, v))
    pulled = g @ values.swapaxes(-1, -2)
    scores = weights * (pulled - (pulled * weights).sum(-1, keepdims=True)) * factor

    def shared(x):
        return x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3)

    return [scores @ keys, shared(scores.swapaxes(-1, -2) @ q), shared(weights.swapaxes(-1, -2) @ g)]


def splitmix64(state, number):
    z = (state + (number + 1) * 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ z >> shift) * factor % 2**64
    return z ^ z >> 31


def dropout(x, step=0, *, rate, seed, offset, within):
    key, y = splitmix64(splitmix64(0, seed), int(step)), np.zeros(x.shape)
    for at in np.ndindex(x.shape):
        flat = 0
        for i, start, size in zip(at, offset or [0] * x.ndim, within or x.shape):
            flat = flat * size + start + i
        if splitmix64(key, flat) / 2**64 >= rate:
            y[at] = x[at] / (1 - rate)
    return y


def adam(param, grad, m, v, lr, power1, power2, beta1, beta2, eps, weight_decay, decoupled):
    if decoupled:
        param = param - lr * weight_decay * param
    else:
        grad = grad + weight_decay * param
    m, v = m + (1 - beta1) * (grad - m), v + (1 - beta2) * (grad**2 - v)
    return [param - lr * (m / (1 - power1)) / (np.sqrt(v / (1 - power2)) + eps), m, v]


def rotary(x, positions=0, *, base, interleaved, inverse, offset):
    """Each pair is a complex number."""
    positions, half, y = np.asarray(positions), x.shape[-1] // 2, np.zeros(x.shape)
    for *row, i in np.ndindex(*x.shape[:-1], half):
        batch = [at % size for at, size in zip(row, positions.shape[:-1])]
        position = offset + int(positions[*batch, row[-1]] if positions.ndim else positions + row[-1])
        pair = [2 * i, 2 * i + 1] if interleaved else [i, half + i]
        turned = complex(*x[*row, pair]) * np.exp((-1j if inverse else 1j) * position * base ** (-i / half))
        y[*row, pair] = turned.real, turned.imag
    return y


def top_k(x, k, axis, largest):
    ids = np.apply_along_axis(lambda row: sorted(range(len(row)), key=row.__getitem__, reverse=largest), axis, x)
    ids = ids.take(np.arange(k), axis)
    return [np.take_along_axis(x, ids, axis), ids]


def update_slice(x, update, at=None, *, axis, start, clamp):
    y, size = x.copy(), update.shape[axis]
    start = int(at if start is None else start)
    start = sorted([0, start, x.shape[axis] - size])[1] if clamp else start
    y.swapaxes(0, axis)[start : start + size] = update.swapaxes(0, axis)
    return y


def _either(on_truths, on_numbers):
    return each(lambda x, y: on_truths(x, y) if type(x) is type(y) is bool else on_numbers(x, y))


ANSWERS = {
    "add": _either(operator.or_, operator.add),
    "subtract": each(operator.sub),
    "multiply": each(operator.mul),
    "divide": each(operator.truediv),
    "floor_divide": each(operator.floordiv),
    "remainder": each(operator.mod),
    "maximum": each(max),
    "minimum": each(min),
    "power": each(pow),
    "arctan2": each(math.atan2),
    "greater": each(operator.gt),
    "greater_equal": each(operator.ge),
    "less": each(operator.lt),
    "less_equal": each(operator.le),
    "equal": each(operator.eq),
    "not_equal": each(operator.ne),
    "logical_and": each(lambda x, y: bool(x and y)),
    "logical_or": each(lambda x, y: bool(x or y)),
    "logical_xor": each(lambda x, y: bool(x) != bool(y)),
    "logical_not": each(operator.not_),
    "bitwise_and": each(operator.and_),
    "bitwise_or": each(operator.or_),
    "bitwise_xor": each(operator.xor),
    "left_shift": each(operator.lshift),
    "right_shift": each(operator.rshift),
    "erfc": each(math.erfc),
    "invert": each(lambda x: not x if type(x) is bool else -x - 1),
    "where": each(lambda condition, x, y: x if condition else y),
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "lost_gradient": lambda x, cause: x,
    "negative": each(operator.neg),
    "abs": each(abs),
    "sign": each(lambda x: (x > 0) - (x < 0)),
    "round": each(round),
    "square": each(lambda x: x * x),
    "rsqrt": each(lambda x: x**-0.5),
    **{
        name: each(getattr(math, name))
        for name in ("floor", "ceil", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
    },
    "sigmoid": each(lambda x: (math.tanh(x / 2) + 1) / 2),
    "relu": each(lambda x: max(x, 0)),
    "gelu": each(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2),
    "gelu_tanh": each(lambda x: x / 2 * (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))),
    "silu": each(lambda x: x / (1 + math.exp(-x))),
    "cast": lambda x, dtype: each({"i32": int, "f64": float, "bool": bool}[dtype])(x),
    "full": lambda shape, value, dtype: np.zeros(shape) + value,
    "arange": lambda size, offset, dtype: np.array(range(offset, offset + size)),
    "constant": lambda values, shape, dtype: np.reshape(values, shape),
    "matmul": np.matmul,
    "einsum": einsum,
    "linear": lambda x, weight, bias=0: x @ weight.T + bias,
    "sum": reducing(sum),
    "prod": reducing(math.prod),
    "mean": reducing(lambda values: sum(values) / len(values)),
    "max": extreme(max, 0),
    "min": extreme(min, 1),
    "argmax": reducing(lambda values: values.index(max(values))),
    "argmin": reducing(lambda values: values.index(min(values))),
    "cumsum": np.cumsum,
    "reshape": lambda x, shape: np.reshape(x, shape),
    "transpose": np.transpose,
    "broadcast_to": lambda x, shape: x + np.zeros(shape),
    "concat": lambda *xs, axis: np.concatenate(xs, axis),
    "split": lambda x, sections, axis: np.split(x, sections, axis),
    "slice": lambda x, axis, start, stop, step: x.take(np.arange(x.shape[axis])[start:stop:step], axis),
    "flip": lambda x, axis: np.flip(x, axis),
    "roll": np.roll,
    "max_pool": lambda x, size, stride, padding, dilation: pooled(np.max, x, size, stride, padding, -np.inf, dilation),
    "avg_pool": lambda x, count_padding, **window: pooled(
        np.nanmean, x, value=0 if count_padding else np.nan, **window
    ),
    "log_softmax": lambda x, axis: np.log(softmax(x, axis)),
    "layer_norm": norm(centred=True),
    "rms_norm": norm(centred=False),
    "iteration_step": lambda iteration, step=0, *, depth: step + iteration * np.int64((2**31 - 1) ** depth),
    "sgd": lambda param, grad, lr: param - lr * grad,
    "route.count": lambda ids, size: np.bincount(ids.ravel(), minlength=size),
    "route.sort": lambda x, ids: np.stack([x[place] for place in places_by_id(ids)]),
    "route.unsort": unsort_rows,
    "route.ids": routed_ids,
    "assign_out_": lambda value, target: value,
    **{
        answer.__name__: answer
        for answer in (
            *(pad, embedding, segment_sum, take_along_axis, sum_along_axis, argsort, unfold, fold, conv),
            *(unfold_padded, fold_padded, join_slices),
            *(conv_transpose, softmax, cross_entropy, attention, attention_grad, dropout, adam),
            *(gather_matmul, segment_matmul, rotary, top_k, update_slice),
            *(reduce_along_axis, bitcast, erfinv, attention_logsumexp),
        )
    },
}
