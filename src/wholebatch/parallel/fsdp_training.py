"""A training command's model under FSDP2."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from wholebatch._errors import InputError
from wholebatch.parallel.engine import assigned
from wholebatch.parallel.fsdp_versions import SHARDS_INTEGERS
from wholebatch.parallel.peers import Peers
from wholebatch.parallel.training import MakeOptimizer, Trainee
from wholebatch.parallel.weights import Weights


class FullyShardedTrainee(Trainee):
    """Each process has a shard of every weight, gradient and optimizer state, scalars aside."""

    def __init__(
        self,
        model: nn.Module,
        make_optimizer: MakeOptimizer,
        device: torch.device,
        precision: str,
        peers: Peers,
        *,
        offload: bool,
    ) -> None:
        self._offload = CPUOffloadPolicy(pin_memory=device.type != "cpu") if offload else OffloadPolicy()
        super().__init__(model, make_optimizer, device, precision, peers)
        for group in list(self.optimizer.param_groups):  # A fused optimizer takes only one kind of tensor at a time.
            scalars = [parameter for parameter in group["params"] if not isinstance(parameter, DTensor)]
            if 0 < len(scalars) < len(group["params"]):
                group["params"] = [parameter for parameter in group["params"] if isinstance(parameter, DTensor)]
                self.optimizer.add_param_group(group | {"params": scalars})

    def _place(self, model: nn.Module) -> nn.Module:
        if not SHARDS_INTEGERS and self.peers.lead(lambda: not all(p.is_floating_point() for p in model.parameters())):
            raise InputError(
                f"--engine fsdp with --bits needs torch 2.13 or later, but this is {torch.__version__}. "
                "Upgrade torch, or use --engine deepspeed."
            )
        self._weights = Weights(model, self.device, self.peers)
        self._classes = {unit: type(unit) for unit in [*_layers(model), model]}
        mesh = init_device_mesh(self.device.type, (self.peers.size,))
        scalars = {parameter for parameter in model.parameters() if parameter.ndim == 0}
        for unit in self._classes:
            self._weights.receive(unit.parameters())
            fully_shard(unit, mesh=mesh, offload_policy=self._offload, ignored_params=scalars)
        return model

    def gradient_norm(self) -> float:
        if self.scaler is not None:
            self.scaler.unscale_(self.optimizer)
        grads = [p.grad for p in self.module.parameters() if p.grad is not None]
        mine = [_local(grad) for grad in grads if isinstance(grad, DTensor) or self.peers.rank == 0]
        return math.hypot(*self.peers.exchange(torch.nn.utils.get_total_norm(mine).item()))

    def _clip(self, factor: float) -> None:
        torch._foreach_mul_([_local(p.grad) for p in self.module.parameters() if p.grad is not None], factor)

    @contextmanager
    def whole(self) -> Iterator[None]:
        with self._weights.whole(_gather), ExitStack() as undo:
            # Saved configurations name their modules' classes, to which FSDP2 gave new ones.
            for unit, kind in self._classes.items():
                undo.enter_context(assigned(unit, __class__=kind))
            yield


def _layers(module: nn.Module) -> list[nn.Module]:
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


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _gather(parameter: nn.Parameter) -> Tensor:
    tensor = parameter.detach()
    return (
        cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()
        if isinstance(tensor, DTensor)
        else tensor
    )
