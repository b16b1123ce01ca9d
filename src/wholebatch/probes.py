"""Calls of an objective's callbacks on a few rows of the batch, which show what no inspection of the model can."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import compress
from operator import ne
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch import module_tree
from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.check import tolerance
from wholebatch.distributed.engine import Engine
from wholebatch.invariance import goes_by_length
from wholebatch.objectives import Bound, Mean, Summed
from wholebatch.state import Cell, RandomState, Snapshot, eval_and_restore, unmixed
from wholebatch.swaps import swapped

_GROUPS = 3
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Probes:
    """Every process makes the same calls, on the same rows. No layer mixes rows in them, and nothing has a graph."""

    def __init__(self, objective: Bound, batch: Any, engine: Engine, batcher: MicroBatcher) -> None:
        self._objective, self._batch, self._engine, self._batcher = objective, batch, engine, batcher

    def pairs(self) -> Iterator[tuple[str, Callable[[], Any], Callable[[], Any]]]:
        """Each stream with two calls of its callback: on different rows, and different numbers of them."""
        for stream, sample, groups in self._samples(self._objective.specs):
            other = sample.take(groups[-1] * (len(groups) + 1)) if groups else sample
            yield stream, partial(self._run, stream, sample), partial(self._run, stream, other)

    def require_columns(self, lists: Mapping[str, pytree.Path]) -> None:
        """Refuse a list of numbers that looks like a column but is a constant, and a tuple that is the reverse."""
        for stream, sample, groups in self._samples(lists):
            if len(groups) < 2 or len(pytree.leaves(sample.tree)) < 2:
                continue
            alike = False
            with suppress(LookupError, RuntimeError, ValueError):
                (whole, drew), *parts = [self._without_trace(stream, x) for x in (sample, *map(sample.take, groups))]
                alike = drew or self._agree(whole, [part for part, _ in parts])
            if not all(self._engine.comm.all_gather_or_raise(alike)):
                raise ValueError(
                    f"{pytree.name(lists[stream])} has as many numbers as the batch has rows, and the result changes "
                    "when the batch is cut. If it is a constant, make it a tuple, which is never cut. If it has a "
                    "number for each row, make it a tensor."
                )

    def _without_trace(self, stream: str, rows: Columns) -> tuple[Any, bool]:
        """The result without dropout, and whether random numbers were drawn all the same."""
        with eval_and_restore(self._engine.module, devices := self._engine.devices):
            before = RandomState(devices).digest()
            return self._run(stream, rows), RandomState(devices).digest() != before

    def _agree(self, whole: Any, parts: list[Any]) -> bool:
        expected = _numbers(whole)
        if isinstance(self._objective, Mean | Summed):
            each = [_numbers(part) for part in parts]
            found = {path: torch.as_tensor(sum(part.get(path, 0) for part in each)) for path in expected}
        else:
            found = _numbers(concat([Columns.of(part) for part in parts]).tree)
        bound = tolerance(self._engine.dtypes).output
        pairs = [(x, found[path]) for path, x in expected.items()]
        return all(x.shape == y.shape and (x - y).norm() <= bound * (x.norm() + bound) for x, y in pairs)

    def _samples(self, streams: Collection[str]) -> Iterator[tuple[str, Columns, list[list[int]]]]:
        """A few rows of each stream that has any, and their groups if they can be told apart."""
        for stream in streams:
            size = self._objective.specs[stream].group_size
            with self._engine.comm.propagate_errors():
                share = self._batcher.streams(self._batch, {}).get(stream) if stream else self._batch
                size = max(self._engine.comm.all_gather_or_raise(max(size, getattr(share, "group_size", 1))))
                rows = self._batcher.sample(share, size, most=_GROUPS * size)
            if rows is not None:
                sample = Columns.of(rows)
                starts = range(0, sample.size, size) if sample.aligned else ()
                yield stream, sample, [list(range(start, start + size)) for start in starts]

    def _run(self, stream: str, rows: Columns) -> Any:
        micro = pytree.fresh(self._objective.specs[stream].prepare(rows.tree), self._engine.devices[0])
        with torch.no_grad(), swapped([(F, "batch_norm", unmixed)]):
            return self._engine.call(self._objective.callbacks[stream], micro)


class Weights:
    """Notices parameters that are written to. It copies none, and leaves out those that an engine moves about."""

    def __init__(self, engine: Engine, by_value: bool) -> None:
        self._model = engine.module
        plain = (p for p in module_tree.parameters(self._model) if type(p) is nn.Parameter and not p.is_sparse)
        self._parameters = [p for p in plain if engine.replicated(p) and not p.is_meta]
        self._marks = self._read()
        self._sums = self._checksums() if by_value else []

    def edited(self, by_value: bool) -> list[str]:
        """`by_value` waits for the device, and also finds writes through `.data`."""
        changes = [map(ne, self._marks, self._read()), map(ne, self._sums, self._checksums() if by_value else [])]
        found = {id(p) for flags in changes for p in compress(self._parameters, flags)}
        return [name for name, p in self._model.named_parameters() if id(p) in found] if found else []

    def _read(self) -> list[tuple[int, int]]:
        return [(0 if p.is_inference() else p._version, p.data_ptr()) for p in self._parameters]

    def _checksums(self) -> list[int]:
        """Of the bits, so that the smallest step of a moving average shows."""
        bits = {at: p.data.view(_BITS[p.itemsize]) for at, p in enumerate(self._parameters) if p.itemsize in _BITS}
        found = pytree.fetched({at: x.sum(dtype=x.dtype) for at, x in bits.items()})
        return [int(found.get(at, 0)) for at in range(len(self._parameters))]


def moved_by(
    one: Callable[[], Any], other: Callable[[], Any], start: Snapshot
) -> tuple[set[Cell], set[Cell], set[Cell]]:
    """The state that the calls move; the part to rewind between passes; and the part that no rewinding makes exact.

    State can be rewound if both calls move it alike. The rest is harmless if it changes no later result.
    """

    def state_after(call: Callable[[], Any]) -> dict[Cell, Any]:
        call()
        state = {cell: pytree.fresh(getattr(*cell), torch.device("cpu")) for cell in start.changed(by_value=True)}
        start.restore(state)
        return {cell: value for cell, value in state.items() if not follows_batch(cell[0])}

    def result(call: Callable[[], Any], before: Callable[[], Any], kept: Collection[Cell]) -> list[Tensor]:
        """That of `call`, with the `kept` state as `before` leaves it. Rows without targets show only layers'."""
        before()
        start.restore(start.changed(by_value=True) - set(kept))
        start.random.restore()
        outputs: list[Any] = []
        with ExitStack() as hooks:
            for module in {module for module, _ in moving}:
                hooks.enter_context(module.register_forward_hook(lambda *called: outputs.append(called[-1])))
            found = _numbers(call())
        found = found if any(map(Tensor.any, found.values())) else _numbers(dict(enumerate(outputs)))
        start.restore(start.changed(by_value=True))
        return list(found.values())

    def results(kept: Collection[Cell]) -> list[Tensor]:
        return result(one, other, kept) + result(other, one, kept)

    first, second = state_after(one), state_after(other)
    moving = first.keys() | second.keys()
    alike = {cell for cell in first.keys() & second.keys() if _equal(first[cell], second[cell])}
    expected, repeated = results(()), results(())
    # A number that is no buffer, and that changes no result, may be there to count the passes.
    holders = {module for module, name in alike if name in module._buffers}
    attempts = {cell for cell in alike if cell[0] in holders}, alike
    rewound = next((x for x in attempts if all(map(_near, results(moving - x), expected, repeated))), None)
    start.random.restore()
    return (moving, alike, moving - alike) if rewound is None else (moving, rewound, set())


def follows_batch(module: nn.Module) -> bool:
    """Whether other means give a layer the state that the global batch would."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) or goes_by_length(module)


def _numbers(result: Any) -> dict[pytree.Path, Tensor]:
    leaves = pytree.leaves(result).items()
    return {path: torch.as_tensor(x).nan_to_num() * 1.0 for path, x in leaves if isinstance(x, Tensor | int | float)}


def _equal(a: Any, b: Any) -> bool:
    return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else type(a) is type(b) and a == b


def _near(found: Tensor, expected: Tensor, repeated: Tensor) -> bool:
    """Within rounding, or within what the same call differs by when it is repeated."""
    if not found.shape == expected.shape == repeated.shape:
        return False
    rounding = 4 * torch.finfo(found.dtype).eps * expected.norm()
    return bool((found - expected).norm() <= max(10 * (repeated - expected).norm(), rounding))
