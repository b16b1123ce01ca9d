"""Adding LoRA adapters to a model, and merging them into it."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from wholebatch.fast.attention import configs
from wholebatch.fast.quantised import QuantisedLinear
from wholebatch.models.config import ModelConfig


def add_lora(model: Any, config: ModelConfig, **options: Any) -> Any:
    """Freeze `model` and give its linear layers fp32 adapters, in place. Returns the `PeftModel` around it."""
    from peft import LoraConfig, get_peft_model

    options = {"target_modules": "all-linear", **options}
    options["fan_in_fan_out"] = any(type(module).__name__ == "Conv1D" for module in model.modules())
    # A state-space layer's kernel reads these weights without calling their modules, and would miss an adapter.
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Mixer")]
    if mixers:
        options["exclude_modules"] = [f"{name}.{part}" for name in mixers for part in ("out_proj", "dt_proj")]
    options |= {"r": config.lora_rank, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}
    return get_peft_model(model, LoraConfig(**options))


@contextmanager
def merged(model: Any) -> Iterator[None]:
    """Inside, a transformers model has plain layers on the host in place of its adapted and quantised ones.

    The adapters are added to dequantised weights, because rounding to 4 bits again would erase them.
    """
    with ExitStack() as undo, torch.no_grad():
        layers = [
            (parent, name, child)
            for parent in model.modules()
            for name, child in parent.named_children()
            if not hasattr(parent, "base_layer")
            and (hasattr(child, "base_layer") or isinstance(child, QuantisedLinear))
        ]
        dtype = model.dtype  # Loading casts every weight to it.
        for parent, name, layer in layers:
            setattr(parent, name, (_plain_stack if hasattr(layer, "parameter_name") else _plain)(layer, dtype))
            undo.callback(setattr, parent, name, layer)
        marks = ("peft_config", "hf_quantizer", "is_quantized", "quantization_config", "_weight_conversions")
        quantised = getattr(model, "is_quantized", False)
        for owner in (model, *configs(model)):
            for mark in vars(owner).keys() & (marks if quantised else marks[:1]):
                undo.callback(vars(owner).__setitem__, mark, vars(owner).pop(mark))
        yield


def _plain(layer: Any, dtype: torch.dtype) -> nn.Module:
    base = getattr(layer, "base_layer", layer)
    weight = (base.code.decode(base.weight) if isinstance(base, QuantisedLinear) else base.weight).float()
    for adapter in getattr(layer, "active_adapters", ()):
        weight = weight + layer.get_delta_weight(adapter).to(weight)
    if isinstance(base, QuantisedLinear) and base.transposed:
        weight = weight.T
    plain = nn.Module()
    plain.weight = nn.Parameter(weight.to("cpu", dtype).contiguous(), requires_grad=False)
    plain.register_parameter("bias", base.bias)
    return plain


def _plain_stack(layer: Any, dtype: torch.dtype) -> nn.Module:
    """Experts and routers have bare parameters, and PEFT wraps their module once for each."""
    plain = copy.copy(layer.get_base_layer())
    plain._parameters = dict(plain._parameters)
    while hasattr(layer, "parameter_name"):
        weight = layer.get_param().float() + sum(layer.get_delta_weight(name).float() for name in layer.active_adapters)
        setattr(plain, layer.parameter_name, nn.Parameter(weight.to("cpu", dtype), requires_grad=False))
        layer = layer.base_layer
    return plain
