"""`wholebatch embed` for pairs of a caption and an image: a CLIP or SigLIP model with its own loss."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from pathlib import Path

import torch
from datasets import Dataset
from torch import Tensor

from wholebatch.data.captions import read_captions
from wholebatch.data.pairs import leaves_negatives
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import InputError
from wholebatch.losses.identity import text_id
from wholebatch.losses.image_text import clip, clip_total, masks, siglip, siglip_total
from wholebatch.losses.relations import Relation
from wholebatch.losses.towers import logit_bias, logit_scale
from wholebatch.metrics import ranking_metrics
from wholebatch.objectives import Objective
from wholebatch.recipes.flags import EmbedSettings, ImageTextSettings
from wholebatch.recipes.image_text import ImageTextRecipe
from wholebatch.training.recipe import Evaluator, Example, LocalBatch
from wholebatch.training.settings import flag

_BATCH_ROWS = 4096


class EmbedImagesRecipe(ImageTextRecipe):
    reader = staticmethod(read_captions)

    def __init__(self, settings: EmbedSettings, comm: Communicator) -> None:
        shared = {item.name for item in fields(ImageTextSettings)}
        for item in fields(settings):
            if item.name not in shared and getattr(settings, item.name) != item.default:
                raise InputError(f"{flag(item.name)} is for text models, and {settings.model} has an image tower.")
        super().__init__(settings, comm)

    def prepare_data(self) -> None:
        super().prepare_data()
        self._related = _all_ids(self.dataset)
        if self.settings.batch_size == 1:
            raise InputError("A batch of one pair has no negatives to learn from. Raise --batch-size.")
        if not leaves_negatives(self._related.numpy(), self._related[:, 1].numpy()):
            raise InputError(f"{self.table.source} has no negatives to learn from: every caption matches every image.")

    def objective(self) -> Objective:
        loss = siglip if self.towers.kind == "siglip" else clip
        return loss(self.towers.encode_caption, self.towers.encode_image, related=self._related)

    def local_batch(self, examples: list[Example], epoch: int) -> LocalBatch:
        inputs = self.tower_inputs(examples)
        pair_ids = _ids((example["caption"], example["image_id_0"]) for example in examples)
        return LocalBatch(inputs.streams() | {"pair_ids": pair_ids}, inputs.tokens)

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """Each distinct caption ranks all distinct images, and back. The loss is over batches in file order."""
        sigmoid = self.towers.kind == "siglip"
        summed: Callable[..., Tensor] = siglip_total if sigmoid else clip_total
        readers = [logit_scale, logit_bias] if sigmoid else [logit_scale]
        numbers = evaluator.step.call(lambda model, _: [read(model).item() for read in readers], None)
        total, captions, images, ids = 0.0, [], [], []
        related, everything = Relation(_all_ids(self.eval_dataset)), slice(None)
        for batch in self.embedded(evaluator, self.sets[1]):
            captions.append(batch.captions)
            images.append(batch.images[:, 0])
            ids.append(batch.ids)
            hidden = masks(related, {"pair_ids": batch.ids}, everything, batch.captions.device)
            total += summed(captions[-1], images[-1], *numbers, everything, hidden).item()
        caption_ids, image_ids = torch.cat(ids).T
        (texts, text_at), (pictures, picture_at) = _distinct(captions, caption_ids), _distinct(images, image_ids)
        forth = ranking_metrics(texts, pictures, torch.stack([text_at, picture_at], 1))
        back = ranking_metrics(pictures, texts, torch.stack([picture_at, text_at], 1))
        return {"loss": total / len(text_at), **forth, "image_to_text_mrr": back["mrr"]}

    def export(self, name: str, folder: Path) -> None:
        self.towers.save(folder)
        self.towers.describe_for_sentence_transformers(folder)


def _ids(pairs: Iterable[tuple[str, int]]) -> Tensor:
    """Unlike `row_ids`, these are equal for repeats also under dropout."""
    return torch.tensor([(text_id(caption), image) for caption, image in pairs], dtype=torch.long).view(-1, 2)


def _all_ids(rows: Dataset) -> Tensor:
    batches = rows.select_columns(["caption", "image_id_0"]).iter(_BATCH_ROWS)
    return torch.cat([_ids(zip(batch["caption"], batch["image_id_0"], strict=True)) for batch in batches])


def _distinct(vectors: list[Tensor], ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first vector with each id, and where each row's is among those."""
    found, places = ids.unique(return_inverse=True)
    rows = torch.arange(len(ids), device=ids.device)
    first = torch.zeros_like(found).scatter_reduce(0, places, rows, "amin", include_self=False)
    return torch.cat(vectors)[first], places
