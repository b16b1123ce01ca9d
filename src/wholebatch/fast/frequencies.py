"""The length at which dynamic NTK or LongRoPE changes the rotary frequencies of a whole pass."""

import copy
import inspect
import math
from bisect import bisect_left
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.fast.trial import Trial


def stable_length(trial: Trial) -> float:
    """The most positions that a pass may span before they change the rotary frequencies of all its tokens."""
    calls: list[tuple[nn.Module, inspect.BoundArguments]] = []

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append((module, inspect.signature(module.forward).bind(*args, **kwargs)))

    with ExitStack() as hooks:
        for module in trial.model.modules():
            rotary = any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))
            if rotary and "position_ids" in inspect.signature(module.forward).parameters:
                hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        trial.run({})
    return min((_search(*call) for call in calls), default=math.inf)


def _search(rotary: nn.Module, call: inspect.BoundArguments) -> float:
    positions = call.arguments["position_ids"]

    def early(span: int) -> Tensor:
        moved = positions.clone()
        moved[..., -1] = span - 1
        call.arguments["position_ids"] = moved
        # On a copy, because dynamic kinds remember the longest pass that they have seen.
        output = copy.deepcopy(rotary)(*call.args, **call.kwargs)
        return (output[0] if isinstance(output, tuple) else output)[..., :-1, :]

    spans = range(positions.shape[-1], 2**24)
    short = early(spans[0])
    if torch.equal(early(spans[-1]), short):
        return math.inf
    return spans[bisect_left(spans, True, key=lambda span: not torch.equal(early(span), short)) - 1]
