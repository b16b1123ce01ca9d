"""Merging LoRA adapters into the weights of their model."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wholebatch.batching.memory import room
from wholebatch.fast.attention import configs
from wholebatch.fast.quantised import QuantisedLinear
from wholebatch.models import parts
from wholebatch.models.lora import NAME
from wholebatch.swaps import Swap, swapped


@contextmanager
def merged(model: Any, scratch: Path | None = None) -> Iterator[None]:
    """Inside, a transformers model with adapters has plain layers in their place, and all its weights in fp32.

    Rounding the sums to half precision, let alone to 4 bits, would erase most of what was learnt. The weights are on
    the host, or where that has too little room, in nameless files in the folder `scratch`.
    """
    if not any(hasattr(module, "base_layer") for module in model.modules()):
        yield
        return
    sizes = (p.numel() * (8 if p.dtype == torch.uint8 else 4) for p in model.parameters())
    spills = sum(sizes) > room([torch.device("cpu")], None)

    def hold(weight: Tensor) -> nn.Parameter:
        weight = weight.detach().to("cpu", torch.float32).contiguous()
        return nn.Parameter(_in_file(weight, scratch) if spills else weight, requires_grad=False)

    with ExitStack() as undo, torch.no_grad():
        undo.enter_context(swapped(list(_Merger(hold).swaps(model))))
        if len({getattr(table, "weight", None) for table in parts.tables(model).values()}) > 1:  # They trained apart.
            tied = [config for config in configs(model) if getattr(config, "tie_word_embeddings", False)]
            undo.enter_context(swapped((config, "tie_word_embeddings", False) for config in tied))
        undo.enter_context(swapped((config, "dtype", torch.float32) for config in configs(model)))
        marks = ("peft_config", "hf_quantizer", "is_quantized", "quantization_config", "_weight_conversions")
        quantised = getattr(model, "is_quantized", False)
        for owner in (model, *configs(model)):
            for mark in vars(owner).keys() & (marks if quantised else marks[:1]):
                undo.callback(vars(owner).__setitem__, mark, vars(owner).pop(mark))
        yield


def _in_file(weight: Tensor, folder: Path | None) -> Tensor:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(weight.numpy().data)
        file.flush()
        return torch.from_numpy(np.memmap(file, np.float32, "r+")).view(weight.shape)


class _Merger:
    """`hold` makes a parameter of each finished weight. Tied weights stay tied."""

    def __init__(self, hold: Callable[[Tensor], nn.Parameter]) -> None:
        self._hold, self._wide = hold, cache(hold)
        self._with_rows = cache(lambda table, ids, rows: hold(_with_rows(table, ids, rows)))

    def swaps(self, module: nn.Module, done: tuple[str, ...] = ()) -> Iterator[Swap]:
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.is_floating_point() and name not in done:
                yield module._parameters, name, self._wide(parameter)
        for name, child in module._modules.items():
            if child is not None:
                plain, sums = self._unwrapped(child)
                yield module._modules, name, plain
                yield from ((plain._parameters, key, weight) for key, weight in sums.items())
                yield from self.swaps(plain, tuple(sums))

    def _unwrapped(self, layer: Any) -> tuple[nn.Module, dict[str, nn.Parameter]]:
        """The module inside PEFT's wrappers, and those of its weights that they change."""
        if "modules_to_save" in layer._modules:
            return self._unwrapped(layer.modules_to_save[NAME])
        if "token_adapter" in layer._modules:
            tokens = layer.token_adapter
            plain, changed = self._unwrapped(tokens.base_layer)
            ids, rows = tuple(tokens.token_indices[NAME]), tokens.trainable_tokens_delta[NAME]
            return plain, {"weight": self._with_rows(changed.get("weight", plain.weight), ids, rows)}
        base, sums = layer.get_base_layer() if "base_layer" in layer._modules else layer, dict[str, Tensor]()
        if isinstance(base, QuantisedLinear):
            sums["weight"] = base.code.decode(base.weight).float()
        while layer is not base:  # Stacked experts have a wrapper for each of their parameters.
            name = getattr(layer, "parameter_name", "weight")
            weight = sums.get(name, base._parameters[name]).float()
            with swapped([(base._parameters, name, weight)]):  # PEFT rounds the update to this one's type.
                sums[name] = weight + layer.get_delta_weight(NAME).to(weight)
            layer = layer.base_layer
        if isinstance(base, QuantisedLinear) and base.transposed:
            sums["weight"] = sums["weight"].T
        return base, {name: self._hold(weight) for name, weight in sums.items()}


def _with_rows(table: Tensor, ids: tuple[int, ...], rows: Tensor) -> Tensor:
    table = table.to("cpu", torch.float32, copy=True)
    table[list(ids)] = rows.to(table)
    return table
