"""A model on its devices, with its optimizer: the part of a training run that differs by engine."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.experts import autocast_experts
from wholebatch.training.optimizers import for_stored_state, make_optimizer
from wholebatch.training.settings import Settings


@dataclass(frozen=True)
class Stored:
    """A checkpoint, as a strategy reads it."""

    shapes: Mapping[str, tuple[tuple[int, ...], torch.dtype]]
    values: Mapping[str, Any]
    read: Callable[[dict[str, Tensor]], None]
    """Fills these tensors, sharded or not, in place. Every process calls it with the same names."""


class Strategy:
    """A whole replica on every process."""

    _caches_casts = True
    """Whether autocast may keep its cast of a weight for later uses."""

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device, comm: Communicator) -> None:
        self.settings, self.precision, self.device, self.comm = settings, settings.precision or "fp32", device, comm
        self.module = model
        """The model as the recipe made it."""
        self.model: nn.Module = self._place(model)
        """What a step takes."""
        self.optimizer = make_optimizer(settings, model)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.precision == "fp16")
        self.scaler = self._scaler if self._scaler.is_enabled() else None
        """For a step that must scale the loss."""

    def _place(self, model: nn.Module) -> nn.Module:
        return nn.Module.to(model, self.device)  # transformers' own `to` refuses some quantised models.

    @contextmanager
    def autocast(self) -> Iterator[None]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        with torch.autocast(self.device.type, dtype, self.precision != "fp32", self._caches_casts), autocast_experts():
            yield

    @property
    def loss_scale(self) -> float:
        """1, unless the precision is fp16. Discarding a gradient that was measured as not finite halves it."""
        return self._scaler.get_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self._scaler.scale(torch.zeros((), device=self.device))  # It takes no update before its first use.
        self._scaler.update(scale)

    def gradient_norm(self) -> float:
        """The norm of the whole unscaled gradient. Call it once after each step's backward."""
        self._scaler.unscale_(self.optimizer)
        return torch.nn.utils.get_total_norm([p.grad for p in self.module.parameters() if p.grad is not None]).item()

    def _note_overflow(self, norm: float) -> None:
        """For a sharded gradient, which the scaler cannot inspect. It learns of an overflow from the norm instead."""
        if self._scaler.is_enabled():
            witness = torch.zeros((), device=self.device)
            witness.grad = self._scaler.scale(witness + 0 * norm)  # NaN, unless the norm is finite.
            self._scaler.unscale_(torch.optim.SGD([witness]))

    def update(self, lr: float, norm: float, max_norm: float) -> None:
        """Clip a gradient of finite `norm` to `max_norm`, unless that is 0, apply it and clear it."""
        for group in self.optimizer.param_groups:  # Each has only shards, or only whole tensors.
            group["lr"] = lr
            if max_norm and norm > max_norm:
                total = torch.full((), norm, device=group["params"][0].device)  # A copy from the host would wait.
                nn.utils.clip_grads_with_norm_(group["params"], max_norm, total)
        self.optimizer.step()
        self.discard(measured=True)

    def discard(self, measured: bool) -> None:
        """Clear the gradient. `measured` says that `gradient_norm` has seen it."""
        if measured:
            self._scaler.update()
        self.optimizer.zero_grad()

    @contextmanager
    def whole(self, frozen: bool = True) -> Iterator[None]:
        """Inside, the first process's `module` has its trained weights, and the `frozen` ones. All processes enter."""
        yield

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """What training has changed: tensors named after the model's parameters, and values that JSON can hold."""
        tensors = self._model_state()
        values: dict[str, Any] = {"scaler": self._scaler.state_dict(), "optimizer": {}}
        for name, parameter in self._trained().items():
            for key, value in self.optimizer.state.get(parameter, {}).items():
                if isinstance(value, Tensor):
                    # All 8-bit states share two small code books, and safetensors refuses shared memory.
                    tensors[f"optimizer/{key}/{name}"] = value.clone() if key.startswith("qmap") else value
                else:
                    values["optimizer"].setdefault(name, {})[key] = value
        return tensors, values

    def load_state(self, stored: Stored) -> None:
        self.optimizer = for_stored_state(self.optimizer, stored.shapes)
        tensors, trained = self._model_state(), self._trained()
        on_device = self.optimizer.defaults.get("fused") or self.optimizer.defaults.get("capturable")
        for label, (shape, dtype) in stored.shapes.items():
            if label.startswith("optimizer/"):
                _, key, name = label.split("/", 2)
                parameter = trained[name]
                if key in ("state1", "state2") and hasattr(self.optimizer, "get_state_buffer"):
                    tensors[label] = self.optimizer.get_state_buffer(parameter, dtype)  # Paged, where that is wanted.
                elif key != "step" and shape == tuple(parameter.shape):
                    tensors[label] = torch.empty_like(parameter.detach(), dtype=dtype)
                else:
                    device = parameter.device if key != "step" or on_device else "cpu"
                    tensors[label] = torch.empty(shape, dtype=dtype, device=device)
                self.optimizer.state[parameter][key] = tensors[label]
        stored.read(tensors)
        for name, values in stored.values["optimizer"].items():
            self.optimizer.state[trained[name]].update(values)
        self._scaler.load_state_dict(stored.values["scaler"])

    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def _model_state(self) -> dict[str, Tensor]:
        tensors = {f"model/{name}": parameter.detach() for name, parameter in self._trained().items()}
        for prefix, layer in self.module.named_modules():
            if getattr(layer, "track_running_stats", False):
                tensors |= {f"model/{name}": buffer for name, buffer in layer.named_buffers(prefix, recurse=False)}
        return tensors
