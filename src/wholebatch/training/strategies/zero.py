"""A training command's model under DeepSpeed's ZeRO."""

import logging
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from wholebatch.distributed import units, weights
from wholebatch.distributed import zero_internals as internals
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.zero import take_unused
from wholebatch.models.loading import DTYPES
from wholebatch.swaps import swapped
from wholebatch.training.settings import Settings
from wholebatch.training.strategies.base import Stored, Strategy

_BUCKET = 50_000_000  # Elements. DeepSpeed's default takes 2 GB, whatever the size of the model.


class ZeroStrategy(Strategy):
    """DeepSpeed runs in fp32, under the same autocast as the other engines, so that it trains the same weights.

    Its checkpoints are those of the others too: DeepSpeed's own hold code, and load on one number of processes only.
    """

    model: Any

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device, comm: Communicator) -> None:
        super().__init__(model, settings, device, comm)  # The optimizer needs the shapes that partitioning takes away.
        self.scaler, stage = None, settings.sharding_stage  # The engine scales the loss, by what `autocast` sets.
        self._caches_casts = stage < 3  # The cache would come to hold the whole model.
        config = _config(stage, settings.offload, device, sum(p.numel() for p in self._trained().values()))
        deepspeed.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")  # Said of DeepSpeed's calls.
        internals.skip_compiling()
        self.model = self._partition(config) if stage == 3 else self._initialize(config)

    def _initialize(self, config: dict[str, Any]) -> Any:
        return deepspeed.initialize(model=self.module, optimizer=self.optimizer, config=config)[0]

    def _partition(self, config: dict[str, Any]) -> Any:
        model, dtype = self.module, DTYPES[self.precision]

        def one_by_one() -> Iterator[nn.Parameter]:
            for parameter in model.parameters():
                weights.join_parts([parameter], self.comm)
                yield parameter

        exact = units.kept_in_fp32(model, dtype)
        rounded = [p for p in self._trained().values() if p.ndim >= 2 and p not in exact]
        internals.partition(one_by_one(), config)
        engine = self._initialize(config)
        internals.gather_in(rounded, dtype)
        adapted = [module for module in model.modules() if hasattr(module, "base_layer")]
        internals.gather_together([*units.layers(model), *adapted])
        return engine

    def autocast(self) -> Any:
        self.model.optimizer.override_loss_scale(self.loss_scale)
        return super().autocast()

    def gradient_norm(self) -> float:
        self._note_overflow(norm := internals.gradient_norm(self.model))
        return norm / internals.loss_scale(self.model)

    def update(self, lr: float, norm: float, max_norm: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.model.optimizer.clip_grad = max_norm if norm > max_norm else 0.0
        with internals.skipping(self.model, take_unused(self.model, self.comm)):
            self.model.step()
        self._scaler.update()

    def discard(self, measured: bool) -> None:
        with swapped([(self.optimizer, "step", lambda: None)]):  # Only its step makes DeepSpeed let go of a gradient.
            self.model.step()
        take_unused(self.model, self.comm)
        if measured:
            self._scaler.update()

    def whole(self, frozen: bool = True) -> Any:
        # At stages 1 and 2 too, where the weights are views of one buffer, which safetensors may refuse.
        return weights.on_first_host(self.module, self._gather, self.comm, frozen=frozen)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        tensors, (step, keys) = self._model_state(), internals.optimizer_state(self.model)
        for name, parameter in self._trained().items():
            tensors[f"model/{name}"] = self._shard(safe_get_full_fp32_param(parameter))
            for key in keys:
                tensors[f"optimizer/{key}/{name}"] = self._shard(safe_get_full_optimizer_state(parameter, key))
            if step is not None:
                tensors[f"optimizer/step/{name}"] = torch.tensor(step)
        return tensors, {"scaler": self._scaler.state_dict(), "optimizer": {}}

    def load_state(self, stored: Stored) -> None:
        trained, tensors = self._trained(), self._model_state()
        for label, (shape, dtype) in stored.shapes.items():
            if label.startswith("optimizer/") or label.removeprefix("model/") in trained:
                tensors[label] = self._shard(torch.empty(shape, dtype=dtype))
        stored.read(tensors)
        self.model.empty_partition_cache()
        if steps := [tensors.pop(label).item() for label in list(tensors) if label.startswith("optimizer/step/")]:
            keys = {label.split("/")[1] for label in tensors if label.startswith("optimizer/")}
            internals.start_optimizer(self.model, max(steps), sorted(keys))
        for label in list(tensors):
            _, *key, name = label.split("/")
            if name in trained:
                tensor = tensors.pop(label)
                whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
                internals.assign(self.model, trained[name], whole, *key)
        self._scaler.load_state_dict(stored.values["scaler"])

    @cached_property
    def _mesh(self) -> DeviceMesh:
        """On the host, where a second copy of the state costs least."""
        return init_device_mesh("cpu", (self.comm.size,))

    def _gather(self, parameter: nn.Parameter) -> Tensor:
        if parameter.requires_grad:  # What a pass has left gathered may be rounded.
            return safe_get_full_fp32_param(parameter)
        with internals.gathered(self.model, [parameter]):
            return parameter.data.clone()

    def _shard(self, whole: Tensor) -> Tensor:
        if whole.ndim == 0:
            return whole.cpu()
        return distribute_tensor(whole.cpu(), self._mesh, [Shard(0)], src_data_rank=None).clone()


def _config(stage: int, offload: bool, device: torch.device, trained: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": max(1, min(_BUCKET, trained // 8))}
    if stage == 3:
        # By default up to a billion weights stay gathered between their uses, which for most models is all.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_prefetch_bucket_size": zero["reduce_bucket_size"]}
        zero |= {"leaf_module": {"classes": []}}  # Whole layers are gathered together anyway.
    if offload:
        host = {"device": "cpu", "pin_memory": device.type != "cpu"}
        zero |= {"offload_optimizer": host} | ({"offload_param": host} if stage == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": 1,  # Required, and never used.
        "gradient_clipping": 0.0,
        "timers": {"throughput": {"enabled": False}},  # It waits for the device before each pass.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
