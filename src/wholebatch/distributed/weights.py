"""The weights of a sharded model before an engine has them, and when they are exported.

A model is loaded before it has its adapters, and sharded after. In between, each process holds only its part of a
weight, behind a parameter that has the whole one's shape and type and no memory.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.swaps import swapped

_PART = "_wholebatch_part"


def free_values(parameter: Tensor) -> None:
    """The parameter keeps its shape, type and device."""
    parameter.data = parameter.new_zeros(()).expand(parameter.shape)


def keep_part(parameter: Tensor, comm: Communicator, device: torch.device) -> None:
    """Free a matrix's values, but for this process's part of them, which is kept on `device`."""
    if parameter.ndim >= 2 and not hasattr(parameter, _PART):
        flat, width = parameter.detach().flatten(), -(-parameter.numel() // comm.size)
        mine, values = flat[width * comm.rank :][:width], flat.new_zeros(width, device=device)
        values[: len(mine)] = mine
        setattr(parameter, _PART, values)
        free_values(parameter)


def join_parts(parameters: Iterable[Tensor], comm: Communicator) -> None:
    """Make those that are in parts whole again, in place. Every process calls it with the same ones."""
    for parameter in parameters:
        if (part := vars(parameter).pop(_PART, None)) is not None:
            stack = part.new_empty(comm.size, len(part), device=parameter.device)
            stack[comm.rank] = part
            comm.gather_(stack)
            parameter.data = stack.flatten()[: parameter.numel()].view(parameter.shape).to(parameter.dtype)


@contextmanager
def joined(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Inside, those that are in parts are whole. Every process enters with the same ones."""
    comm, places = Communicator(), {x: getattr(x, _PART).device for x in parameters if hasattr(x, _PART)}
    if places:
        comm.all_gather_or_raise(None)
    join_parts(places, comm)
    yield
    for parameter, device in places.items():
        keep_part(parameter, comm, device)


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
    slots = [(layer._parameters, key, shard) for layer in model.modules() for key, shard in layer._parameters.items()]
    with swapped((owner, key, found[shard]) for owner, key, shard in slots if shard in found):
        yield
