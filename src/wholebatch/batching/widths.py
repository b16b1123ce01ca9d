"""How wide passes are, and how wide the one pass over the global batch would be."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from wholebatch.batching import pytree


class Width(NamedTuple):
    """That of a batch of tokens, padding included."""

    columns: int
    positions: int
    """One more than the last position."""
    flattened: bool = False
    """Its rows lie end to end, as those of the global batch then would."""

    @classmethod
    def of(cls, batch: Any) -> "Width | None":
        """From the first `input_ids` in a nesting, and the inputs beside them."""
        found = token_inputs(batch)
        if not found:
            return None
        (rows, columns), positions = found["input_ids"].shape, found.get("position_ids")
        if positions is None:
            return cls(columns, columns)
        return cls(columns, int(positions.max()) + 1, rows == 1 and "attention_mask" not in found)

    @classmethod
    def joined(cls, widths: Iterable["Width | None"]) -> "Width | None":
        if not (known := list(filter(None, widths))):
            return None
        columns, positions, flattened = zip(*known, strict=True)
        return cls(sum(columns) if all(flattened) else max(columns), max(positions), all(flattened))


def token_inputs(batch: Any) -> dict[str, Tensor]:
    """The first `input_ids` of shape (rows, tokens) in a nesting, with their mask and positions."""
    tensors = pytree.tensors(batch)
    first = next((path for path, x in tensors.items() if path[-1:] == ("input_ids",) and x.ndim == 2), None)
    paths = [(*first[:-1], key) for key in ("input_ids", "attention_mask", "position_ids")] if first else []
    return {path[-1]: tensors[path] for path in paths if path in tensors}
