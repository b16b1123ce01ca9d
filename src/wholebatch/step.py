"""The algorithm: plan the passes, run them on a tape in the order that the loss needs, and reduce once."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import nn

from wholebatch import module_tree
from wholebatch.batching import pytree
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.gather import GlobalBatch, given_streams
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.batching.outputs import PassOutputs
from wholebatch.batching.shares import Rows
from wholebatch.binding import Binder, Mapped, Plan
from wholebatch.check import Report, check
from wholebatch.distributed import engine_for
from wholebatch.distributed.communicator import Retry
from wholebatch.fast import general
from wholebatch.objectives import Callback, Coupled, Mean, Objective, Summed
from wholebatch.probes import Probes
from wholebatch.schedule import Grads, Node, Tape, depth_first, surrogate
from wholebatch.state import reseeded
from wholebatch.stateful import StatefulLayers
from wholebatch.swaps import swapped
from wholebatch.terms import Result, Terms, add_up, read_counts
from wholebatch.timer import PhaseTimer

_COPIES = 3.5  # Of the representations: themselves, their gradient, the outputs of kept graphs, and one stream of two.


class Step:
    """Computes what one device with unlimited memory would, from the whole global batch in one pass.

    Every process of the group builds the step, and makes each call with its own share of the batch.

    >>> model, x = torch.nn.Linear(3, 1), torch.randn(10, 3)
    >>> step = wb.Step(model, wb.Mean(lambda model, x: model(x).sum(), count=len), micro_rows=4)
    >>> step.backward(x).counts
    {'loss': 10}
    >>> torch.allclose(model.weight.grad, x.mean(0), atol=1e-6)
    True

    Args:
        model: Any module tree. Whatever no engine owns is broadcast now, and reduced once per step.
        objective: A `Mean`, a `Coupled`, one from `wholebatch.losses`, or any other `Objective`.
        micro_rows: At most this many rows in a pass.
        micro_tokens: At most this many tokens in a pass, padding included. With neither limit, passes get a size
            that fits and is fast.
        memory: Bytes that this process may use on its device in all. Default: most of what is free.
        scaler: For fp16. Gradients are then scaled as usual.
        group: The data-parallel process group. Default: the world.
        fast: False turns off every rewrite of the model's code, the objective's included.
        batch_norm: BatchNorm in training mode is exact with one pass on each process, and refused with more.
            `"per-pass"` lets it normalise each pass by its own rows, which is not the whole batch's gradient.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        *,
        micro_rows: int | None = None,
        micro_tokens: int | None = None,
        memory: float | None = None,
        scaler: torch.amp.GradScaler | None = None,
        group: dist.ProcessGroup | None = None,
        fast: bool = True,
        batch_norm: Literal["exact", "per-pass"] = "exact",
    ) -> None:
        if not isinstance(objective, Objective):
            raise TypeError(f"The objective must be a Mean, a Coupled or from wholebatch.losses, not {objective!r}.")
        self._engine = engine_for(model, group, scaler)
        self._comm = self._engine.comm
        self._budget = MemoryBudget(self._engine.module, micro_rows, micro_tokens, memory)
        self._batcher = MicroBatcher(self._budget, self._comm, self._engine.lockstep)
        self._objective, self._fast = objective, fast
        self._binder = Binder(objective, self._engine, self._batcher, fast)
        self._map_binders: list[tuple[Callback, Binder]] = []
        self._layers = StatefulLayers(self._engine, self._batcher, batch_norm)

    def backward(self, batch: Any) -> Result:
        """Equals `loss(model, global_batch).backward()`. After an error nothing was added to any `.grad`."""
        with self._calling("backward", batch):
            return self._run(self._binder, batch, train=True)

    def evaluate(self, batch: Any) -> Result:
        """Equals `loss(model, global_batch)` without gradients. The model stays in the mode that it is in.

        >>> step = wb.Step(torch.nn.Linear(1, 1), wb.Mean(lambda model, x: x.sum(), count=len), micro_rows=2)
        >>> step.evaluate(torch.tensor([1.0, 1.0, 7.0])).loss
        3.0
        """
        with self._calling("evaluate", batch):
            return self._run(self._binder, batch, train=False)

    def map(self, fn: Callback, batch: Any) -> Any:
        """Equals `fn(model, batch)` without gradients, for this process's share, in planned passes.

        The result is on the host, with rows in their own order and other dimensions padded by zeros on the right.

        >>> step = wb.Step(torch.nn.Linear(1, 1), wb.losses.info_nce(lambda model, x: model(x)), micro_rows=1)
        >>> step.map(lambda model, x: 2 * x, wb.Rows([[1], [2, 3]], torch.tensor, length=len))
        tensor([[2, 0],
                [4, 6]])
        """
        known = next((binder for theirs, binder in self._map_binders if theirs == fn), None)
        binder = known or Binder(self._objective, self._engine, self._batcher, self._fast, fn)
        with self._calling("map", batch):
            result = self._run(binder, batch, train=False, fn=fn)
        if not known and isinstance(binder.current, Mapped) and binder.current.fn is not fn:
            self._map_binders.append((fn, binder))
        return result

    def call(self, fn: Callback, batch: Any = None) -> Any:
        """Equals `fn(model, batch)` without gradients, in one piece. It is how to generate with a sharded model.

        >>> wb.Step(torch.nn.Linear(3, 1), wb.losses.clip()).call(lambda model, _: model.weight.shape)
        torch.Size([1, 3])
        """
        with torch.no_grad():
            return self._engine.call(fn, batch)

    def check(self, batch: Any) -> Report:
        """Compare the step's gradient with plain autograd's, on the rows that fit in one pass. It leaves no trace."""
        backward = partial(self._run, self._binder, train=True)
        with self._calling("check", batch), self._binder.unchanged(), self._engine.deferring_hooks(fire=False):
            return check(backward, self._objective, batch, self._engine, self._batcher)

    def prepare(self, batch: Any) -> None:
        """Plan, collate and pack the batch of a later call. Another thread may do this while a step runs."""
        if bound := self._binder.current:
            self._batcher.ahead(batch, bound.specs, self.device)

    def is_memory_bound(self, tokens: int) -> bool:
        """Whether this process has no room for a pass of that many tokens, or for the longest row so far."""
        self._budget.begin(self._engine.devices)
        return self._budget.is_memory_bound(tokens)

    @property
    def optimizations(self) -> dict[str, str]:
        """Each fast path with `"on"`, or with why it is off. They are chosen at the first batch."""
        bound, device = self._binder.current, self._comm.model_device
        return {**bound.optimizations, **general.optimizations(device, self._fast)} if bound else {}

    @property
    def timer(self) -> PhaseTimer:
        """After `timer.start(device)`, `timer.take()` gives the seconds of each phase, and counts such as `passes`."""
        return self._comm.timer

    @property
    def device(self) -> torch.device:
        """Where micro-batches go."""
        return self._comm.model_device

    @property
    def lockstep(self) -> bool:
        """Whether the processes run each pass together, as those of a sharded model do."""
        return self._engine.lockstep

    def _calling(self, method: str, batch: Any) -> AbstractContextManager[None]:
        return self._comm.calling(f"Step.{method}", batch.origin if isinstance(batch, Rows) else "")

    def _run(self, binder: Binder, batch: Any, train: bool, fn: Callback | None = None) -> Any:
        """One step. It begins again if a process runs out of memory, or a pass shows a layer that has state."""
        engine, devices = self._engine, self._engine.devices
        with module_tree.walked_once(engine.module), engine.deferring_hooks(fire=train):
            for attempt in count():
                self._budget.begin(devices)
                self._layers.begin(fn, again=attempt > 0)
                plan = binder.plan(batch, devices)
                self._layers.expect(plan.passes, plan.objective.specs)
                try:
                    with engine.step(self._budget.shrink, train), self._around_passes(plan):
                        return self._in_order(plan)
                except Retry:
                    self._layers.learn(Probes(plan.objective, batch, engine, self._batcher))
                finally:
                    binder.settle()

    def _in_order(self, plan: Plan) -> Any:
        match plan.objective:
            case Mean() as mean:
                return self._mean(mean, plan)
            case Summed() as summed:
                return self._summed(summed, plan)
            case Coupled() as coupled:
                return self._coupled(coupled, plan)
            case Mapped(fn=fn):
                return self._map(fn, plan)

    def _mean(self, objective: Mean, plan: Plan) -> Result:
        """Each pass's total over the global count is a part of the loss, so its backward waits only for its readers."""
        tape, calls = Tape(self._engine, self._budget, self._layers), depth_first(plan.passes, self._engine)
        terms = Terms(objective.weights, plan.global_counts, divide=True)
        read = {parent for micro in plan.passes for parent in micro.reads}
        nodes: dict[MicroBatch, Node] = {}
        grads: dict[MicroBatch, Grads] = {}
        with self._engine.reducing(overlap=not self._layers.communicates):
            for left, (call, micro) in enumerate(calls, 1 - len(calls)):
                if call == "forward":
                    nodes[micro] = tape.forward(objective.total, micro, keep=micro not in read)
                    counts = None if objective.finite else plan.counts.get(micro, {})
                    grads[micro] = terms.add(nodes[micro].take(), counts, part=0 if micro.is_dummy else 1)
                elif call == "backward":
                    tape.backward(nodes.pop(micro), grads.pop(micro), last=not left)
                else:
                    tape.idle(objective.total, micro)
            tape.verify()
        return terms.result(self._comm, self._layers.look_again())

    def _summed(self, objective: Summed, plan: Plan) -> Result:
        """Add up all passes, differentiate the loss by those sums, then send that gradient through each pass."""
        tape = Tape(self._engine, self._budget, self._layers)
        nodes = [tape.forward(objective.total, micro) for micro in plan.passes]
        local = pytree.fetched(add_up(node.take() for node in nodes if not node.micro.is_dummy))
        sums = add_up(self._comm.all_gather_or_raise(local))
        terms = Terms(objective.weights, read_counts(objective.count(sums)) if sums else {}, divide=False)

        sums = pytree.fresh(sums, plan.device)
        leaves = {path: x.requires_grad_() for path, x in pytree.tensors(sums).items() if x.is_floating_point()}
        result = self._loss(objective.loss, sums, terms, plan, split=False)

        grads = {path: tape.unscaled(x.grad) * self._comm.size for path, x in leaves.items() if x.grad is not None}
        zeros = dict.fromkeys(grads, 0)
        self._backwards(tape, nodes if grads else [], lambda node: zeros if node.micro.is_dummy else grads)
        return result

    def _coupled(self, objective: Coupled, plan: Plan) -> Result:
        """Encode all rows, differentiate the loss by the representations, then send that gradient through each pass."""
        rows = self._comm.size * sum(len(micro.rows) for micro in plan.passes)
        tape = Tape(self._engine, self._budget, self._layers, held_rows=_COPIES * rows)
        outputs = {name: PassOutputs(f"the encoder of {name!r}") for name in plan.encoded}
        nodes = []
        for micro in plan.passes:
            nodes.append(tape.forward(objective.encoders[micro.stream], micro))
            outputs[micro.stream].add(micro, nodes[-1].take())

        def place(name: str) -> torch.device:
            return torch.device("cpu") if name in objective.on_host else plan.device

        given = given_streams(plan.others, place, self._comm, self.lockstep)
        self._budget.tidy(self._budget.reserved / _COPIES)
        local = given | {name: outputs[name].join(plan.device) for name in outputs}
        whole = GlobalBatch(local, outputs, self._comm, place)
        del local
        self._budget.tidy(self._budget.reserved / _COPIES)

        counts = read_counts(objective.count(whole.value) if objective.count and whole.rows else whole.rows)
        loss = (lambda model, batch: objective.loss(model, batch, whole.own)) if objective.split else objective.loss
        result = self._loss(loss, whole.value, Terms(objective.weights, counts, divide=False), plan, objective.split)

        grads = pytree.rebuild(whole.gradients(objective.split, self._budget.tidy), lambda _, x: tape.unscaled(x))
        nodes = [node for node in nodes if node.micro.stream in grads]
        nodes += [tape.given(name, stream.tree) for name, stream in given.items() if stream and name in grads]

        def grads_of(node: Node) -> Grads:
            name = node.micro.stream
            return outputs[name].split(node.micro, grads[name]) if name in outputs else grads[name]

        self._backwards(tape, nodes, grads_of)
        return result

    def _map(self, fn: Callback, plan: Plan) -> Any:
        """Only the first half: each pass's result leaves the device while the next pass runs."""
        tape, outputs = Tape(self._engine, self._budget, self._layers), PassOutputs("fn")
        nodes: dict[MicroBatch, Node] = {}
        for call, micro in depth_first(plan.passes, self._engine):
            if call == "forward":
                nodes[micro] = tape.forward(fn, micro)
                outputs.add(micro, nodes[micro].take(), to_host=True)
            else:
                tape.backward(nodes.pop(micro))  # It only frees what the pass carried.
        verify = self._layers.look_again()
        joined = outputs.join(torch.device("cpu"))
        verify()
        blanks = self._comm.all_gather_or_raise(joined and joined.take([]))
        found = joined or next(filter(None, blanks), None)
        return found.tree if found else torch.empty(0)

    def _loss(self, loss: Callback, batch: Any, terms: Terms, plan: Plan, split: bool) -> Result:
        """Differentiate this process's part of a loss on the outputs of passes, by them and by any parameter."""
        verify = self._layers.look_again()
        if not terms.empty:
            with self._comm.timer("forward"), _drawing(None if split else plan.shared_seed, self._engine.devices):
                value = self._engine.call(loss, batch)
            own = surrogate(pytree.tensors(value), terms.add(value, part=1 if split else 1 / self._comm.size))
            self._engine.backward_with_outside(own, pytree.tensors(batch).values(), split)
        return terms.result(self._comm, verify)

    def _backwards(self, tape: Tape, nodes: Iterable[Node], grads_of: Callable[[Node], Grads]) -> None:
        """The last passes of a step. Kept graphs come first, so that replays have their memory, or else readers."""
        nodes = [node for node in nodes if node.differentiable]
        nodes = nodes[::-1] if any(x.reads for x in nodes) else sorted(nodes, key=lambda node: node.graph is None)
        with self._engine.reducing(overlap=not self._layers.communicates):
            for node in nodes:
                tape.backward(node, grads_of(node), last=node is nodes[-1])
            tape.verify()

    @contextmanager
    def _around_passes(self, plan: Plan) -> Iterator[None]:
        """The changes to the model that last for a step, and this process's own random numbers."""
        torch.clear_autocast_cache()  # It may hold weights from before the last update, or without a graph.
        fast = general.applied(self._engine.module, plan.device) if self._fast else nullcontext()
        try:
            with fast, swapped(plan.swaps), _drawing(plan.own_seed, self._engine.devices):
                yield
        finally:
            torch.clear_autocast_cache()


def _drawing(seed: str | None, devices: list[torch.device]) -> AbstractContextManager[None]:
    return nullcontext() if seed is None else reseeded(devices, seed)
