"""64-bit ids that are equal for equal texts, on every process."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wholebatch.fast.trimming import PER_TOKEN


def text_id(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def row_ids(micro: Any) -> Tensor | None:
    """An id for each row of a micro-batch of texts or of their tokens, whatever its padding. None for other inputs."""
    if isinstance(micro, list | tuple) and all(isinstance(text, str) for text in micro):
        return torch.tensor([text_id(text) for text in micro])
    if not isinstance(micro, Mapping) or not isinstance(tokens := micro.get("input_ids"), Tensor) or tokens.ndim != 2:
        return None
    if any(key not in PER_TOKEN and not isinstance(value, str | int | None) for key, value in micro.items()):
        return None  # Rows with equal tokens may differ in something else, such as an image.
    mask = micro.get("attention_mask")
    mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask != 0
    if mask.shape != tokens.shape:
        return None
    mixed = tokens.long() + (mask.cumsum(1) << 32)
    for odd in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
        mixed = mixed * odd
        mixed = mixed ^ ((mixed >> 32) & 0xFFFFFFFF)
    return (mixed * mask).sum(1)


def find(ids: Tensor, wanted: Tensor, missing: str) -> Tensor:
    """Where each of `wanted` first is in `ids`. If one is not there, `missing` is the error's message."""
    ordered, order = ids.sort(stable=True)
    at = torch.searchsorted(ordered, wanted.contiguous()).clamp(max=len(ids) - 1)
    if not len(ids) or not torch.equal(ordered[at], wanted):
        raise ValueError(missing)
    return order[at]
