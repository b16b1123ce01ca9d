"""Successive global batches, and this process's share of each."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count, islice
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset

from wholebatch.batching import contents
from wholebatch.batching.lengths import Lookup, given_lengths, stored_lengths, stored_tokens
from wholebatch.batching.plan import divide, group_costs, rows_of, runs
from wholebatch.batching.shares import Rows, Window, example_lengths, positive, require_groups
from wholebatch.batching.tree import PrefixTree
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import notice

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


def permutation(seed: int, epoch: int, size: int) -> Iterator[int]:
    keys = torch.empty(size, dtype=torch.int64, device="cpu")
    for start in range(0, size, _CHUNK):
        keys[start : start + _CHUNK] = _draws(seed, epoch, start, min(size, start + _CHUNK))
    return (index for chunk in keys.argsort(stable=True).split(_CHUNK) for index in chunk.tolist())


def windows(loader: Iterable[Any], n: int, *, group: dist.ProcessGroup | None = None) -> Iterator[Window]:
    """Up to `n` batches at a time from a loader that is already split by process, until every process's has ended.

    A step takes each window as this process's share of one global batch, where a plain loop would accumulate.

    >>> list(wb.windows(["first", "second", "third"], 2))
    [['first', 'second'], ['third']]
    """
    return _windows(iter(loader), positive("n", n), Communicator(group))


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

    >>> [rows.examples for rows in wb.Batches(range(5), 2, torch.tensor, shuffle=False)]
    [[0, 1], [2, 3], [4]]

    A process loads only its own examples. It gets about as many tokens as the others if lengths are known beforehand:
    from `length`, a sequence with one for each example, or from the `input_ids` in a list or a Hugging Face `Dataset`.
    Rows of those `input_ids` that begin alike go to one process, and their common tokens count once. Without lengths
    it gets a consecutive run. If `length` is a function, every process loads the whole batch to call it.

    A data set without a length must be the same on every process. Each reads all of it, and shuffles within a buffer.
    With `group_size`, each run of that many examples is shuffled, divided and cut as one.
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
        group_size: int = 1,
    ) -> None:
        self._dataset, self._size, self._collate = dataset, positive("size", size), collate
        self._seed, self._shuffle, self._group = seed, shuffle, group
        self._indexed = (
            hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
        )
        self._group_size = require_groups(size, group_size)
        require_groups(len(dataset) if self._indexed else 0, group_size)
        self._epoch = self._position = 0
        self._started = False
        self._peeked: tuple[int, int] | None = None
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
        if self._peeked:  # A look at the first batch after a resume must not cost the rest of the epoch.
            self._epoch, self._position = self._peeked
        elif self._started:  # The last iteration was left before its end.
            self._epoch, self._position = self._epoch + 1, 0
        resumed = self._position and not self._peeked
        self._started, self._peeked = True, (self._epoch, self._position) if resumed else None
        comm = Communicator(self._group)
        items = islice(self._order() if self._indexed else self._stream(), self._position, None)
        batch = list(islice(items, self._size))
        while batch:
            following = list(islice(items, 1))
            origin = f"the batch from row {self._position} of epoch {self._epoch}" if comm.size > 1 else ""
            self._position += len(batch)
            if not following:
                self._epoch, self._position, self._started = self._epoch + 1, 0, False
            rows = self._share(batch, comm)
            rows.origin = origin
            yield rows
            self._peeked = None
            batch = following + list(islice(items, self._size - 1))

    def state_dict(self) -> dict[str, int]:
        """Where the next batch starts. It is the same on every process, and loads at any process count."""
        return {"epoch": self._epoch, "position": self._position, "seed": self._seed}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._epoch, self._position, self._seed = state["epoch"], state["position"], state["seed"]
        self._started, self._peeked = False, None

    @cached_property
    def _digest(self) -> str:
        return contents.digest(self._dataset) if self._indexed else ""

    @cached_property
    def _stored(self) -> Lookup:
        return stored_lengths(self._dataset)

    def _order(self) -> Iterator[int]:
        size, run = len(self._dataset), self._group_size
        if not self._shuffle:
            return iter(range(size))
        groups = permutation(self._seed, self._epoch, size // run)
        return groups if run == 1 else (run * group + row for group in groups for row in range(run))

    def _stream(self) -> Iterator[Any]:
        if not self._shuffle:
            yield from self._dataset
            return
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(self._epoch)
        seed, epoch, buffer = self._seed, self._epoch, []
        draws = (draw for start in count(0, _CHUNK) for draw in _draws(seed, epoch, start, start + _CHUNK).tolist())
        examples = iter(self._dataset)
        while group := list(islice(examples, self._group_size)):
            buffer.append(group)
            if len(buffer) > _SHUFFLE_BUFFER:
                at = next(draws) % len(buffer)
                buffer[at], buffer[-1] = buffer[-1], buffer[at]
                yield from buffer.pop()
        yield from (example for at in permutation(seed, epoch, len(buffer)) for example in buffer[at])

    def _load(self, items: Sequence[Any]) -> list[Any]:
        if not self._indexed or not items:
            return list(items)
        many = getattr(self._dataset, "__getitems__", None)
        return list(many(list(items))) if many else [self._dataset[index] for index in items]

    def _tree(self, batch: list[Any], whole: list[Any] | None) -> PrefixTree | None:
        """That of the examples' `input_ids`, if they have enough in common and no `length` says what they cost."""
        if self._given or self._length:
            return None
        rows = stored_tokens(self._dataset, batch) if whole is None else stored_tokens(whole, range(len(whole)))
        return tree if rows and (tree := PrefixTree(rows)).worthwhile else None

    def _share(self, batch: list[Any], comm: Communicator) -> Rows:
        whole = self._load(batch) if self._length is not None or not self._indexed else None
        lengths, run = None, require_groups(len(batch), self._group_size)
        if comm.size > 1:
            lengths = (self._given or self._stored)(batch) if whole is None else example_lengths(whole, self._length)
        if lengths is None:
            places: Sequence[int] = runs(len(batch), comm.size, run)[comm.rank]
        elif run == 1 and (tree := self._tree(batch, whole)):
            places = tree.divide(comm.size)[comm.rank]
        else:
            places = rows_of(divide(group_costs(lengths, run, packed=True), comm.size)[comm.rank], run)
        mine = [batch[place] for place in places]
        examples = self._load(mine) if whole is None else [whole[place] for place in places]
        if comm.size > 1 and lengths is None and len(set(example_lengths(examples, None) or ())) > 1:
            notice(
                "Batches divides rows among processes by count, because it cannot know this data set's lengths "
                "without loading it. To divide by tokens, pass length= with one number for each example.",
                once=True,
            )
        rows = Rows(examples, self._collate, length=self._given(mine) if self._given else self._length, group_size=run)
        rows.places, rows.reordered = places, self._shuffle or comm.size > 1
        if comm.size > 1:
            rows.source = hashlib.sha256(repr((self._digest, self._seed, self._size, lengths)).encode()).hexdigest()
        return rows
