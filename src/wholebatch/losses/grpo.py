"""Group relative policy optimisation (Shao et al., 2024): a clipped policy gradient on advantages that are given."""

from typing import Any, Literal

import torch
from torch import Tensor

from wholebatch.losses.token_loss import token_loss
from wholebatch.losses.tokens import column, is_target
from wholebatch.objectives import Objective


def grpo(
    beta: float = 0.0,
    *,
    clip: tuple[float, float] = (0.8, 1.2),
    mean: Literal["tokens", "rows"] = "tokens",
    temperature: float = 1.0,
) -> Objective:
    """The mean of `-min(ρA, clip(ρ)A) + β KL`, where `ρ` is a token's probability over its `old` one.

    Each row has its `advantage`, so a group need not stay together. `old` and `reference` have a log-probability for
    each token. Without `old` the model is the one that sampled, and only `beta` needs `reference`.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=32, **sizes)), torch.randint(32, (2, 10))
    >>> batch = {"input_ids": ids, "labels": ids, "advantage": torch.tensor([2.0, -1.0])}
    >>> wb.Step(model, wb.losses.grpo()).backward(batch).terms
    {'policy': -0.5, 'clipped': 0.0}

    Args:
        mean: Over the `"tokens"` of the global batch, as in DAPO; or over its `"rows"`, of each row's own mean.
        temperature: The one that the rows were sampled at, and `old` and `reference` taken at.
    """
    if mean not in ("tokens", "rows"):
        raise ValueError(f'mean must be "tokens" or "rows", not {mean!r}.')

    def total(logprobs: Tensor, rows: Any) -> dict[str, Tensor]:
        targets, advantage = is_target(rows["labels"]), column(rows, "advantage")[:, None]
        old = column(rows, "old", per_token=True) if "old" in rows else logprobs.detach()
        ratio = (logprobs - old).where(targets, 0).exp()
        plain, clipped = ratio * advantage, ratio.clamp(*clip) * advantage
        terms = {"policy": -torch.minimum(plain, clipped), "clipped": clipped < plain}
        if beta:
            gap = (column(rows, "reference", per_token=True) - logprobs).where(targets, 0)
            terms["kl"] = gap.exp() - gap - 1
        share = targets if mean == "tokens" else targets / targets.sum(1, keepdim=True).clamp(min=1)
        return {name: (term * share).sum() for name, term in terms.items()}

    def count(rows: Any) -> Any:
        return is_target(rows["labels"]).sum() if mean == "tokens" else len(rows["labels"])

    weights = {"clipped": 0, "kl": beta} if beta else {"clipped": 0.0}
    return token_loss(total, count, weights=weights, temperature=temperature)
