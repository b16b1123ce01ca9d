"""Loading a transformers model a tensor at a time: read, moved to the device, quantised, and cut to a process's part.

transformers still finds the files, converts their tensors, initialises missing weights and ties shared ones, so the
model is the one that `from_pretrained` gives. New weights are drawn on the host, and so are alike on every device.
"""

import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from wholebatch._patch import swapped
from wholebatch.distributed import weights
from wholebatch.distributed.communicator import Communicator
from wholebatch.fast.attention import configs
from wholebatch.fast.quantised import Code, QuantisedLinear, Quantiser

_HOST = torch.device("cpu")
_SAMPLED = 1024  # Values of each tensor that go into the checksum.


@dataclass(frozen=True)
class Placement:
    """Where the weights go."""

    device: torch.device = _HOST
    quantiser: Quantiser | None = None
    parts: torch.device | None = None
    """For a model that will be sharded, where each process keeps its part of a weight until then."""


def load(build: Callable[..., nn.Module], placement: Placement = Placement(), **options: Any) -> Any:
    """`build(**options)`, which calls `from_pretrained`, with the weights placed as they are read."""
    reader = _Reader(placement)
    if placement == Placement():  # The host is the device, and can share the files' pages with other processes.
        return reader.finish(build(**options))
    with reader.installed():
        return reader.finish(build(**options))


class _Reader:
    def __init__(self, placement: Placement) -> None:
        self._placement, self._comm, self._checksum = placement, Communicator(), 0
        self._models: set[nn.Module] = set()
        self._to_quantise: set[nn.Module] = set()
        self._quantised: dict[nn.Module, QuantisedLinear] = {}
        self._tied: set[tuple[nn.Module, str]] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        from transformers import modeling_utils

        def unmapped(*args: Any, **options: Any) -> Any:  # A mapped file stays resident until all are read.
            return safe_open(*args, **options | {"backend": "pread"})

        safe_open, convert = modeling_utils.safe_open, modeling_utils.convert_and_load_state_dict_in_model
        with (
            swapped([(modeling_utils, "safe_open", unmapped)]),
            swapped([(modeling_utils, "convert_and_load_state_dict_in_model", partial(self._read_all, convert))]),
            patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),  # Its threads would read ahead without a limit.
        ):
            yield

    def finish(self, model: nn.Module) -> nn.Module:
        """Place what could not be as it was read: new and tied weights, buffers, and modules of other libraries."""
        nn.Module.to(model, self._placement.device)  # transformers' own `to` refuses some quantised models.
        for module in model.modules():
            if self._placement.quantiser and hasattr(type(module), "get_output_embeddings"):
                self._survey(module)
        for parent in list(model.modules()):
            for name, layer in list(parent._modules.items()):
                if layer is not None and (layer in self._to_quantise or Code.of(layer)):
                    quantised = self._quantised.get(layer) or self._quantise(layer, layer.weight)
                    quantised.register_parameter("bias", layer.bias)  # type: ignore[arg-type]
                    setattr(parent, name, quantised)
        for parameter in model.parameters():
            self._keep_part(parameter)
        return model

    def _read_all(self, convert: Any, model: Any, state_dict: dict[str, Any], load_config: Any, **rest: Any) -> Any:
        if load_config.hf_quantizer is None:  # A model that is stored quantised goes to the device by itself.
            self._survey(model)
            state_dict = {name: _Stored(partial(self._read, stored)) for name, stored in state_dict.items()}
            load_config = replace(load_config, device_map={"": self._placement.device})
        with register_module_parameter_registration_hook(self._arrived):
            return convert(model=model, state_dict=state_dict, load_config=load_config, **rest)

    def _survey(self, model: Any) -> None:
        """Note the tied weights, and the layers that transformers would hand to bitsandbytes."""
        from transformers.pytorch_utils import Conv1D
        from transformers.quantizers import HfQuantizer
        from transformers.quantizers.quantizers_utils import should_convert_module

        if model in self._models:
            return
        self._models.update(model.modules())
        for name in {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}:
            owner, _, key = name.rpartition(".")
            self._tied.add((model.get_submodule(owner), key))
        if self._placement.quantiser:
            spared = HfQuantizer.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
            for name, layer in model.named_modules():
                if (type(layer) is nn.Linear or isinstance(layer, Conv1D)) and should_convert_module(name, spared):
                    self._to_quantise.add(layer)
            for config in configs(model):
                config._is_quantized = True  # Some models then call a layer instead of reading its weight.

    def _read(self, stored: Any) -> Tensor:
        tensor = stored[...]
        sample = tensor.flatten()[:: tensor.numel() // _SAMPLED + 1]
        self._checksum = zlib.crc32(sample.double().numpy().tobytes(), self._checksum)
        return tensor.to(self._placement.device)  # As it is stored, so that the device does any cast.

    def _arrived(self, layer: nn.Module, name: str, parameter: Tensor | None) -> None:
        # Where the files have both of two tied weights, transformers ties them only if it finds them equal.
        if parameter is None or parameter.is_meta or isinstance(layer, QuantisedLinear) or (layer, name) in self._tied:
            return
        if layer in self._to_quantise and name == "weight":
            self._quantise(layer, parameter)
            weights.hollow(parameter)
        else:
            self._keep_part(parameter)

    def _quantise(self, layer: Any, weight: Any) -> QuantisedLinear:
        transposed = getattr(layer, "source_cls", type(layer)).__name__ == "Conv1D"
        if code := Code.of(layer):
            packed = weight.data
        else:
            assert self._placement.quantiser
            packed, code = self._placement.quantiser.encode(weight.T if transposed else weight)
        quantised = self._quantised[layer] = QuantisedLinear(packed, code, transposed=transposed)
        self._keep_part(quantised.weight)
        return quantised

    def _keep_part(self, parameter: Tensor) -> None:
        if self._placement.parts:
            weights.keep_part(parameter, self._comm, self._placement.parts, self._checksum)


@dataclass(frozen=True)
class _Stored:
    """A tensor in a file. transformers reads it as `stored[...]`, when its turn comes."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]
