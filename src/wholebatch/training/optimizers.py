"""Optimizers and learning-rate schedules."""

import math

import torch
from torch import nn

from wholebatch.errors import notice
from wholebatch.training.settings import Settings

STATE_BYTES = {"adamw": 8, "sgd": 0, "adafactor": 0, "adamw-8bit": 2, "paged-adamw": 0, "paged-adamw-8bit": 0}
"""What each keeps on the device for a weight, at least. Paged state moves to the host when the device is full."""
_BITSANDBYTES = {"adamw-8bit": "AdamW8bit", "paged-adamw": "PagedAdamW32bit", "paged-adamw-8bit": "PagedAdamW8bit"}


def make_optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    assert settings.lr is not None
    if settings.optimizer == "adamw":
        return torch.optim.AdamW(groups, lr=settings.lr, fused=True)
    if settings.optimizer == "sgd":
        return torch.optim.SGD(groups, lr=settings.lr)
    if settings.optimizer == "adafactor":
        return torch.optim.Adafactor(groups, lr=settings.lr)
    import bitsandbytes

    name = _BITSANDBYTES[settings.optimizer]
    if name.startswith("Paged") and trained[0].device.type == "cpu":
        notice(f"Paging needs a GPU, so --optimizer {settings.optimizer} runs unpaged, to the same result.")
        name = name.removeprefix("Paged")
    return getattr(bitsandbytes.optim, name)(groups, lr=settings.lr)


def learning_rate(settings: Settings, step: int, total: int) -> float:
    """The rate of a step counted from 1. It would reach 0 one step before the first, and one after the last."""
    assert settings.lr is not None
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    done = (step - 1 - settings.warmup) / (total - settings.warmup)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.schedule]
