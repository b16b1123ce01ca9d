"""`wholebatch embed` for pairs of a caption and an image: a CLIP or SigLIP model with its own loss."""

from dataclasses import fields
from pathlib import Path

import torch
from torch import Tensor

from wholebatch.data.captions import read_captions
from wholebatch.distributed.communicator import Communicator
from wholebatch.errors import InputError
from wholebatch.losses.image_text import clip, clip_total, siglip, siglip_total
from wholebatch.losses.towers import logit_bias, logit_scale
from wholebatch.metrics import ranking_metrics
from wholebatch.objectives import Objective
from wholebatch.recipes.flags import EmbedSettings, ImageTextSettings
from wholebatch.recipes.image_text import ImageTextRecipe
from wholebatch.training.recipe import Evaluator, Example, LocalBatch
from wholebatch.training.settings import flag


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
        if min(self.settings.batch_size, len(self.dataset)) == 1:
            raise InputError("A batch of one pair has no negatives to learn from. Raise --batch-size, or add rows.")

    def objective(self) -> Objective:
        loss = siglip if self.towers.kind == "siglip" else clip
        return loss(self.towers.encode_caption, self.towers.encode_image)

    def local_batch(self, examples: list[Example], epoch: int) -> LocalBatch:
        inputs = self.tower_inputs(examples)
        return LocalBatch(inputs.streams(), inputs.tokens)

    def evaluate(self, evaluator: Evaluator) -> dict[str, float]:
        """Each distinct caption ranks all distinct images, and back. The loss is over batches in file order."""
        sigmoid = self.towers.kind == "siglip"
        readers = [logit_scale, logit_bias] if sigmoid else [logit_scale]
        numbers = evaluator.step.call(lambda model, _: [read(model).item() for read in readers], None)
        total, captions, images, ids = 0.0, [], [], []
        for batch in self.embedded(evaluator, self.sets[1]):
            captions.append(batch.captions)
            images.append(batch.images[:, 0])
            ids.append(batch.ids)
            total += (siglip_total if sigmoid else clip_total)(captions[-1], images[-1], *numbers).item()
        caption_ids, image_ids = torch.cat(ids).T
        (texts, text_at), (pictures, picture_at) = _distinct(captions, caption_ids), _distinct(images, image_ids)
        forth = ranking_metrics(texts, pictures, torch.stack([text_at, picture_at], 1))
        back = ranking_metrics(pictures, texts, torch.stack([picture_at, text_at], 1))
        return {"loss": total / len(text_at), **forth, "image_to_text_mrr": back["mrr"]}

    def export(self, name: str, folder: Path) -> None:
        self.towers.save(folder)
        self.towers.describe_for_sentence_transformers(folder)


def _distinct(vectors: list[Tensor], ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first vector with each id, and where each row's is among those."""
    found, places = ids.unique(return_inverse=True)
    rows = torch.arange(len(ids), device=ids.device)
    first = torch.zeros_like(found).scatter_reduce(0, places, rows, "amin", include_self=False)
    return torch.cat(vectors)[first], places
