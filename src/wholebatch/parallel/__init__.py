"""The only code that knows how a model is spread over processes."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from wholebatch.parallel.engine import Engine
from wholebatch.parallel.peers import Peers


def engine_for(model: nn.Module, group: dist.ProcessGroup | None, scaler: torch.amp.GradScaler | None) -> Engine:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict.")
    if isinstance(compiled := getattr(model, "_orig_mod", None), DistributedDataParallel):
        model = compiled
        model.module.compile()
    if any(_is(m, "torch.distributed.fsdp", "FullyShardedDataParallel") for m in model.modules()):
        raise TypeError("FullyShardedDataParallel (FSDP1) is not supported. Shard the model with `fully_shard`.")
    if isinstance(model, DistributedDataParallel):
        group, model = group or model.process_group, model.module
    if _is(model, "deepspeed", "DeepSpeedEngine"):
        from wholebatch.parallel.zero import zero_engine

        engine = zero_engine(model, group, scaler)
    elif any(_is(module, "torch.distributed.fsdp", "FSDPModule") for module in model.modules()):
        from wholebatch.parallel.fsdp import FullySharded

        engine = FullySharded(model, group, scaler)
    else:
        engine = Engine(model, Peers(group), scaler)
    engine.synchronise()
    return engine


def _is(module: nn.Module, package: str, name: str) -> bool:
    """`isinstance(module, package.name)`, without importing a package that the model cannot be using."""
    return isinstance(module, getattr(sys.modules.get(package), name, ()))
