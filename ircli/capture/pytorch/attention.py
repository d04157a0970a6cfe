"""Records a call of one of the GPU's attention kernels as `attention` or `attention_grad`, which hold no scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ircli.capture.pytorch.accelerator.attention import REFERENCES, name_arguments
from ircli.capture.pytorch.functionalize import Memory, emit_opaque
from ircli.capture.pytorch.tensors import type_of
from ircli.ir import Builder, Sym
from ircli.ops.attention import attention, attention_grad

_ROWS_FIRST = (0, 2, 1, 3)


def describe_attention(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """The attributes of the op, if one does the call's work. That of packed sequences depends on their bounds."""
    if function not in REFERENCES:
        return None
    given = name_arguments(function, args, kwargs)
    if any(given.get(name) is not None for name in ("cum_seq_q", "seqused_k", "block_table", "alibi_slopes")):
        return None
    axis = 1 if _has_rows_first(function) else 2
    offset = given["key"].shape[axis] - given["query"].shape[axis] if "flash" in function._opname else 0
    left, right = (-1 if (x := given.get(f"window_size_{side}")) is None else x for side in ("left", "right"))
    if not given["is_causal"] and right != 0:
        return {"scale": given["scale"]} if left < 0 and right < 0 else None
    window = left + 1 if left >= 0 else None
    return {"scale": given["scale"], "causal": True, "offset": offset, "window": window} if offset >= 0 else None


def record_attention(
    builder: Builder,
    memory: Memory,
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    results: Sequence[Tensor],
    attrs: dict[str, Any],
) -> None:
    """Where the op has the kernel's cost but not its values, they pass through an opaque one.

    That is so with dropout, and for the gradients, since ring attention gives the kernel the statistics of other keys.
    """
    given = name_arguments(function, args, kwargs)

    def swap(x: Sym) -> Sym:
        return x.transpose(_ROWS_FIRST) if _has_rows_first(function) else x

    operands = [swap(memory.read(given[name])) for name in ("query", "key", "value")]
    operands += [] if given.get("attn_bias") is None else [memory.read(given["attn_bias"])]
    if "grad_out" in given:
        made = list(map(swap, attention_grad.call([swap(memory.read(given["grad_out"])), *operands], **attrs)))
        read, exact = [*made, memory.read(given["out"]), memory.read(given["logsumexp"])], []
    else:
        read = [swap(attention(*operands, **attrs))]
        exact = [] if given["dropout_p"] else read
    rest = emit_opaque(builder, "kernel results", read, map(type_of, results[len(exact) :]))
    for tensor, contents in zip(results, [*exact, *rest]):
        memory.overwrite(tensor, contents)


def _has_rows_first(function: Any) -> bool:
    return bool(function._opname.startswith("_flash"))
