"""Libraries that bring GPU code of their own. They import as on a GPU machine, or are hidden; none of it is run."""

from __future__ import annotations

import builtins
import logging
import re
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch.utils import _triton

from ircli.capture.link import Link
from ircli.capture.locations import find_user_line
from ircli.capture.patching import patch, replace
from ircli.capture.pytorch.accelerator import extensions
from ircli.capture.pytorch.accelerator.imports import after_import, provide_modules

_USE_PYTORCH = "switch off the option that selects it, so that PyTorch's own operators are used"
_FUSIONS = "--no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm --no-rope-fusion"
# Each library's modules, the words by which a script complains that it is missing, and what to switch off.
_HIDDEN = {
    "Transformer Engine": (
        "transformer_engine transformer_engine_torch",
        r"(?i:transformer[ _-]?engine)|name 'TE[A-Z]\w+'",
        "switch it off (in Megatron: --transformer-impl local, or get_gpt_layer_local_spec, and no FP8)",
    ),
    "Apex": (
        "apex amp_C fused_layer_norm_cuda fused_weight_gradient_mlp_cuda scaled_softmax_cuda"
        " scaled_masked_softmax_cuda scaled_upper_triang_masked_softmax_cuda",
        r"(?i:\bapex\b)|not supported by torch LayerNorm",
        f"use PyTorch's optimizers and norms (in Megatron: {_FUSIONS}, and no --sequence-parallel)",
    ),
    "FlashAttention 3": ("flash_attn_interface flash_attn_3", r"FlashAttention-?3", "choose FlashAttention 2 or sdpa"),
    "xFormers": ("xformers", r"(?i:xformers)", "choose scaled_dot_product_attention"),
    "DeepEP": ("deep_ep", r"DeepEP", "choose the all-to-all token dispatcher"),
    "grouped_gemm": ("grouped_gemm", r"Grouped GEMM", "switch it off (in Megatron: no --moe-grouped-gemm)"),
    "Mamba's kernels": ("mamba_ssm causal_conv1d", r"mamba[_-]ssm|causal[_-]conv1d", _USE_PYTORCH),
}

Refuse = Callable[..., NoReturn]


def explain_missing_library(error: BaseException | None) -> str | None:
    while error is not None:
        missing = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else None
        for library, (modules, words, advice) in _HIDDEN.items():
            if missing in modules.split() or re.search(words, str(error)):
                return f"capture hides {library}, which runs only on a GPU: {advice}"
        error = error.__cause__
    return None


class _Anything(type):
    """A name in Triton. It can be called, subclassed and used in an annotation, as modules do while they load."""

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(cls, name, _Anything(name, (), {}))
        return getattr(cls, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls

    def __iter__(cls) -> Any:
        return iter(())

    __getitem__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __call__


class _TritonKernel:
    def __init__(self, refuse: Refuse, function: Any) -> None:
        self.fn, self.__name__ = function, function.__name__
        self.run = self.warmup = partial(refuse, f"the Triton kernel {function.__module__}.{function.__name__}")

    def __getitem__(self, grid: Any) -> Any:
        return self.run


def _fill_triton(refuse: Refuse, module: ModuleType) -> None:
    def jit(function: Any = None, **options: Any) -> Any:
        return jit if function is None else _TritonKernel(refuse, function)

    vars(module).update(
        dict.fromkeys(("autotune", "heuristics"), lambda *args, **kwargs: lambda kernel: kernel),
        __getattr__=partial(getattr, _Anything(module.__name__, (), {})),
        __version__="3.7.0",
        jit=jit,
        cdiv=lambda x, y: (x + y - 1) // y,
        next_power_of_2=lambda x: 1 << (x - 1).bit_length(),
    )


def _is_triton(name: str) -> bool:
    return name.partition(".")[0] == "triton"


def _take_over_triton(refuse: Refuse) -> None:
    """PyTorch's compiler would look deep into Triton, so for PyTorch there is none."""
    provide_modules(_is_triton, partial(_fill_triton, refuse))
    real_import = builtins.__import__

    def import_(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and _is_triton(name) and (globals or {}).get("__name__", "").startswith("torch."):
            raise ModuleNotFoundError("No module named 'triton'", name="triton")
        return real_import(name, globals, locals, fromlist, level)

    replace(builtins, False, __import__=import_)
    _triton.has_triton_package.cache_clear()
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # it would warn of that
    replace(torch.library, wrap_triton=lambda kernel: kernel)


def _fill_extension(refuse: Refuse, references: Mapping[str, Any], module: ModuleType) -> ModuleType:
    """A function without a reference form is refused only if it is called."""

    def find(name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return partial(refuse, f"{name} of the CUDA extension {module.__name__}")

    vars(module).update(references, __getattr__=find)
    return module


def _fill_flash_attn(refuse: Refuse, module: ModuleType) -> None:
    """Where the package is installed, its other modules, such as `bert_padding`, are the real ones."""
    _fill_extension(refuse, extensions.list_flash_attn(refuse), module)
    real = PathFinder.find_spec(module.__name__)
    module.__path__ = list((real and real.submodule_search_locations) or ())
    vars(module)["__version__"] = "2.8.3"


def _take_over_compiler(refuse: Refuse, compiler: Any) -> None:
    def load(original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        sources = kwargs.get("sources") or (args[0] if args else ())
        files = [sources] if isinstance(sources, str) else sources
        inline = kwargs.get("cuda_sources") or (original.__name__ == "load_inline" and args[1:2] and args[1])
        if not (inline or kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files)):
            return original(name, *args, **kwargs)
        if not kwargs.get("is_python_module", True):
            refuse(f"the CUDA extension {name}")
        return _fill_extension(refuse, {}, ModuleType(name))

    patch("load", compiler)(load)
    patch("load_inline", compiler)(load)


def _take_over_deepspeed(refuse: Refuse) -> None:
    """Its builders look for nvcc before they call PyTorch's compiler."""

    def load(name: str) -> ModuleType:
        return _fill_extension(refuse, extensions.DEEPSPEED.get(name, {}), ModuleType(name))

    def replace_builders(module: Any) -> None:
        module.CUDAOpBuilder.load = lambda builder, verbose=False: load(builder.name)

    def replace_cpu_adam(module: Any) -> None:
        module.CPUAdamBuilder = type("CPUAdamBuilder", (), {"load": lambda builder: load("cpu_adam")})

    after_import("deepspeed.ops.op_builder.builder", replace_builders)
    after_import("deepspeed.ops.adam.cpu_adam", replace_cpu_adam)


def take_over_libraries(link: Link) -> None:
    def refuse(what: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        """No script can catch this, and go on along a path that it would not take on a GPU."""
        link.refuse(f"{what} runs only on a GPU", find_user_line(), _USE_PYTORCH)

    for modules, _, _ in _HIDDEN.values():
        sys.modules.update(dict.fromkeys(modules.split()))  # type: ignore[arg-type]
    _take_over_triton(refuse)
    provide_modules({"flash_attn", "flash_attn.flash_attn_interface"}.__contains__, partial(_fill_flash_attn, refuse))
    after_import("torch.utils.cpp_extension", partial(_take_over_compiler, refuse))
    _take_over_deepspeed(refuse)
