"""Named terms of a loss: dividing them by their global counts, weighting them and reporting them."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.pytree import Path
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import notice

_LONE = "loss"
_ALL = ""  # The key of a count that serves every term.


@dataclass(frozen=True)
class Result:
    """The loss of the whole global batch, the same on every process."""

    loss: float
    terms: dict[str, float]
    """Each term before its weight."""
    counts: dict[str, float]
    """What each term was divided by."""
    weights: dict[str, float] = field(default_factory=dict, repr=False)
    """What each term was multiplied by, where the objective says."""


def read_counts(counts: Any) -> dict[str, float]:
    named = counts if isinstance(counts, Mapping) else {_ALL: counts}
    numbers = {}
    for name, count in named.items():
        if not isinstance(count, Number | Tensor) or (isinstance(count, Tensor) and count.numel() != 1):
            raise TypeError(f"count must return one number, or a dict of numbers, but gave {_describe(count)}.")
        number = numbers[name] = count.item() if isinstance(count, Tensor) else count
        if not (isinstance(number, Number) and 0 <= number < math.inf):  # type: ignore[operator]
            raise ValueError(f"A count must be finite and not negative, but one is {number}.")
    return numbers  # type: ignore[return-value]


def add_up(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum for each name. Tensors are summed in at least fp32 if they are of floating point."""
    total: dict[str, Any] = {}
    for part in parts:
        if not isinstance(part, Mapping):
            raise TypeError(f"total must return a dict of sums, not {_describe(part)}.")
        for name, value in part.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                value = value.detach().to(torch.promote_types(value.dtype, torch.float32))
            total[name] = total.get(name, 0) + value
    return total


def _describe(value: Any) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


class Terms:
    """Adds up this process's parts of the terms, without waiting for the device."""

    def __init__(self, weights: Mapping[str, float], counts: Mapping[str, float], *, divide: bool) -> None:
        self._weights, self._counts, self._divide = weights, counts, divide
        self._parts: dict[str, list[Tensor]] = defaultdict(list)

    @property
    def empty(self) -> bool:
        """Whether nothing in the global batch counts."""
        return not any(self._counts.values())

    def add(self, values: Any, counts: Mapping[str, float] | None = None, *, part: float = 1) -> dict[Path, float]:
        """Record `part` of a callback's result, and return the loss's gradient by each term of it.

        Given its own `counts`, a term that counts nothing is left out if it is not finite, which waits for the device.
        """
        grads: dict[Path, float] = {}
        named = isinstance(values, Mapping)
        for name, value in (values if named else {_LONE: values}).items():
            value = torch.tensor(value, dtype=torch.float64) if isinstance(value, int | float) else value
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise TypeError(
                    f"The term {name!r} must be one number for all the rows, not {_describe(value)}. "
                    "A loss function returns a scalar or a dict of scalars."
                )
            parts, count = self._parts[name], self._count(name, self._counts)
            # The mean over no targets is NaN, and stays so when it is multiplied by its count.
            if not count or (counts is not None and not self._count(name, counts) and not value.isfinite()):
                continue
            parts.append(value.detach().reshape(()).to(torch.promote_types(value.dtype, torch.float32)) * part)
            if weight := self._weights.get(name, 1):
                grads[(name,) if named else ()] = weight * part / (count if self._divide else 1)
        return grads

    def result(self, comm: Communicator, verify: Callable[[], None]) -> Result:
        """Ends with an exchange. `verify` is called before that, when the host has waited for the device anyway."""
        stacked = {
            name: torch.stack([x.to(parts[0].device) for x in parts]) for name, parts in self._parts.items() if parts
        }
        local = dict.fromkeys(self._parts, 0.0) | {name: sum(x.tolist()) for name, x in pytree.fetched(stacked).items()}
        verify()
        totals = add_up(comm.all_gather_or_raise(local))
        names = list(totals) or [name or _LONE for name in self._counts] or [_LONE]
        if totals and (unknown := self._weights.keys() - totals.keys()):
            raise ValueError(f"weights has {sorted(unknown)}, but the terms are {names}.")
        if self.empty:
            notice("Nothing in this global batch counts towards the loss, so it has no gradient.")
        counts = {name: self._count(name, self._counts) for name in names}
        terms = {name: totals[name] / (counts[name] if self._divide else 1) if counts[name] else 0.0 for name in names}
        weighted = (self._weights.get(name, 1) * term for name, term in terms.items() if self._weights.get(name, 1))
        return Result(float(sum(weighted)), terms, counts, dict(self._weights))

    @staticmethod
    def _count(name: str, counts: Mapping[str, float]) -> float:
        if counts and name not in counts and _ALL not in counts:
            raise ValueError(f"The term {name!r} has no count: count returned {list(counts)}.")
        return counts.get(name, 0) + counts.get(_ALL, 0)
