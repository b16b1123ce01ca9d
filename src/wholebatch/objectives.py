"""The kinds of loss whose whole-batch gradient can be put together from passes, and how one is tuned to a model."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from wholebatch.batching import pytree
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed.engine import Engine
from wholebatch.modes import without_draws
from wholebatch.state import eval_and_restore

Callback = Callable[[Any, Any], Any]
"""`(model, batch)`, where `model` is the module without its DDP or DeepSpeed wrapper."""

_NOISE = 2e-3  # Ten times this makes a trained model chaotic in bf16.


@dataclass(frozen=True)
class ModelContext:
    """What `Objective.bind` may look at to choose its fast paths.

    All processes bind at the same time and get the same samples, so they choose alike.
    """

    model: nn.Module
    device: torch.device
    fast: bool
    """False asks for the loss in its plainest form, without any fast path."""
    lockstep: bool
    """Parameters are sharded: every process must call the same modules equally often in each pass, and a
    parameter of a separately sharded module is whole only inside that module's call."""
    run: Callable[..., Any]
    """`run(callback, micro)` on the device, in evaluation mode, without gradients, and leaving no trace. With
    `training=True`, the modules that draw no random numbers are in training mode, and it may call `callback` again."""
    sample: Callable[[str], Any]
    """`sample(stream)`: a few collated rows of that stream of the batch at hand, or None if it has none. The stream
    `""` is the batch itself."""

    @contextmanager
    def perturbed(self) -> Iterator[None]:
        """Fill the trainable parameters that are all zeros, such as LoRA's B, with noise, since a zero hides a fault.

        Zeros can be put back without a copy. ZeRO 3's parameters are left out, since it may keep what it has gathered.
        """
        self.run(lambda *_: None, None)  # FSDP2 then has its shards in place.
        own = (p for p in self.model.parameters() if p.requires_grad and not (p.is_meta or hasattr(p, "ds_id")))
        local = (p.to_local().data if hasattr(p, "to_local") else p.data for p in own)
        zeros, generator = [tensor for tensor in local if not tensor.any()], torch.Generator().manual_seed(0)
        try:
            for tensor in zeros:
                tensor.copy_(_NOISE * torch.randn(tensor.shape, generator=generator, dtype=torch.float32, device="cpu"))
            torch.clear_autocast_cache()
            yield
        finally:
            for tensor in zeros:
                tensor.zero_()
            torch.clear_autocast_cache()


def model_context(engine: Engine, batcher: MicroBatcher, batch: Any, fast: bool = True) -> ModelContext:
    devices = engine.devices

    quiet: set[nn.Module] = {module for module in engine.module.modules() if not isinstance(module, _BatchNorm)}

    def run(callback: Callback, micro: Any, training: bool = False) -> Any:
        def call() -> Any:
            with torch.inference_mode(False), torch.no_grad():
                return engine.call(callback, pytree.fresh(micro, devices[0]))

        if training:
            return without_draws(engine.module, devices, quiet, call)
        with eval_and_restore(engine.module, devices):
            return call()

    def sample(stream: str) -> Any:
        with engine.comm.propagate_errors():
            return batcher.sample(batcher.streams(batch, {}).get(stream) if stream else batch)

    return ModelContext(engine.module, devices[0], fast, engine.lockstep, run, sample)


class TunedCallback:
    """A callback that has fast paths of its own, in `Step.map` and as an encoder of a `Coupled`."""

    def bind(self, context: ModelContext, stream: str) -> tuple[Callback, InputSpec, Mapping[str, str]]:
        """What to run in its place on that stream, with the `InputSpec` and the `optimizations` of that."""
        raise NotImplementedError


class Objective:
    """Anything that a step can optimise. Subclass it for a loss that adapts itself to the model.

    >>> class Squares(wb.Objective):
    ...     def bind(self, context):
    ...         width = context.run(lambda model, x: model(x), context.sample("")).shape[1]
    ...         return wb.Mean(lambda model, x: model(x).square().sum(), lambda x: width * len(x))
    >>> wb.Step(torch.nn.Linear(2, 3), Squares()).backward(torch.ones(10, 2)).counts
    {'loss': 30}
    """

    reference: Callback | None = None
    """For `Step.check`: `reference(model, batches)`, the loss of some collated batches together, in plain PyTorch.
    Default: the callbacks that `bind` gives without fast paths."""

    def bind(self, context: ModelContext) -> "Bound":
        """The `Mean`, `Summed` or `Coupled` that computes this loss on the model as it is now.

        A step asks at its first batch. It asks again after a change to the model's modules, hooks, settings or
        parameter shapes, and for a batch with other keys or under another autocast type.
        """
        raise NotImplementedError

    @property
    def is_tuned(self) -> bool:
        """Whether its binding depends on the model."""
        return True

    def bind_map(self, fn: Callback, context: ModelContext) -> tuple[Callback, InputSpec]:
        """What `Step.map` runs for `fn`. An objective that has fast paths for that callback offers them here."""
        return fn.bind(context, "")[:2] if isinstance(fn, TunedCallback) else (fn, InputSpec())


class Bound(Objective):
    """An objective that a step runs as it is."""

    callbacks: Mapping[str, Callback]
    """What a pass of each stream runs."""

    def __init__(
        self,
        specs: Mapping[str, InputSpec],
        weights: Mapping[str, float] | None = None,
        optimizations: Mapping[str, str] | None = None,
    ) -> None:
        self.specs, self.weights = dict(specs), dict(weights or {})
        self.optimizations = {} if optimizations is None else optimizations

    def bind(self, context: ModelContext) -> "Bound":
        return self

    @property
    def is_tuned(self) -> bool:
        return type(self).bind is not Bound.bind


class Mean(Bound):
    """A loss that equals `total(model, batch) / count(batch)` on the whole batch.

    >>> model, x = torch.nn.Linear(1, 1), torch.tensor([[1.0], [1.0], [7.0]])
    >>> _ = wb.Step(model, wb.Mean(lambda model, x: model(x).sum(), count=len), micro_rows=2).backward(x)
    >>> round(model.weight.grad.item(), 4)  # The mean of the two passes' means would be 4.
    3.0

    Args:
        total: The sum of the loss over a micro-batch, or a dict of such sums.
        count: What a micro-batch adds to the denominator, from its data alone: a number, or a dict with `total`'s keys.
        weights: The loss is the sum of `weights[name] * term`. They default to 1; a term of weight 0 is only reported.
        spec: How micro-batches are prepared, and what their rows cost.
        finite: `total` is finite on a pass that counts nothing, so the host need not wait for the device to see that.
        optimizations: For `Step.optimizations`: each fast path with `"on"`, or with why it is off.
    """

    def __init__(
        self,
        total: Callback,
        count: Callable[[Any], Any],
        *,
        weights: Mapping[str, float] | None = None,
        spec: InputSpec | None = None,
        finite: bool = False,
        optimizations: Mapping[str, str] | None = None,
    ) -> None:
        if not callable(total) or not callable(count):
            raise TypeError("Mean takes two functions: total(model, micro) and count(micro).")
        super().__init__({"": spec or InputSpec()}, weights, optimizations)
        self.total, self.count, self.finite, self.callbacks = total, count, finite, {"": total}


class Summed(Bound):
    """A loss that equals `loss(model, total(model, batch))` on the whole batch, where `total` adds up over rows.

    A product of two means is one, such as the balance loss of a mixture of experts. So is a variance:

    >>> def total(model, x):
    ...     return {"rows": len(x), "sum": x.sum(), "squares": x.square().sum()}
    >>> def variance(model, sums):
    ...     return sums["squares"] / sums["rows"] - (sums["sum"] / sums["rows"]) ** 2
    >>> summed = wb.Summed(total, variance, count=lambda sums: sums["rows"])
    >>> wb.Step(torch.nn.Linear(1, 1), summed, micro_rows=1).evaluate(torch.tensor([1.0, 5.0])).loss
    4.0

    Args:
        total: A dict of a micro-batch's sums: numbers, or small tensors of any fixed shape.
        loss: A scalar or a dict of terms, from the sums of the global batch.
        count: The denominators to report, from those sums. If all are 0 the step has no gradient.
        weights, spec, optimizations: As for `Mean`.
    """

    def __init__(
        self,
        total: Callback,
        loss: Callback,
        count: Callable[[Any], Any],
        *,
        weights: Mapping[str, float] | None = None,
        spec: InputSpec | None = None,
        optimizations: Mapping[str, str] | None = None,
    ) -> None:
        if not all(map(callable, (total, loss, count))):
            raise TypeError("Summed takes three functions: total(model, micro), loss(model, sums) and count(sums).")
        super().__init__({"": spec or InputSpec()}, weights, optimizations)
        self.total, self.loss, self.count, self.callbacks = total, loss, count, {"": total}


class Coupled(Bound):
    """A loss that equals `loss(model, {name: encode(model, batch[name])})` on the whole batch.

    >>> def loss(model, batch):
    ...     return F.cross_entropy(batch["query"] @ batch["doc"].T, torch.arange(8))
    >>> model, batch = torch.nn.Linear(4, 4), {"query": torch.randn(8, 4), "doc": torch.randn(8, 4)}
    >>> coupled = wb.Coupled(dict.fromkeys(batch, lambda model, x: model(x)), loss)
    >>> result = wb.Step(model, coupled, micro_rows=2).backward(batch)
    >>> abs(result.loss - loss(model, {name: model(x) for name, x in batch.items()}).item()) < 1e-5
    True

    Args:
        encoders: For each stream, `encode(model, micro)`, which returns tensors with one row per input row.
        loss: A scalar or a dict of terms, from every stream of the global batch, encoded where it has an encoder.
        weights, optimizations: As for `Mean`.
        specs: The `InputSpec` of some encoded streams.
        optional: Encoded streams that a batch may leave out.
        on_host: Streams without an encoder, such as ids, that stay on the host, where reading them stalls no device.
        split: Each process computes only a part of the loss, as `loss(model, batch, own)`, where `own` has the slice
            of its rows for each stream. The parts add up to the loss.
        count: The denominators to report, from the encoded global batch. If all are 0 the step has no gradient.
            Default: the rows of the first encoded stream.
    """

    def __init__(
        self,
        encoders: Mapping[str, Callback],
        loss: Callable[..., Any],
        *,
        weights: Mapping[str, float] | None = None,
        specs: Mapping[str, InputSpec] | None = None,
        optional: Collection[str] = (),
        on_host: Collection[str] = (),
        split: bool = False,
        count: Callable[[Any], Any] | None = None,
        optimizations: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(encoders, Mapping) or not encoders or not all(map(callable, [*encoders.values(), loss])):
            raise TypeError("Coupled takes {stream name: encode(model, micro)} and loss(model, batch).")
        if "" in encoders:
            raise ValueError("A stream needs a name that is not empty.")
        super().__init__({name: (specs or {}).get(name, InputSpec()) for name in encoders}, weights, optimizations)
        self.encoders, self.loss, self.count, self.split = dict(encoders), loss, count, split
        self.optional, self.on_host, self.callbacks = frozenset(optional), frozenset(on_host), self.encoders

    @property
    def is_tuned(self) -> bool:
        return type(self).bind is not Coupled.bind or any(isinstance(x, TunedCallback) for x in self.encoders.values())

    def bind(self, context: ModelContext) -> Bound:
        encoders: Mapping[str, object] = self.encoders
        tuned = {name: x.bind(context, name) for name, x in encoders.items() if isinstance(x, TunedCallback)}
        if not tuned:
            return self
        bound = copy.copy(self)
        bound.encoders = bound.callbacks = self.encoders | {name: encode for name, (encode, _, _) in tuned.items()}
        bound.specs = self.specs | {name: spec for name, (_, spec, _) in tuned.items()}
        bound.optimizations = {**next(iter(tuned.values()))[2], **self.optimizations}
        return bound
