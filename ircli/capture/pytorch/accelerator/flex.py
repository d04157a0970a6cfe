"""The reference form of `flex_attention`, whose tensors are [batch, heads, rows, features]."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ircli.capture.patching import patch, replace
from ircli.capture.pytorch.accelerator.attention import exponentiate, repeat_heads, widen


def take_over_flex(flex: Any) -> None:
    """PyTorch still checks the arguments, and shapes the results."""

    @patch("_apply_kernel_options", flex)
    def _(original: Any, query: Any, key: Any, value: Any, lse: bool, options: Any, aux: Any = None) -> Any:
        return original(query, key, value, lse, options, aux) | {"STATISTICS": lse or any(aux or ())}

    replace(flex, False, flex_attention_hop=partial(_attend, flex), _FLEX_ATTENTION_DISABLE_COMPILE_DEBUG=True)


def _attend(
    flex: Any, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, blocks: Any, scale: float, options: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output, and in base 2 each row's log-sum-exp and largest score. Autograd gives the backward pass."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    shape = (*query.shape[:3], key.shape[2])
    mask = _evaluate_block_mask(flex, blocks, shape, query.device)
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    with torch.autocast("cuda", enabled=False):
        if score_mod is flex._identity and not options["STATISTICS"]:  # this kernel keeps no scores in memory
            key, value = key.to(query.dtype), value.to(query.dtype)
            return (
                torch.ops.aten.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True),
                None,
                None,
            )
        scores = widen(query) @ repeat_heads(key, query).mT * scale
        with TransformGetItemToIndex():
            indices = [torch.arange(size, device=query.device) for size in shape]
            scores = flex._vmap_for_bhqkv(score_mod, prefix=(0,))(scores, *indices).masked_fill(~mask, -math.inf)
        largest = scores.detach().amax(-1)
        is_empty = largest == -math.inf  # such a row would give its gradients NaN
        lse = scores.masked_fill(is_empty.unsqueeze(-1), 0).logsumexp(-1).masked_fill(is_empty, -math.inf)
        output = exponentiate(scores, lse) @ repeat_heads(value, query)
    return output.to(query.dtype), lse / math.log(2), largest / math.log(2)


def _evaluate_block_mask(flex: Any, blocks: Any, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """As the compiled kernel does: `mask_mod` decides only in the blocks that are listed as partial."""
    _, _, counts, indices, full_counts, full_indices, *_, block_rows, block_columns, mask_mod = blocks
    rows, columns = (torch.arange(size, device=device) for size in shape[2:])

    def spread(counts: Tensor, indices: Tensor) -> Tensor:
        dense = flex._ordered_to_dense(counts, indices, -(-shape[3] // block_columns)).bool()
        return dense.index_select(2, rows // block_rows).index_select(3, columns // block_columns)

    mask = flex.create_mask(mask_mod, *shape, device)
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride())] & spread(counts, indices)
    return mask if full_counts is None else mask | spread(full_counts, full_indices)
