"""Batches for the loop, each prepared in a thread while the step before it runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from wholebatch.batching.sampling import Batches
from wholebatch.training.recipe import Example, LocalBatch, Recipe


@dataclass(frozen=True)
class Item:
    examples: list[Example]
    epoch: int
    share: LocalBatch
    after: dict[str, int]
    """Where the next batch starts."""


class Prefetcher:
    """`count` batches, over as many epochs as that takes. `prepare` gets each one's share, in the thread."""

    def __init__(self, recipe: Recipe, batches: Batches, count: int, prepare: Callable[[Any], None]) -> None:
        self._items, self._left = self._endless(recipe, batches, prepare), count
        self._thread = ThreadPoolExecutor(1, "wholebatch-feed")
        self._next = self._order()

    def take(self) -> Item:
        assert self._next is not None
        item = self._next.result()
        self._next = self._order()
        return item

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _order(self) -> Future[Item] | None:
        self._left -= 1
        return self._thread.submit(self._items.__next__) if self._left >= 0 else None

    @staticmethod
    def _endless(recipe: Recipe, batches: Batches, prepare: Callable[[Any], None]) -> Iterator[Item]:
        while True:
            epoch = batches.state_dict()["epoch"]
            for rows in batches:
                share = recipe.share(rows.examples, epoch)
                prepare(share.batch)
                yield Item(rows.examples, epoch, share, batches.state_dict())
