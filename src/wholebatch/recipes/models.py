"""Loading Hugging Face models for training: precision, quantisation, LoRA, dropout and checkpointing."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from wholebatch._errors import InputError
from wholebatch.fast.attention import configs
from wholebatch.fast.patch import Swap
from wholebatch.parallel.peers import Peers
from wholebatch.parallel.spread import Spread
from wholebatch.recipes.int8 import keep_inputs_whole
from wholebatch.recipes.settings import Settings

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def require(package: str, wanted_by: str) -> None:
    if find_spec(package) is None:
        raise InputError(f"{wanted_by} needs {package}. Install the extra: wholebatch[all].")


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turns a failure to load `--model` into a message."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub, transformers and safetensors each have their own kinds.
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"--model {name} cannot be loaded: {reason}") from None


def spread(settings: Settings) -> Spread:
    return Spread(settings.engine, settings.zero_stage or 3, settings.offload)


def load_options(settings: Settings, device: torch.device) -> dict[str, Any]:
    """Arguments for `from_pretrained`. Only weights that stay frozen are loaded in half precision."""
    compute = DTYPES[settings.precision or "fp32"]
    options: dict[str, Any] = {"dtype": compute if settings.lora_rank else torch.float32}
    if settings.lora_rank:
        require("peft", "--lora-rank")
    if settings.bits:
        require("bitsandbytes", "--bits")
    if spread(settings).shards_weights:
        _refuse_stored_quantised(settings)
        # Kernels from the hub are chosen by the device that a model loads on, and all processes must run alike.
        options["use_kernels"], device = False, torch.device("cpu")
        if Peers().rank:
            return options | {"device_map": {"": torch.device("meta")}}
    if settings.bits:
        from transformers import BitsAndBytesConfig

        options["device_map"] = {"": device}
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=settings.bits == 4,
            load_in_8bit=settings.bits == 8,
            bnb_4bit_quant_type=settings.quant_type,
            bnb_4bit_use_double_quant=settings.double_quant,
            bnb_4bit_compute_dtype=compute,
        )
    return options


def _refuse_stored_quantised(settings: Settings) -> None:
    from transformers import PreTrainedConfig

    with suppress(OSError, ValueError):  # Loading the model says what is wrong with it.
        if PreTrainedConfig.get_config_dict(os.path.expanduser(settings.model))[0].get("quantization_config"):
            raise InputError(
                f"--model {settings.model} is stored quantised, which --engine fsdp and --zero-stage 3 cannot shard. "
                "Name the unquantised model and add --bits, or use --engine ddp or --zero-stage 2."
            )


def add_lora(model: Any, settings: Settings, **options: Any) -> Any:
    """Freeze `model` and give its linear layers fp32 adapters, in place. Returns the `PeftModel` around it."""
    from peft import LoraConfig, get_peft_model

    keep_inputs_whole(model)
    options = {"target_modules": "all-linear", **options}
    options["fan_in_fan_out"] = any(type(module).__name__ == "Conv1D" for module in model.modules())
    # A state-space layer's kernel reads these weights without calling their modules, and would miss an adapter.
    mixers = [name for name, module in model.named_modules() if type(module).__name__.endswith("Mixer")]
    if mixers:
        options["exclude_modules"] = [f"{name}.{part}" for name in mixers for part in ("out_proj", "dt_proj")]
    alpha = settings.lora_alpha or 2 * settings.lora_rank
    config = LoraConfig(r=settings.lora_rank, lora_alpha=alpha, lora_dropout=settings.lora_dropout, **options)
    if settings.dropout is not None:
        config.lora_dropout = settings.dropout
    return get_peft_model(model, config)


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
            if not hasattr(parent, "base_layer") and (hasattr(child, "base_layer") or _quantised(child))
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


def _quantised(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("bitsandbytes")


def _plain(layer: Any, dtype: torch.dtype) -> nn.Module:
    base = getattr(layer, "base_layer", layer)
    weight = base.weight
    if _quantised(base):
        from peft.utils.integrations import dequantize_module_weight

        weight = dequantize_module_weight(base)
    weight = weight.float()
    for adapter in getattr(layer, "active_adapters", ()):
        weight = weight + layer.get_delta_weight(adapter).float()
    if getattr(getattr(base, "source_cls", None), "__name__", "") == "Conv1D":
        weight = weight.T  # Quantising turned GPT-2's kind of layer into a linear one.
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


def set_dropout(model: nn.Module, rate: float | None) -> list[Swap]:
    """Override every dropout rate. At 0 that includes dropping whole layers and paths.

    Some layers read their rate from the configuration. The result puts those back while the model is saved.
    """
    if rate is None:
        return []
    stored = [(config, name, getattr(config, name)) for config in configs(model) for name in _rates(config, rate)]
    for owner in (*model.modules(), *configs(model)):
        vars(owner).update(dict.fromkeys(_rates(owner, rate), rate))
    return stored


def _rates(owner: Any, rate: float) -> list[str]:
    words = ("dropout", "pdrop") if rate else ("drop",)
    return [
        name
        for name, value in vars(owner).items()
        if type(value) in (int, float)
        and 0 <= value < 1
        and (any(word in name for word in words) or (name == "p" and "Dropout" in type(owner).__name__))
    ]


def set_checkpointing(model: nn.Module) -> bool:
    """Turn gradient checkpointing on, and say whether the model has it."""
    from transformers import PreTrainedModel

    if isinstance(model, PreTrainedModel) and model.supports_gradient_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)  # Renamed.
        enable()
        return True
    return sum(map(set_checkpointing, model.children())) > 0
