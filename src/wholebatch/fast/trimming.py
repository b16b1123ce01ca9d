"""Cutting off the padding on the right of a micro-batch, for encoders whose result it does not change."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch._errors import notice
from wholebatch.batching import pytree
from wholebatch.check import tolerance
from wholebatch.fast.precision import compute_dtype
from wholebatch.fast.trial import perturbed
from wholebatch.objectives import Callback, ModelContext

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
    return pytree.fill(micro, {(key,): tensor[:, :width] for key, tensor in per_token(micro).items()})


def per_token(micro: Any) -> dict[str, Tensor]:
    """A micro-batch's attention mask, and the usual inputs of that shape. Nothing if it has no mask."""
    mask = _mask(micro)
    found = {key: micro.get(key) for key in PER_TOKEN} if mask is not None else {}
    return {key: x for key, x in found.items() if isinstance(x, Tensor) and x.shape == micro["attention_mask"].shape}


def padded_sample(context: ModelContext, stream: str) -> Any:
    """A few rows of a stream, all with padding on the right. None if the stream has no mask."""
    sample = context.sample(stream)
    mask = _mask(sample)
    if mask is None or not mask[:, -1].any():
        return None if mask is None else sample
    # More columns might be more than the model takes, and on a GPU that error cannot be caught.
    if (half := mask.shape[1] // 2) < (32 if context.device.type == "cpu" else 1):
        return pytree.fill(sample, {(key,): F.pad(tensor, (0, 4)) for key, tensor in per_token(sample).items()})
    return pytree.fill(sample, {("attention_mask",): F.pad(mask[:, :-half], (0, half))})


def can_trim(context: ModelContext, stream: str, encode: Callback) -> bool:
    """Whether `encode` gives the same result with and without padding on the right."""
    if not context.fast or (padded := padded_sample(context, stream)) is None:
        return False
    try:
        with perturbed(context):
            same = alike(context.run(encode, trim(padded)), context.run(encode, padded))
    except (RuntimeError, ValueError, IndexError):  # The encoder needs a fixed width, or another input of that width.
        same = False
    if not same:
        notice(f"The encoder of {stream!r} depends on how far its rows are padded, so their padding is not trimmed.")
    return same


def optimizations(context: ModelContext, trimmed: bool) -> dict[str, str]:
    why = "the rows have no attention_mask, or the encoder depends on their padding" if context.fast else "fast=False"
    return {"trim": "on" if trimmed else why}


def alike(found: Any, expected: Any) -> bool:
    """Whether two results of an encoder are equal up to rounding."""
    leaves = pytree.leaves(found)
    return all(_close(leaves[path], leaf) for path, leaf in pytree.leaves(expected).items() if isinstance(leaf, Tensor))


def _close(found: Tensor, expected: Tensor) -> bool:
    error = (found.cpu().double() - expected.cpu().double()).norm() if found.shape == expected.shape else torch.inf
    return bool(error <= tolerance([found.dtype, compute_dtype(found)]).padding * expected.cpu().double().norm())
