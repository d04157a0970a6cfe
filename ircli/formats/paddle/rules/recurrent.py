"""The op behind SimpleRNN, LSTM and GRU, unrolled over time."""

from __future__ import annotations

from collections.abc import Callable

from ircli.formats.paddle.registry import lowers, require
from ircli.formats.paddle.rules.contraction import linear
from ircli.formats.paddle.rules.shape import stack, unstack
from ircli.ir import Sym
from ircli.ops.elementwise import relu, sigmoid, tanh, where
from ircli.ops.shape import concat, split

State = list[Sym]  # the hidden state, and for an LSTM the cell state too
Cell = Callable[[Sym, Sym, State], State]  # from the projected input, the projected hidden state and the state


def _lstm(x: Sym, h: Sym, state: State) -> State:
    admit, forget, candidate, emit = split.call([x + h], sections=4, axis=-1)
    cell = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(candidate)
    return [sigmoid(emit) * tanh(cell), cell]


def _gru(x: Sym, h: Sym, state: State) -> State:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (split.call([z], sections=3, axis=-1) for z in (x, h))
    candidate = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return [(state[0] - candidate) * sigmoid(x_keep + h_keep) + candidate]


_CELLS: dict[str, Cell] = {
    "LSTM": _lstm,
    "GRU": _gru,
    "RNN_TANH": lambda x, h, state: [tanh(x + h)],
    "RNN_RELU": lambda x, h, state: [relu(x + h)],
}


def _scan(
    cell: Cell, x: Sym, state: State, weights: list[Sym], lengths: Sym | None, backwards: bool
) -> tuple[Sym, State]:
    """One layer in one direction. Past its length, a sequence yields zeros and keeps its state."""
    input_weight, hidden_weight, input_bias, hidden_bias = weights
    steps = list(enumerate(unstack(linear(x, input_weight, input_bias, transpose_weight=True))))
    outputs = {}
    for time, projected in reversed(steps) if backwards else steps:
        new = cell(projected, linear(state[0], hidden_weight, hidden_bias, transpose_weight=True), state)
        outputs[time] = new[0]
        if lengths:
            running = lengths.reshape((lengths.shape[0], 1)) > time
            outputs[time], new = where(running, new[0], 0.0), [where(running, *pair) for pair in zip(new, state)]
        state = new
    return stack([outputs[time] for time in sorted(outputs)]), state


@lowers("rnn rnn_", "x, start, weights, lengths, _, _, _, g, g2", ignores="input_size hidden_size seed")
def _rnn(
    x: Sym,
    start: list[Sym],
    weights: list[Sym],
    lengths: Sym | None,
    _dropout_state: None,
    *,
    dropout_prob: float,
    is_bidirec: bool,
    num_layers: int,
    mode: str,
    is_test: bool,
) -> tuple[Sym, None, list[Sym], None]:
    """Time comes first in x. `weights` has the two matrices of every layer and direction, and then their biases."""
    directions = 2 if is_bidirec else 1
    require(mode in _CELLS, f"mode {mode!r}")
    require(is_test or not dropout_prob or num_layers == 1, "dropout between layers")
    require(len(weights) == 4 * num_layers * directions, "projections or without biases")
    matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    starts, ends = list(zip(*map(unstack, start))), []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = matrices[2 * index : 2 * index + 2] + biases[2 * index : 2 * index + 2]
            output, end = _scan(_CELLS[mode], x, list(starts[index]), own, lengths, backwards=bool(index % directions))
            outputs.append(output)
            ends.append(end)
        x = concat(*outputs, axis=-1) if is_bidirec else outputs[0]
    return x, None, [stack(list(states)) for states in zip(*ends)], None
