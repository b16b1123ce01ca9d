"""The only code that knows how a model is spread over processes."""

import torch
import torch.distributed as dist
from torch import nn

from wholebatch.distributed import wrappers
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.engine import Engine


def engine_for(model: nn.Module, group: dist.ProcessGroup | None, scaler: torch.amp.GradScaler | None) -> Engine:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict.")
    if (inner := wrappers.uncompiled(model)) is not model and wrappers.is_ddp(inner):
        model = inner
        inner.module.compile()
    wrappers.refuse_fsdp1(model)
    group, model = group or wrappers.ddp_group(model), wrappers.without_ddp(model)
    if wrappers.is_deepspeed(model):
        from wholebatch.distributed.zero import zero_engine

        engine = zero_engine(model, group, scaler)
    elif wrappers.has_fsdp2(model):
        from wholebatch.distributed.fsdp import FullySharded

        engine = FullySharded(model, group, scaler)
    else:
        engine = Engine(model, Communicator(group), scaler)
    engine.synchronise()
    return engine
