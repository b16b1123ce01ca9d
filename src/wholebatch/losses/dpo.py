"""DPO and its kin: losses on a chosen and a rejected answer of a language model."""

import math
from collections.abc import Collection
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from wholebatch.losses.token_loss import token_loss
from wholebatch.losses.tokens import column, is_target
from wholebatch.objectives import Objective

WITH_REFERENCE, WITHOUT_REFERENCE = ("sigmoid", "ipo"), ("simpo", "orpo")


def dpo(
    loss: Literal["sigmoid", "ipo", "simpo", "orpo"] = "sigmoid",
    *,
    beta: float = 0.1,
    gamma: float = 0.5,
    nll_weight: float | None = None,
    fast: bool | Collection[str] = True,
) -> Objective:
    """A preference loss, averaged over the pairs of the global batch. Each chosen row is followed by its rejected one.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (6, 10))
    >>> step, batch = wb.Step(model, wb.losses.dpo()), {"input_ids": ids, "labels": ids}
    >>> batch["reference"] = step.map(wb.losses.logprobs, batch).sum(1)
    >>> round(step.backward(batch).loss, 4)
    0.6931

    An answer is a row's `labels`, or those within a `completion_mask` if the batch has one. `sigmoid` and `ipo` need
    the column `reference`: each answer's summed log-probability under the reference model. A pair counts in no term if
    its rows are equal, or one has no answer. `reward_accuracy`, in which a tie is half right, and `reward_margin` are
    terms of weight 0.

    Args:
        gamma: The margin that `simpo` aims for.
        nll_weight: That of the term `nll`, the cross-entropy averaged over all labels of the chosen rows. Default: 1
            for `simpo` and `orpo`, as in TRL, and otherwise 0.
        fast: As for `causal_lm()`.
    """
    if loss not in WITH_REFERENCE + WITHOUT_REFERENCE:
        raise ValueError(f"loss must be one of {WITH_REFERENCE + WITHOUT_REFERENCE}, not {loss!r}.")
    if not 0 < beta < math.inf:
        raise ValueError(f"beta must be above 0, not {beta!r}.")

    def total(logprobs: Tensor, rows: Any) -> dict[str, Tensor]:
        logprobs, (answers, usable) = logprobs.double(), _answers(rows)
        sums = (logprobs * answers).sum(1) - (column(rows, "reference") if loss in WITH_REFERENCE else 0)
        means = sums / answers.sum(1).clamp(min=1)
        margin = beta * _lead(sums if loss in WITH_REFERENCE else means)
        match loss:
            case "sigmoid":
                preference = -F.logsigmoid(margin)
            case "ipo":
                preference = (_lead(means) - 1 / (2 * beta)).square()
            case "simpo":
                preference = -F.logsigmoid(margin - gamma)
            case "orpo":
                log_odds = means - torch.log(-torch.expm1(means.clamp(max=-1e-12)))
                preference = -beta * F.logsigmoid(_lead(log_odds))
        terms = {"reward_accuracy": (margin.sign() + 1) / 2, "reward_margin": margin}
        terms |= {"preference": preference, "nll": -logprobs[::2].sum(1)}
        return {name: (term * usable).sum() for name, term in terms.items()}

    def count(rows: Any) -> dict[str, Tensor]:
        if loss in WITH_REFERENCE and "reference" not in rows:
            raise TypeError(f"The loss {loss!r} needs the column 'reference': step.map(logprobs, batch).sum(1).")
        usable = _answers(rows)[1]
        pairs = dict.fromkeys(["reward_accuracy", "reward_margin", "preference"], usable.sum())
        return pairs | {"nll": is_target(rows["labels"])[::2][usable].sum()}

    nll = float(loss in WITHOUT_REFERENCE) if nll_weight is None else nll_weight
    weights = {"nll": nll, "reward_accuracy": 0, "reward_margin": 0}
    return token_loss(total, count, group_size=2, weights=weights, fast=fast)


def _lead(values: Tensor) -> Tensor:
    """Each chosen row's value less its rejected one's."""
    return values[::2] - values[1::2]


def _answers(rows: Any) -> tuple[Tensor, Tensor]:
    """Where the answers' targets are, and which pairs count."""
    ids, answers = rows["input_ids"], is_target(rows["labels"])
    if "completion_mask" in rows:
        answers &= rows["completion_mask"].bool()
    differ = ((ids[::2] != ids[1::2]) | (answers[::2] != answers[1::2])).any(1)
    return answers, differ & answers.any(1).view(-1, 2).all(1)
