"""Cross-entropy from the output head at the target positions only, a chunk at a time, so full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from wholebatch._patch import swapped
from wholebatch.fast.cpu.products import linear
from wholebatch.fast.fusion import Fused
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.precision import compute_dtype

# Logits per chunk. A GPU needs larger products than a CPU to stay busy.
CHUNK = {"cpu": 2**24, "other": 2**28}
_TILE = 128  # A GPU's matrix products pay for a whole tile of this many rows.

# These leave the values as they are. ZeRO 3 detaches every module's output, inside a function that has a gradient.
_CASTS = {"to", "float", "contiguous", "type_as", "detach"}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The summed cross-entropy, in at least fp32."""
    return F.cross_entropy(_widen(logits), targets.to(logits.device), reduction="sum")


def select(states: Tensor, width: int, reads: Tensor) -> Tensor:
    """`states[:, -width:].flatten(0, 1)[reads]`. Counting from the right skips the tokens of a tuned prompt."""
    reads = reads.to(states.device)
    added = states.shape[1] - width
    return states.flatten(0, 1).index_select(0, reads + added * (reads // width + 1) if added else reads)


@dataclass(frozen=True)
class Head:
    """A model's output layer, and what the model does to that layer's result, such as scaling or soft-capping."""

    module: nn.Module
    vocabulary: int
    steps: tuple[Callable[[Tensor], Tensor], ...]
    lockstep: bool

    @classmethod
    def trace(cls, module: nn.Module, logits: Callable[[], Tensor], *, lockstep: bool = False) -> "Head":
        """Learn the head from `logits()`, which runs the model, or raise `Unsupported`.

        The layer's result is replaced by values from 0.01 to 10,000 in size, since real logits may be too small to
        tell a soft cap from no cap. The operations that the model applies to them are recorded, and must reproduce
        its logits.
        """
        recorder, forward, given = _Recorder(), module.forward, []

        def inject(hidden: Tensor) -> Tensor:
            real = forward(hidden)
            values = torch.logspace(-2, 4, real.numel(), device=real.device)
            values[::2] *= -1
            given.append(values.view(real.shape))
            recorder.latest = given[-1].clone()
            return recorder.latest

        with swapped([(module, "forward", inject)]), recorder:
            expected = logits()
        if len(given) != 1:
            raise Unsupported("it does not call its output layer exactly once")
        head = cls(module, given[0].shape[-1], tuple(recorder.steps), lockstep)
        got = head.finish(given[0]).to(expected.device)
        if got.shape != expected.shape or not torch.allclose(got, expected.to(got.dtype), rtol=1e-5, atol=0):
            raise Unsupported("it changes the logits in a way that cannot be repeated on a chunk")
        return head

    def finish(self, logits: Tensor) -> Tensor:
        logits = _widen(logits)
        for step in self.steps:
            logits = step(logits)
        return logits

    def total(
        self, run: Callable[[], tuple[Tensor, Any]], width: int, reads: Tensor, targets: Tensor
    ) -> tuple[Tensor, Any]:
        """For `logits, rest = run()`, equals `cross_entropy(select(logits, width, reads), targets), rest`."""
        forward, totals = self.module.forward, []
        # A sharded weight is whole only inside its module's call, so the whole loop runs there.
        bare = type(self.module) is nn.Linear and "forward" not in vars(self.module)

        def loop(hidden: Tensor) -> Tensor:
            totals.append(self._loop(forward, bare, select(hidden, width, reads), targets))
            return totals[0] * hidden.new_zeros(len(hidden), 0, self.vocabulary, device=totals[0].device)

        with swapped([(self.module, "forward", loop)]):
            nothing, rest = run()
        # Sharding engines start their backward from hooks on module outputs, so the empty logits stay in the graph.
        return totals[0] + nothing.sum().to(totals[0].device), rest

    def _loop(self, forward: Callable[[Tensor], Tensor], bare: bool, hidden: Tensor, targets: Tensor) -> Tensor:
        size = max(1, CHUNK.get(hidden.device.type, CHUNK["other"]) // self.vocabulary)
        size -= size % _TILE if size > _TILE and not hidden.is_cpu else 0
        training = torch.is_grad_enabled()
        # Gradients taken early do not know the loss scale, and would underflow in fp16.
        if training and bare and compute_dtype(hidden) != torch.float16:
            weight, bias = self.module.weight, self.module.bias
            return _LinearLoss.apply(hidden, weight, bias, targets.to(hidden.device), self, size)

        def loss(hidden: Tensor, targets: Tensor) -> Tensor:
            return cross_entropy(self.finish(forward(hidden[None]))[0], targets)

        if len(hidden) <= size or (self.lockstep and (training or not bare)):
            return loss(hidden, targets)
        chunks = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).sum()


def _losses_and_slopes(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and its gradient by that row's logits."""
    logs = logits.float().log_softmax(-1)
    hit = torch.arange(logits.shape[1], device=logits.device) == wanted
    picked = logs.gather(1, wanted)
    return -picked, torch.where(hit, logs.expm1(), logs.exp()).to(logits.dtype)


def _losses_and_slopes_in_place(logits: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    wide = _widen(logits)
    picked = torch.log_softmax(wide, -1, out=wide).gather(1, wanted)
    return -picked, wide.exp_().scatter_(1, wanted, picked.expm1()).to(logits.dtype)


_softmax = Fused("the output layer's softmax", _losses_and_slopes, _losses_and_slopes_in_place)


class _LinearLoss(torch.autograd.Function):
    """`cross_entropy(head.finish(F.linear(hidden, weight, bias)), targets)`.

    Each chunk's gradients are taken while its logits exist, so backward neither recomputes them nor needs the weight.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, head: Head, size: int
    ) -> Tensor:
        dtype = compute_dtype(hidden)
        wide = torch.promote_types(dtype, torch.float32)
        d_hidden, d_weight, d_bias = (
            torch.zeros_like(tensor, dtype=wide) if needed and tensor is not None else None
            for tensor, needed in zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        )
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        total = hidden.new_zeros((), dtype=wide)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            chunk, wanted = hidden[rows], targets[rows, None]
            raw = linear(chunk, weight, None if bias is None else bias.to(dtype))
            if head.steps:
                with torch.enable_grad():
                    logits = head.finish(raw.requires_grad_()[None].clone())[0]
                losses, grad_output = _softmax(logits.clone(), wanted)
                (grad_output,) = torch.autograd.grad(logits, raw, grad_output)
            else:
                losses, grad_output = _softmax(raw, wanted)
            total += losses.sum()
            if d_bias is not None:
                d_bias += grad_output.sum(0, dtype=wide)
            if d_hidden is not None:
                d_hidden[rows] = linear(grad_output, weight.T)
            if d_weight is not None and dtype == wide:
                d_weight.addmm_(grad_output.T, chunk)
            elif d_weight is not None:
                d_weight += grad_output.T @ chunk
            del raw, grad_output
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None


class _Recorder(TorchFunctionMode):
    """Follows one tensor through a chain of operations whose other arguments are constants."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: Tensor | None = None
        self.steps: list[Callable[[Tensor], Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if args and self.latest is not None and args[0] is self.latest and isinstance(result, Tensor):
            rest = args[1:]
            if function.__name__ not in _CASTS:
                if any(isinstance(argument, Tensor) for argument in (*rest, *kwargs.values())):
                    raise Unsupported("it combines the logits with another tensor")
                self.steps.append(lambda logits: function(logits, *rest, **kwargs))
            self.latest = result
        return result


def _widen(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))
