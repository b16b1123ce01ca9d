"""The only code that knows how a model is spread over processes."""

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
    if isinstance(model, DistributedDataParallel):
        group, model = group or model.process_group, model.module
    engine = Engine(model, Peers(group), scaler)
    engine.synchronise()
    return engine
