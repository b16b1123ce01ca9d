"""torch's FlashAttention on rows of any lengths, laid end to end. One compiled kernel serves every shape.

`torch.nn.attention.varlen.varlen_attn` calls the same operation, but without dropout, and in torch 2.11 without
grouped heads.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.precision import agree
from wholebatch.state import RandomState

_TRIAL_WINDOW = 3
_TRIAL_KEYS, _TRIAL_LATE_QUERIES = (9, 1, 14), (9, 1, 6)


class Bounds(NamedTuple):
    """Where each row starts among the queries and among the keys, and where the last one ends, as int32."""

    queries: Tensor
    keys: Tensor
    longest: int

    def to(self, device: torch.device) -> "Bounds":
        return Bounds(self.queries.to(device), self.keys.to(device), self.longest)


class Band(NamedTuple):
    """A token sees those at most `window` places away, or all if that is None, and no later one if `causal`."""

    causal: bool
    window: int | None

    def allows(self, behind: Tensor) -> Tensor:
        near = torch.ones_like(behind, dtype=torch.bool) if self.window is None else behind.abs() <= self.window
        return near & (behind >= 0) if self.causal else near


def attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, band: Band, scale: float | None, dropout: float
) -> Tensor:
    """Takes and returns (tokens, heads, size). A row with fewer queries than keys has those of its last tokens."""
    left = -1 if band.window is None else band.window
    longest = max(2, bounds.longest)  # At 1 the kernel takes a path for generation.
    window = {"window_size_left": left, "window_size_right": 0 if band.causal else left}
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds[:2], longest, longest, dropout, band.causal, False, scale=scale, **window
    )[0]


def takes(query: Tensor, key: Tensor, dtype: torch.dtype, band: Band, dropout: float, late: bool) -> bool:
    """Whether the kernel is right for such a call on this device. `late` says that rows have fewer queries than keys.

    It needs a recent GPU and half precision, and its limits differ by GPU and version, so each kind of call is tried.
    """
    band = band._replace(window=None if band.window is None else _TRIAL_WINDOW)
    return query.is_cuda and _passes(query.device, dtype, query.shape[1:], key.shape[1:], band, dropout > 0, late)


@cache
def _passes(
    device: torch.device,
    dtype: torch.dtype,
    query_shape: torch.Size,
    key_shape: torch.Size,
    band: Band,
    dropout: bool,
    late: bool,
) -> bool:
    lengths = _TRIAL_LATE_QUERIES if late else _TRIAL_KEYS, _TRIAL_KEYS
    generator, random = torch.Generator().manual_seed(0), RandomState([device])
    shapes = [(sum(lengths[0]), *query_shape)] * 2 + [(sum(lengths[1]), *key_shape)] * 2
    try:
        # The first call may come inside a checkpointed layer, which must not count these tensors among its own.
        apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
        wide_host = torch.autocast("cpu", enabled=False)
        with as_unsupported(), apart, torch.inference_mode(False), torch.enable_grad(), wide_host:
            grad, *states = (torch.randn(shape, generator=generator, device="cpu").to(dtype) for shape in shapes)
            moved = [x.to(device).requires_grad_() for x in states]
            ends = (torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device) for side in lengths)
            bounds = Bounds(next(ends), next(ends), max(_TRIAL_KEYS))
            output = attention(moved[0], moved[1], moved[2], bounds, band, 0.1, dropout / 2)
            got = [x.cpu() for x in (output, *torch.autograd.grad(output, moved, grad.to(device)))]
            wide = [x.float().requires_grad_() for x in states]
            output = _plain(wide, lengths, band)
            expected = [output, *torch.autograd.grad(output, wide, grad.float())]
            if not dropout:
                return all(agree(*pair, [dtype]) for pair in zip(got, expected, strict=True))
            # The output is linear in the values, so these sums are equal if backward drops what forward did.
            forth, back = got[0].float() * grad, got[3].float() * states[2]
            same = (forth.sum() - back.sum()).abs() <= 8 * torch.finfo(dtype).eps * forth.norm()
            return bool(same) and not agree(got[0], output, [dtype])
    except Unsupported:
        return False
    finally:
        random.restore()


def _plain(states: list[Tensor], lengths: tuple[tuple[int, ...], ...], band: Band) -> Tensor:
    outputs = []
    for row in zip(*(x.split(side) for x, side in zip(states, (*lengths, lengths[1]), strict=True)), strict=True):
        query, key, value = (x.transpose(0, 1) for x in row)
        places = torch.arange(key.shape[1], device="cpu")
        mask = band.allows(places[-query.shape[1] :, None] - places)
        outputs.append(F.scaled_dot_product_attention(query, key, value, mask, scale=0.1, enable_gqa=True))
    return torch.cat(outputs, 1).transpose(0, 1)
