"""A trainer's `compute_loss` as a `Mean`, and the denominators that it may have."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns
from wholebatch.batching.input_spec import InputSpec
from wholebatch.distributed.engine import without_autocast
from wholebatch.objectives import Mean
from wholebatch.swaps import swapped

IGNORE = -100

Count = Callable[[Mapping[str, Any]], Any]


def rows(batch: Mapping[str, Any]) -> int:
    for name in ("labels", "input_ids"):  # Other inputs, such as flattened patches, need not have one entry per row.
        if isinstance(batch.get(name), Tensor | list):
            return len(batch[name])
    return Columns.of(batch).size


def labels(batch: Mapping[str, Any]) -> Tensor:
    return (batch["labels"] != IGNORE).sum()


def next_labels(batch: Mapping[str, Any]) -> Tensor:
    return (batch.get("shift_labels", batch["labels"][..., 1:]) != IGNORE).sum()


def tokens(batch: Mapping[str, Any]) -> Tensor:
    return (batch["attention_mask"] != 0).sum()


def next_tokens(batch: Mapping[str, Any]) -> Tensor:
    return (batch["attention_mask"][:, 1:] != 0).sum()


def own_loss(trainer: Any, count: Count, *, custom: bool) -> Mean:
    """`compute_loss` on each pass as if that were a whole batch on one device, times the pass's count.

    `custom` says that it is not `Trainer`'s own, so that it may want `num_items_in_batch` and may communicate.
    """

    def total(model: nn.Module, micro: Any) -> Tensor:
        weight, device = count(micro), trainer.args.device
        alone = [
            (trainer.args, "average_tokens_across_devices", False),
            (trainer.args, "gradient_accumulation_steps", 1),
            (trainer.args, "_n_gpu", min(trainer.args.n_gpu, 1)),
            (trainer, "current_gradient_accumulation_steps", 1),
            (trainer.accelerator, "gather", partial(_ragged, trainer.accelerator, trainer.accelerator.gather)),
        ]
        # The prepared model turns autocast on for its own forward pass only.
        with swapped(alone), without_autocast(device), trainer.compute_loss_context_manager():
            items = trainer._get_num_items_in_batch([micro], device) if custom else None
            loss = trainer.compute_loss(model, micro, num_items_in_batch=items)
        return loss.to(torch.promote_types(loss.dtype, torch.float32)).mean() * weight

    return Mean(total, count, spec=InputSpec(lockstep=custom))


def _ragged(accelerator: Any, gather: Callable[[Any], Any], value: Any) -> Any:
    """`gather(value)` for a loss that gathers a metric of each row. Passes need not have equally many rows."""
    if isinstance(value, Mapping | list | tuple):
        return pytree.rebuild(value, lambda _, x: _ragged(accelerator, gather, x) if isinstance(x, Tensor) else x)
    if accelerator.num_processes == 1 or not getattr(value, "ndim", 0):
        return gather(value)
    sizes = gather(value.new_tensor(len(value), dtype=torch.long)).tolist()
    parts = gather(accelerator.pad_across_processes(value)).chunk(len(sizes))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
