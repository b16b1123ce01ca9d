"""Log-probabilities of the targets from the output head, a chunk at a time, so that full logits never exist."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from wholebatch.fast.cpu.products import linear
from wholebatch.fast.fusion import Fused
from wholebatch.fast.lora import as_linear
from wholebatch.fast.passes import FastPath, On, Pass, select
from wholebatch.fast.patch import Unsupported
from wholebatch.fast.precision import compute_dtype, dtypes_of, random_like, require_same
from wholebatch.fast.trial import Trial
from wholebatch.swaps import swapped

# Logits per chunk. A GPU needs larger products than a CPU to stay busy.
CHUNK = {"cpu": 2**24, "other": 2**28}
_TRIAL_TARGETS = 6
_TILE = 128  # A GPU's matrix products pay for a whole tile of this many rows.

# These leave the values as they are. ZeRO 3 detaches every module's output, inside a function that has a gradient.
_CASTS = {"to", "float", "contiguous", "type_as", "detach"}


Observe = Callable[[Tensor, Tensor], None]


def log_probabilities(logits: Tensor, targets: Tensor, observe: Observe | None = None) -> Tensor:
    """Of each row's target, in at least fp32. `observe(logits, targets)` gets the same, without a graph."""
    logits, targets = _widen(logits), targets.to(logits.device)
    if observe:
        observe(logits.detach(), targets)
    return -F.cross_entropy(logits, targets, reduction="none")


@dataclass(frozen=True)
class Head(FastPath):
    """A model's output layer, and what the model does to that layer's result, such as scaling or soft-capping."""

    module: nn.Module
    vocabulary: int
    steps: tuple[Callable[[Tensor], Tensor], ...]
    lockstep: bool
    observe: Observe | None = None
    """Gets each chunk of the finished logits in turn, unless they are `summed`."""

    @classmethod
    def verify(cls, trial: Trial, on: On) -> "Head":
        if (module := trial.core.get_output_embeddings()) is None:
            raise Unsupported("it names no output layer")
        module = module._modules.get("token_adapter", module)  # PEFT's layer for rows that train, inside its wrapper.

        targets = trial.rows.inputs["input_ids"].flatten()[trial.rows.reads].roll(1)

        def trace(model: nn.Module, micro: Pass) -> Head:
            head = cls.trace(module, partial(trial.forward, model, micro.inputs), lockstep=trial.context.lockstep)
            head._require_gradients(targets[:_TRIAL_TARGETS])
            return head

        def chunked(model: nn.Module, micro: Pass) -> Tensor:
            run = partial(trial.forward, model, micro.inputs)
            return head.logprobs(lambda: (run(), None), micro.width, micro.reads, targets)[0]

        head = trial.context.run(trace, trial.rows)
        for training, expected in trial.by_mode.items():
            got = trial.context.run(chunked, trial.rows, training=training)
            if trial.error(got, log_probabilities(expected, targets)) > trial.tolerance:
                raise Unsupported("its output layer does not treat each position alone, or alike in both modes")
        return head

    def _require_gradients(self, targets: Tensor) -> None:
        """On a narrow linear layer with random weights, in two chunks, and in both forms."""
        if (found := as_linear(self.module)) is None:
            return
        weight = found[0].weight
        generator, targets = torch.Generator().manual_seed(0), targets.to(weight.device)
        shapes = [(len(targets), 8), (self.vocabulary, 8), (self.vocabulary,), (len(targets), 1)]
        empty = (targets.new_empty(shape, dtype=weight.dtype) for shape in shapes)
        inputs = [random_like(tensor, generator).div(2).requires_grad_() for tensor in empty]
        chunks = _Chunks(self, targets, len(targets) // 2, compute_dtype(inputs[0]), targets[:1])

        def plain() -> Tensor:
            raw = F.linear(*inputs[:3])
            return log_probabilities(self.finish(raw.index_add(1, targets[:1], inputs[3].to(raw))[None])[0], targets)

        dtypes = dtypes_of(self.module)
        require_same(lambda: _LinearLogprobs.apply(*inputs, chunks, False), plain, inputs, dtypes)
        require_same(lambda: _LinearLogprobs.apply(*inputs, chunks, True).sum(), lambda: plain().sum(), inputs, dtypes)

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

    def logprobs(
        self,
        run: Callable[[], tuple[Tensor, Any]],
        width: int,
        reads: Tensor,
        targets: Tensor,
        *,
        summed: bool = False,
        repeats: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """For `logits, rest = run()`, equals `log_probabilities(select(logits, width, reads), targets), rest`.

        `summed` promises that only their sum is differentiated, with each taken `repeats` times. That spares a linear
        layer one product in four.
        """
        forward, found = self.module.forward, []
        # A sharded weight is whole only inside its module's call, so the whole loop runs there.
        bare = "forward" not in vars(self.module)

        def loop(hidden: Tensor) -> Tensor:
            found.append(self._loop(forward, bare, select(hidden, width, reads), targets, summed, repeats))
            return found[0].sum() * hidden.new_zeros(len(hidden), 0, self.vocabulary, device=found[0].device)

        with swapped([(self.module, "forward", loop)]):
            nothing, rest = run()
        # Sharding engines start their backward from hooks on module outputs, so the empty logits stay in the graph.
        return found[0] + nothing.sum().to(found[0].device), rest

    def _loop(
        self,
        forward: Callable[..., Tensor],
        bare: bool,
        hidden: Tensor,
        targets: Tensor,
        summed: bool,
        repeats: Tensor | None,
    ) -> Tensor:
        size = max(1, CHUNK.get(hidden.device.type, CHUNK["other"]) // self.vocabulary)
        size -= size % _TILE if size > _TILE and not hidden.is_cpu else 0
        if bare and (found := as_linear(self.module)):
            layer, tokens, rows = found
            columns, offsets = None, None
            if rows is not None:
                columns = torch.tensor(tokens).to(hidden.device, non_blocking=True)
                offsets = F.linear(hidden, (rows - layer.weight[columns]).to(hidden.dtype))
            dtype = compute_dtype(hidden)
            # Gradients taken early do not know the loss scale, and would underflow in fp16.
            early = summed and torch.is_grad_enabled() and dtype != torch.float16
            repeats = None if repeats is None else repeats.to(hidden.device)
            chunks = _Chunks(self, targets.to(hidden.device), size, dtype, columns, repeats)
            return _LinearLogprobs.apply(hidden, layer.weight, layer.bias, offsets, chunks, early)

        def chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return log_probabilities(self.finish(forward(hidden[None]))[0], targets, self.observe)

        if len(hidden) <= size or self.lockstep:
            return chunk(hidden, targets)
        pairs = zip(hidden.split(size), targets.split(size), strict=True)
        return torch.cat([checkpoint(chunk, *pair, use_reentrant=False) for pair in pairs])


def _softmax(logits: Tensor, targets: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's log-probability, and the gradient of `-factors * those` by the logits."""
    logs = logits.float().log_softmax(-1)
    hit = torch.arange(logits.shape[1], device=logits.device) == targets
    grad = torch.where(hit, logs.expm1(), logs.exp())
    return logs.gather(1, targets), (grad if factors is None else grad * factors).to(logits.dtype)


def _softmax_in_place(logits: Tensor, targets: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor]:
    wide = _widen(logits)
    picked = torch.log_softmax(wide, -1, out=wide).gather(1, targets)
    grad = wide.exp_().scatter_(1, targets, picked.expm1())
    return picked, (grad if factors is None else grad.mul_(factors)).to(logits.dtype)


_fused_softmax = Fused("the output layer's softmax", _softmax, _softmax_in_place)


@dataclass(frozen=True)
class _Chunks:
    """The loop over a linear head's targets, `size` at a time."""

    head: Head
    targets: Tensor
    size: int
    dtype: torch.dtype
    columns: Tensor | None
    """Of the logits, to which the offsets are added."""
    repeats: Tensor | None = None

    def run(
        self, inputs: Sequence[Any], needed: Sequence[bool], factors: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The log-probabilities, and the `needed` gradients of `-(factors * those).sum()` by the `inputs`."""
        wide = torch.promote_types(self.dtype, torch.float32)
        grads = [torch.zeros_like(x, dtype=wide) if need else None for x, need in zip(inputs, needed, strict=True)]
        d_hidden, d_weight, d_bias, d_offsets = grads
        hidden, weight = (x.to(self.dtype) for x in inputs[:2])
        bias = None if inputs[2] is None else inputs[2].to(self.dtype)
        logprobs = hidden.new_empty(len(hidden), dtype=wide)
        for start in range(0, len(hidden), self.size):
            rows = slice(start, start + self.size)
            raw = linear(hidden[rows], weight, bias)
            if self.columns is not None:
                raw.index_add_(1, self.columns, inputs[3][rows].to(raw.dtype))
            if not any(needed):
                logprobs[rows] = log_probabilities(
                    self.head.finish(raw[None])[0], self.targets[rows], self.head.observe
                )
                continue
            options = self.targets[rows, None], None if factors is None else factors[rows, None]
            if self.head.steps:
                with torch.enable_grad():
                    logits = self.head.finish(raw.requires_grad_()[None].clone())[0]
                picked, grad = _fused_softmax(logits.clone(), *options)
                (grad,) = torch.autograd.grad(logits, raw, grad)
            else:
                picked, grad = _fused_softmax(raw, *options)
            logprobs[rows] = picked[:, 0]
            if d_offsets is not None:
                d_offsets[rows] = grad[:, self.columns]
            if d_bias is not None:
                d_bias += grad.sum(0, dtype=wide)
            if d_hidden is not None:
                d_hidden[rows] = linear(grad, weight.T)
            if d_weight is not None and self.dtype == wide:
                d_weight.addmm_(grad.T, hidden[rows])
            elif d_weight is not None:
                d_weight += grad.T @ hidden[rows]
            del raw, grad
        return logprobs, grads


class _LinearLogprobs(torch.autograd.Function):
    """`log_probabilities(head.finish(F.linear(hidden, weight, bias)), targets)`, with `offsets` on some logits.

    Backward computes each chunk again. With `early`, the gradients of the sum are taken while the logits exist, and
    backward only scales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        chunks: _Chunks,
        early: bool,
    ) -> Tensor:
        inputs = hidden, weight, bias, offsets
        logprobs, grads = chunks.run(inputs, [early and needed for needed in ctx.needs_input_grad[:4]], chunks.repeats)
        ctx.save_for_backward(*(grads if early else inputs))
        ctx.chunks, ctx.early = chunks, early
        return logprobs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.early:
            scale = -(grad_output if ctx.chunks.repeats is None else grad_output / ctx.chunks.repeats)[:1].sum()
            return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None
        with torch.autocast(grad_output.device.type, enabled=False):
            return *ctx.chunks.run(ctx.saved_tensors, ctx.needs_input_grad[:4], -grad_output)[1], None, None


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
