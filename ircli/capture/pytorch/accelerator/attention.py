"""Reference forms of flash, memory-efficient and cuDNN attention.

Tensors are [batch, heads, rows, features], unless a function says otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

aten = torch.ops.aten
_SDPA = aten.scaled_dot_product_attention.default
_SYNONYMS = {"grad_out_": "grad_out", "philox_seed": "rng_state"}
_LSE_ALIGNMENT = 32  # to which the memory-efficient kernel pads the rows of its log-sum-exp


def widen(x: Tensor) -> Tensor:
    """Kernels accumulate halves in float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    repeats = query.shape[1] // x.shape[1]
    return widen(x.repeat_interleave(repeats, 1) if repeats > 1 else x)


def exponentiate(scores: Tensor, lse: Tensor) -> Tensor:
    """The softmax. A row that is all masked gives zeros."""
    return (scores - lse.masked_fill(lse == -math.inf, 0).unsqueeze(-1)).exp()


def name_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    parameters = function._schema.arguments
    given = {each.name: each.default_value for each in parameters}
    given |= dict(zip(given, args)) | dict(kwargs)
    return {_SYNONYMS.get(name, name): value for name, value in given.items()}


def reads_data(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the reference needs the values of a seed or of the sequences' bounds. It is then one opaque op."""
    given = name_arguments(function, args, kwargs)
    return bool(given["dropout_p"]) or given.get("cum_seq_q") is not None


class _Call:
    """A call of one of aten's operators, forward or backward. They differ in layout, and in where the diagonal lies."""

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.given = given = name_arguments(function, args, kwargs)
        self.name = function._opname
        for name in ("seqused_k", "block_table", "alibi_slopes", "return_debug_mask"):
            if given.get(name) is not None and given[name] is not False:
                raise NotImplementedError(f"{self.name} with {name} runs only on CUDA")
        self.has_rows_first = self.name.startswith("_flash")
        self.is_packed = self.has_rows_first and given["cum_seq_q"] is not None
        self.scale = given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
        self.query, self.key, self.value = map(self.read, ("query", "key", "value"))
        self._generator = None
        if given["dropout_p"]:
            given.setdefault("rng_state", torch.randint(2**31, (2,)))
            self._generator = torch.Generator().manual_seed(int(given["rng_state"].flatten()[0]))

    def read(self, name: str) -> Tensor:
        """Packed sequences are one after another in a batch of one."""
        x = self.given[name].unsqueeze(0) if self.is_packed else self.given[name]
        return x.transpose(1, 2) if self.has_rows_first else x

    def give(self, parts: list[Tensor], like: Tensor) -> Tensor:
        """The sequences' results, with the strides that the GPU's kernel gives."""
        x = _join_rows(parts, like).to(like.dtype)
        if self.has_rows_first:
            x = x.transpose(1, 2).contiguous()
            return x.squeeze(0) if self.is_packed else x
        if "efficient" in self.name or like.stride(2) > like.stride(1):
            return x.transpose(1, 2).contiguous().transpose(1, 2)
        return x

    def list_sequences(self) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """The rows of each one's queries, and its queries, keys and values, with as many heads each."""
        bounds: Any = [[(None, None)]] * 2
        if self.is_packed:
            bounds = [pairwise(self.given[name].tolist()) for name in ("cum_seq_q", "cum_seq_k")]
        for rows, columns in zip(*bounds):
            query = widen(self.query[:, :, slice(*rows)])
            key, value = (repeat_heads(x[:, :, slice(*columns)], query) for x in (self.key, self.value))
            yield slice(*rows), query, key, value

    def score(self, query: Tensor, key: Tensor) -> Tensor:
        """Flash attention's diagonal ends at the last key, and that of the others begins at the first."""
        given, scores = self.given, query @ key.mT * self.scale
        if given.get("attn_bias") is not None:
            scores = scores + given["attn_bias"]
        rows, columns = scores.shape[-2:]
        diagonal = columns - rows if "flash" in self.name else 0
        left, right = given.get("window_size_left"), 0 if given["is_causal"] else given.get("window_size_right")
        if right is not None and right >= 0:
            scores = scores + scores.new_full((rows, columns), -math.inf).triu(diagonal + right + 1)
        if left is not None and left >= 0:
            scores = scores + scores.new_full((rows, columns), -math.inf).tril(diagonal - left - 1)
        return scores

    def draw_dropout(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """The backward pass draws what the forward pass did."""
        if self._generator is None:
            return lambda x: x
        rate = self.given["dropout_p"]
        factors = (torch.rand(weights.shape, generator=self._generator) >= rate) / (1 - rate)
        return lambda x: x * factors


def _join_rows(parts: list[Tensor], like: Tensor) -> Tensor:
    """Rows beyond the last sequence are zeros."""
    x = torch.cat(parts, 2) if len(parts) > 1 else parts[0]
    missing = like.shape[2] - x.shape[2]
    return torch.cat([x, x.new_zeros(*x.shape[:2], missing, *x.shape[3:])], 2) if missing else x


def _attend(function: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    call, outputs, lses = _Call(function, args, kwargs), [], []
    for _, query, key, value in call.list_sequences():
        scores = call.score(query, key)
        lses.append(scores.logsumexp(-1))
        outputs.append(call.draw_dropout(scores)(exponentiate(scores, lses[-1])) @ value)
    query, lse = call.query, _join_rows(lses, call.query)
    if "efficient" in call.name:
        lse = torch.nn.functional.pad(lse, (0, -lse.shape[2] % _LSE_ALIGNMENT), value=math.inf)
    lse = lse.squeeze(0) if call.is_packed else lse.unsqueeze(-1) if "cudnn" in call.name else lse
    seed = call.given["rng_state"] if "rng_state" in call.given else query.new_zeros(2, dtype=torch.int64)
    rest = {"max_q": query.shape[2], "max_k": call.key.shape[2], "rng_state": seed, "philox_seed": seed[0]}
    rest |= dict.fromkeys(("unused", "philox_offset"), seed.new_zeros(()))
    rest["debug_attn_mask"] = None if "cudnn" in call.name else query.new_zeros(0)
    return call.give(outputs, query), lse, *(rest.get(each.name) for each in function._schema.returns[2:])


def _attend_backward(function: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Ring attention passes one block of the keys, with the output and the log-sum-exp of all the blocks."""
    call = _Call(function, args, kwargs)
    grad, output, given = widen(call.read("grad_out")), call.read("out"), call.given
    lse = given["logsumexp"].reshape(*output.shape[:2], -1)[:, :, : output.shape[2]]
    expected = (grad * output).sum(-1, keepdim=True)
    grads = []
    for rows, query, key, value in call.list_sequences():
        weights = exponentiate(call.score(query, key), lse[:, :, rows])
        drop = call.draw_dropout(weights)
        of_scores = weights * (drop(grad[:, :, rows] @ value.mT) - expected[:, :, rows])
        of_keys, of_values = of_scores.mT @ query * call.scale, drop(weights).mT @ grad[:, :, rows]
        shared = [x.unflatten(1, (call.key.shape[1], -1)).sum(2) for x in (of_keys, of_values)]
        grads.append([of_scores @ key * call.scale, *shared])
    results = tuple(
        call.give(list(parts), like) for parts, like in zip(zip(*grads), (call.query, call.key, call.value))
    )
    if "grad_input_mask" not in given:
        return results
    bias = given["attn_bias"]
    return *results, of_scores.sum_to_size(bias.shape).to(bias.dtype) if given["grad_input_mask"][3] else None


_FORWARD = [f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")]
REFERENCES: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).default: partial(reference, getattr(aten, name).default)
    for reference, names in (
        (_attend, [*_FORWARD, "_flash_attention_forward"]),
        (_attend_backward, [f"{name}_backward" for name in (*_FORWARD, "_flash_attention")]),
    )
    for name in names
}


def _choose_kernel(*args: Any, **kwargs: Any) -> Tensor:
    """`scaled_dot_product_attention`. How a DTensor communicates depends on the kernel, so it gets the GPU's.

    So does a fake tensor where the CPU's costs more: with dropout it holds all the scores, and it widens f16.
    """
    given, flags = name_arguments(_SDPA, args, kwargs), torch.backends.cuda
    query, key, value, mask = tensors = [given[name] for name in ("query", "key", "value", "attn_mask")]
    options = {name: given[name] for name in ("dropout_p", "is_causal", "scale")}
    costs_more = isinstance(query, FakeTensor) and (given["dropout_p"] or query.dtype == torch.float16)
    if (costs_more or hasattr(query, "device_mesh")) and query.is_cuda and query.ndim == 4:
        is_half = query.element_size() == 2
        is_square = query.shape[2] == key.shape[2] or not given["is_causal"]
        if flags.flash_sdp_enabled() and is_half and mask is None and is_square and key.shape == value.shape:
            return aten._scaled_dot_product_flash_attention(query, key, value, **options)[0]
        if mask is not None:
            tensors[3] = _as_bias(mask, query.dtype).expand(*query.shape[:3], key.shape[2])
        if flags.mem_efficient_sdp_enabled() and query.element_size() <= 4 and query.shape[1] == key.shape[1]:
            return aten._scaled_dot_product_efficient_attention(*tensors, True, **options)[0]
        if flags.cudnn_sdp_enabled() and is_half:
            return aten._scaled_dot_product_cudnn_attention(*tensors, True, **options)[0]
    # The CPU lacks most of the backends that `sdpa_kernel` can ask for.
    has_math = flags.math_sdp_enabled()
    flags.enable_math_sdp(True)
    try:
        return _SDPA.decompose(*args, **kwargs)
    finally:
        flags.enable_math_sdp(has_math)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else mask


def take_over_attention(library: torch.library.Library) -> None:
    for key in ("AutogradCPU", "CPU"):
        library.impl(_SDPA, _choose_kernel, key)
    for version in ("FA3", "FA4"):  # they compute what the reference does
        torch.nn.attention.register_flash_attention_impl(version, register_fn=lambda: None)
