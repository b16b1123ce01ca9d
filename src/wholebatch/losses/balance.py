"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), from sums that add up over rows."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from wholebatch.batching.input_spec import Carrying
from wholebatch.fast.passes import Pass, select
from wholebatch.fast.patch import Unsupported, as_unsupported
from wholebatch.fast.trial import made_up_rows, transformer
from wholebatch.objectives import Mean, ModelContext, Summed
from wholebatch.terms import read_counts

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef", "moe_loss_weight")


@dataclass(frozen=True)
class LoadBalancingLoss:
    """Equals `experts × Σ_e (fraction of tokens routed to e) × (mean router probability of e)`, over all layers."""

    coefficient: float
    top: int
    """The experts that a token is routed to."""

    @classmethod
    def of(cls, context: ModelContext, sample: Any, options: Mapping[str, Any]) -> "LoadBalancingLoss | None":
        """The term that the model adds to its loss for batches like `sample`, if any."""
        try:
            core = transformer(context.model)
        except Unsupported:
            return None
        asked = sample.get("output_router_logits") if isinstance(sample, Mapping) else None
        coefficient = setting(core, *COEFFICIENTS)
        if not (coefficient and (setting(core, "output_router_logits") if asked is None else asked)):
            return None
        return cls.weighted(context, options, coefficient)

    @classmethod
    def weighted(
        cls, context: ModelContext, options: Mapping[str, Any], coefficient: float
    ) -> "LoadBalancingLoss | None":
        """The model's balance loss, if it has one, with this weight in place of its own."""
        core = transformer(context.model)
        rows = made_up_rows(core)
        output = context.run(lambda model, x: dict(model(**x, **options, output_router_logits=True)), rows.inputs)
        if not isinstance(output.get("aux_loss"), Tensor):
            return None
        with suppress(Unsupported), as_unsupported():
            usual = cls(coefficient, int(setting(core, "num_experts_per_tok", "moe_topk", "top_k")))
            if math.isclose(usual.loss(usual.sums(output, rows)), output["aux_loss"], rel_tol=1e-5):
                return usual
        raise ValueError(
            "This model's balance loss has an unusual form, which cannot be put together from passes. Set "
            "output_router_logits=False, or write the term as a wholebatch.Summed."
        )

    def sums(self, output: Mapping[str, Any], micro: Pass) -> dict[str, Tensor]:
        """Those over the attended tokens of a pass, from the model's output."""
        rows, logits = len(micro.inputs["input_ids"]), output["router_logits"]
        layers = [select(layer.view(rows, -1, layer.shape[-1]), micro.width, micro.attended) for layer in logits]
        probabilities = torch.cat([layer.to(layers[0].device) for layer in layers]).softmax(-1)
        chosen = probabilities.topk(self.top).indices
        repeats = torch.ones_like(micro.attended) if micro.repeats is None else micro.repeats
        repeats = repeats.to(chosen.device).repeat(len(layers))[:, None]
        routed = chosen.new_zeros(probabilities.shape[1])
        return {
            "tokens": repeats.sum() // len(layers),
            "routed": routed.scatter_add_(0, chosen.flatten(), repeats.expand_as(chosen).flatten()),
            "probability": (probabilities.to(torch.promote_types(probabilities.dtype, torch.float32)) * repeats).sum(0),
        }

    def loss(self, sums: Mapping[str, Any]) -> Tensor:
        """From the `sums` of the global batch."""
        routed, probability = sums["routed"], sums["probability"]
        decisions = (routed.sum() // self.top).clamp(min=1)
        return len(routed) * (routed.to(probability.dtype) / decisions * probability / decisions).sum()

    def added_to(self, mean: Mean) -> Summed:
        """`mean` with the term `balance`. Its `total` gives a pair: its own terms, and the `sums` of the pass."""

        def total(model: nn.Module, micro: Any, *earlier: Carrying) -> Any:
            result, counts = mean.total(model, micro, *earlier), read_counts(mean.count(micro))
            terms, sums = result.value if isinstance(result, Carrying) else result
            for name, value in (terms if isinstance(terms, Mapping) else {"loss": terms}).items():
                if counted := counts.get(name, 0) + counts.get("", 0):
                    sums[f"total {name}"] = value
                sums[f"count {name}"] = counted
            return result._replace(value=sums) if isinstance(result, Carrying) else sums

        def count(sums: Mapping[str, Any]) -> dict[str, float]:
            counts = {key.removeprefix("count "): n for key, n in sums.items() if key.startswith("count ")}
            return counts | {"balance": int(sums["tokens"]) if any(counts.values()) else 0}

        def loss(model: nn.Module, sums: Mapping[str, Any]) -> dict[str, Any]:
            means = {name: sums.get(f"total {name}", 0) / (n or 1) for name, n in count(sums).items()}
            return means | {"balance": self.loss(sums)}

        weights = mean.weights | {"balance": self.coefficient}
        return Summed(total, loss, count, weights=weights, spec=mean.specs[""], optimizations=mean.optimizations)


def setting(core: Any, *names: str) -> Any:
    """The first of `names` that a transformers model has, or else its configuration."""
    return next(settings(core, *names), None)


def settings(core: Any, *names: str) -> Iterator[Any]:
    owners = (core, core.config, core.config.get_text_config())
    return (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
