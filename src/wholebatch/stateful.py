"""Layers through which one pass would change another: BatchNorm, and those that move their own state when they run.

Nothing is assumed from a layer's class. A step watches its first pass, and begins again if that shows something new.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize

from wholebatch import module_tree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed.batch_norm import global_batch_norm
from wholebatch.distributed.communicator import Retry
from wholebatch.distributed.engine import Engine
from wholebatch.probes import Probes, Weights, follows_batch, moved_by
from wholebatch.state import Cell, Snapshot, unmixed, with_buffers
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
    outside: dict[nn.Module, None] = field(default_factory=dict)
    """Layers with buffers that the passes call although the model does not hold them, such as a discriminator's."""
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
        self._edited: list[str] = []

    def begin(self, fn: Callable[..., Any] | None, again: bool = False) -> None:
        """Before each attempt at a step is planned. `fn` is the callback of `Step.map`."""
        modules = module_tree.modules(self._engine.module)
        mode = getattr(fn, "__code__", type(fn)), bytes([module.training for module in modules])
        found = self._found = self._by_mode.setdefault(mode, _Findings())
        self._batcher.budget.uncut = found.normalised
        self._batcher.together = found.normalised | found.rewound.keys()
        movers = (module for module, _ in found.moving)
        self._modules = list(dict.fromkeys([*with_buffers(self._engine.module), *found.outside, *movers]))
        self._start = self._look = self.snapshot()
        self._met: dict[nn.Module, Snapshot] = {}
        self._edited_before, self._edited = again and bool(self._edited), []
        if self._edited_before:
            found.examined.clear()
        self._rewind: dict[str, Snapshot] = {}
        self._suspects: set[Cell] = set()
        self._normalising: set[str] = set()
        self._inspected: set[str] = set()

    def expect(self, passes: Sequence[MicroBatch], specs: Mapping[str, InputSpec]) -> None:
        """After planning. All processes refuse together."""
        streams = [micro.stream for micro in passes]
        found, cut = self._found, {name for name in set(streams) if streams.count(name) > 1}
        self._first = {micro.stream: micro for micro in reversed(passes) if self._comm.size > 1 or micro.stream in cut}
        if close := bool(self._first.keys() - found.examined):
            self._look = self._everything()
        self._weights = Weights(self._engine, by_value=close) if self._exact and self._first else None
        mixing = {stream for stream, spec in specs.items() if spec.mixes_rows}
        if not (self._exact and (found.normalised or found.refused or mixing)):
            return
        model = self._engine.module
        self._names = {id(x): name for name, x in (*model.named_parameters(), *model.named_buffers())}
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
        if any(theirs & mixing for _, theirs in everyone):
            raise ValueError(
                "A row's result depends on the other rows of its pass, as under a layer that averages over all tokens, "
                f"so it would depend on how the batch is cut. Make that layer work on each row alone; or {_PER_PASS}."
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
        if first := self._first.get(micro.stream) is micro and micro.stream not in self._inspected:
            self._inspected.add(micro.stream)
            close = micro.stream not in self._found.examined
            looks = [self._look if close else self._start, *self._met.values()]
            self._suspect(set().union(*(look.changed(by_value=close) for look in looks)))
            self._edited = self._weights.edited(by_value=close) if self._weights else []
            if self._edited and self._edited_before:  # Once may be a library's set-up.
                raise ValueError(
                    f"Each pass changes the parameter {self._edited[0]}, so the result would depend on how the batch "
                    "is cut. Make that change between steps: update a teacher or a codebook after the optimizer's "
                    "step, initialise from data before building the Step, and replace max_norm by weight.data.renorm_."
                )
            if close and self._exact:
                _refuse_unreachable(module_tree.modules(self._engine.module))
            self._found.examined.add(micro.stream)
        new = bool(self._suspects or self._normalising or self._edited)
        if first and self._engine.lockstep:
            if any(self._comm.all_gather_or_raise(new)):
                raise Retry
        elif new:
            self._begin_again()

    def look_again(self) -> Callable[[], None]:
        """After the last forward pass, for what only later passes moved. The call that it returns may raise `Retry`."""
        if not self._first:
            return lambda: None
        written, overwritten = self._start.changed(), self._start.overwritten()

        def verify() -> None:
            if self._suspect(written | overwritten()):
                self._begin_again()

        return verify

    def learn(self, probes: Probes) -> None:
        """After a `Retry`: undo the attempt, and find out about whatever it showed."""
        self._start.restore()
        self._look.restore(self._suspects)
        self._adopt_outside()
        everyone = self._comm.all_gather_or_raise((self._normalising, bool(self._suspects), bool(self._edited)))
        normalising, suspects, edited = zip(*everyone, strict=True)
        self._found.normalised.update(*normalising)
        self._found.moving |= self._suspects
        for stream, one, other in probes.pairs() if any(suspects) else ():
            self._comm.run_on_all(partial(self._classify, stream, one, other))
        if any(edited):
            self._engine.synchronise()

    @contextmanager
    def running(self, micro: MicroBatch) -> Iterator[list[Tensor]]:
        """Surrounds a pass's forward or backward. The list gets zeros that must be added to that pass's loss."""
        self._micro, self._zeros, self._plain = micro, [], F.batch_norm
        swaps: list[Any] = [(F, "batch_norm", self._batch_norm)] if self._exact and micro.stream in self._first else []
        if swaps and self._comm.size > 1:
            layers = (layer for layer in self._modules if isinstance(layer, nn.SyncBatchNorm))
            swaps += [(layer, "forward", partial(_BatchNorm.forward, layer)) for layer in layers]
        if self._first:
            swaps.append((parametrize, "_maybe_set", partial(_set_another, parametrize._maybe_set)))
        close = self._first.get(micro.stream) is micro and micro.stream not in self._found.examined
        with swapped(swaps), self._meeting_outside() if close else nullcontext():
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
        layer = self._names.get(id(weight if running_mean is None else running_mean), "").rpartition(".")[0]
        # A compiled model must not trace the exchanges.
        normalise = torch.compiler.disable(global_batch_norm) if torch.compiler.is_compiling() else global_batch_norm
        result, zero = normalise(self._comm, layer, self._micro.is_dummy, *tensors, momentum, eps)
        self._zeros += [zero] if zero.requires_grad else []
        return result

    def _suspect(self, cells: set[Cell]) -> bool:
        self._suspects = {cell for cell in cells - self._found.moving if not follows_batch(cell[0])}
        return bool(self._suspects)

    def _begin_again(self) -> None:
        if not self._engine.lockstep:
            raise Retry
        raise ValueError(
            "A later pass of this step ran BatchNorm in training mode, or moved a buffer, and the first pass did not. "
            "A step on a sharded model cannot begin again to allow for that. Put that layer in evaluation mode."
        )

    @contextmanager
    def _meeting_outside(self) -> Iterator[None]:
        """Saves the state of each unknown layer with buffers, just before the block first calls it."""
        known = {*module_tree.modules(self._engine.module), *self._found.outside}

        def meet(module: nn.Module, args: Any) -> None:
            if not torch.compiler.is_compiling() and module._buffers and module not in known:
                known.add(module)
                self._met[module] = Snapshot(self._engine.devices, [module])

        compiled = any("_orig_mod" in module._modules for module in known)
        with nullcontext() if compiled else nn.modules.module.register_module_forward_pre_hook(meet):
            yield

    def _adopt_outside(self) -> None:
        while self._met:
            module, snapshot = self._met.popitem()
            snapshot.restore(snapshot.changed(by_value=True))
            self._found.outside[module] = None

    def _everything(self) -> Snapshot:
        modules = [*module_tree.modules(self._engine.module), *self._found.outside]
        buffers = (((m, name), x) for m in modules for name, x in m._buffers.items() if x is not None)
        large = {cell for cell, x in buffers if x.is_floating_point() and x.numel() <= _COPIED}
        return Snapshot(self._engine.devices, modules, large=large | self._found.moving)

    def _classify(self, stream: str, one: Callable[[], Any], other: Callable[[], Any]) -> None:
        found, start = self._found, self._everything()
        with self._meeting_outside():  # This process may have had no rows.
            one()
        start.restore(start.changed(by_value=True))
        start.random.restore()
        self._adopt_outside()
        moving, alike, refused = moved_by(one, other, self._everything())
        found.moving |= moving
        found.rewound.pop(stream, None)
        found.rewound |= {stream: alike} if alike else {}
        if refused:
            names = {module: name for name, module in self._engine.module.named_modules(prefix="model")}
            found.refused[stream] = min(f"{names.get(layer, type(layer).__name__)}.{name}" for layer, name in refused)


def _set_another(own: Callable[[Tensor, Tensor], None], parameter: Tensor, value: Tensor) -> None:
    """A new parametrization sets its weight to itself, which would look like an edit. PEFT adapts experts that way."""
    if value is not parameter:
        own(parameter, value)


def _refuse_unreachable(modules: list[nn.Module]) -> None:
    """Layers that mix rows inside torch's own code."""
    for layer in modules:
        if vars(layer).get("scale_grad_by_freq") and torch.is_grad_enabled() and next(layer.parameters()).requires_grad:
            raise ValueError(
                "An embedding with scale_grad_by_freq=True would divide its gradient by the counts of each pass, and "
                "not by those of the whole batch. Set it to False, or run the batch in one pass on one process."
            )
        if isinstance(layer, torch.jit.ScriptModule) and layer.training and "running_mean" in layer._buffers:
            raise ValueError(
                "BatchNorm in training mode cannot use the whole batch's statistics inside TorchScript. Train the "
                f"module unscripted; or put those layers in evaluation mode; or {_PER_PASS}."
            )
