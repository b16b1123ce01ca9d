"""`wholebatch prefer`: PickScore's loss on a CLIP or SigLIP model."""

import base64
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from wholebatch.data.captions import CaptionedImages, read_preferences
from wholebatch.data.images import thumbnail
from wholebatch.losses.preference import in_batch_total, pair_scores, pairwise_total, preference
from wholebatch.losses.towers import logit_scale
from wholebatch.metrics import accuracy, best_threshold, margin, tie_aware_accuracy
from wholebatch.objectives import Objective
from wholebatch.recipes.flags import PreferSettings
from wholebatch.recipes.image_text import ImageTextRecipe
from wholebatch.training.recipe import Evaluator, Example, LocalBatch

_THUMBNAIL = 320


class PreferRecipe(ImageTextRecipe):
    settings: PreferSettings
    reader = staticmethod(read_preferences)
    best = "accuracy"
    _evaluated: tuple[Tensor, Tensor] | None = None
    """The scores and labels of the last evaluation."""

    def load(self, device: torch.device) -> nn.Module:
        model = super().load(device)
        if self.towers.kind == "siglip":
            self.towers.model.logit_bias.requires_grad_(False)  # It cancels in every softmax.
        return model

    def objective(self) -> Objective:
        towers = self.towers
        return preference(
            towers.encode_caption, towers.encode_image, in_batch_negatives=self.settings.in_batch_negatives
        )

    def local_batch(self, examples: list[Example], epoch: int) -> LocalBatch:
        inputs, columns = self.tower_inputs(examples), _labels_and_weights(examples)
        batch = inputs.streams() | columns if self.settings.in_batch_negatives else inputs.rows(columns)
        return LocalBatch(batch, inputs.tokens)

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        loss, scores, label = self._score(evaluator, self.sets[1])
        self._evaluated = scores, label
        threshold, tie_aware = best_threshold(scores, label)
        metrics = {"accuracy": accuracy(scores, label), "tie_aware_accuracy": tie_aware, "tie_threshold": threshold}
        return {"loss": loss, **metrics}

    def export(self, name: str, folder: Path) -> None:
        self.towers.model.config.tie_threshold = self.evaluations[-1]["tie_threshold"] if self.evaluations else None
        self.towers.save(folder)

    def sections(self, evaluator: Evaluator) -> Iterator[tuple[str, dict[str, Any]]]:
        shown = self.settings.samples
        if not (shown or self.eval_table):
            return
        data = self.sets[-1]
        if not self.eval_table:
            data = CaptionedImages(data.rows.take(min(shown, len(data.rows))), data.image_columns)
        scores, label = self._evaluated or self._score(evaluator, data)[1:]
        section: dict[str, Any] = {"source": data.image_columns.table.source, "threshold": None}
        if self.eval_table:
            threshold, best = best_threshold(scores, label)
            grid = torch.tensor(sorted({threshold, *(step / 200 for step in range(201))}), dtype=torch.float64)
            curve = zip(grid.tolist(), tie_aware_accuracy(scores, label, grid).tolist(), strict=True)
            section |= {"threshold": threshold, "accuracy": best, "curve": list(curve)}
        section["pairs"] = self.comm.run_on_rank0(lambda: _pairs(data, scores, label, section["threshold"] or 0, shown))
        yield "preferences.html", section

    def _score(self, evaluator: Evaluator, data: CaptionedImages) -> tuple[float, Tensor, Tensor]:
        """The loss, and each row's scores and label."""
        scale = evaluator.step.call(lambda model, _: logit_scale(model), None).item()
        total, weight, scores, labels = 0.0, 0.0, [], []
        for batch in self.embedded(evaluator, data):
            columns = _labels_and_weights(batch.examples)
            scores.append(pair_scores(batch.captions, batch.images, scale).cpu())
            labels.append(columns["label"])
            if self.settings.in_batch_negatives:
                total += in_batch_total(batch.captions, batch.images, columns["label"], columns["weight"], scale).item()
            else:
                total += pairwise_total(scores[-1], **columns).item()
            weight += columns["weight"].sum().item()
        return total / weight, torch.cat(scores), torch.cat(labels)


def _labels_and_weights(examples: Sequence[Example]) -> dict[str, Tensor]:
    label, weight = (torch.tensor([example[name] for example in examples]) for name in ("label", "weight"))
    return {"label": label.view(-1, 2), "weight": weight}


def _pairs(data: CaptionedImages, scores: Tensor, label: Tensor, threshold: float, count: int) -> list[dict[str, Any]]:
    """Rows at even distances through the data, so that they are not chosen by how well they went."""
    places = torch.linspace(0, len(scores) - 1, min(count, len(scores))).round().long().tolist()
    examples, thumbnails = [data.rows[place] for place in places], {}

    def keep(key: int, picture: Image.Image) -> None:
        thumbnails[key] = base64.b64encode(thumbnail(picture, _THUMBNAIL)).decode()

    data.image_columns.each({example["row"]: {0: 2 * at, 1: 2 * at + 1} for at, example in enumerate(examples)}, keep)
    gaps, choices = margin(scores[places]), (label[places, 0] - label[places, 1]).sign()
    return [
        {
            "caption": example["caption"],
            "where": data.image_columns.table.where(example["row"]),
            "images": [thumbnails[2 * at], thumbnails[2 * at + 1]],
            "scores": scores[place].tolist(),
            "probabilities": scores[place].softmax(0).tolist(),
            "predicted": (gaps[at].sign() * (gaps[at].abs() > threshold)).item(),
            "chosen": choices[at].item(),
        }
        for at, (place, example) in enumerate(zip(places, examples, strict=True))
    ]
