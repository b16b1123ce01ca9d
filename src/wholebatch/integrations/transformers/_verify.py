"""Finding the denominator of a loss that is not known, by comparing gradients on rows of the first batch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.graph import nodes_behind
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.transformers import _own_loss as counts
from wholebatch.integrations.transformers._own_loss import IGNORE, Count, own_loss
from wholebatch.integrations.transformers._refusals import ADVICE
from wholebatch.objectives import Mean, ModelContext
from wholebatch.state import uses_batch_statistics
from wholebatch.swaps import swapped

_ROWS = 4
_CLASSES = 8
_MANTISSAS = {torch.float64: 52, torch.float32: 23, torch.float16: 10, torch.bfloat16: 7}
_INTEGERS = {8: torch.int64, 4: torch.int32, 2: torch.int16}
_KEPT_BITS = 3  # Flipping the others moves a weight by up to an eighth, less than 4-bit quantisation does.
_BALANCE_GAIN = 1e3
_MEAN = 1  # As autograd numbers the reductions.


def verified(trainer: Any, core: nn.Module, batches: list[Any], *, custom: bool) -> Mean:
    """The trainer's loss with the count for which single rows add up to the gradient of one pass over them."""
    # On the host, a loss refuses a label by raising. On an accelerator it may fail an assertion, which is fatal.
    allowed = None if trainer.args.device.type == "cpu" else _labels_seen(batches)
    sample = _sample(batches, allowed)
    if sample is None:
        raise ValueError(
            f"The denominator of this loss is not known, and only a mapping with one row for each example in every "
            f"column can be cut to find it. {ADVICE}"
        )
    cases, candidates = [*_contrived(sample, trainer.model, allowed), sample], _candidates(sample)
    # Every process has the same rows, so their mean is that of one.
    loss = _watched(own_loss(trainer, lambda batch: candidates[0](batch), custom=custom), core)
    step = Step(trainer.accelerator, trainer.model_wrapped, loss, micro_rows=1, fast=False, batch_norm="per-pass")
    with _rows_apart(trainer.model), _elsewhere(trainer.model, step):
        while candidates and not _holds(step, cases):
            candidates.pop(0)
    if not candidates:
        raise ValueError(
            "On the first batch, this loss is not a mean over rows, labels or tokens: cutting the batch changes its "
            f"gradient. {ADVICE}"
        )
    return own_loss(trainer, candidates[0], custom=custom)


def _watched(loss: Mean, core: nn.Module) -> Mean:
    """`loss`, such that nothing in it hides in rounding or in the classes at hand."""

    def amplify(module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(balance := getattr(output, "aux_loss", None), Tensor) and balance.requires_grad:
            balance.register_hook(lambda grad: grad * _BALANCE_GAIN)

    def total(model: nn.Module, micro: Any) -> Tensor:
        with core.register_forward_hook(amplify):
            value = loss.total(model, micro)
        for node in nodes_behind([value]):
            averages = node.name().startswith("NllLoss") and getattr(node, "_saved_reduction", None) == _MEAN
            if averages and (weights := getattr(node, "_saved_weight", None)) is not None and weights.diff().any():
                raise ValueError("It divides by the sum of its class weights.")
        return value

    return Mean(total, loss.count, spec=loss.specs[""])


@contextmanager
def _elsewhere(model: nn.Module, step: Step) -> Iterator[None]:
    """Move the trainable weights. At the start a model equals its reference, so their differences hide.

    Flipping the low bits of each needs no copy to undo, and no generator to be the same on every process.
    """

    def flip() -> None:
        for parameter in model.parameters():
            if parameter.requires_grad and parameter.dtype in _MANTISSAS and not hasattr(parameter, "ds_id"):
                local = (parameter.to_local() if hasattr(parameter, "to_local") else parameter).data
                low = (1 << (_MANTISSAS[local.dtype] - _KEPT_BITS)) - 1
                local.view(_INTEGERS[local.itemsize]).bitwise_xor_(low)

    with ModelContext(model, step.device, False, step.lockstep, step.call, lambda _: None).perturbed():
        flip()
        try:
            yield
        finally:
            flip()


def _holds(step: Step, cases: list[Any]) -> bool:
    """A case may be refused, by a loss that takes no ignored labels or for having no labels, but not all may."""
    errors = []
    for case in cases:
        try:
            if not step.check(case).ok:
                return False
        except (ValueError, IndexError, RuntimeError) as error:
            errors.append(error)
    if len(errors) < len(cases):
        return True
    raise ValueError(f"This loss could not be verified on the first batch: {errors[-1]} {ADVICE}") from errors[-1]


def _candidates(sample: Mapping[str, Any]) -> list[Count]:
    """The likeliest first."""
    found: list[Count] = []
    if (labels := _classes(sample)) is not None:
        found += [counts.labels, counts.next_labels] if labels.ndim > 1 else [counts.labels]
    found.append(counts.rows)
    return found if _mask(sample) is None else [*found, counts.tokens, counts.next_tokens]


def _labels_seen(batches: list[Any]) -> set[int]:
    """The values of the labels in all processes' batches."""

    def mine() -> set[int]:
        found = [_classes(batch) for batch in batches if isinstance(batch, Mapping)]
        return {value for labels in found if labels is not None for value in labels.unique().tolist()}

    return set().union(*Communicator().run_on_all(mine))


def _sample(batches: list[Any], allowed: set[int] | None) -> Any:
    """At least two rows as one batch, the same on every process. None if batches are not row-aligned mappings."""
    comm = Communicator()
    rows: list[Any] = []
    with comm.propagate_errors():
        for batch in batches:
            if isinstance(batch, Mapping) and (columns := Columns.of(batch)).aligned:
                rows += [columns.take([row]).tree for row in range(min(columns.size, _ROWS - len(rows)))]
        everyone = comm.all_gather_or_raise([pytree.fresh(row, torch.device("cpu")) for row in rows])
    rows = [row for theirs in everyone for row in theirs][:_ROWS]
    if not rows:
        return None
    if allowed is not None and IGNORE not in allowed and (first := _classes(rows[0])) is not None:
        rows = [row for row in rows if row["labels"].shape == first.shape]  # The others would need padding.
    rows *= 2 if len(rows) == 1 else 1
    if _classes(rows[0]) is None:
        return concat(list(map(Columns.of, rows))).tree
    # It pads with zeros.
    joined = concat([Columns.of({**row, "labels": row["labels"].long() - IGNORE}) for row in rows]).tree
    return joined | {"labels": joined["labels"] + IGNORE}


def _contrived(sample: Mapping[str, Any], model: nn.Module, allowed: set[int] | None) -> Iterator[dict[str, Any]]:
    """Batches on which the candidates differ widely, since on the data they may be equal by chance.

    Their labels are among `allowed`, if that is given, or else 0 where the data has no target at all.
    """
    labels, mask, columns = _classes(sample), _mask(sample), Columns.of(sample)
    pair = dict(columns.take([0, 1]).tree)
    if mask is not None and mask.shape[1] >= 4:
        pair["attention_mask"] = (torch.arange(mask.shape[1]) < torch.tensor([[2], [8]])).to(mask.dtype)
    if labels is not None and labels.ndim == 2 and labels.shape[1] >= 4 and (allowed is None or IGNORE in allowed):
        used = labels[labels != IGNORE]
        used = used.unique() if len(used) else labels.new_zeros(1)
        pair["labels"] = torch.full_like(labels[:2], IGNORE)
        pair["labels"][0, :2], pair["labels"][1, 1:4] = used[0], used[-1]
    yield pair
    if labels is not None and labels.ndim == 1:  # Class weights show only where classes differ.
        count = max(2, int(labels.max()) + 1, getattr(getattr(model, "config", None), "num_labels", 0))
        classes = torch.arange(count) if allowed is None else torch.tensor(sorted(allowed))
        spread = classes[torch.linspace(0, len(classes) - 1, max(2, min(len(classes), _CLASSES))).long()]
        yield {**columns.take([row % len(labels) for row in range(len(spread))]).tree, "labels": spread}


def _classes(batch: Mapping[str, Any]) -> Tensor | None:
    labels = batch.get("labels")
    return labels if isinstance(labels, Tensor) and labels.dtype in (torch.int64, torch.int32) else None


def _mask(batch: Mapping[str, Any]) -> Tensor | None:
    mask = batch.get("attention_mask")
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


@contextmanager
def _rows_apart(model: nn.Module) -> Iterator[None]:
    """BatchNorm would fail every candidate. The step that trains makes it exact, or refuses it."""
    with swapped([(module, "training", False) for module in model.modules() if uses_batch_statistics(module)]):
        yield
