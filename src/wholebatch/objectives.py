"""The two kinds of loss whose whole-batch gradient can be put together from micro-batches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from wholebatch.batching.layout import Layout

Callback = Callable[[Any, Any], Any]
"""`(model, batch)`, where `model` is the module without its DDP or DeepSpeed wrapper."""


@dataclass(frozen=True)
class Probe:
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


class Objective:
    """Anything that a step can optimise."""

    def bind(self, probe: Probe) -> "Mean | Coupled":
        """The form of this objective that suits the model. A step asks once."""
        raise NotImplementedError

    def plain(self, probe: Probe) -> "Mean | Coupled":
        """The same loss without fast paths, which `Step.check` takes as the truth."""
        return self.bind(probe)


class Mean(Objective):
    """A loss that equals `total(model, batch) / count(batch)` on the whole batch.

    `total` returns the sum of the loss over a micro-batch, or a dict of such sums. `count` returns the
    micro-batch's share of the denominator, from the data alone: one number, or a dict with `total`'s keys.
    The loss is the sum of `weights[name] * term`. Weights default to 1, and a term of weight 0 is only reported.
    """

    layout = Layout()

    def __init__(
        self, total: Callback, count: Callable[[Any], Any], *, weights: Mapping[str, float] | None = None
    ) -> None:
        if not callable(total) or not callable(count):
            raise TypeError("Mean takes two functions: total(model, micro) and count(micro).")
        self.total, self.count, self.weights = total, count, dict(weights or {})

    def bind(self, probe: Probe) -> "Mean | Coupled":
        return self


class Coupled(Objective):
    """A loss that equals `loss(model, {name: encode(model, batch[name])})` on the whole batch.

    `encoders` maps stream names to `encode(model, micro)`, which returns tensors with one row per input row.
    `loss` sees every stream of the global batch, encoded where it has an encoder, and returns a scalar or a dict
    of terms. The loss is the sum of `weights[name] * term`, as for `Mean`.
    """

    layouts: Mapping[str, Layout] = {}
    optional: frozenset[str] = frozenset()
    """Encoded streams that a batch may leave out."""
    lone = False
    """The batch is not a mapping of streams: it is itself the stream of the only encoder."""
    part: Callable[[Any, Any, Mapping[str, slice]], Any] | None = None
    """`part(model, batch, own)`: this process's part of `loss`, given its rows of each stream. The parts of all
    processes add up to `loss`. Without it every process computes the whole loss."""
    count: Callable[[Any], Any] | None = None
    """`count(batch)`: the denominators to report, from the encoded global batch. If all are 0 the step has no
    gradient. Without it, each term counts the rows of the first encoded stream."""

    def __init__(
        self, encoders: Mapping[str, Callback], loss: Callback, *, weights: Mapping[str, float] | None = None
    ) -> None:
        if not isinstance(encoders, Mapping) or not encoders or not all(map(callable, [*encoders.values(), loss])):
            raise TypeError("Coupled takes {stream name: encode(model, micro)} and loss(model, batch).")
        self.encoders, self.loss, self.weights = dict(encoders), loss, dict(weights or {})

    def bind(self, probe: Probe) -> "Mean | Coupled":
        return self

    def require(self, streams: set[str]) -> None:
        """Refuse a global batch that lacks a stream with an encoder."""
        if streams and (missing := sorted(self.encoders.keys() - self.optional - streams)):
            raise ValueError(f"The batch has no stream {missing[0]!r} to encode. Its streams are {sorted(streams)}.")

    def own_loss(self, own: Mapping[str, slice]) -> Callback:
        """What a process computes of the loss, given its rows of each stream."""
        part = self.part
        return self.loss if part is None else lambda model, batch: part(model, batch, own)
