"""Layers through which one pass would change another: BatchNorm, and those that move their own state when they run.

Nothing is assumed from a layer's class. A step watches its first pass, and begins again if that shows something new.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from wholebatch import module_tree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed.batch_norm import global_batch_norm
from wholebatch.distributed.communicator import Retry
from wholebatch.distributed.engine import Engine
from wholebatch.probes import Probes, follows_batch, moved_by, unmixed
from wholebatch.state import Cell, Snapshot, with_buffers
from wholebatch.swaps import swapped

_COPIED = 1 << 24  # Elements of a floating-point buffer. Larger ones, and large integer ones, are weights or masks.
_PER_PASS = 'pass batch_norm="per-pass" to let each pass see only its own rows, which is not the whole batch\'s result'


@dataclass
class _Findings:
    """What the passes of one callback do, while the model's layers are in one set of modes."""

    examined: set[str] = field(default_factory=set)
    normalised: set[str] = field(default_factory=set)
    """The streams that run BatchNorm in training mode."""
    moving: set[Cell] = field(default_factory=set)
    rewound: dict[str, set[Cell]] = field(default_factory=dict)
    """For each stream, the state that moves alike whatever the rows are, such as a spectral norm's vectors."""
    refused: dict[str, str] = field(default_factory=dict)
    """For each stream, the name of some state through which earlier rows change the result of later ones."""


class StatefulLayers:
    """Makes the passes of a stream equal one call of the model on all its rows, or refuses them."""

    def __init__(self, engine: Engine, batcher: MicroBatcher, batch_norm: str) -> None:
        if batch_norm not in ("exact", "per-pass"):
            raise ValueError(f'batch_norm must be "exact" or "per-pass", not {batch_norm!r}.')
        self._engine, self._comm, self._batcher, self._exact = engine, engine.comm, batcher, batch_norm == "exact"
        self._by_mode: dict[Any, _Findings] = {}
        self._found = _Findings()
        self._first: dict[str, MicroBatch] = {}
        """The first pass of each stream that is cut, here or by having several processes."""
        self._zeros: list[Tensor] = []

    def begin(self, fn: Callable[..., Any] | None) -> None:
        """Before a step is planned. `fn` is the callback of `Step.map`."""
        modules = module_tree.modules(self._engine.module)
        mode = getattr(fn, "__code__", type(fn)), bytes([module.training for module in modules])
        found = self._found = self._by_mode.setdefault(mode, _Findings())
        self._batcher.budget.uncut = found.normalised
        self._batcher.together = found.normalised | found.rewound.keys()
        self._modules = list(dict.fromkeys([*with_buffers(self._engine.module), *(cell[0] for cell in found.moving)]))
        self._start = self._look = self.snapshot()
        self._rewind: dict[str, Snapshot] = {}
        self._suspects: set[Cell] = set()
        self._normalising: set[str] = set()

    def expect(self, passes: Sequence[MicroBatch]) -> None:
        """After planning. All processes refuse together."""
        streams = [micro.stream for micro in passes]
        found, cut = self._found, {name for name in set(streams) if streams.count(name) > 1}
        self._first = {micro.stream: micro for micro in reversed(passes) if self._comm.size > 1 or micro.stream in cut}
        if self._first.keys() - found.examined:
            self._look = self._everything()
        if not (self._exact and (found.normalised or found.refused)):
            return
        everyone = self._comm.all_gather_or_raise((cut, set(self._first)))
        if any(theirs & found.normalised for theirs, _ in everyone):
            raise ValueError(
                "BatchNorm in training mode needs all of a process's rows in one pass, but this batch takes several, "
                "for want of memory, by the limits that were given, or because it comes as several batches. Put those "
                "layers in evaluation mode; or move a projection head into a Coupled loss, which sees the whole "
                f"batch; or {_PER_PASS}."
            )
        if names := [found.refused[stream] for _, theirs in everyone for stream in theirs & found.refused.keys()]:
            raise ValueError(
                f"Each pass changes {names[0]} by its own rows, and that changes the result of the next pass. Update "
                f"it outside the forward pass, after the step; or put its layer in evaluation mode; or {_PER_PASS}."
            )

    @property
    def communicates(self) -> bool:
        """Whether passes wait for each other's statistics, so that no reduction may overlap them."""
        return self._comm.size > 1 and bool(self._found.normalised)

    def keeps(self, stream: str) -> bool:
        """Whether a graph may be kept. Processes that exchange statistics must agree, and rewinding edits buffers."""
        return stream not in self._found.rewound and not (self._comm.size > 1 and stream in self._found.normalised)

    def snapshot(self) -> Snapshot:
        return Snapshot(self._engine.devices, self._modules, large=self._found.moving)

    def rewind(self, micro: MicroBatch) -> None:
        """Before a pass's forward: give it the state that the first pass of its stream had."""
        if micro.stream in self._rewind:
            self._rewind[micro.stream].restore(self._found.rewound[micro.stream])
        elif micro.stream in self._found.rewound:
            self._rewind[micro.stream] = self.snapshot()

    def inspect(self, micro: MicroBatch) -> None:
        """After a pass's forward: raise `Retry` if it did something that has not been seen."""
        if first := self._first.get(micro.stream) is micro:
            # Only the very first look compares values, for which the host must wait. It finds writes through `.data`.
            close = micro.stream not in self._found.examined
            self._suspects = (self._look if close else self._start).changed(by_value=close) - self._found.moving
            self._suspects = {cell for cell in self._suspects if not follows_batch(cell[0])}
            if close:
                self._require_plain_embeddings()
            self._found.examined.add(micro.stream)
        new = bool(self._suspects or self._normalising)
        if not self._engine.lockstep:
            if new:
                raise Retry
        elif first and any(self._comm.all_gather_or_raise(new)):
            raise Retry
        elif new:
            raise ValueError(f"Only some passes run BatchNorm in training mode. Use evaluation mode, or {_PER_PASS}.")

    def learn(self, probes: Probes) -> None:
        """After a `Retry`: undo the attempt, and find out about whatever it showed."""
        self._start.restore()
        self._look.restore(self._suspects)
        everyone = self._comm.all_gather_or_raise((self._normalising, bool(self._suspects)))
        normalising, suspects = zip(*everyone, strict=True)
        self._found.normalised.update(*normalising)
        self._found.moving |= self._suspects
        for stream, one, other in probes.pairs() if any(suspects) else ():
            self._comm.run_on_all(partial(self._classify, stream, one, other))

    @contextmanager
    def running(self, micro: MicroBatch) -> Iterator[list[Tensor]]:
        """Surrounds a pass's forward or backward. The list gets zeros that must be added to that pass's loss."""
        self._micro, self._zeros, self._plain = micro, [], F.batch_norm
        swaps: list[Any] = [(F, "batch_norm", self._batch_norm)] if self._exact and micro.stream in self._first else []
        if swaps and self._comm.size > 1:
            layers = (layer for layer in self._modules if isinstance(layer, nn.SyncBatchNorm))
            swaps += [(layer, "forward", partial(_BatchNorm.forward, layer)) for layer in layers]
        with swapped(swaps):
            yield self._zeros

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        tensors = input, running_mean, running_var, weight, bias
        if not training:
            return self._plain(*tensors, False, momentum, eps)
        if self._micro.stream not in self._found.normalised:
            self._normalising.add(self._micro.stream)
            return unmixed(input)
        result, zero = global_batch_norm(self._comm, self._micro.is_dummy, *tensors, momentum, eps)
        self._zeros += [zero] if zero.requires_grad else []
        return result

    def _everything(self) -> Snapshot:
        modules = module_tree.modules(self._engine.module)
        buffers = (((m, name), x) for m in modules for name, x in m._buffers.items() if x is not None)
        large = {cell for cell, x in buffers if x.is_floating_point() and x.numel() <= _COPIED}
        return Snapshot(self._engine.devices, modules, large=large | self._found.moving)

    def _classify(self, stream: str, one: Callable[[], Any], other: Callable[[], Any]) -> None:
        found = self._found
        moving, alike, refused = moved_by(one, other, self._everything())
        found.moving |= moving
        found.rewound.pop(stream, None)
        found.rewound |= {stream: alike} if alike else {}
        if refused:
            names = {module: name for name, module in self._engine.module.named_modules(prefix="model")}
            found.refused[stream] = min(f"{names[module]}.{name}" for module, name in refused)

    def _require_plain_embeddings(self) -> None:
        layers = (layer for layer in module_tree.modules(self._engine.module) if vars(layer).get("scale_grad_by_freq"))
        if torch.is_grad_enabled() and any(p.requires_grad for layer in layers for p in layer.parameters()):
            raise ValueError(
                "An embedding with scale_grad_by_freq=True would divide its gradient by the counts of each pass, and "
                "not by those of the whole batch. Set it to False, or run the batch in one pass on one process."
            )
