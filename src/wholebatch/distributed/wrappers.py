"""Telling what wraps or shards a model, without importing a package that the model cannot be using."""

import sys
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def uncompiled(model: Any) -> Any:
    """What `torch.compile` was given."""
    return getattr(model, "_orig_mod", model)


def is_ddp(model: Any) -> bool:
    return isinstance(model, DistributedDataParallel)


def without_ddp(model: Any) -> Any:
    return model.module if is_ddp(model) else model


def ddp_group(*models: Any) -> dist.ProcessGroup | None:
    """The process group of the first of `models` that is a DDP wrapper."""
    return next((model.process_group for model in models if is_ddp(model)), None)


def skip_ddp_reduction(model: Any) -> None:
    """If `model` is a DDP wrapper in its forward pass, keep it from reducing in the backward pass that follows."""
    if is_ddp(model):
        model.require_backward_grad_sync = False


def is_deepspeed(model: Any) -> bool:
    return _is(model, "deepspeed", "DeepSpeedEngine")


def has_fsdp2(model: nn.Module) -> bool:
    return any(_is(module, "torch.distributed.fsdp", "FSDPModule") for module in model.modules())


def refuse_fsdp1(model: nn.Module) -> None:
    if any(_is(module, "torch.distributed.fsdp", "FullyShardedDataParallel") for module in model.modules()):
        raise TypeError("FullyShardedDataParallel (FSDP1) is not supported. Shard the model with `fully_shard`.")


def refuse_deepspeed(model: nn.Module) -> None:
    if any(map(is_deepspeed, model.modules())):
        raise TypeError("This drop-in does not run under DeepSpeed. wholebatch.Step and the Trainer drop-in do.")


def _is(module: Any, package: str, name: str) -> bool:
    return isinstance(module, getattr(sys.modules.get(package), name, ()))
