"""A training command's model under FSDP2."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from wholebatch.distributed import fsdp_versions as versions
from wholebatch.distributed import units, weights
from wholebatch.distributed.communicator import Communicator
from wholebatch.models.loading import DTYPES
from wholebatch.swaps import swapped
from wholebatch.training.settings import Settings
from wholebatch.training.strategies.base import Strategy


class FsdpStrategy(Strategy):
    """Each process has a shard of every weight, gradient and optimizer state, a few small ones aside.

    Trained shards are in fp32, and so is the sum of their gradients. They are gathered in the run's precision.
    """

    def __init__(self, model: nn.Module, settings: Settings, device: torch.device, comm: Communicator) -> None:
        super().__init__(model, settings, device, comm)
        for group in list(self.optimizer.param_groups):  # A fused optimizer takes only one kind of tensor at a time.
            replicated = [parameter for parameter in group["params"] if not isinstance(parameter, DTensor)]
            if 0 < len(replicated) < len(group["params"]):
                group["params"] = [parameter for parameter in group["params"] if isinstance(parameter, DTensor)]
                self.optimizer.add_param_group(group | {"params": replicated})

    def _place(self, model: nn.Module) -> nn.Module:
        super()._place(model)
        self._classes = {unit: type(unit) for unit in [*units.layers(model), model]}
        mesh, dtype = init_device_mesh(self.device.type, (self.comm.size,)), DTYPES[self.precision]
        # Inputs are left to autocast, since some models keep their rotary angles or masks in fp32 on purpose.
        policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.device.type != "cpu") if self.settings.offload else OffloadPolicy()
        # A unit has one precision, and no scalars.
        replicated = {p for p in model.parameters() if p.ndim == 0} | units.kept_in_fp32(model, dtype)
        for unit in self._classes:
            weights.join_parts(unit.parameters(), self.comm)
            with versions.sharding_integers(unit):
                fully_shard(unit, mesh=mesh, mp_policy=policy, offload_policy=offload, ignored_params=replicated)
        return model

    def gradient_norm(self) -> float:
        grads = [p.grad for p in self.module.parameters() if p.grad is not None]
        mine = [_local(grad) for grad in grads if isinstance(grad, DTensor) or self.comm.rank == 0]
        norm = math.hypot(*self.comm.all_gather_or_raise(torch.nn.utils.get_total_norm(mine).item()))
        if (scale := self.loss_scale) != 1:
            torch._foreach_mul_([_local(grad) for grad in grads], 1 / scale)
        self._note_overflow(norm)
        return norm / scale

    @contextmanager
    def whole(self, frozen: bool = True) -> Iterator[None]:
        # Saved configurations name their modules' classes, to which FSDP2 gave new ones.
        classes = [(unit, "__class__", kind) for unit, kind in self._classes.items()]
        with weights.on_first_host(self.module, _gather, self.comm, frozen=frozen), swapped(classes):
            yield


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _gather(parameter: nn.Parameter) -> Tensor:
    tensor = parameter.detach()
    return (
        cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        if isinstance(tensor, DTensor)
        else tensor
    )
