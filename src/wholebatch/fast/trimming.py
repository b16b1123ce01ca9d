"""Cutting off the padding on the right of a micro-batch, for encoders whose result it does not change."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch._errors import notice
from wholebatch.batching import nest
from wholebatch.objectives import Callback, Probe

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


def _mask(micro: Any) -> Tensor | None:
    mask = micro.get("attention_mask") if isinstance(micro, Mapping) else None
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 and mask.numel() else None


def trim(micro: Any) -> Any:
    """`micro` without the columns after its last attended one. Padding on the left stays, since it shifts positions."""
    mask = _mask(micro)
    if mask is None:
        return micro
    width = max(1, int(((mask != 0).any(0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).max()))
    return nest.fill(micro, {(key,): micro[key][:, :width] for key in _per_token(micro, mask)})


def _per_token(micro: Mapping[str, Any], mask: Tensor) -> list[str]:
    return [key for key in PER_TOKEN if isinstance(micro.get(key), Tensor) and micro[key].shape == mask.shape]


def can_trim(probe: Probe, stream: str, encode: Callback) -> bool:
    """Whether `encode` gives the same result with and without padding on the right."""
    padded = probe.sample(stream)
    mask = _mask(padded)
    if mask is None:
        return False
    if mask[:, -1].any():
        keys, half = _per_token(padded, mask), mask.shape[1] // 2
        # More columns might be more than the model takes, and on a GPU that error cannot be caught.
        if half < (32 if probe.device.type == "cpu" else 1):
            padded = nest.fill(padded, {(key,): F.pad(padded[key], (0, 4)) for key in keys})
        else:
            padded = nest.fill(padded, {("attention_mask",): F.pad(mask[:, :-half], (0, half))})
    try:
        expected, found = (nest.leaves(probe.run(encode, micro)) for micro in (padded, trim(padded)))
        same = all(_close(found[path], leaf) for path, leaf in expected.items() if isinstance(leaf, Tensor))
    except (RuntimeError, ValueError, IndexError):  # The encoder needs a fixed width, or another input of that width.
        same = False
    if not same:
        notice(f"The encoder of {stream!r} depends on how far its rows are padded, so their padding is not trimmed.")
    return same


def _close(found: Tensor, expected: Tensor) -> bool:
    halved = torch.is_autocast_enabled(found.device.type) or found.element_size() < 4
    tolerance = 3e-2 if halved else 1e-5
    error = (found.cpu().double() - expected.cpu().double()).norm() if found.shape == expected.shape else torch.inf
    return bool(error <= tolerance * expected.cpu().double().norm())
