"""The only code that knows how a model is spread over processes."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from wholebatch.distributed import wrappers
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.engine import Engine
from wholebatch.swaps import Swap


def engine_for(model: nn.Module, group: dist.ProcessGroup | None, scaler: torch.amp.GradScaler | None) -> Engine:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be an nn.Module, not {type(model).__name__}. Put several in an nn.ModuleDict.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ValueError("The model has lazy layers whose weights do not exist yet. Run it once before the Step.")
    compiled: list[Swap] = []
    if (inner := wrappers.uncompiled(model)) is not model and wrappers.is_ddp(inner):
        # The step bypasses DDP, so it compiles what DDP holds, with the caller's options.
        compiled, model = [(inner.module, "forward", cast(Any, model).dynamo_ctx(inner.module.forward))], inner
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
    engine.swaps = compiled
    engine.synchronise()
    return engine
