"""Loaders that are split by process, without the rows that frameworks repeat to make the shares equal."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from wholebatch.batching import shares
from wholebatch.batching.columns import Columns
from wholebatch.batching.plan import runs
from wholebatch.batching.sampling import windows
from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator
from wholebatch.swaps import Swap, swapped

_WORKER_SETTINGS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)
_COMPARED_BATCHES = 8
_SPLIT_TWICE = (
    "The processes' loaders differ before Accelerate splits them, so rows would be lost or repeated. A prepared loader "
    "must give every process the same rows in the same order: remove its DistributedSampler or other split by process, "
    "and seed its shuffling alike. A loader that is already split must be neither prepared nor dispatched."
)


class Expanded(dict[str, Any]):
    """A batch with more rows than it had examples, such as `[chosen; rejected]`."""


def is_separable(batch: Any) -> bool:
    """Whether the entries of each column at one index are an example.

    Images and sounds beside a text belong to its placeholders, and may be as many as the rows by chance.
    """
    if isinstance(batch, Expanded) or not (columns := Columns.of(batch)).aligned:
        return False
    if not isinstance(ids := columns.per_row.get(("input_ids",)), Tensor):
        return True
    tensors = [x for path, x in columns.per_row.items() if torch.is_tensor(x) and path != ("attention_mask",)]
    return all(x.ndim < 3 or x.shape[:-1] == ids.shape for x in tensors if x.is_floating_point())


class Unrepeated:
    """This process's batches from a loader, such that all processes together see each row once.

    Some processes may get fewer batches than others. The length is the most that any of them gets. For a trainer,
    batches stay on the host, and are `Expanded` where that applies.
    """

    def __init__(self, loader: Any, skip: int = 0, *, for_trainer: bool = False) -> None:
        self.loader, self._skip, self._for_trainer = loader, skip, for_trainer
        self._lengths: list[int | None] = []
        if dist.is_initialized():  # Later, a progress bar may ask on one process alone.
            self._agree_on_length()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        self._agree_on_length()
        if None in self._lengths:
            raise TypeError("The loader has no length.")
        return max(filter(None, self._lengths), default=0) - self._skip

    def __iter__(self) -> Iterator[Any]:
        swaps: list[Swap] = []
        if self._for_trainer and isinstance(base := getattr(self.loader, "base_dataloader", self.loader), DataLoader):
            swaps = [(base, "collate_fn", partial(_marked, base.collate_fn))]
            swaps += [(self.loader, "device", None)] if _is(self.loader, "DataLoaderShard") else []
        with swapped(swaps):
            yield from self._each()

    def _each(self) -> Iterator[Any]:
        loader, skip = self.loader, self._skip
        dispatcher = _is(loader, "DataLoaderDispatcher")
        if not dispatcher and not _is(loader, "DataLoaderShard"):
            return islice(_without_repeat(loader) if repeats(loader) else loader, skip, None)
        samplers, several = _samplers(loader), Communicator().size > 1
        if several and any(map(_is_split, [*samplers, loader.dataset] if dispatcher else [loader.dataset])):
            raise ValueError(_SPLIT_TWICE)
        skips = [(part, "skip_batches", 0) for part in (loader, *samplers) if hasattr(part, "skip_batches")]
        skipped = sum(part.skip_batches for part, *_ in skips)  # By `skip_first_batches`.
        batches: Iterable[Any]
        if dispatcher and (several or self._for_trainer):
            batches = _swapping(skips, _dispatched(loader) if several else loader.base_dataloader)
        elif _is(loader.dataset, "IterableDatasetShard"):
            own = _OwnRows(loader.dataset, loader.batch_size)
            batches = _like(loader, own, batch_size=loader.batch_size, drop_last=loader.drop_last)
        elif isinstance(loader.dataset, IterableDataset):
            return islice(loader, skip, None)
        else:
            return _sharded(loader, skip)
        return islice(_epoch(loader, batches), skip + skipped, None)

    def _agree_on_length(self) -> None:
        if not self._lengths:
            try:
                length = len(self.loader)
            except (TypeError, NotImplementedError):
                length = None
            self._lengths = Communicator().all_gather_or_raise(length)


class Windows:
    """Equals `wholebatch.windows(loader, n)` in every epoch, without repeated rows. It has a length if `loader` has."""

    def __init__(self, loader: Iterable[Any], n: int) -> None:
        self._n = shares.positive("n", n)
        self._batches = loader if isinstance(loader, Unrepeated) else Unrepeated(loader)

    @property
    def sampler(self) -> Any:
        """Where trainers look for `set_epoch`."""
        return _sampler(self._batches)

    def __len__(self) -> int:
        return -(-len(self._batches) // self._n)

    def __iter__(self) -> Iterator[Window]:
        return windows(self._batches, self._n)


def repeats(loader: Any) -> bool:
    """Whether a `DistributedSampler` fills the share of some process with a row that another has."""
    sampler: Any = _sampler(loader) if isinstance(loader, DataLoader) else None
    return isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]


def ends_with_repeat(loader: Any) -> bool:
    """Whether this process is one of those, so that its sampler's last row is the repeated one."""
    sampler = _sampler(loader)
    return repeats(loader) and sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= len(sampler.dataset)


def in_order(loader: Any) -> bool:
    """Whether a loader's batches are consecutive runs of its sampler's rows."""
    return getattr(type(loader.batch_sampler), "__iter__", None) is BatchSampler.__iter__


def _without_repeat(loader: Any) -> Iterable[Any]:
    if not ends_with_repeat(loader):
        return loader
    if loader.batch_sampler is None:
        return islice(loader, len(loader) - 1)
    order = list(loader.batch_sampler.sampler)
    with swapped([(loader.batch_sampler, "sampler", order)]):
        batches = list(map(list, loader.batch_sampler))
    if sum(batch.count(order[-1]) for batch in batches) == order.count(order[-1]):  # Or it was dropped already.
        next(batch for batch in reversed(batches) if order[-1] in batch).remove(order[-1])
    return _like(loader, loader.dataset, batch_sampler=list(filter(None, batches)))


def _marked(collate: Callable[[Any], Any], examples: Any) -> Any:
    batch = collate(examples)
    expanded = isinstance(batch, Mapping) and isinstance(examples, list) and Columns.of(batch).size > len(examples)
    return Expanded(batch) if expanded else batch


def _sampler(loader: Any) -> Any:
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return getattr(loader, "sampler", None) if inner is None else inner


def _samplers(loader: Any) -> list[Any]:
    """A loader's samplers, each of which wraps the next."""
    found = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while (inner := getattr(found[-1], "batch_sampler", getattr(found[-1], "sampler", None))) is not None:
        found.append(inner)
    return found


def _is(value: Any, name: str, module: str = "accelerate.data_loader") -> bool:
    """`isinstance(value, module.name)`, without needing that package."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_split(part: Any) -> bool:
    """Whether a sampler, or a stream of `datasets`, gives only one process's rows."""
    part = part.dataset if _is(part, "IterableDatasetShard") else part
    if _is(part, "IterableDataset", "datasets"):
        return getattr(part._distributed, "world_size", 1) > 1
    return max(getattr(part, "num_replicas", 1), getattr(part, "dp_size", 1)) > 1


def _like(loader: Any, dataset: Any, **batching: Any) -> DataLoader[Any]:
    return DataLoader(dataset, **{name: getattr(loader, name) for name in _WORKER_SETTINGS}, **batching)


def _swapping(swaps: list[Swap], batches: Iterable[Any]) -> Iterator[Any]:
    with swapped(swaps):
        yield from batches


def _epoch(loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Count epochs as a prepared loader does when it is iterated itself."""
    _set_epoch(loader)
    yield from batches
    loader.iteration += 1


def _set_epoch(loader: Any) -> None:
    """The loader's own method does not reach a sampler below `skip_first_batches`."""
    for part in (loader, *_samplers(loader)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(loader.iteration)


def _sharded(loader: Any, skip: int) -> Iterator[Any]:
    from accelerate import skip_first_batches

    _set_epoch(loader)
    samplers, swaps = _samplers(loader), []
    rebalances = _is(last := samplers[-1], "BatchRebalanceSampler", "transformers.trainer_pt_utils")
    if rebalances and last.has_tail and last.remainder < last.dp_size * last.grad_accum:
        return _epoch(loader, _like(loader, loader.dataset, batch_sampler=islice(_unfilled(last), skip, None)))
    for shard in filter(partial(_is, name="BatchSamplerShard"), samplers):
        # Knowing a batch size, the shard drops every round whose last batch is shorter.
        size = shard.batch_size if shard.split_batches else None
        order = _Agreed(shard.batch_sampler) if shard.num_processes > 1 else shard.batch_sampler
        swaps += [(shard, "even_batches", False), (shard, "batch_size", size), (shard, "batch_sampler", order)]
    return _swapping(swaps, skip_first_batches(loader, skip) if skip else loader)


def _unfilled(sampler: Any) -> Iterator[list[int]]:
    """The rebalancing sampler fills a last global batch that has fewer rows than micro-batches."""
    yield from islice(sampler, len(sampler) - sampler.grad_accum)
    whole = copy.copy(sampler)
    whole.dp_size, whole.grad_accum, whole.rank = 1, 1, 0
    *_, rows = whole
    yield from ([row] for row in rows[sampler.rank :: sampler.dp_size])


class _Agreed:
    """A batch sampler that shuffles by the first process's generator, and must then begin alike on all."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sampler, name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        comm = Communicator()
        state = comm.run_on_rank0(torch.get_rng_state)
        with torch.random.fork_rng([], enabled=not state.equal(torch.get_rng_state())):
            torch.set_rng_state(state)
            first = list(islice(batches := iter(self._sampler), _COMPARED_BATCHES))
        if len(set(comm.all_gather_or_raise(repr(first)))) > 1:
            raise ValueError(_SPLIT_TWICE)
        yield from chain(first, batches)


def _dispatched(loader: Any) -> Iterator[Any]:
    """The first process reads for all. Batches travel one by one, so they need not be equally wide."""
    comm = Communicator()
    source = iter(loader.base_dataloader if comm.rank == 0 else ())
    while True:
        dealt: list[Any] = []
        with comm.propagate_errors():
            dealt = list(islice(source, 1 if loader.split_batches else comm.size))
            if loader.split_batches and dealt:
                if not is_separable(dealt[0]):
                    raise ValueError("These batches cannot be cut after collating. Set dispatch_batches=False.")
                part = shares.Collated(dealt[0])
                dealt = [part.take(rows) for rows in runs(part.size, comm.size) if rows]
            count = comm.all_gather_or_raise(len(dealt))[0]
        if count:
            mine = [None]
            dist.scatter_object_list(mine, dealt + [None] * (comm.size - len(dealt)), src=0)
        if comm.rank < count:
            yield mine[0]
        if count < comm.size:
            return


class _OwnRows(IterableDataset[Any]):
    """The rows of an `IterableDatasetShard` without its filling."""

    def __init__(self, shard: Any, run: int) -> None:
        self._shard, self._run = shard, run

    def __iter__(self) -> Iterator[Any]:
        shard = self._shard
        for index, row in enumerate(shard.dataset):
            if index // self._run % shard.num_processes == shard.process_index:
                yield row
