"""The two kinds of loss whose whole-batch gradient can be put together from micro-batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from wholebatch._state import eval_and_restore
from wholebatch.batching import pytree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed.engine import Engine

Callback = Callable[[Any, Any], Any]
"""`(model, batch)`, where `model` is the module without its DDP or DeepSpeed wrapper."""


@dataclass(frozen=True)
class ModelContext:
    """What a tuned objective may look at, before the first pass, to choose its fast paths.

    Every process binds at the same time and gets the same samples, so all of them choose alike.
    """

    model: nn.Module
    device: torch.device
    lockstep: bool
    """Parameters are sharded: every process must call the same modules equally often in each pass, and a
    parameter of a separately sharded module is whole only inside that module's call."""
    run: Callable[[Callback, Any], Any]
    """`run(callback, micro)` on the device, without gradients or dropout, and leaving no trace."""
    sample: Callable[[str], Any]
    """`sample(stream)`: a few collated rows of that stream of the first batch, or None if it has none. The stream
    `""` is the batch itself."""

    @classmethod
    def of(cls, engine: Engine, batcher: MicroBatcher, batch: Any) -> "ModelContext":
        def run(callback: Callback, micro: Any) -> Any:
            with eval_and_restore(engine.module, engine.devices), torch.inference_mode(False), torch.no_grad():
                return engine.call(callback, pytree.fresh(micro, engine.devices[0]))

        def sample(stream: str) -> Any:
            with engine.comm.propagate_errors():
                return batcher.sample(batcher.streams(batch, {}).get(stream) if stream else batch)

        batcher.budget.begin(engine.devices)
        return cls(engine.module, engine.devices[0], engine.lockstep, run, sample)


@dataclass(frozen=True)
class Tuning:
    """What the built-in coupled objectives tell a step beyond their encoders and their loss."""

    layouts: Mapping[str, InputSpec] = field(default_factory=dict)
    optional: frozenset[str] = frozenset()
    """Encoded streams that a batch may leave out."""
    on_host: frozenset[str] = frozenset()
    """Streams without an encoder, such as ids, that the loss reads on the host so as not to wait for the device."""
    lone: bool = False
    """The batch is not a mapping of streams: it is itself the stream of the only encoder."""
    part: Callable[..., Any] | None = None
    """`part(model, batch, own)`: this process's part of `loss`, given its rows of each stream. The parts of all
    processes add up to `loss`. Without it every process computes the whole loss."""
    count: Callable[[Any], Any] | None = None
    """`count(batch)`: the denominators to report, from the encoded global batch. If all are 0 the step has no
    gradient. Without it, each term counts the rows of the first encoded stream."""


class Objective:
    """Anything that a step can optimise."""

    def _bind(self, probe: ModelContext) -> "Mean | Coupled":
        """The form of this objective that suits the model. A step asks once."""
        raise NotImplementedError

    def _plain(self, probe: ModelContext) -> "Mean | Coupled":
        """The same loss without fast paths, which `Step.check` takes as the truth."""
        return self._bind(probe)


class Mean(Objective):
    """A loss that equals `total(model, batch) / count(batch)` on the whole batch.

    `total` returns the sum of the loss over a micro-batch, or a dict of such sums. `count` returns the
    micro-batch's share of the denominator, from the data alone: one number, or a dict with `total`'s keys.
    The loss is the sum of `weights[name] * term`. Weights default to 1, and a term of weight 0 is only reported.
    """

    _layout = InputSpec()
    _finite = False
    """`total` is finite on a pass that counts nothing, so the host need not wait for the device to see that."""

    def __init__(
        self, total: Callback, count: Callable[[Any], Any], *, weights: Mapping[str, float] | None = None
    ) -> None:
        if not callable(total) or not callable(count):
            raise TypeError("Mean takes two functions: total(model, micro) and count(micro).")
        self.total, self.count, self.weights = total, count, dict(weights or {})

    def _bind(self, probe: ModelContext) -> "Mean | Coupled":
        return self

    def _ahead(self, batch: Any, batcher: MicroBatcher, device: torch.device) -> None:
        batcher.ahead("", batch, self._layout, device)


class Coupled(Objective):
    """A loss that equals `loss(model, {name: encode(model, batch[name])})` on the whole batch.

    `encoders` maps stream names to `encode(model, micro)`, which returns tensors with one row per input row.
    `loss` sees every stream of the global batch, encoded where it has an encoder, and returns a scalar or a dict
    of terms. The loss is the sum of `weights[name] * term`, as for `Mean`.
    """

    _tuning = Tuning()

    def __init__(
        self, encoders: Mapping[str, Callback], loss: Callback, *, weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(encoders, Mapping) or not encoders or not all(map(callable, [*encoders.values(), loss])):
            raise TypeError("Coupled takes {stream name: encode(model, micro)} and loss(model, batch).")
        self.encoders, self.loss, self.weights = dict(encoders), loss, dict(weights or {})

    def _bind(self, probe: ModelContext) -> "Mean | Coupled":
        return self

    def _ahead(self, batch: Any, batcher: MicroBatcher, device: torch.device) -> None:
        streams = dict.fromkeys(self.encoders, batch) if self._tuning.lone else batch
        for name in self.encoders.keys() & streams.keys() if isinstance(streams, Mapping) else ():
            batcher.ahead(name, streams[name], self._tuning.layouts.get(name, InputSpec()), device)

    def _cut(self, batch: Any, batcher: MicroBatcher) -> tuple[dict[str, list[MicroBatch]], dict[str, Any]]:
        """The passes of each stream that has an encoder, and the other streams as they are."""
        layouts = {name: self._tuning.layouts.get(name, InputSpec()) for name in self.encoders}
        streams = dict.fromkeys(layouts, batch) if self._tuning.lone else batcher.streams(batch, layouts)
        present = set().union(*batcher.comm.all_gather_or_raise(set(streams)))
        if present and (missing := sorted(layouts.keys() - self._tuning.optional - present)):
            raise ValueError(f"The batch has no stream {missing[0]!r} to encode. Its streams are {sorted(present)}.")
        passes = {name: batcher.passes(name, streams.get(name), layouts[name]) for name in layouts if name in present}
        return passes, {name: share for name, share in streams.items() if name not in layouts}
