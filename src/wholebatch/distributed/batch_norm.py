"""BatchNorm with statistics over the rows of all processes, on any device."""

from typing import Any

import torch
from torch import Tensor

from wholebatch.distributed.communicator import Communicator


def global_batch_norm(
    comm: Communicator,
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
    shapes = comm.all_gather_or_raise(None if is_dummy else x.shape)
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
    (mean, square), zero = _Sum.apply(torch.stack([mean, var + mean**2]) * part, comm)
    var = (square - mean**2).clamp(min=0)
    with torch.no_grad():
        for running, value in ((running_mean, mean), (running_var, var * count / (count - 1))):
            if running is not None:
                running.lerp_(value.to(running.dtype), momentum)
    channels = (-1, *[1] * (x.ndim - 2))
    scale = (var + eps).rsqrt().to(wide.dtype) * (1 if weight is None else weight)
    result = (wide - mean.to(wide.dtype).view(channels)) * scale.view(channels)
    return (result if bias is None else result + bias.view(channels)).to(x.dtype), zero


class _Sum(torch.autograd.Function):
    """The sum over the processes, straight after an exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, comm: Communicator) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.comm, ctx.zeros = comm, torch.zeros_like(x)
        return comm.sum_(x.clone()), x.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, None]:
        total = ctx.zeros.clone() if grad is None else grad.clone()
        return ctx.comm.sum_(total) if any(ctx.comm.all_gather_or_raise(grad is not None)) else None, None
