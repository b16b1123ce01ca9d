"""Gradient caching (Gao et al., 2021): representations first, then each pass's slice of their gradient."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeGuard

import torch
from torch import Tensor

from wholebatch._state import RandomState, Snapshot, with_statistics
from wholebatch.batching import memory, pytree, shares
from wholebatch.batching.budget import MemoryBudget, MicroBatch
from wholebatch.batching.gather import Gathered, gather
from wholebatch.distributed.engine import Engine

# Passes with and without a graph may use different kernels. A replay that drew other numbers is far beyond this.
_REPLAY_TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-3}
_HALF_REPLAY_TOLERANCE = 5e-2
_COPIES = 3.5  # The representations, their gradient, the outputs of kept graphs, and a copy of one stream of two.


@dataclass
class _Encoded:
    micro: MicroBatch
    value: Any
    """The encoder's result, without its graph. None once it is a part of the global batch."""
    shapes: dict[pytree.Path, torch.Size]
    graph: dict[pytree.Path, Any] | None
    """The same tensors with their graph, where it was kept."""
    random: RandomState
    index: Tensor = field(default_factory=lambda: torch.empty(0))
    """Where its rows are in this process's share."""


class Cache:
    """One step's representations, and what is needed to send their gradient through the encoders."""

    def __init__(self, forward: Callable[[MicroBatch, str], Any], engine: Engine, budget: MemoryBudget) -> None:
        self._forward, self._engine, self._budget = forward, engine, budget
        self._devices, self._train = engine.devices, torch.is_grad_enabled()
        self._encoded: list[_Encoded] = []
        self._leaves: dict[str, dict[pytree.Path, Tensor]] = {}
        self._grads: dict[str, dict[pytree.Path, Tensor]] = {}
        self._firsts: dict[str, dict[pytree.Path, Tensor]] = {}  # This process's rows, which a replay must give again.
        self._drift: dict[str, list[Tensor]] = {}
        self._streams: dict[str, Gathered] = {}
        self._bytes = 0.0  # An estimate for the representations of the global batch.
        self.rows = 0
        """After `gather`: the global rows of the first encoded stream that has any."""
        self.own: dict[str, slice] = {}
        """After `gather`: this process's rows of each stream."""

    def encode(self, passes: Sequence[MicroBatch]) -> None:
        """Run the first passes, and keep the graphs that there is room for beside the representations."""
        global_rows = self._engine.comm.size * sum(len(micro.rows) for micro in passes)
        self._encoded = [self._encode(micro, global_rows) for micro in passes]

    def _encode(self, micro: MicroBatch, global_rows: int) -> _Encoded:
        random = RandomState(self._devices)
        graph = self._train and not self._engine.lockstep and self._budget.builds_graph(micro)
        with torch.set_grad_enabled(graph):
            output = self._forward(micro, "forward")
        if not graph:
            torch.clear_autocast_cache()  # Weights that were cast without a graph would get no gradient.
        columns = pytree.by_row(output)
        rows = pytree.count_rows(columns, f"The result of the encoder of {micro.stream!r}", "It must be rows first.")
        if not micro.is_dummy and (not columns or (micro.cuttable and rows != len(micro.rows))):
            raise ValueError(
                f"The encoder of {micro.stream!r} returned {rows} rows for {len(micro.rows)}. "
                "It must return tensors with one entry in their first dimension for each row."
            )
        # A copy, since a slice such as the first token's state would keep the whole sequence alive.
        value = pytree.rebuild(output, lambda _, leaf: leaf.detach().clone() if isinstance(leaf, Tensor) else leaf)
        tensors = {path: leaf for path, leaf in columns.items() if isinstance(leaf, Tensor)}
        self._bytes = max(self._bytes, global_rows * sum(map(memory.held, tensors.values())) / max(1, rows))
        self._budget.reserve(_COPIES * self._bytes)
        keep = graph and (not any(map(_has_graph, columns.values())) or self._budget.keeps(micro))
        shapes = {path: tensor.shape for path, tensor in tensors.items()}
        return _Encoded(micro, value, shapes, columns if keep else None, random)

    def gather(self, plain: Mapping[str, Any], encoded: Sequence[str], on_host: Collection[str]) -> dict[str, Any]:
        """The global batch: the `encoded` streams, as leaves of a graph, and the `plain` ones."""

        def place(name: str) -> torch.device:
            return torch.device("cpu") if name in on_host else self._devices[0]

        local = {name: shares.collated(share) for name, share in plain.items()}
        local |= pytree.fetched({name: tree for name, tree in local.items() if name in on_host})
        local = {name: pytree.fresh(tree, place(name)) for name, tree in local.items()}
        for name in encoded:
            passes = [item for item in self._encoded if item.micro.stream == name and not item.micro.is_dummy]
            self._budget.tidy(self._bytes)
            local[name] = self._in_order(passes) if passes else None
        self._streams = gather(local, self._engine.comm, place)
        self.rows = next(filter(None, (self._streams[name].rows for name in encoded)), 0)
        self.own = {name: stream.own for name, stream in self._streams.items()}
        batch = {name: stream.value for name, stream in self._streams.items()}
        for name in encoded:
            if not self._streams[name].rows:
                batch[name] = torch.empty(0, device=self._devices[0])
                continue
            self._leaves[name] = {
                path: leaf.detach().requires_grad_(self._train)
                for path, leaf in pytree.by_row(batch[name]).items()
                if isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())
            }
            batch[name] = pytree.fill(batch[name], self._leaves[name])
        self._budget.tidy(self._bytes)
        return batch

    def collect(self, parts: bool) -> None:
        """Take this process's rows of the representations' gradient, after the loss's backward pass.

        With `parts`, each process differentiated its own part of the loss. Otherwise each did the whole loss over
        the number of processes, and needs nothing from the others. Ends with the collectives after an exchange.
        """
        comm = self._engine.comm
        leaves = {(name, path): leaf for name, stream in self._leaves.items() for path, leaf in stream.items()}
        used = set().union(*comm.all_gather_or_raise({key for key, leaf in leaves.items() if leaf.grad is not None}))
        for (name, path), leaf in leaves.items():
            if (name, path) in used:
                self._budget.tidy(memory.held(leaf))
                grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
                grad, leaf.grad = grad.to(torch.promote_types(grad.dtype, torch.float32)), None
                own, first = ((comm.sum_(grad) if parts else grad)[self.own[name]], leaf.detach()[self.own[name]])
                self._firsts.setdefault(name, {})[path] = first.clone() if comm.size > 1 else first
                self._grads.setdefault(name, {})[path] = own * ((1 if parts else comm.size) / self._engine.gain)
        self._leaves.clear()
        self._streams.clear()

    def surrogates(self) -> Iterator[tuple[Tensor | None, bool]]:
        """For each pass, a scalar whose gradient is that pass's part of the whole, and whether it is the last.

        Kept graphs come first, so that replays have their memory.
        """
        needed = [item for item in self._encoded if item.micro.stream in self._grads]
        needed = [item for item in needed if item.graph is None or any(map(_has_graph, item.graph.values()))]
        needed.sort(key=lambda item: item.graph is None)
        self._encoded.clear()
        after = Snapshot(self._devices, with_statistics(self._engine.module))
        try:
            for item in needed:
                yield self._surrogate(item), item is needed[-1]
        finally:
            after.restore()
        drifts = pytree.fetched({name: torch.stack(drifts) for name, drifts in self._drift.items() if drifts})
        for name, drifted in drifts.items():
            if drifted.any():
                raise RuntimeError(
                    f"The replay of stream {name!r} differs from its first pass, so its gradient would be wrong. "
                    "An encoder must give the same result when it runs again: draw from torch's default generators "
                    "only, do random augmentation in `collate`, and change no state that the result depends on."
                )

    def _surrogate(self, item: _Encoded) -> Tensor | None:
        outputs, item.graph = item.graph, None
        if outputs is None:
            item.random.restore()
            outputs = pytree.by_row(self._forward(item.micro, "recomputation"))
            self._drift.setdefault(item.micro.stream, []).extend(
                _differs(outputs.get(path), self._first(item, path)).to(self._devices[0])
                for path in self._grads[item.micro.stream]
            )
        total = None
        for path, grads in self._grads[item.micro.stream].items():
            if _has_graph(output := outputs.get(path)) and output.shape == item.shapes[path]:
                grad = (
                    torch.zeros_like(output) if item.micro.is_dummy else _rows_of(item, path, grads).to(output.device)
                )
                term = (output * grad.conj()).real.sum().to(self._devices[0])
                total = term if total is None else total + term
        return total

    def _first(self, item: _Encoded, path: pytree.Path) -> Tensor:
        if item.micro.is_dummy:
            return pytree.by_row(item.value)[path]
        return _rows_of(item, path, self._firsts[item.micro.stream][path])

    def _in_order(self, passes: list[_Encoded]) -> Any:
        places: list[int] = []
        for _, group in groupby(passes, key=lambda item: item.micro.part):
            start = len(places)
            for item in group:
                rows = item.micro.rows if item.micro.cuttable else range(len(_any_column(item.value)))
                index = [start + row for row in rows]
                item.index = pytree.moved(torch.tensor(index), self._devices[0])
                places += index
        joined = pytree.concat([item.value for item in passes])
        for item in passes:
            item.value = None
        joined = pytree.select(joined, pytree.by_row(joined), sorted(range(len(places)), key=places.__getitem__))
        return pytree.rebuild(joined, lambda _, leaf: leaf.to(self._devices[0]) if isinstance(leaf, Tensor) else leaf)


def _rows_of(item: _Encoded, path: pytree.Path, share: Tensor) -> Tensor:
    """One pass's rows of a tensor of the whole share, without the padding that joining the passes added."""
    return share[pytree.corner((len(share), *item.shapes[path][1:]))][item.index]


def _any_column(tree: Any) -> Any:
    return next(iter(pytree.by_row(tree).values()))


def _has_graph(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.requires_grad


def _differs(replay: Tensor | None, first: Tensor) -> Tensor:
    if replay is None or replay.shape != first.shape:
        return torch.tensor(True)
    tolerance = _REPLAY_TOLERANCE.get(replay.dtype, _HALF_REPLAY_TOLERANCE)
    if torch.is_autocast_enabled(replay.device.type):
        tolerance = _HALF_REPLAY_TOLERANCE
    dtype = torch.promote_types(first.dtype, torch.float32)
    replay, first = (tensor.detach().to(first.device, dtype).nan_to_num(0, 0, 0) for tensor in (replay, first))
    return (replay - first).norm() > tolerance * first.norm()
