"""Exports a Hugging Face model. Only this needs torch and transformers, which are imported when it is called."""

from __future__ import annotations

import io
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from typing import Any

from ircli.ir import dtypes
from ircli.support.errors import InputError, Location
from ircli.support.files import write_files


def export_model(
    model: str | Path,
    output: str | Path,
    *,
    batch: int = 8,
    length: int = 512,
    weights: bool = False,
    labels: bool = True,
    dtype: str | None = None,
    decode: bool = False,
) -> None:
    """Writes the `.pt2` of a model on the hub, or in a folder. The keywords are `ircli export`'s options."""
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise InputError(f"exporting needs {' and '.join(missing)}", hint=f"pip install {' '.join(missing)}")
    loaded = load_model(str(model), weights, dtype)
    try:
        inputs = make_decode_step(loaded, batch, length) if decode else example_inputs(loaded, batch, length, labels)
        content = export_bytes(loaded, inputs)
    except InputError as error:
        raise error.at(Location(str(model))) from None
    except Exception as error:
        hint = "see which models work in docs/hugging-face.md"
        raise InputError(
            f"torch.export fails on this model: {_first_line(error)}", Location(str(model)), hint
        ) from None
    write_files({output: content})


def load_model(name: str, weights: bool, dtype: str | None = None) -> Any:
    """The class that the checkpoint was saved from. Code that comes with a model is never run."""
    import torch
    import transformers

    options = {"dtype": getattr(torch, dtypes.LONG_NAMES[dtypes.parse(dtype)])} if dtype else {}
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        decoder = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        kind = getattr(transformers, config.architectures[0]) if config.architectures else decoder
        kind = kind or transformers.MODEL_MAPPING[type(config)]
        if weights:
            return kind.from_pretrained(name, **options)
        with torch.device("meta"):
            return kind._from_config(config, **options)
    except (OSError, ValueError, AttributeError, KeyError, ImportError) as error:
        hint = "give a model's name on the hub, or a folder with its config.json"
        raise InputError(f"cannot load this model: {_first_line(error)}", Location(name), hint) from None


def example_inputs(model: Any, batch: int, length: int, labels: bool) -> dict[str, Any]:
    """Random images or tokens. An encoder also gets a mask, which pads the first row."""
    import torch

    config, random = model.config.get_text_config(), torch.Generator().manual_seed(0)

    def below(limit: int, *shape: int) -> Any:
        return torch.randint(limit, shape, generator=random)

    if model.main_input_name == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.randn(batch, config.num_channels, size, size, generator=random).to(model.dtype)}
    elif model.main_input_name == "input_ids":
        _check_length(config, length)
        inputs = {"input_ids": below(config.vocab_size, batch, length)}
        if config.is_encoder_decoder or not model.can_generate():
            inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.int64)
            inputs["attention_mask"][0, length // 2 + 1 :] = 0
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = below(config.vocab_size, batch, length)
    else:
        hint = "export it yourself with torch.export, as docs/pytorch.md shows"
        raise InputError(f"this model reads {model.main_input_name}, and not tokens or images", hint=hint)
    if labels and "labels" in signature(model.forward).parameters:
        task = type(model).__name__
        per_token = "input_ids" in inputs and "SequenceClassification" not in task
        classes = config.num_labels if "Classification" in task or not per_token else config.vocab_size
        inputs["labels"] = below(classes, batch, length) if per_token else below(classes, batch)
    return inputs


def make_decode_step(model: Any, batch: int, length: int) -> dict[str, Any]:
    """Gives the model a static cache as buffers, and a `forward` for one token per row. Returns example inputs."""
    import torch
    from transformers import cache_utils as caches

    config, forward = model.config.get_text_config(), model.eval().forward
    if not model.can_generate() or config.is_encoder_decoder or model.main_input_name != "input_ids":
        raise InputError("--decode needs a decoder of tokens with a head, such as a causal language model")
    _check_length(config, length)
    kinds = [type(layer) for layer in caches.StaticCache(config, length).layers]
    if not set(kinds) <= {caches.StaticLayer, caches.StaticSlidingWindowLayer}:
        raise InputError("--decode needs a model whose layers keep keys and values, and no other state")
    layers: list[Any] = [caches.StaticLayer(length) for _ in kinds]  # a sliding window is left to the mask
    keyword = "cache" if "cache" in signature(forward).parameters else "past_key_values"  # transformers renamed it

    def step(input_ids: Any, position: Any) -> Any:
        for layer, state in zip(layers, model.kv_cache):
            layer.keys, layer.values, layer.cumulative_length = state.keys, state.values, position.clone()
        return forward(input_ids=input_ids, use_cache=True, **{keyword: caches.Cache(layers=layers)}).logits

    inputs = {"input_ids": torch.zeros(batch, 1, dtype=torch.int64), "position": torch.tensor(0)}
    model.kv_cache = torch.nn.ModuleList()
    with torch.no_grad():  # the first step gives each layer's cache its shape
        step(**{name: x.to(model.device) for name, x in inputs.items()})
    if not all(layer.is_initialized for layer in layers):
        raise InputError("--decode needs a model that keeps keys and values in a cache of transformers")
    for layer in layers:
        model.kv_cache.append(state := torch.nn.Module())
        state.register_buffer("keys", torch.zeros_like(layer.keys))
        state.register_buffer("values", torch.zeros_like(layer.values))
    model.forward = step
    return inputs


def _check_length(config: Any, length: int) -> None:
    positions = getattr(config, "max_position_embeddings", None) or length
    if length > positions and not getattr(config, "rope_parameters", None):
        raise InputError(f"this model has only {positions} positions", hint=f"give --length {positions} or less")


def export_bytes(model: Any, inputs: dict[str, Any]) -> bytes:
    """Inputs are passed by keyword, so that they keep their names."""
    import torch

    model.eval()
    for module in model.modules():
        if hasattr(module, "config"):
            module.config.use_cache = False  # a cache is no tensor, so it cannot be an output
    content = io.BytesIO()
    torch.export.save(torch.export.export(model, (), {name: x.to(model.device) for name, x in inputs.items()}), content)
    return content.getvalue()


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
