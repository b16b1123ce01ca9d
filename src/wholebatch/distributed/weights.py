"""The weights of a sharded model before an engine has them, and when they are exported.

A model is loaded before it has its adapters, and sharded after. In between, each process holds only its part of a
weight, behind a parameter that has the whole one's shape and type and no memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from wholebatch._errors import RunError
from wholebatch.distributed.communicator import Communicator

_PART = "_wholebatch_part"


class _Part(NamedTuple):
    values: Tensor
    checksum: int


def hollow(parameter: Tensor) -> None:
    """Free a parameter's values. It keeps its shape, type and device."""
    parameter.data = parameter.new_zeros(()).expand(parameter.shape)


def keep_part(parameter: Tensor, comm: Communicator, device: torch.device, checksum: int) -> None:
    """Hollow a matrix, and keep this process's part on `device`. `checksum` is of what the process has read so far."""
    if parameter.ndim >= 2 and not hasattr(parameter, _PART):
        flat, width = parameter.detach().flatten(), -(-parameter.numel() // comm.size)
        mine, values = flat[width * comm.rank :][:width], flat.new_zeros(width, device=device)
        values[: len(mine)] = mine
        setattr(parameter, _PART, _Part(values, checksum))
        hollow(parameter)


def require_same_source(model: nn.Module, comm: Communicator) -> None:
    """Parts that were read from different files would make a model that is neither."""
    checksums = {getattr(parameter, _PART).checksum for parameter in model.parameters() if hasattr(parameter, _PART)}
    everyone = comm.all_gather_or_raise(hash(tuple(sorted(checksums))))
    if odd := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
        raise RunError(f"Ranks 0 and {odd[0]} read different weights. Every machine needs the same files in --model.")


def join_parts(parameters: Iterable[nn.Parameter], comm: Communicator) -> None:
    """Make those that are in parts whole again, in place. Every process calls it with the same ones."""
    for parameter in parameters:
        if part := vars(parameter).pop(_PART, None):
            stack = part.values.new_empty(comm.size, len(part.values), device=parameter.device)
            stack[comm.rank] = part.values
            comm.gather_(stack)
            parameter.data = stack.flatten()[: parameter.numel()].view(parameter.shape).to(parameter.dtype)


@contextmanager
def on_first_host(
    model: nn.Module, gather: Callable[[nn.Parameter], Tensor], comm: Communicator, *, frozen: bool
) -> Iterator[None]:
    """Inside, the first process's model has on its host what `gather` returns for each trained parameter, and
    with `frozen` for the others too."""
    found: dict[Tensor | None, nn.Parameter] = {}
    for parameter in model.parameters():
        if frozen or parameter.requires_grad:
            tensor = gather(parameter)
            if comm.rank == 0:
                found[parameter] = nn.Parameter(tensor.cpu(), parameter.requires_grad)
    with ExitStack() as undo:
        for layer in model.modules():
            for key, shard in list(layer._parameters.items()):
                if shard in found:
                    layer._parameters[key] = found[shard]
                    undo.callback(layer._parameters.__setitem__, key, shard)
        yield
