"""Cutting off the padding on the right of a micro-batch, for encoders whose result it does not change."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.widths import Width
from wholebatch.check import Tolerance, tolerance
from wholebatch.errors import notice
from wholebatch.fast.attention import picks_keys
from wholebatch.fast.isolation import mixes_rows
from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.precision import compute_dtype
from wholebatch.fast.trial import BEYOND_ROUNDING, Trial
from wholebatch.invariance import Hazards
from wholebatch.objectives import Callback, ModelContext
from wholebatch.swaps import swapped

PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_LEFT = 4  # Padding on the left is tried with this many columns, before as many tokens.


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


def padded_sample(context: ModelContext, sample: Any) -> Any:
    """A stream's sample with padding on the right of every row. None if it has no mask."""
    mask = _mask(sample)
    if mask is None or not mask[:, -1].any():
        return None if mask is None else sample
    # More columns might be more than the model takes, and on a GPU that error cannot be caught.
    if (half := mask.shape[1] // 2) < (32 if context.device.type == "cpu" else 1):
        return pytree.fill(sample, {(key,): F.pad(tensor, (0, 4)) for key, tensor in per_token(sample).items()})
    return pytree.fill(sample, {("attention_mask",): F.pad(mask[:, :-half], (0, half))})


def spec(context: ModelContext, stream: str, encode: Callback) -> InputSpec:
    """It trims a stream's passes if `encode` gives the same result with and without padding on the right."""
    sample = context.sample(stream)
    kept = InputSpec(mixes_rows=mixes_rows(context, encode, sample))
    if (padded := padded_sample(context, sample)) is None:
        return kept
    head = {(key,): x[:, : 2 * _LEFT] for key, x in per_token(padded).items()}
    head["attention_mask",] = torch.ones_like(mask := head["attention_mask",])
    head["attention_mask",][:, : (shift := mask.shape[1] // 2)] = 0
    bare = {path: x[:, shift:] for path, x in head.items()}
    with context.perturbed():
        right = _compared(context, encode, trim(padded), padded)
        left = _compared(context, encode, pytree.fill(padded, bare), pytree.fill(padded, head), modes=[False])
    sides = [side for side, errors in ((-1, right), (0, left)) if any(far for _, far in errors)]

    def reads_padding(micro: Any) -> str | None:
        mask = _mask(micro)
        found = [side for side in sides if mask is not None and (mask.any(1) & (mask[:, side] == 0)).any()]
        fix = "Let it ignore padding." if -1 in found else "Pad on the right, or give it position_ids."
        return f"The encoder's result depends on how far a row is padded. {fix}" if found else None

    if context.fast and right and all(close for close, _ in right) and not picks_keys(context.model):
        return replace(kept, padding="trimmed", prepare=trim, reads_padding=reads_padding)
    if context.fast:
        notice(f"The encoder of {stream!r} depends on how far its rows are padded, so their padding is not trimmed.")
    return replace(kept, reads_padding=reads_padding, alone=-1 in sides or picks_keys(context.model))


def _compared(
    context: ModelContext, encode: Callback, short: Any, padded: Any, modes: Sequence[bool] = (False, True)
) -> list[tuple[bool, bool]]:
    """For each mode: whether `encode` gives both the same result, and whether it surely gives another."""
    found = []
    widened = Hazards.of(context.model)._replace(noisy=[]).as_wide_as(Width.of(padded), short)
    for training in modes:
        # The encoder may need a fixed width, or another input of that width, or refuse the mode.
        with suppress(Unsupported), as_unsupported():
            expected = context.run(encode, padded, training=training)
            with swapped(widened):
                got = context.run(encode, short, training=training)
            found.append((alike(got, expected), _unlike(got, expected)))
        if not found:
            break
    return found


def optimizations(context: ModelContext, spec: InputSpec) -> dict[str, str]:
    why = "the rows have no attention_mask, or the encoder depends on their padding" if context.fast else "fast=False"
    return {"trim": "on" if spec.padding == "trimmed" else why}


def alike(found: Any, expected: Any) -> bool:
    """Whether two results of an encoder are equal up to rounding."""
    return all(error <= allowed.padding for error, allowed in _distances(found, expected))


def _unlike(found: Any, expected: Any) -> bool:
    """Results that have a value for each token differ in shape, which says nothing."""
    return any(BEYOND_ROUNDING * allowed.output < error < math.inf for error, allowed in _distances(found, expected))


def _distances(found: Any, expected: Any) -> Iterator[tuple[float, Tolerance]]:
    leaves = pytree.leaves(found)
    for path, leaf in pytree.tensors(expected).items():
        error = Trial.error(leaves[path], leaf) if leaves[path].shape == leaf.shape else math.inf
        yield error, tolerance([leaves[path].dtype, compute_dtype(leaves[path])])
