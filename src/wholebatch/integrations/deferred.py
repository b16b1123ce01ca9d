"""A step for frameworks that want a loss tensor, and call `backward` on it themselves."""

from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.distributed.wrappers import refuse_deepspeed
from wholebatch.objectives import Objective
from wholebatch.step import Step
from wholebatch.terms import Result


class Deferred:
    """Runs a step at once, and holds its gradient back until the loss that it returns is differentiated."""

    def __init__(self, model: nn.Module, objective: Objective, **options: Any) -> None:
        refuse_deepspeed(model)
        self._model, self._gain = model, _Gain()
        self.step = Step(model, objective, scaler=self._gain, **options)  # type: ignore[arg-type]

    def loss(self, batch: Any, factor: float = 1) -> tuple[Tensor, Result]:
        """A scalar that equals the loss of the global batch, and has `factor` times its gradient."""
        if not torch.is_grad_enabled():
            result = self.step.evaluate(batch)
            return scalar(self._model, result.loss), result
        earlier = {parameter: parameter.grad for parameter in self._model.parameters()}
        for parameter in earlier:
            parameter.grad = None
        try:
            result = self.step.backward(batch)
            grads = {parameter: parameter.grad for parameter in earlier if parameter.grad is not None}
        finally:
            for parameter, grad in earlier.items():
                parameter.grad = grad
        value = scalar(self._model, result.loss).requires_grad_()
        return _Held.apply(value, list(grads.values()), factor, self._gain, *grads), result


def scalar(model: nn.Module, value: float) -> Tensor:
    """On the model's device, in at least fp32."""
    parameters = list(model.parameters())
    dtype = reduce(torch.promote_types, {p.dtype for p in parameters if p.is_floating_point()}, torch.float32)
    return torch.tensor(value, dtype=dtype, device=parameters[0].device)


def has_other_gradient(loss: Tensor) -> bool:
    """Whether a parameter gets a gradient from `loss` that no `Deferred` has computed."""
    pending = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and not hasattr(node, "gain"):
            if isinstance(getattr(node, "variable", None), nn.Parameter):
                return True
            pending += [parent for parent, _ in node.next_functions]
    return False


def named_terms(loss: Tensor, result: Result) -> dict[str, Tensor]:
    """Tensors with the values of the terms, whose sum has the gradient of `loss`."""
    values = _Terms.apply(loss, loss.new_tensor(list(result.terms.values())))
    return dict(zip(result.terms, values, strict=True))


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, None]:
        if incoming.isfinite().all() and incoming.diff().any():
            raise ValueError("The terms of a cached loss can only be summed. Weight them in the loss that it wraps.")
        return incoming[0], None


class _Gain:
    """Stands in for the framework's loss scaler, whose factor shows only in the backward pass.

    A step is scaled by the factor of the step before, which keeps fp16 gradients from underflowing.
    """

    def __init__(self) -> None:
        self.value: Tensor | float = 1.0

    def scale(self, tensor: Tensor) -> Tensor:
        return tensor * self.value


class _Held(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, grads: list[Tensor], factor: float, gain: _Gain, *_: Tensor) -> Tensor:
        ctx.grads, ctx.factor, ctx.gain, ctx.used = grads, factor, gain, gain.value
        return value.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.grads is None:
            raise RuntimeError("This loss has given up its gradient, and cannot be differentiated a second time.")
        grads, ctx.grads = ctx.grads, None  # Autograd copies a gradient that anything else refers to.
        wanted = incoming * ctx.factor
        # A power of two, so that scaling rounds nothing.
        ctx.gain.value = wanted.float().abs().nan_to_num(1, 1).clamp(min=1).log2().round().exp2()
        ratio = (wanted / ctx.used).item()
        return None, None, None, None, *(grad if ratio == 1 else grad.mul_(ratio) for grad in grads)
