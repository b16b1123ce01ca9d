"""The tensors in a model's files against those of its class: which may be absent, and which are kept for the export."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import str_to_torch_dtype

from wholebatch.errors import InputError

_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Buffers that hold nothing learnt, and that one version of a class stores and another does not.
_INCIDENTAL = re.compile(r"(position_ids|inv_freq|causal_mask|masked_bias|\.(attn|attention)\.bias|batches_tracked)$")


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. transformers reads it as `stored[...]`, when its turn comes."""

    read: Callable[[], Tensor]
    source: Any
    """What answers for its type and shape until then."""

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "source"), name)


def values(stored: Any) -> Tensor:
    """safetensors cannot slice a tensor without elements, unless it has mapped the file."""
    shape = stored.get_shape() if hasattr(stored, "get_shape") else ()
    return torch.empty(shape, dtype=str_to_torch_dtype[stored.get_dtype()]) if 0 in shape else stored[...]


def unwrapped(tensors: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Under the names that they had before torch.compile, DDP or FSDP wrapped the model."""
    names = [_WRAPPERS.sub("", name) for name in tensors]
    while names and not hasattr(model, "module") and all(name.startswith("module.") for name in names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(names, tensors.values(), strict=True))


def without_block_scales(tensors: dict[str, Any], load_config: Any) -> dict[str, Any]:
    """With FP8 matrices scaled as they are read.

    transformers would leave out those that the class does not load, and takes a partial block at the edge for a whole.
    """
    block = _block(load_config)

    def scaled(weight: Any, scales: Tensor) -> Tensor:
        weight, scales = weight[...].float(), scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        return (weight * scales[: weight.shape[0], : weight.shape[1]].to(weight)).to(load_config.dtype)

    found = dict(tensors)
    for name, weight in tensors.items() if block else ():
        if (key := f"{name}_scale_inv") in tensors and getattr(weight, "get_dtype", str)() == "F8_E4M3":
            scales = tensors[key][...]
            if scales.ndim == 2 and scales.is_floating_point():
                found[name] = Stored(partial(scaled, weight, scales), found.pop(key))
    return found


def misread(stored: dict[str, Any], model: nn.Module, load_config: Any) -> str | None:
    """What the two functions above read otherwise than transformers alone would, and how to mend that."""
    for old, new in zip(stored, unwrapped(stored, model), strict=True):
        if old != new:
            return f"the names that a wrapper left in its files. Rename its tensors, such as {old} to {new}"
    block = _block(load_config)
    for name, weight in stored.items() if block else ():
        sizes = zip(weight.get_shape(), block, strict=False) if hasattr(weight, "get_shape") else ()
        if f"{name}_scale_inv" in stored and any(size > side and size % side for size, side in sizes):
            return f"the partial FP8 blocks of {name}. Name the unquantised model"
    return None


def _block(load_config: Any) -> Any:
    return getattr(getattr(load_config.hf_quantizer, "quantization_config", None), "weight_block_size", None)


def cast(model: nn.Module, load_config: Any) -> None:
    """Beside quantised weights transformers leaves the other weights in their stored type, but casts their biases."""
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point():
            planned = (dtype for pattern, dtype in (load_config.dtype_plan or {}).items() if re.search(pattern, name))
            parameter.data = parameter.data.to(next(planned, load_config.dtype))


def check(model: Any, info: Any, load_config: Any) -> set[str]:
    """Refuse a model that is not the stored one, given transformers' report. Returns the names of its new tensors."""
    kind, source = type(model).__name__, load_config.pretrained_model_name_or_path
    fix = "Its files are incomplete, or its config.json describes another model."
    if info.conversion_errors:
        raise InputError(f"{source} lacks tensors that {kind} makes {some(info.conversion_errors)} of. {fix}")
    if info.mismatched_keys and not load_config.ignore_mismatched_sizes:
        name, stored, wanted = min(info.mismatched_keys)
        if _in_head(model, name):
            fix = "For a new head in a recipe of your own, pass ignore_mismatched_sizes=True to load_pretrained."
        raise InputError(f"{source} has {name} in the shape {list(stored)}, and {kind} needs {list(wanted)}. {fix}")
    other_task = kind not in (model.config.architectures or ())
    new = {name for name in info.missing_keys if other_task and _in_head(model, name)}
    if other_task or model.base_model is model:  # A masked language model has no pooler, which only a new head reads.
        new |= {name for name in info.missing_keys if "pooler" in name.split(".")}
    if missing := [name for name in info.missing_keys - new if not _INCIDENTAL.search(name)]:
        if info.unexpected_keys:
            fix = f"It has {some(info.unexpected_keys)} instead. Rename those, or mend its config.json."
        elif other_task and model.config.architectures:
            fix = f"It was saved as {model.config.architectures[0]}. Name a model that was saved as {kind}."
        raise InputError(f"{source} lacks {some(missing)}, which would be random. {fix}")
    if skipped := [name for name in info.unexpected_keys if _in_layer(model, name)]:
        raise InputError(
            f"{source} has {some(skipped)}, which the layers of {kind} would run without. "
            "Its config.json describes another model: mend that."
        )
    return new | {name for name, *_ in info.mismatched_keys}


def belongs(model: Any, name: str) -> bool:
    """Whether a stored tensor that was not loaded is part of this model, and not of a head for another task."""
    others = [x for x in model.config.architectures or () if x != type(model).__name__ and hasattr(transformers, x)]
    return not (others or _INCIDENTAL.search(name))


def _in_head(model: Any, name: str) -> bool:
    """Whether it is in a task's head, other than one that predicts the next token."""
    top = name.partition(".")[0]
    if top in (model.base_model_prefix, "lm_head"):
        return False
    if type(model).__module__.startswith("transformers"):
        return not (model.base_model is model or model.can_generate())
    # A recipe's own subclass may add a head to any model. The body is what has the embeddings or a stack of layers.
    return not any(isinstance(x, nn.Embedding | nn.ModuleList) for x in model._modules.get(top, nn.Module()).modules())


def _in_layer(model: Any, name: str) -> bool:
    """Whether it would be a weight in one of the model's stacked layers."""
    *path, last = name.split(".")
    owner = model if path and hasattr(model, path[0]) else model.base_model
    stacked = False
    for part in path[path[:1] == [model.base_model_prefix] and not hasattr(model, path[0]) :]:
        if (child := owner._modules.get(part)) is None:
            return stacked and "weight" in last
        owner, stacked = child, stacked or isinstance(owner, nn.ModuleList)
    return stacked and ("weight" in last or (last == "bias" and hasattr(owner, "weight")))


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
