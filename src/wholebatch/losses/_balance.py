"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), from sums that add up over rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wholebatch.fast.head import select


def setting(core: Any, *names: str) -> Any:
    """The first of `names` that a transformers model has, or else its configuration."""
    owners = (core, core.config, core.config.get_text_config())
    return next((getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)), None)


@dataclass(frozen=True)
class LoadBalancingLoss:
    """Equals `experts × Σ_e (share of tokens routed to e) × (mean router probability of e)`, over all layers."""

    top: int

    def sums(self, router_logits: Sequence[Tensor], shape: Sequence[int], tokens: Tensor) -> dict[str, Tensor]:
        """The sums over the positions `tokens` of a pass whose inputs have this `shape`."""
        (rows, width), device = shape, router_logits[0].device
        layers = [select(layer.view(rows, -1, layer.shape[-1]), width, tokens).to(device) for layer in router_logits]
        probabilities = torch.cat(layers).softmax(-1)
        chosen = probabilities.topk(self.top).indices.flatten()
        return {
            "routed": chosen.new_zeros(probabilities.shape[1]).scatter_add_(0, chosen, torch.ones_like(chosen)),
            "probability": probabilities.sum(0, dtype=torch.promote_types(probabilities.dtype, torch.float32)),
        }

    def loss(self, routed: Tensor, probability: Tensor) -> Tensor:
        decisions = (routed.sum() // self.top).clamp(min=1)
        return len(routed) * (routed.to(probability.dtype) / decisions * probability / decisions).sum()
