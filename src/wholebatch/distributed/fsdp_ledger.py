"""What autograd hands to FSDP2 during a step, against what ends up in the shards."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import distribute_tensor

from wholebatch.distributed.communicator import Communicator

_ROUNDING = 0.05  # Of the checksums, with gradients that are reduced in bf16.
_PERIOD = 1021


class Ledger:
    """Notes which parameters get a gradient, and with `audit` checksums of it."""

    def __init__(self, shards: Sequence[Any], audit: bool, last: "Ledger | None" = None) -> None:
        self._shards, self._audit = shards, audit
        self._idle: set[Any] = last._idle if last else set()
        """Those whose gradient was seen to be zero when none had arrived. Looking waits for the device."""
        self._pending = set(shards)
        self._empty = {shard for shard in shards if shard.grad is None}
        self._expected = {shard: _held(shard) for shard in shards if audit}

    def awaits(self, shard: Tensor) -> bool:
        return shard in (self._expected if self._audit else self._pending)

    def add(self, shard: Tensor, grad: Tensor | None) -> None:
        if grad is not None:
            self._pending.discard(shard)
            if self._audit:
                self._expected[shard] += _checksum(grad, _some(grad))

    def close(self, comm: Communicator) -> bool:
        """Take back the zeros of the parameters that no process used. True if an audit has seen a gradient arrive."""
        idle = self._pending & self._empty
        self._idle |= {x for x in idle - self._idle if x.grad is None or not x.grad.to_local().any()}
        unused = {at for at, x in enumerate(self._shards) if x in idle and x in self._idle}
        books = [torch.cat([expected, _held(shard)]).tolist() for shard, expected in self._expected.items()]
        all_unused, all_books = zip(*comm.all_gather_or_raise((unused, books)), strict=True)
        for at in set.intersection(*all_unused):
            self._shards[at].grad = None
        totals = torch.tensor(all_books, dtype=torch.float64, device="cpu").view(comm.size, len(books), 2, 3).sum(0)
        finite, (expected, found) = totals.isfinite().all(), totals.unbind(1)  # fp16 may have overflowed.
        if finite and ((expected - found)[:, :2].norm(dim=1) > _ROUNDING * (expected + found)[:, 2].sqrt()).any():
            raise RuntimeError(
                f"FSDP2 in torch {torch.__version__} did not keep the gradient that autograd computed. wholebatch is "
                "not tested on that version. Upgrade wholebatch, install an older torch, or use DDP or DeepSpeed."
            )
        return bool(finite and expected.any())


def _checksum(grad: Tensor, picked: Tensor) -> Tensor:
    """The sums of the `picked` elements and of the others, and the square of a size that their rounding grows with."""
    sums = torch.stack([grad.where(half, 0).sum(dtype=torch.float64) for half in (picked, ~picked)])
    return torch.cat([sums, (sums.norm() + torch.linalg.vector_norm(grad, dtype=torch.float64))[None] ** 2]).cpu()


def _some(tensor: Tensor) -> Tensor:
    """A fixed, irregular half of the elements. Whole rows or columns of a gradient often add up to 0."""
    pattern = torch.rand(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu") < 0.5
    return pattern.to(tensor.device).repeat(tensor.numel() // _PERIOD + 1)[: tensor.numel()].view(tensor.shape)


def _held(shard: Any) -> Tensor:
    """This process's part of the checksum of a parameter's `.grad`."""
    if shard.grad is None:
        return torch.zeros(3, dtype=torch.float64, device="cpu")
    mesh, placements, local = shard.device_mesh, shard.placements, shard.grad.to_local()
    picked = distribute_tensor(_some(shard), mesh, placements, src_data_rank=None).to_local().to(local.device)
    copies = math.prod(size for size, how in zip(mesh.shape, placements, strict=True) if how.is_replicate())
    return _checksum(local, picked) / copies
