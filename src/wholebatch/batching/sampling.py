"""Successive global batches, and this process's share of each."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from wholebatch._errors import notice
from wholebatch.batching.lengths import Lookup, given_lengths, stored_lengths
from wholebatch.batching.plan import divide, runs
from wholebatch.batching.shares import Rows, Window, example_lengths
from wholebatch.distributed.communicator import Communicator

_SHUFFLE_BUFFER = 4096
_CHUNK = 65536


def _draws(seed: int, epoch: int, start: int, stop: int) -> torch.Tensor:
    """Those outputs of the epoch's SplitMix64 sequence, as signed integers.

    A saved position must mean the same rows for good, and neither torch nor Python promises that of its shuffles.
    """
    key = int.from_bytes(hashlib.sha256(f"{seed} {epoch}".encode()).digest()[:8], signed=True)
    state = torch.arange(start + 1, stop + 1, device="cpu").mul_(0x9E3779B97F4A7C15 - 2**64).add_(key)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
        state.bitwise_xor_((state >> shift) & (2 ** (64 - shift) - 1)).mul_(factor)  # The mask drops the sign's copies.
    return state


def _permutation(seed: int, epoch: int, size: int) -> Iterator[int]:
    keys = torch.empty(size, dtype=torch.int64, device="cpu")
    for start in range(0, size, _CHUNK):
        keys[start : start + _CHUNK] = _draws(seed, epoch, start, min(size, start + _CHUNK))
    return (index for chunk in keys.argsort(stable=True).split(_CHUNK) for index in chunk.tolist())


def _positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return value


def windows(loader: Iterable[Any], n: int, *, group: dist.ProcessGroup | None = None) -> Iterator[Window]:
    """Up to `n` batches at a time from a loader that is already split by process, until every process's has ended."""
    return _windows(iter(loader), _positive("n", n), Communicator(group))


def _windows(batches: Iterator[Any], n: int, comm: Communicator) -> Iterator[Window]:
    ended = False
    while True:
        with comm.propagate_errors():
            # Some loaders start again when asked after their end.
            window = Window(() if ended else islice(batches, n))
            ended = len(window) < n
            if not any(comm.all_gather_or_raise(bool(window))):
                return
        yield window


class Batches:
    """This process's `Rows` of successive global batches of `size` examples.

    Which examples form a batch does not depend on the number of processes. One iteration is one epoch, the next one
    reshuffles, and the short last batch is kept.

    A process loads only its own examples. It gets about as many tokens as the others if lengths are known beforehand:
    from `length`, a sequence with one for each example, or from the `input_ids` in a list or a Hugging Face `Dataset`.
    Otherwise it gets a consecutive run. If `length` is a function, every process loads the whole batch to call it.

    A data set without a length must be the same on every process. Each reads all of it, and shuffles within a buffer.
    """

    def __init__(
        self,
        dataset: Any,
        size: int,
        collate: Callable[[list[Any]], Any],
        *,
        seed: int = 0,
        shuffle: bool = True,
        length: Callable[[Any], int] | Sequence[int] | None = None,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        self._dataset, self._size, self._collate = dataset, _positive("size", size), collate
        self._seed, self._shuffle, self._group = seed, shuffle, group
        self._indexed = (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        )
        self._epoch = self._position = 0
        self._started = False
        self._length = length if callable(length) else None
        self._given: Lookup | None = None
        if length is not None and not callable(length):
            if not self._indexed:
                raise TypeError("A data set without indices needs a function of an example as its length.")
            self._given = given_lengths(length, len(dataset))

    def __len__(self) -> int:
        """Batches in an epoch."""
        return -(-len(self._dataset) // self._size)

    def __iter__(self) -> Iterator[Rows]:
        if self._started:  # The last iteration was left before its end.
            self._epoch, self._position = self._epoch + 1, 0
        self._started = True
        comm = Communicator(self._group)
        items = islice(self._order() if self._indexed else self._stream(), self._position, None)
        batch = list(islice(items, self._size))
        while batch:
            following = list(islice(items, 1))
            self._position += len(batch)
            if not following:
                self._epoch, self._position, self._started = self._epoch + 1, 0, False
            yield self._share(batch, comm)
            batch = following + list(islice(items, self._size - 1))

    def state_dict(self) -> dict[str, int]:
        """Where the next batch starts. It is the same on every process, and loads at any process count."""
        return {"epoch": self._epoch, "position": self._position, "seed": self._seed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._epoch, self._position, self._seed = state["epoch"], state["position"], state["seed"]
        self._started = False

    @cached_property
    def _stored(self) -> Lookup:
        return stored_lengths(self._dataset)

    def _order(self) -> Iterator[int]:
        size = len(self._dataset)
        return _permutation(self._seed, self._epoch, size) if self._shuffle else iter(range(size))

    def _stream(self) -> Iterator[Any]:
        if not self._shuffle:
            yield from self._dataset
            return
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        seed, epoch, buffer = self._seed, self._epoch, []
        draws = (draw for start in count(0, _CHUNK) for draw in _draws(seed, epoch, start, start + _CHUNK).tolist())
        for example in self._dataset:
            buffer.append(example)
            if len(buffer) > _SHUFFLE_BUFFER:
                at = next(draws) % len(buffer)
                buffer[at], buffer[-1] = buffer[-1], buffer[at]
                yield buffer.pop()
        yield from (buffer[at] for at in _permutation(seed, epoch, len(buffer)))

    def _load(self, items: Sequence[Any]) -> list[Any]:
        if not self._indexed or not items:
            return list(items)
        many = getattr(self._dataset, "__getitems__", None)
        return list(many(list(items))) if many else [self._dataset[index] for index in items]

    def _share(self, batch: list[Any], comm: Communicator) -> Rows:
        if self._length is not None or not self._indexed:
            examples = self._load(batch)
            lengths = example_lengths(examples, self._length) if comm.size > 1 else None
            return Rows(_own(examples, lengths, comm), self._collate, length=self._length)
        lengths = (self._given or self._stored)(batch) if comm.size > 1 else None
        mine = _own(batch, lengths, comm)
        examples = self._load(mine)
        if comm.size > 1 and lengths is None and len(set(example_lengths(examples, None) or ())) > 1:
            notice(
                "Batches divides rows among processes by count, because it cannot know this data set's lengths "
                "without loading it. To divide by tokens, pass length= with one number for each example.",
                once=True,
            )
        return Rows(examples, self._collate, length=self._given(mine) if self._given else None)


def _own(items: list[Any], lengths: list[int] | None, comm: Communicator) -> list[Any]:
    shares = runs(len(items), comm.size) if lengths is None else divide(lengths, comm.size)
    return [items[row] for row in shares[comm.rank]]
