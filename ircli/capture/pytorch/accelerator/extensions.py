"""Reference forms of the functions in two common extensions: `flash_attn`, and DeepSpeed's Adam."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor

# The optional parameters of `flash_attn`'s functions, in their order.
_FLASH_DEFAULTS = {"dropout_p": 0.0, "softmax_scale": None, "causal": False, "window_size": (-1, -1), "softcap": 0.0}
_FLASH_DEFAULTS |= {"alibi_slopes": None, "deterministic": False, "return_attn_probs": False, "block_table": None}
_BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
_FLASH_PARAMETERS = {
    "flash_attn_func": "q k v",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_varlen_func": f"q k v {_BOUNDS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {_BOUNDS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
}


def _make_signature(name: str) -> Signature:
    defaults = dict.fromkeys(_FLASH_PARAMETERS[name].split(), Parameter.empty) | _FLASH_DEFAULTS
    return Signature([Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=x) for each, x in defaults.items()])


def _flash_attend(refuse: Callable[[str], None], name: str, *args: Any, **kwargs: Any) -> Any:
    given: dict[str, Any] = _FLASH_DEFAULTS | _make_signature(name).bind(*args, **kwargs).arguments
    for option in ("softcap", "alibi_slopes", "block_table"):
        if isinstance(given[option], Tensor) or given[option]:
            refuse(f"{name} with {option}")
    for packed in given.keys() & {"kv", "qkv"}:
        given |= dict(zip(packed, given[packed].unbind(-3)))
    output, lse, *_ = torch.ops.aten._flash_attention_forward(
        *(given[each] for each in "qkv"),
        *(given.get(f"cu_seqlens_{side}", given.get("cu_seqlens")) for side in "qk"),
        *(given.get(f"max_seqlen_{side}", given.get("max_seqlen", given[side].shape[1])) for side in "qk"),
        given["dropout_p"],
        given["causal"],
        False,
        scale=given["softmax_scale"],
        window_size_left=given["window_size"][0],
        window_size_right=given["window_size"][1],
    )
    return (output, lse, None) if given["return_attn_probs"] else output


def list_flash_attn(refuse: Callable[[str], None]) -> dict[str, Any]:
    """Libraries read the signatures, to learn which options there are."""
    functions: dict[str, Any] = {name: partial(_flash_attend, refuse, name) for name in _FLASH_PARAMETERS}
    for name, function in functions.items():
        function.__signature__ = _make_signature(name)
    return functions


@torch.no_grad()  # type: ignore[untyped-decorator]
def _update_adam(
    is_decoupled: bool,
    step: int,
    rate: float,
    beta1: float,
    beta2: float,
    eps: float,
    decay: float,
    corrects_bias: bool,
    *tensors: Tensor,
) -> None:
    """`tensors` are a parameter, its gradient, and its two moments."""
    parameter, grad, first, second = (x.float() for x in tensors)
    grad = grad if is_decoupled else grad + decay * parameter
    first, second = beta1 * first + (1 - beta1) * grad, beta2 * second + (1 - beta2) * grad * grad
    corrections = (1 - beta1**step, 1 - beta2**step) if corrects_bias else (1, 1)
    update = first / corrections[0] / ((second / corrections[1]).sqrt() + eps)
    parameter = parameter - rate * (update + decay * parameter if is_decoupled else update)
    for tensor, value in zip((tensors[0], *tensors[2:]), (parameter, first, second)):
        tensor.data.copy_(value)


def _update_fused_adam(chunk_size: int, flag: Tensor, lists: list[list[Tensor]], *options: Any) -> None:
    rate, beta1, beta2, eps, step, is_decoupled, corrects_bias, decay = options
    for grad, parameter, *moments in zip(*lists):
        _update_adam(is_decoupled, step, rate, beta1, beta2, eps, decay, corrects_bias, parameter, grad, *moments)


_IS_DECOUPLED: dict[int, bool] = {}  # by the number of each `DeepSpeedCPUAdam`
DEEPSPEED: dict[str, dict[str, Any]] = {
    "fused_adam": {"multi_tensor_adam": _update_fused_adam},
    "cpu_adam": {
        "create_adam": lambda number, *options: _IS_DECOUPLED.update({number: options[5]}),
        "destroy_adam": lambda number: None,
        "adam_update": lambda number, *rest: _update_adam(_IS_DECOUPLED[number], *rest),
        **dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported"), lambda: False),
    },
}
