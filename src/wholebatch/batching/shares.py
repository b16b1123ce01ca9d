"""The forms that one process's share of a batch can take."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat, require_same_shared

ELEMENTS_PER_TOKEN = 768  # A 16 × 16 patch of an RGB image.
_UNKNOWN_TOKENS = 256


class Rows:
    """Examples that a step cuts first and collates after. It equals the batch `collate(examples)`.

    Rows of similar length then meet in a pass, and each pass is padded only to its own longest:

    >>> rows = wb.Rows(["a", "a long one", "b"], list, length=len)
    >>> step = wb.Step(torch.nn.Linear(1, 1), wb.Mean(lambda model, texts: print(texts) or 0.0, len), micro_tokens=10)
    >>> _ = step.evaluate(rows)
    ['a long one']
    ['a', 'b']

    Args:
        length: A function of an example, or a sequence with one number for each. Default: that of its `input_ids`.
        group_size: Each run of that many examples, such as a chosen and a rejected answer, stays in one pass.
    """

    def __init__(
        self,
        examples: Iterable[Any],
        collate: Callable[[list[Any]], Any],
        *,
        length: Callable[[Any], int] | Sequence[int] | None = None,
        group_size: int = 1,
    ) -> None:
        if isinstance(examples, Mapping | str) or not callable(collate):
            raise TypeError("Rows takes a sequence of examples, and a function that collates a list of them.")
        self.examples, self.collate = list(examples), collate
        self.group_size = require_groups(len(self), group_size)
        self.places: Sequence[int] = range(len(self))
        """Where its examples are in the global batch, if it comes from `Batches`."""
        self.origin = ""
        """Where that batch is in the data, in words, if `Batches` has divided it among processes."""
        self.reordered = False
        """Whether `Batches` has shuffled or divided the examples, keeping only groups of `group_size` together."""
        self.source = ""
        """A digest of the data set and of that division, which all processes must agree on."""
        self.length = length if callable(length) else None
        self._lengths = None if length is None or callable(length) else list(map(int, length))
        if self._lengths is not None and len(self._lengths) != len(self):
            raise ValueError(f"length has {len(self._lengths):,} entries for {len(self):,} examples.")

    def __len__(self) -> int:
        return len(self.examples)


class Window(list[Any]):
    """Collated batches that count as one share."""


def positive(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return value


def require_groups(rows: int, group_size: int) -> int:
    if rows % positive("group_size", group_size):
        raise ValueError(f"{rows:,} rows cannot be divided into groups of {group_size}, as group_size asks.")
    return group_size


def require_same_source(everyone: Sequence[Mapping[str, str]]) -> None:
    """`everyone` has each process's `Rows.source` by stream."""
    for rank, theirs in enumerate(everyone):
        if any(everyone[0].get(stream, source) != source for stream, source in theirs.items()):
            raise ValueError(
                f"The data sets of ranks 0 and {rank} differ, so some rows would train twice and others never. Batches "
                "divides the rows itself: give it the same data, size and seed on every process. A random split or "
                "shuffle needs a seed too, as in train_test_split(0.1, seed=0)."
            )


def example_lengths(examples: Sequence[Any], length: Callable[[Any], int] | None) -> list[int] | None:
    if length is not None:
        return [int(length(example)) for example in examples]
    if not all(isinstance(example, Mapping) and "input_ids" in example for example in examples):
        return None
    return [ids.numel() if isinstance(ids := example["input_ids"], Tensor) else len(ids) for example in examples]


def _guess_tokens(row: Iterable[Any]) -> int:
    """How many tokens a row is worth, judged by its leaves. It only sizes passes until one has been measured."""
    tokens = 1
    for leaf in row:
        if isinstance(leaf, Tensor):
            tokens += leaf.numel() // (ELEMENTS_PER_TOKEN if leaf.is_floating_point() or leaf.ndim > 1 else 1)
        elif isinstance(leaf, list | tuple):
            tokens += len(leaf)
        elif not isinstance(leaf, Number | None):
            tokens += _UNKNOWN_TOKENS
    return tokens


class Part:
    """Rows that can share a pass."""

    size: int
    group_size = 1
    """Each run of that many rows stays together."""
    cuttable = True

    def lengths(self, padding: str) -> list[int] | None:
        """The tokens that each row costs, if the rows say."""
        raise NotImplementedError

    def guess(self) -> int:
        """A stand-in for the length of rows that have none."""
        raise NotImplementedError

    def take(self, rows: Sequence[int]) -> Any:
        """Some rows, in rising order, as a collated batch."""
        raise NotImplementedError


class Examples(Part):
    def __init__(self, rows: Rows) -> None:
        self._rows, self.size, self.group_size = rows, len(rows), rows.group_size

    def lengths(self, padding: str) -> list[int] | None:
        return self._rows._lengths or example_lengths(self._rows.examples, self._rows.length)

    def guess(self) -> int:
        return _guess_tokens(pytree.leaves(self._rows.examples[0]).values())

    def take(self, rows: Sequence[int]) -> Any:
        return self._rows.collate([self._rows.examples[row] for row in rows])


class Collated(Part):
    def __init__(self, batch: Any) -> None:
        self.columns = Columns.of(batch)
        self._columns, self.size = self.columns.per_row, self.columns.size
        if self.cuttable and not self._columns:
            self.columns.require_transparent("The batch")
        if self.cuttable:
            advice = "Pass wholebatch.Rows(examples, collate), which cuts examples before they are collated."
            self.columns.require_aligned("The batch", advice)

    @cached_property
    def lists(self) -> dict[pytree.Path, bool]:
        """Whether each list of numbers is a column. A tuple that is as long as one is in doubt too."""
        leaves = pytree.leaves(self.columns.tree).items()
        tuples = (path for path, x in leaves if isinstance(x, tuple) and len(x) == self.size)
        return self.columns.lists | {path: True for path in tuples if path not in self._columns}

    def lengths(self, padding: str) -> list[int] | None:
        if masks := self._named("attention_mask"):
            return torch.stack([_mask_lengths(mask, padding).cpu() for mask in masks]).sum(0).tolist()
        if ids := self._named("input_ids"):
            return [sum(tensor[0].numel() for tensor in ids)] * self.size
        return None

    def guess(self) -> int:
        return _guess_tokens(column[0] for column in self._columns.values() if len(column))

    def take(self, rows: Sequence[int]) -> Any:
        return (self.columns if len(rows) == self.size else self.columns.take(rows)).tree

    def _named(self, key: str) -> list[Tensor]:
        """The tensor of that name, or else all like it, such as those of the two sides of a pair."""
        found = {
            path: column
            for path, column in self._columns.items()
            if path and str(path[-1]).endswith(key) and isinstance(column, Tensor) and column.ndim >= 2
            if len(column) == self.size
        }
        return [found[key,]] if (key,) in found else list(found.values())


class Piece(Collated):
    """One stream of some examples that were collated together. It need not be row-aligned, and is never cut."""

    cuttable = False


def _mask_lengths(mask: Tensor, padding: str) -> Tensor:
    if padding == "kept" or mask.ndim > 2 or mask.shape[1] == 0:
        return torch.full((len(mask),), mask[0].numel() if mask.ndim < 4 else mask.shape[-1])
    if padding == "packed":
        return (mask != 0).sum(1)
    return ((mask != 0) * torch.arange(1, mask.shape[1] + 1, device=mask.device)).amax(1)


def parts(share: Any, group_size: int = 1) -> list[Part]:
    """A share of any form, as the parts of it that have rows. The objective may ask for a `group_size` too."""
    if isinstance(share, Window):
        return [part for batch in share for part in parts(batch, group_size)]
    if isinstance(share, Rows) and share.reordered and share.group_size % group_size:
        raise ValueError(f"The objective needs its rows in groups, so give Batches group_size={group_size} too.")
    part = share if isinstance(share, Part) else Examples(share) if isinstance(share, Rows) else Collated(share)
    part.group_size = require_groups(part.size, math.lcm(part.group_size, group_size)) if part.cuttable else part.size
    return [part] if part.size else []


def collated(share: Any, name: str = "") -> Columns | None:
    """A share of any form as one collated batch, or None if there is nothing to collate."""
    if isinstance(share, Window):
        batches = [batch for item in share if (batch := collated(item, name))]
        filled = [batch for batch in batches if batch.size] or [batch for batch in batches if not batch.per_row]
        if not (filled := filled or batches[:1]):
            return None
        require_same_shared(filled, f"The stream {name!r}")
        return concat(filled)
    if isinstance(share, Rows):
        return Columns.of(share.collate(share.examples)) if share else None
    return None if share is None else Columns.of(share)
