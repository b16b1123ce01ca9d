"""BatchNorm with statistics over the rows of all processes, on any device."""

from typing import Any

import torch
from torch import Tensor

from wholebatch.distributed.communicator import Communicator


def global_batch_norm(
    comm: Communicator,
    layer: str,
    is_dummy: bool,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """This process's rows of `F.batch_norm(all rows, training=True)`, and a zero to add to the pass's loss.

    Rows move the statistics even where they have no target. The zero takes their backward pass through this layer.
    """
    shapes = _exchange(comm, layer, None if is_dummy else x.shape)
    if len(sizes := {tuple(shape[1:]) for shape in shapes if shape is not None}) > 1:
        raise ValueError(
            f"BatchNorm gets rows of the shapes {sorted(sizes)} on different processes, so its statistics would "
            "depend on how the batch is divided. Pad every batch to one size, or put the layer in evaluation mode."
        )
    count = sum(shape.numel() // shape[1] for shape in shapes if shape is not None)
    if count < 2:
        raise ValueError(f"BatchNorm in training mode needs more than 1 value per channel, but got {list(x.shape)}.")
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    var, mean = (moment.double() for moment in torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0))
    part = 0 if is_dummy else x.numel() // x.shape[1] / count
    moments, zero = _Sum.apply(torch.stack([mean, var + mean**2]) * part, comm, layer)
    # Borrowed rows must send no gradient into the statistics, also where the callback differentiates by itself.
    mean, square = moments.detach() + 0 * moments if is_dummy else moments
    var = (square - mean**2).clamp(min=0)
    with torch.no_grad():
        for running, value in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.lerp_(value.to(running.dtype), momentum)
    channels = (-1, *[1] * (x.ndim - 2))
    scale = (var + eps).rsqrt().to(wide.dtype) * (1 if weight is None else weight)
    result = (wide - mean.to(wide.dtype).view(channels)) * scale.view(channels)
    return (result if bias is None else result + bias.view(channels)).to(x.dtype), zero


def _exchange(comm: Communicator, layer: str, value: Any) -> tuple[Any, ...]:
    layers, values = zip(*comm.all_gather_or_raise((layer, value)), strict=True)
    if len(set(layers)) > 1:
        raise ValueError(
            f"BatchNorm in training mode must run alike on every process, but they are at the layers "
            f"{sorted(set(layers))}. Give each process rows for every branch, or put those layers in evaluation mode."
        )
    return values


class _Sum(torch.autograd.Function):
    """The sum over the processes, straight after an exchange. It can be differentiated twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator, layer: str) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.comm, ctx.layer, ctx.zeros = comm, layer, torch.zeros_like(x)
        return comm.sum_(x.clone()), x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, None, None]:
        if not any(_exchange(ctx.comm, ctx.layer, grad is not None)):
            return None, None, None
        return _Sum.apply(ctx.zeros if grad is None else grad, ctx.comm, ctx.layer)[0], None, None
