"""Which of a model's parameters a sharding engine gathers together, and which of them in half precision."""

import re
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

# Autocast runs these in fp32, and on a CPU they refuse half-precision weights beside an input in fp32.
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.modules.batchnorm._NormBase)


def layers(module: nn.Module) -> list[nn.Module]:
    """The items of the outermost lists of layers, unless they share a parameter with any other part of the model."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    found = dict.fromkeys(_listed(module))
    return [
        layer
        for layer in found
        if (own := Counter(parameter for _, parameter in layer.named_parameters(remove_duplicate=False)))
        and all(uses[parameter] == count for parameter, count in own.items())
    ]


def _listed(module: nn.Module, item: bool = False) -> Iterator[nn.Module]:
    if item and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        yield module
    else:
        for child in module.children():
            yield from _listed(child, isinstance(module, nn.ModuleList))


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    """The parameters that are not rounded to `dtype` as they are gathered.

    They are single numbers such as a temperature, those of torch's norms, and what transformers loads in fp32 when it
    is asked for `dtype`, such as some models' routers.
    """
    if dtype == torch.float32:
        return set()
    kept = {parameter for parameter in model.parameters() if parameter.numel() == 1 or not parameter.requires_grad}
    for module in model.modules():
        if isinstance(module, _NORMS):
            kept.update(module.parameters())
        elif hasattr(type(module), "_get_dtype_plan") and (names := type(module)._get_dtype_plan(module, dtype)):  # type: ignore[attr-defined]
            pattern = re.compile("|".join(name.replace("*", ".*") for name in names))
            kept.update(parameter for name, parameter in module.named_parameters() if pattern.search(name))
    return {parameter for parameter in kept if parameter.dtype == torch.float32}
