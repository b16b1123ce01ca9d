"""Sharded tensors to and from the first process, for a disk that only it can see. Every process makes each call."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, groupby

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from wholebatch.distributed.communicator import Communicator

_READS = 32  # Each opens every file of a checkpoint.


def any_sharded(tensors: Mapping[str, Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors.values())


def gathered(tensor: Tensor, comm: Communicator) -> Tensor:
    """A sharded tensor becomes whole on the first process's host, and empty on the others."""
    if not isinstance(tensor, DTensor):
        return tensor
    whole = tensor.full_tensor()
    return whole.cpu() if comm.rank == 0 else whole.new_empty(0)


def fill_from_first(tensors: dict[str, Tensor], read: Callable[[dict[str, Tensor]], None], comm: Communicator) -> None:
    """Equals `read(tensors)` on every process, but only the first one calls it, with a few whole tensors at a time."""
    sizes = {name: t.numel() * t.element_size() * isinstance(t, DTensor) for name, t in tensors.items()}
    ends, size = dict(zip(sizes, accumulate(sizes.values()), strict=True)), sum(sizes.values()) // _READS + 1
    for _, names in groupby(tensors, lambda name: ends[name] // size):
        _fill({name: tensors[name] for name in names}, read, comm)


def _fill(tensors: dict[str, Tensor], read: Callable[[dict[str, Tensor]], None], comm: Communicator) -> None:
    sharded = {name: t for name, t in tensors.items() if isinstance(t, DTensor)}
    whole = {name: torch.empty(t.shape, dtype=t.dtype) for name, t in sharded.items() if comm.rank == 0}
    comm.run_on_rank0(partial(read, tensors | whole))
    for name, tensor in tensors.items():
        if isinstance(tensor, DTensor):
            source = whole.pop(name) if name in whole else torch.empty(tensor.shape, dtype=tensor.dtype)
            tensor.copy_(distribute_tensor(source, tensor.device_mesh, tensor.placements))
        elif comm.size > 1:
            comm.broadcast_(tensor)
