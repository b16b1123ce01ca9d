"""Loaders that are split by process, without the rows that frameworks repeat to make the shares equal."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from wholebatch._errors import notice
from wholebatch._patch import swapped
from wholebatch.batching import shares
from wholebatch.batching.plan import runs
from wholebatch.batching.sampling import windows
from wholebatch.batching.shares import Window
from wholebatch.distributed.communicator import Communicator

_WORKER_SETTINGS = (
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
)


class Unrepeated:
    """This process's batches from a loader, such that all processes together see each row once.

    Some processes may get one batch fewer than others. The length is the most that any of them gets. With
    `on_host`, a prepared loader does not move them to its device.
    """

    def __init__(self, loader: Any, skip: int = 0, *, on_host: bool = False) -> None:
        self.loader, self._skip, self._on_host = loader, skip, on_host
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
        unmoved = self._on_host and _is(self.loader, "DataLoaderShard")
        with swapped([(self.loader, "device", None)]) if unmoved else nullcontext():
            yield from self._each()

    def _each(self) -> Iterator[Any]:
        loader = self.loader
        if _is(loader, "DataLoaderShard") and not isinstance(loader.dataset, IterableDataset):
            return _sharded(loader, self._skip)
        batches: Iterable[Any] = loader
        if _is(loader, "DataLoaderDispatcher") and Communicator().size > 1:
            batches = _epoch(loader, _dispatched(loader))
        elif _is(loader, "DataLoaderDispatcher") and self._on_host:
            batches = _epoch(loader, loader.base_dataloader)
        elif _is(loader, "DataLoaderShard") and _is(loader.dataset, "IterableDatasetShard"):
            own = _OwnRows(loader.dataset, loader.batch_size)
            batches = _epoch(loader, _like(loader, own, batch_size=loader.batch_size, drop_last=loader.drop_last))
        elif ends_with_repeat(loader):
            indices = list(loader.batch_sampler)
            indices[-1].pop()
            batches = _like(loader, loader.dataset, batch_sampler=list(filter(None, indices)))
        else:
            warn_of_repeats(loader)
        return islice(batches, self._skip, None)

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


def ends_with_repeat(loader: Any) -> bool:
    """Whether this process's last row of an epoch is one that a `DistributedSampler` added to fill its share."""
    if not _in_order(loader) or not isinstance(sampler := _sampler(loader), DistributedSampler):
        return False
    if loader.batch_sampler.drop_last and len(sampler) % loader.batch_sampler.batch_size:
        return False
    return sampler.rank + (len(sampler) - 1) * sampler.num_replicas >= len(sampler.dataset) > 0  # type: ignore[arg-type]


def warn_of_repeats(loaders: Any) -> None:
    """Give a notice if a loader, or a nesting of several, repeats rows where `ends_with_repeat` cannot find them."""
    if not _in_order(loaders) and _repeats(loaders):
        notice(
            "The distributed sampler repeats examples to even out the processes. With several loaders or a custom "
            "batch sampler they cannot be left out, so they count twice. Use one loader with a batch_size, or "
            "wholebatch.Batches.",
            once=True,
        )


def _repeats(loaders: Any) -> bool:
    if isinstance(loaders, Mapping | list | tuple):
        return any(map(_repeats, loaders.values() if isinstance(loaders, Mapping) else loaders))
    sampler = _sampler(loaders) if isinstance(loaders, DataLoader) else None
    return isinstance(sampler, DistributedSampler) and sampler.total_size > len(sampler.dataset)  # type: ignore[arg-type]


def _in_order(loader: Any) -> bool:
    """Whether a loader's batches are consecutive runs of its sampler's rows."""
    batching = type(loader.batch_sampler) if isinstance(loader, DataLoader) else None
    return getattr(batching, "__iter__", None) is BatchSampler.__iter__


def _sampler(loader: Any) -> Any:
    inner = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    return getattr(loader, "sampler", None) if inner is None else inner


def _is(value: Any, name: str) -> bool:
    """`isinstance(value, accelerate.data_loader.name)`, without needing that package."""
    return isinstance(value, getattr(sys.modules.get("accelerate.data_loader"), name, ()))


def _like(loader: Any, dataset: Any, **batching: Any) -> DataLoader[Any]:
    return DataLoader(dataset, **{name: getattr(loader, name) for name in _WORKER_SETTINGS}, **batching)


def _epoch(loader: Any, batches: Iterable[Any]) -> Iterator[Any]:
    """Count epochs as a prepared loader does when it is iterated itself."""
    loader.set_epoch(loader.iteration)
    yield from batches
    loader.iteration += 1


def _sharded(loader: Any, skip: int) -> Iterator[Any]:
    from accelerate import skip_first_batches

    batches = skip_first_batches(loader, skip) if skip else loader
    shard = next((s for s in (loader.batch_sampler, loader.sampler) if _is(s, "BatchSamplerShard")), None)
    if shard is None:
        yield from batches
        return
    # Knowing a batch size, the shard drops every round whose last batch is shorter.
    size = shard.batch_size if shard.split_batches else None
    with swapped([(shard, "even_batches", False), (shard, "batch_size", size)]):
        yield from batches


def _dispatched(loader: Any) -> Iterator[Any]:
    """The first process reads for all. Batches travel one by one, so they need not be equally wide."""
    comm = Communicator()
    source = iter(loader.base_dataloader if comm.rank == 0 else ())
    while True:
        dealt: list[Any] = []
        with comm.propagate_errors():
            dealt = list(islice(source, 1 if loader.split_batches else comm.size))
            if loader.split_batches and dealt:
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
