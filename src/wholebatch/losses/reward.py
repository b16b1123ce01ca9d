"""The loss of a reward model (Bradley and Terry, 1952): a sequence classifier that should score chosen rows higher."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.fast import encoders
from wholebatch.losses.own_loss import signature
from wholebatch.losses.tiles import wide
from wholebatch.objectives import Mean, ModelContext, Objective


def reward() -> Objective:
    """Equals `-logsigmoid(chosen - rejected - margin).mean()` over the pairs of the global batch, with trimmed passes.

    Rows alternate chosen and rejected, and a row's score is the model's one logit. The column `margin` is optional,
    and is read at the chosen rows. The term `accuracy` is the fraction of pairs whose chosen row scores higher. A
    tie counts half, and two equal rows tie whatever the rounding.

    >>> from transformers import LlamaConfig, LlamaForSequenceClassification
    >>> sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    >>> model = LlamaForSequenceClassification(LlamaConfig(vocab_size=32, num_labels=1, pad_token_id=0, **sizes))
    >>> ids = torch.randint(1, 32, (6, 10))
    >>> wb.Step(model, wb.losses.reward()).backward({"input_ids": ids, "attention_mask": ids > 0}).counts
    {'loss': 3, 'accuracy': 3}
    """

    def total(scores: Tensor, rows: Mapping[str, Any]) -> dict[str, Tensor]:
        chosen, rejected = scores.view(-1, 2).T
        margin = rows["margin"][::2].view_as(chosen) if "margin" in rows else 0
        differ = (rows["input_ids"][::2] != rows["input_ids"][1::2]).any(1).to(scores.device)
        right = ((chosen - rejected).detach().sign() * differ + 1) / 2
        return {"loss": -F.logsigmoid(chosen - rejected - margin).sum(), "accuracy": right.sum()}

    return PairScores(total, lambda rows: len(rows["input_ids"]) // 2, {"accuracy": 0})


@dataclass(eq=False)
class PairScores(Objective):
    """Equals `total(scores, batch) / count(batch)`. The two rows of a pair reach `total` together and in order."""

    total: Callable[[Tensor, Any], Any]
    count: Callable[[Any], Any]
    weights: Mapping[str, float]

    def bind(self, context: ModelContext) -> Mean:
        accepted, options = signature(context.model)
        config: Any = next((x.config for x in context.model.modules() if hasattr(x, "get_output_embeddings")), None)
        pad = getattr(config and config.get_text_config(), "pad_token_id", None)

        def scores(model: nn.Module, rows: Mapping[str, Any]) -> Tensor:
            inputs = {
                key: x for key, x in rows.items() if key not in ("margin", "labels") and key in (accepted or rows)
            }
            if pad is not None and "attention_mask" in rows:  # A decoder finds a row's end by this token.
                inputs["input_ids"] = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, pad)
            output = model(**inputs, **options)
            logits = output if isinstance(output, Tensor) else output["logits"]
            if logits.numel() != len(rows["input_ids"]):
                raise ValueError(
                    f"A reward model gives one number for each row, but these logits have the shape {[*logits.shape]}. "
                    "Load it with AutoModelForSequenceClassification and num_labels=1."
                )
            return wide(logits).reshape(-1, 1)

        encoder = encoders.choose(context, {"": scores})[""]

        def total(model: nn.Module, prepared: encoders.Prepared) -> Any:
            with encoder.running(prepared):
                return self.total(scores(model, prepared.micro), prepared.micro)

        def count(prepared: encoders.Prepared) -> Any:
            return self.count(prepared.micro)

        spec = replace(encoder.spec, group_size=2)
        return Mean(total, count, weights=self.weights, spec=spec, optimizations=encoder.optimizations)
