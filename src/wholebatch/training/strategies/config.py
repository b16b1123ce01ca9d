"""Choosing the engine of a training command."""

import os
from dataclasses import dataclass

import torch
from torch import nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.launch import require_group
from wholebatch.training.settings import Settings
from wholebatch.training.strategies.base import MakeOptimizer, Strategy


@dataclass(frozen=True)
class ParallelConfig:
    """How a run's model is replicated or sharded over its processes."""

    engine: str
    stage: int
    offload: bool

    @classmethod
    def of(cls, settings: Settings) -> "ParallelConfig":
        return cls(settings.engine, settings.sharding_stage, settings.offload)

    def prepare(self, device: torch.device) -> None:
        """Call this before loading a model, which may import DeepSpeed."""
        if self.engine != "ddp":
            require_group(device)
        # Under any engine, since transformers imports DeepSpeed as it saves, which would warn that it finds no GPU.
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        if self.engine == "deepspeed":
            os.environ.setdefault("LOCAL_RANK", str(device.index or 0))

    def strategy(
        self, model: nn.Module, make_optimizer: MakeOptimizer, device: torch.device, precision: str, comm: Communicator
    ) -> Strategy:
        if self.engine == "fsdp":
            from wholebatch.training.strategies.fsdp import FsdpStrategy

            return FsdpStrategy(model, make_optimizer, device, precision, comm, offload=self.offload)
        if self.engine == "deepspeed":
            from wholebatch.training.strategies.zero import ZeroStrategy

            return ZeroStrategy(model, make_optimizer, device, precision, comm, stage=self.stage, offload=self.offload)
        return Strategy(model, make_optimizer, device, precision, comm)
