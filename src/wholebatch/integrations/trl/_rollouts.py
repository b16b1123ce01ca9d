"""TRL's rollouts, whose prompts are padded on the left, as rows that begin at their first token."""

from collections.abc import Iterator, Mapping
from itertools import chain, count, cycle, islice, zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.trl._stock_loss import Table
from wholebatch.losses.token_loss import logprobs
from wholebatch.losses.tokens import IGNORE, padded_right
from wholebatch.state import eval_and_restore

_PADDING, _WIDTH = 8, 24


def as_rows(ids: Tensor, attended: Tensor, targets: Tensor, columns: Mapping[str, Tensor], counted: bool) -> Table:
    """On the host. `targets`, and the `columns` that have a value for each token, are for the last tokens of `ids`.

    With `counted`, positions count the padding that a row would have among all processes' rows. All then call this.
    """
    prompt, targets = ids.shape[1] - targets.shape[1], targets.cpu() != 0

    def aligned(column: Tensor) -> Tensor:
        whole = column.new_zeros(*ids.shape, *column.shape[2:])
        whole[:, prompt:][targets] = column[:, : targets.shape[1]][targets]
        return whole

    rows = {"input_ids": ids.cpu(), "attention_mask": attended.cpu(), "completion_mask": F.pad(targets, (prompt, 0))}
    rows["labels"] = rows["input_ids"].where(rows["completion_mask"], IGNORE)
    rows |= {name: aligned(x.cpu()) if x.ndim > 1 else x.cpu() for name, x in columns.items()}
    if counted:
        widest = max(Communicator().all_gather_or_raise(prompt))
        rows["position_ids"] = (torch.arange(ids.shape[1]) + widest - prompt).expand(ids.shape)
    return padded_right(rows)


def counts_padding(step: Step, policy: Any) -> bool:
    """Whether left padding moves a row to other positions that the model can tell apart, as GPT-2 can."""
    vocabulary = policy.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary // 4, vocabulary // 2 + 1, (2, _WIDTH), generator=torch.Generator().manual_seed(0))
    attended = (torch.arange(_WIDTH) >= _PADDING).long().expand(ids.shape)
    padded = {"input_ids": ids, "attention_mask": attended, "labels": ids}
    alone = {key: column[:, _PADDING:] for key, column in padded.items()}
    moved = alone | {"position_ids": torch.arange(_PADDING, _WIDTH).expand(2, -1)}

    def matches(model: nn.Module, rows: list[Table]) -> list[bool]:
        with eval_and_restore(model, [step.device]):
            expected, *found = (logprobs(model, batch)[:, 1 + _PADDING - _WIDTH :] for batch in rows)
        rounds = torch.is_autocast_enabled(step.device.type) or any(x.itemsize < 4 for x in model.parameters())
        return [bool((x - expected).abs().median() <= (0.1 if rounds else 1e-3) * expected.std()) for x in found]

    rows = [{key: column.to(step.device) for key, column in batch.items()} for batch in (padded, alone, moved)]
    same, same_if_moved = Communicator().all_gather_or_raise(step.call(matches, rows))[0]
    if not (same or same_if_moved):
        raise ValueError(
            "This model's outputs depend on how far TRL pads a prompt, in more than their positions, so its rows "
            "cannot run apart. Use trl.GRPOTrainer."
        )
    return not same


def dealt(batches: list[list[Any]], rows: int, group: int) -> Iterator[tuple[list[Any], int]]:
    """An evaluation's examples in whole groups, about `rows` at a time, and how many of those are not repeats.

    TRL needs equally many on each process.
    """
    comm = Communicator()
    examples = [x for theirs in zip_longest(*comm.all_gather_or_raise(batches), fillvalue=()) for x in chain(*theirs)]
    while examples:
        least = min(rows, -(-len(examples) // comm.size))
        size = next(n for n in count(least) if n * comm.size % group == 0)
        start, taken, examples = comm.rank * size, examples[: size * comm.size], examples[size * comm.size :]
        yield list(map(dict, islice(cycle(taken), start, start + size))), len(taken[start : start + size])
