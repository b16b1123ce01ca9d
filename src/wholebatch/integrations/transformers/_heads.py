"""Choosing the objective for a trainer's model and loss."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from wholebatch.batching.shares import Piece
from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.wrappers import uncompiled
from wholebatch.integrations.accelerate import Step
from wholebatch.integrations.transformers import _own_loss as counts
from wholebatch.integrations.transformers._own_loss import IGNORE, own_loss
from wholebatch.integrations.transformers._refusals import SFT, is_stock, preference_loss, require_row_mean
from wholebatch.integrations.transformers._verify import verified
from wholebatch.losses import causal_lm
from wholebatch.losses.balance import setting
from wholebatch.losses.tiles import wide
from wholebatch.objectives import Bound, Mean, ModelContext, Objective
from wholebatch.state import eval_and_restore
from wholebatch.swaps import swapped

_SPAN = ("start", "end")
# Their loss is cross-entropy over the labels that are not ignored, or a mean over rows where labels are not classes.
_LABEL_MEANS = (
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMultipleChoice",
    "ForImageClassification",
)


def objective_for(trainer: Any, batches: list[Any]) -> Objective:
    """The trainer's own loss. Every process calls this with its first batches, and gets the same answer."""
    if owner := preference_loss(type(trainer)):
        require_row_mean(trainer, owner)
        return own_loss(trainer, counts.rows, custom=True)
    outlines = Communicator().run_on_all(lambda: _outline(batches[0]) if batches else None)
    kinds = next(outline for outline in outlines if outline is not None)
    model = uncompiled(trainer.model)
    core = model.get_base_model() if hasattr(model, "get_base_model") else model

    method = getattr(trainer.compute_loss, "__func__", trainer.compute_loss)
    custom = method is not transformers.Trainer.compute_loss or trainer.compute_loss_func is not None
    known: Objective | None = None
    if trainer.compute_loss_func is None and getattr(method, "__module__", None) == SFT:
        known = _supervised(trainer, core)
    elif not custom:
        known = _stock_head(trainer, core, kinds, batches)
    return known or verified(trainer, core, batches, custom=custom)


def _outline(batch: Any) -> dict[str, torch.dtype | None]:
    items = batch.items() if isinstance(batch, Mapping) else ()
    return {name: getattr(value, "dtype", None) for name, value in items if value is not None}


def _supervised(trainer: Any, core: nn.Module) -> Objective | None:
    """TRL's own loss keeps its metrics and options, but takes a balance loss over each batch alone."""
    if not trainer.aux_loss_enabled or (trainer.label_smoother is not None and trainer.args.loss_type == "nll"):
        return own_loss(trainer, counts.next_labels, custom=True)
    return _Routed(core, trainer.router_aux_loss_coef) if trainer.args.loss_type == "nll" else None


class _Routed(Objective):
    """`causal_lm()` with a balance loss of this weight, whatever the model's configuration says."""

    def __init__(self, core: nn.Module, weight: float) -> None:
        self._settings = [(core, "output_router_logits", True), (core, "router_aux_loss_coef", weight)]

    def bind(self, context: ModelContext) -> Bound:
        with swapped(self._settings):
            return causal_lm().bind(context)


def _stock_head(trainer: Any, core: Any, kinds: Mapping[str, Any], batches: list[Any]) -> Objective | None:
    if not isinstance(core, transformers.PreTrainedModel) or not is_stock(type(core).forward):
        return None
    if "_loss_function" in vars(core):  # Where the model keeps a `loss_function` that was assigned to it.
        return None
    head = next(base.__name__ for base in type(core).__mro__ if is_stock(base))
    if "QuestionAnswering" in head and {"start_positions", "end_positions"} <= kinds.keys():
        searches = "cls_index" in inspect.signature(core.forward).parameters  # Such a head has further terms.
        tokenizer = getattr(trainer.processing_class or trainer.data_collator, "tokenizer", trainer.processing_class)
        return None if searches else Spans(getattr(tokenizer or core.config, "pad_token_id", None) or 0)
    if "labels" not in kinds:
        return None
    if head.endswith(_LABEL_MEANS):
        classes = kinds["labels"] in (torch.int64, torch.int32)
        return own_loss(trainer, counts.labels if classes else counts.rows, custom=False)
    if not core.can_generate():
        return None
    if core.config.is_encoder_decoder:
        return None if setting(core, "output_router_logits") else own_loss(trainer, counts.labels, custom=False)
    if trainer.label_smoother is None and "input_ids" in kinds and _predicts_next_token(trainer, core, batches):
        return causal_lm()
    return None


def _predicts_next_token(trainer: Any, core: Any, batches: list[Any]) -> bool:
    """Whether the model's loss on the first batch is that of `causal_lm()`. Some shift no labels, or add terms."""

    def differs(model: nn.Module, micro: Any) -> float:
        output = model(**{**micro, "return_dict": True})
        targets = micro.get("shift_labels", F.pad(micro["labels"][:, 1:], (0, 1), value=IGNORE))
        if output.get("logits") is None or output.logits.shape[:2] != targets.shape:
            return 1.0
        loss = F.cross_entropy(output.logits.flatten(0, 1).float(), targets.flatten().to(output.logits.device))
        if isinstance(output.get("aux_loss"), Tensor):
            weight = setting(core, "router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight") or 0.0
            loss = loss + weight * output.aux_loss.to(loss.device)
        return float(not torch.isclose(loss, output.loss.to(loss), rtol=1e-4))

    labelled = [Piece(batch) for batch in batches if counts.next_labels(batch)]
    if not any(Communicator().all_gather_or_raise(bool(labelled))):  # Any labels will do to tell.
        labelled = [Piece({**batch, "labels": batch["input_ids"]}) for batch in batches]
    trial = Mean(differs, lambda micro: 1)
    step = Step(trainer.accelerator, trainer.model_wrapped, trial, fast=False, batch_norm="per-pass")
    with eval_and_restore(trainer.model, [trainer.args.device]):
        return step.evaluate(labelled[0] if labelled else []).loss == 0


class Spans(Mean):
    """Question answering: the mean of two terms, each of which ignores the positions that lie beyond the text.

    The heads pick among all positions, padding included, so all batches of a step must be equally wide.
    """

    def __init__(self, pad_token_id: int) -> None:
        super().__init__(_span_totals, _span_counts, weights=dict.fromkeys(_SPAN, 0.5))
        self.pad_token_id = pad_token_id


def _positions(micro: Mapping[str, Any], side: str) -> Tensor:
    given = micro[f"{side}_positions"].flatten().clamp(min=0)
    width = next(micro[name].shape[1] for name in ("decoder_input_ids", "input_ids", "inputs_embeds") if name in micro)
    return given.where(given < width, IGNORE)


def _span_totals(model: nn.Module, micro: Mapping[str, Any]) -> dict[str, Tensor]:
    output = model(**{**micro, "return_dict": True})
    return {
        side: F.cross_entropy(wide(output[f"{side}_logits"]), _positions(micro, side), reduction="sum")
        for side in _SPAN
    }


def _span_counts(micro: Mapping[str, Any]) -> dict[str, Tensor]:
    return {side: (_positions(micro, side) != IGNORE).sum() for side in _SPAN}
