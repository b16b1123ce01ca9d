"""Kahneman-Tversky optimisation (Ethayarajh et al., 2024): preferences without pairs."""

from typing import Any

import torch
from torch import Tensor

from wholebatch.losses.token_loss import token_loss
from wholebatch.losses.tokens import column
from wholebatch.objectives import Objective


def kto(beta: float = 0.1, *, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> Objective:
    """The mean over rows of `weight × σ(∓β(r - baseline))`, where `r` is a row's log-probability less its `reference`.

    Each row has `desirable`, `reference` and `baseline`. The paper's baseline is the mean of `r` over the global
    batch with its answers moved to other prompts, or 0 if that is less. A baseline of 0 gives unpaired APO-zero.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (4, 10))
    >>> step, batch = wb.Step(model, wb.losses.kto()), {"input_ids": ids, "labels": ids}
    >>> batch["reference"] = step.map(wb.losses.logprobs, batch).sum(1)
    >>> round(step.backward(batch | {"desirable": torch.arange(4) < 3, "baseline": torch.zeros(4)}).loss, 4)
    0.5
    """

    def total(logprobs: Tensor, rows: Any) -> dict[str, Tensor]:
        good, ratio = column(rows, "desirable").bool(), logprobs.sum(1) - column(rows, "reference")
        gain = beta * (ratio - column(rows, "baseline"))
        losses = torch.where(good, desirable_weight * (-gain).sigmoid(), undesirable_weight * gain.sigmoid())
        return {
            "kto": losses.sum(),
            "desirable": beta * (ratio * good).sum(),
            "undesirable": beta * (ratio * ~good).sum(),
        }

    def count(rows: Any) -> dict[str, Any]:
        good = column(rows, "desirable").bool()
        return {"kto": len(good), "desirable": good.sum(), "undesirable": (~good).sum()}

    return token_loss(total, count, weights={"desirable": 0, "undesirable": 0})
