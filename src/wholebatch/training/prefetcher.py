"""Batches for the loop, each prepared in a thread while the step before it runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from wholebatch.batching.sampling import Batches
from wholebatch.training.recipe import Example, LocalBatch, Recipe


@dataclass(frozen=True)
class Prefetched:
    """This process's part of a global batch."""

    examples: list[Example]
    epoch: int
    after: dict[str, int]
    """Where the next batch starts."""
    local: LocalBatch
    """Empty where the recipe has yet to fill columns."""


class Prefetcher:
    """`count` batches, over as many epochs as that takes. `prepare` gets each one in the thread."""

    def __init__(self, recipe: Recipe, batches: Batches, count: int, prepare: Callable[[Any], None]) -> None:
        self._batches, self._left = self._endless(recipe, batches, prepare), count
        self._thread = ThreadPoolExecutor(1, "wholebatch-prefetcher")
        self._next = self._order()

    def take(self) -> Prefetched:
        assert self._next is not None
        batch = self._next.result()
        self._next = self._order()
        return batch

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    def _order(self) -> Future[Prefetched] | None:
        self._left -= 1
        return self._thread.submit(self._batches.__next__) if self._left >= 0 else None

    @staticmethod
    def _endless(recipe: Recipe, batches: Batches, prepare: Callable[[Any], None]) -> Iterator[Prefetched]:
        while True:
            epoch = batches.state_dict()["epoch"]
            for rows in batches:
                local = LocalBatch(None, 0)
                if not recipe.fills:
                    prepare((local := recipe.local_batch(rows.examples, epoch)).batch)
                yield Prefetched(rows.examples, epoch, batches.state_dict(), local)
