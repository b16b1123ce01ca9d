"""The tape of passes. A pass's graph is kept until its backward, or dropped and built again by a replay.

Every way of running a batch is an order of `Tape.forward` and `Tape.backward`. Replaying is gradient caching (Gao et
al., 2021).
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.batching import memory, pytree
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.input_spec import Carrying
from wholebatch.check import tolerance
from wholebatch.distributed.engine import Engine
from wholebatch.state import Snapshot
from wholebatch.stateful import StatefulLayers
from wholebatch.swaps import swapped

Grads = Mapping[pytree.Path, Tensor | float]
"""The loss's gradient by some tensors of a nesting, without any loss scale. A number stands for every element, and a
tensor may be padded on the right."""

Call = Literal["forward", "backward", "idle"]

_SKETCH = 1021  # A prime, so that the elements which are added up come from different rows and features.


@dataclass(eq=False)
class Node:
    """A pass that has run forward."""

    fn: Callable[..., Any]
    micro: MicroBatch
    reads: Sequence["Node"]
    value: Any = None
    """What `fn` returned, with leaves in place of its tensors. They collect the gradient of whatever uses them."""
    graph: dict[pytree.Path, Tensor] | None = None
    """The outputs that have a graph, if that was kept."""
    state: Snapshot | None = None
    """The generators, the autocast state and the buffers that the pass began with, if it is to be replayed."""
    sketches: dict[pytree.Path, "_Sketch"] = field(default_factory=dict)
    zeros: list[Tensor] = field(default_factory=list)
    """Of a kept graph: its layers that wait for the other processes in the backward pass."""
    readers: int = 0
    """Passes that read this one, and whose backward is still to come."""

    @property
    def differentiable(self) -> bool:
        return bool(self.graph) or self.state is not None

    def take(self) -> Any:
        """Hand over `value`, less what it carries, so that it can be freed. `Tape.backward` then needs its gradient."""
        value, self.value = self.value, None
        if isinstance(value, Carrying):
            value, self.value = value.value, Carrying(None, value.state)
        return value


class Tape:
    """The passes of one step.

    `held_rows` says for how many rows the caller will hold outputs or their copies. Kept graphs leave room for those.
    """

    def __init__(self, engine: Engine, budget: MemoryBudget, layers: StatefulLayers, held_rows: float = 0) -> None:
        self._engine, self._budget, self._layers, self._held_rows = engine, budget, layers, held_rows
        self._device, self._train = engine.comm.model_device, torch.is_grad_enabled()
        self._drifts: dict[str, list[Tensor]] = {}
        self._nodes: dict[MicroBatch, Node] = {}

    def forward(
        self, fn: Callable[..., Any], micro: MicroBatch, *, reads: Sequence[Node] = (), keep: bool = False
    ) -> Node:
        """Run `fn(model, micro.batch, *(parent.value for parent in reads))`. By default it reads what `micro` does.

        The graph is kept if there is room, or with `keep`, which is for a pass whose backward comes next. A sharded
        engine holds no other graph.
        """
        node = self._nodes[micro] = Node(fn, micro, reads or [self._nodes[parent] for parent in micro.reads])
        self._layers.rewind(micro)
        if self._train and not keep:
            node.state = self._layers.snapshot()
        may_keep = not self._engine.lockstep and self._layers.keeps(micro.stream)
        graph = self._train and (keep or (may_keep and self._budget.builds_graph(micro)))
        with torch.set_grad_enabled(graph), self._layers.running(micro) as node.zeros:
            output = self._call(node, "forward")
        self._layers.inspect(micro)
        self._engine.comm.timer.counts.update(passes=1)
        if self._train and not graph:
            torch.clear_autocast_cache()  # Weights that were cast without a graph would get no gradient.
        tensors = pytree.tensors(output)
        carried = [path for path in tensors if path[0] == 1] if isinstance(output, Carrying) else []
        if self._held_rows:
            own = pytree.tensors(output.value) if isinstance(output, Carrying) else tensors
            self._budget.reserve(self._held_rows * sum(map(memory.held, own.values())) / _rows(own))
        live = {path: tensor for path, tensor in tensors.items() if tensor.requires_grad}
        if graph and (keep or not live or self._budget.keeps(micro)):
            node.graph, node.state = live, None
        elif self._train:
            node.sketches = {
                path: _Sketch.of(tensor) for path, tensor in tensors.items() if pytree.is_continuous(tensor)
            }

        # A copy, since a slice such as the first token's state would keep the whole sequence alive.
        leaves = {path: tensor.detach() if keep else tensor.detach().clone() for path, tensor in tensors.items()}
        leaves |= {path: leaves[path].cpu() for path in carried if micro.on_host}
        for path in node.graph or node.sketches:
            leaves[path].requires_grad_()
        for path in carried:  # Hundreds of passes may add to its gradient.
            leaves[path].grad_dtype = _wide(leaves[path].dtype)
        node.value = pytree.fill(output, leaves)
        for parent in node.reads:
            parent.readers += 1
        return node

    def given(self, stream: str, value: Any) -> Node:
        """A node for tensors that came with a graph of their own."""
        live = {path: tensor for path, tensor in pytree.tensors(value).items() if tensor.requires_grad}
        return Node(lambda model, batch: value, MicroBatch(stream, None), (), graph=live)

    def backward(self, node: Node, grads: Grads | None = None, *, last: bool = False) -> None:
        """Send `grads`, plus what the node's leaves have collected, into the parameters and the leaves that it read.

        `last` says that no other backward follows, so that the reduction can begin during this one.
        """
        if node.readers:
            raise RuntimeError("A pass's backward must come after that of every pass that read from it.")
        grads = dict(grads or {})
        if isinstance(node.value, Carrying):
            grads = {(0, *path): grad for path, grad in grads.items()}
            # A sharded layer is gathered for its backward only if a gradient reaches its output.
            grads |= dict.fromkeys(pytree.tensors(node.value), 0.0) if self._engine.lockstep else {}
        for path, leaf in pytree.tensors(node.value).items():
            if leaf.grad is not None:
                grads[path], leaf.grad = grads.get(path, 0) + self.unscaled(leaf.grad), None
        graph, state, node.graph, node.state, node.value = node.graph, node.state, None, None, None
        with self._layers.running(node.micro) as zeros, ExitStack() as replay:
            if state is not None and (grads or self._engine.lockstep):
                replay.enter_context(state.replay())
                graph = self._replay(node, grads)
            if self._train:
                self._backward(node, surrogate(graph or {}, grads), zeros, last)
        self._budget.release(node.micro)
        for parent in node.reads:
            parent.readers -= 1

    def idle(self, fn: Callable[..., Any], micro: MicroBatch) -> None:
        """A forward pass that leaves no trace, for a process that must keep in step with the others."""
        with self._layers.snapshot().replay(), swapped([(self, "_nodes", {})]):
            self.forward(fn, micro)

    def unscaled(self, grad: Tensor) -> Tensor:
        """A `.grad` that the engine's backward left, as `Grads` has it."""
        gain = self._engine.gain
        return grad.to(_wide(grad.dtype)) / (gain.to(grad.device) if isinstance(gain, Tensor) else gain)

    def verify(self) -> None:
        """After the last backward, raise if a replay differed from its first pass. It waits for the device."""
        for stream, drifted in pytree.fetched({name: torch.stack(x) for name, x in self._drifts.items()}).items():
            if drifted.any():
                raise RuntimeError(
                    f"The replay of {f'stream {stream!r}' if stream else 'a pass'} differs from its first pass, so its "
                    "gradient would be wrong. An encoder must give the same result when it runs again: draw from "
                    "torch's default generators only, do random augmentation in `collate`, and keep in buffers any "
                    "state that it changes."
                )

    def _call(self, node: Node, phase: str) -> Any:
        def run(model: Any, batch: Any) -> Any:
            return node.fn(model, batch, *(parent.value for parent in node.reads))

        with self._engine.comm.timer(phase), self._budget.watch(node.micro), swapped(node.micro.swaps):
            return self._engine.call(run, pytree.fresh(node.micro.batch, self._device))

    def _backward(self, node: Node, loss: Tensor | None, zeros: list[Tensor], last: bool) -> None:
        if loss is not None and node.micro.batch is not None:
            inputs = dict(enumerate([node.micro.batch, *(parent.value for parent in node.reads)]))
            self._engine.refuse_outside(loss, pytree.tensors(inputs).values())
        for zero in (*node.zeros, *zeros):
            loss = zero if loss is None else loss + zero
        node.zeros = []
        try:
            with swapped(node.micro.swaps):  # Checkpointed layers run again.
                self._engine.backward(loss, last)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise
            raise ValueError(
                "The batch or the callback holds a tensor that was computed with a gradient before the step, and only "
                "one pass can differentiate that. Compute it inside the callback, or detach it."
            ) from error

    def _replay(self, node: Node, grads: Grads) -> dict[pytree.Path, Tensor]:
        outputs = pytree.tensors(self._call(node, "recomputation"))
        for path in node.sketches.keys() & grads.keys():
            drifted = node.sketches[path].differs(outputs.get(path))
            self._drifts.setdefault(node.micro.stream, []).append(drifted.to(self._device))
        return {
            path: x for path, x in outputs.items() if path in node.sketches and x.shape == node.sketches[path].shape
        }


def depth_first(passes: Sequence[MicroBatch], engine: Engine) -> list[tuple[Call, MicroBatch]]:
    """Each pass's forward, and its backward as soon as every pass that reads it has had its own.

    A sharded engine runs a pass that others read without a graph, and again in its backward. So that its processes
    build and differentiate graphs at the same times, they `idle` while others run such a forward.
    """
    last = {micro: at for at, micro in enumerate(passes)}
    for micro in reversed(passes):
        last |= {parent: max(last[parent], last[micro]) for parent in micro.reads}
    # A round ends in a backward. The forward of a pass that nobody reads comes straight before its own.
    rounds: list[list[tuple[Call, MicroBatch]]] = []
    started = 0
    for _, micro in sorted(enumerate(passes), key=lambda item: (last[item[1]], -item[0])):
        rounds.append([*(("forward", x) for x in passes[started : last[micro] + 1]), ("backward", micro)])
        started = last[micro] + 1
    if engine.lockstep and torch.is_grad_enabled():
        counts = [max(0, len(calls) - 2) for calls in rounds]
        for calls, own, *everyone in zip(rounds, counts, *engine.comm.all_gather_or_raise(counts), strict=True):
            calls[own:own] = [("idle", passes[0])] * (max(everyone) - own)
    return [call for calls in rounds for call in calls]


def surrogate(outputs: Mapping[pytree.Path, Tensor], grads: Grads) -> Tensor | None:
    """A scalar whose gradient by `outputs` is `grads`, or None if those have no graph."""
    total = None
    for path, output in outputs.items():
        if path in grads and output.requires_grad:
            if isinstance(grad := grads[path], Tensor):
                grad = grad[pytree.corner(output.shape)].to(output.device).conj()
            term = output.to(_wide(output.dtype)) * grad
            term = term.real.sum() if term.ndim or term.is_complex() else term
            total = term if total is None else total + term.to(total.device)
    return total


@dataclass(frozen=True)
class _Sketch:
    """A few sums of a tensor's elements. Two tensors are about as far apart as their sums are."""

    shape: torch.Size
    sums: Tensor
    norm: Tensor

    @classmethod
    def of(cls, tensor: Tensor) -> "_Sketch":
        flat = tensor.detach().flatten().to(_wide(tensor.dtype)).nan_to_num(0, 0, 0)
        sums = F.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH).sum(0) if len(flat) > _SKETCH else flat
        return cls(tensor.shape, sums, flat.norm())

    def differs(self, tensor: Tensor | None) -> Tensor:
        if tensor is None or tensor.shape != self.shape:
            return torch.tensor(True)
        bound = tolerance([torch.bfloat16 if torch.is_autocast_enabled(tensor.device.type) else tensor.dtype]).replay
        return (_Sketch.of(tensor).sums - self.sums).norm() > bound * self.norm.maximum(self.sums.norm())


def _rows(tensors: Mapping[pytree.Path, Tensor]) -> int:
    return max([1, *(len(tensor) for tensor in tensors.values() if tensor.ndim)])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
