"""Reference forms of the operators that have a kernel only for GPUs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from ircli.capture.patching import patch
from ircli.capture.pytorch.accelerator import attention
from ircli.capture.pytorch.accelerator.attention import widen
from ircli.capture.pytorch.accelerator.flex import take_over_flex
from ircli.capture.pytorch.accelerator.imports import after_import
from ircli.capture.pytorch.accelerator.placement import CPU, known_device
from ircli.capture.pytorch.tensors import list_tensors

aten = torch.ops.aten


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _by_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm_stats(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    mean = widen(x).mean(_other_axes(x))
    return mean, ((x - _by_channel(mean, x)).square().mean(_other_axes(x)) + eps).rsqrt()


def _batch_norm_gather_stats(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """`means` and `invstds` have a row per rank. One whose batch is empty has zeros there."""
    counts = counts.to(means.dtype).reshape(-1, 1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = torch.where(counts > 0, invstds.pow(-2) - eps, 0)
    squares = ((variances + (means - mean).square()) * counts).sum(0)
    for running, latest in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_((1 - momentum) * running + momentum * latest)
    return mean, (squares / total + eps).rsqrt()


def _batch_norm_elemt(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    y = (x - _by_channel(mean, x)) * _by_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def _batch_norm_backward_reduce(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *wanted: bool
) -> tuple[Tensor, ...]:
    sum_dy = widen(grad).sum(_other_axes(x))
    sum_dy_xmu = (grad * (x - _by_channel(mean, x))).sum(_other_axes(x))
    dtype = (mean if weight is None else weight).dtype
    return sum_dy, sum_dy_xmu, (sum_dy_xmu * invstd).to(dtype), sum_dy.to(dtype, copy=True)


def _batch_norm_backward_elemt(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    sum_dy: Tensor,
    sum_dy_xmu: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(invstd.square() * sum_dy_xmu / total, x)
    centered = grad - _by_channel(sum_dy / total, x) - (x - _by_channel(mean, x)) * slope
    return (centered * _by_channel(invstd if weight is None else invstd * weight, x)).to(x.dtype)


def _multiply_as(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A product whose last argument is the dtype of its result."""
    return operator(*(x.to(args[-1]) for x in args[:-1]), **kwargs)


_REFERENCES: dict[Any, Callable[..., Any]] = {
    aten.batch_norm_stats.default: _batch_norm_stats,
    aten.batch_norm_gather_stats_with_counts.default: _batch_norm_gather_stats,
    aten.batch_norm_elemt.default: _batch_norm_elemt,
    aten.batch_norm_backward_reduce.default: _batch_norm_backward_reduce,
    aten.batch_norm_backward_elemt.default: _batch_norm_backward_elemt,
    **{product.dtype: partial(_multiply_as, product.default) for product in (aten.mm, aten.bmm, aten.addmm)},
    **attention.REFERENCES,
}


def find_reference(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[..., Any] | None:
    """What is run in place of the operator, so that the operators in it are recorded."""
    if function.namespace != "aten":
        return partial(function._op_dk, torch._C.DispatchKey.CUDA) if _is_for_cuda(function, args, kwargs) else None
    if function in attention.REFERENCES and attention.reads_data(function, args, kwargs):
        return None
    return _REFERENCES.get(function)


def _is_for_cuda(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a custom operator's only kernel for these tensors is one for CUDA that is written in Python."""
    if f"{function.name().replace('::', '/')}/CUDA" not in torch.library._impls:
        return False
    tensors = list_tensors((args, kwargs))
    if tensors and all(x.is_meta or isinstance(x, FakeTensor) or known_device(x) == CPU for x in tensors):
        return False
    return not torch._C._dispatch_has_computed_kernel_for_dispatch_key(function.name(), "CPU")


def _group_by_device(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Fused optimizers and gradient clipping move their scalars to the device of each group."""
    groups = original(*args, **kwargs)
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in groups.items()}


def _take_over_sharded_random(prims: Any) -> None:
    """On a GPU, a DTensor draws its shard through a higher-order operator, which no mode may see."""
    operator = prims.run_dtensor_rng_op
    type(operator).__call__ = staticmethod(operator.py_kernels[torch._C.DispatchKey.CUDA])


def take_over_kernels() -> torch.library.Library:
    """The references are the CPU's kernels too, for the calls that no mode sees, as within a custom operator."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for operator, reference in _REFERENCES.items():
            library.impl(operator, reference, "CPU")
        attention.take_over_attention(library)
    after_import("torch._prims.rng_prims", _take_over_sharded_random)
    after_import("torch.nn.attention.flex_attention", take_over_flex)
    patch("_group_tensors_by_device_and_dtype", torch._C)(_group_by_device)
    return library
