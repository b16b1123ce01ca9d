"""What a Hugging Face batch for a causal language model means: its inputs, its documents and its targets."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.batching import pytree

IGNORE = -100
STANDARD = frozenset({"input_ids", "attention_mask", "position_ids"})

# The loss decides these itself, and flattening collators repeat in them what `position_ids` says.
_WITHHELD = frozenset(
    {"labels", "shift_labels", "use_cache", "return_dict", "logits_to_keep", "output_router_logits"}
    | {"num_items_in_batch", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
)


class Tokens(NamedTuple):
    """A padded batch with one document in each row."""

    inputs: dict[str, Any]
    mask: Tensor
    """Which positions are attended."""
    targets: Tensor
    """What each position must predict, or `IGNORE`."""

    def irregular(self) -> str | None:
        """Why the padding of this batch may affect the loss, if it may."""
        if extra := sorted(self.inputs.keys() - STANDARD):
            return f"the batch has other inputs ({', '.join(extra)})"
        if any(value.shape != self.mask.shape for value in self.inputs.values()):
            return "the batch's attention_mask or position_ids do not have the shape of its input_ids"
        if (self.targets[~self.mask] != IGNORE).any():
            return (
                "some labels are predicted from padding (set the label of padding, and of the first token after "
                f"left padding, to {IGNORE})"
            )
        return None


def read(batch: Any, accepted: Collection[str] | None) -> Tokens:
    """Read a collated batch. Keys outside `accepted` are not for the model; None accepts all."""
    if not isinstance(batch, Mapping) or not isinstance(batch.get("input_ids"), Tensor) or batch["input_ids"].ndim != 2:
        raise TypeError("causal_lm() needs batches that map 'input_ids' to a tensor of shape (rows, tokens).")
    ids, labels, given_mask = batch["input_ids"], batch.get("labels"), batch.get("attention_mask")
    inputs = {
        key: value
        for key, value in batch.items()
        if value is not None and key not in _WITHHELD and (accepted is None or key in accepted or key in STANDARD)
    }
    flat = given_mask is None or given_mask.shape == ids.shape
    mask = given_mask.bool() if given_mask is not None and flat else torch.ones_like(ids, dtype=torch.bool)

    if (targets := batch.get("shift_labels")) is None:
        if labels is None:
            labels = ids.where(mask & F.pad(mask[:, :-1], (1, 0)), IGNORE)
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
    if targets.shape != ids.shape:
        raise ValueError(f"labels have shape {tuple(targets.shape)} but input_ids have {tuple(ids.shape)}.")

    tokens = Tokens(inputs, mask, targets.long())
    positions = inputs.get("position_ids")
    if flat and positions is not None and positions.shape == ids.shape:
        restarts = F.pad((positions.diff() <= 0) & mask[:, 1:] & mask[:, :-1], (1, 0))
        return _documents(tokens, restarts) if restarts.any() else tokens._replace(inputs=_masked(inputs, mask))
    return tokens


def first_labels(batch: Mapping[str, Any]) -> Tensor | None:
    """Those of the first column, if the batch's targets are its `labels` as they are."""
    plain = batch.keys() & {"labels", "shift_labels", "position_ids"} == {"labels"}
    return batch["labels"][:, 0] if plain and batch["labels"] is not None else None


def padded_right(batch: Any) -> Any:
    """With any padding on the left moved to the right, so that each row has the positions that it would have alone."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not isinstance(mask, Tensor) or mask.ndim != 2 or not (starts := (mask != 0).long().argmax(1)).any():
        return batch
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    columns = torch.arange(mask.shape[1], device=mask.device) + starts[:, None]

    def moved(path: pytree.Path, leaf: Any) -> Any:
        shape = getattr(leaf, "shape", ())
        if shape[:2] != mask.shape:  # Positions may have several axes, which come first.
            return leaf[..., rows, columns % mask.shape[1]] if shape[-2:] == mask.shape else leaf
        leaf = leaf[rows, columns % mask.shape[1]]
        return leaf.where(columns < mask.shape[1], IGNORE) if path == ("shift_labels",) else leaf

    return pytree.rebuild(batch, moved)


def _documents(tokens: Tokens, restarts: Tensor) -> Tokens:
    """Give each document of already packed rows a row of its own, which keeps them apart in any model."""
    mask = tokens.mask
    starts = (restarts | (mask.cumsum(1) == 1))[mask]
    lengths = starts.cumsum(0).bincount()[1:]
    attended = torch.arange(int(lengths.max()), device=mask.device) < lengths[:, None]

    def spread(values: Tensor, fill: int) -> Tensor:
        return values.new_full(attended.shape, fill).masked_scatter(attended, values[mask])

    if odd := [key for key, value in tokens.inputs.items() if getattr(value, "shape", None) != mask.shape]:
        raise ValueError(f"position_ids restart inside a row, but {odd[0]!r} cannot be divided among its documents.")
    inputs = {key: spread(value, 0) for key, value in tokens.inputs.items()}
    # The last token of a document does not predict the first token of the next.
    targets = tokens.targets.where(~F.pad(restarts[:, 1:], (0, 1)), IGNORE)
    return Tokens(_masked(inputs, attended), attended, spread(targets, IGNORE))


def _masked(inputs: dict[str, Any], mask: Tensor) -> dict[str, Any]:
    """With a mask, transformers does not look for documents in `position_ids` by a rule of its own."""
    return inputs | {"attention_mask": mask.long()}


def column(rows: Mapping[str, Any], name: str, per_token: bool = False) -> Tensor:
    """`rows[name]`, which must have a number for each row, or for each label. Any other shape would broadcast."""
    shape, each = (rows["labels"].shape, "label") if per_token else (rows["labels"].shape[:1], "row")
    if not isinstance(found := rows.get(name), Tensor) or found.shape != shape:
        given = f"the shape {list(found.shape)}, not {list(shape)}" if isinstance(found, Tensor) else "no such tensor"
        raise ValueError(f"The loss needs a column {name!r} with one number for each {each}, but got {given}.")
    return found


def is_target(labels: Tensor) -> Tensor:
    """Nothing predicts a row's first token."""
    return (labels != IGNORE) & (torch.arange(labels.shape[1], device=labels.device) > 0)
