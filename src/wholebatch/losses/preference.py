"""PickScore's loss (Kirstain et al., 2023), on a choice between two images for a caption."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from wholebatch.batching import pytree
from wholebatch.batching.columns import Columns, concat
from wholebatch.batching.input_spec import InputSpec
from wholebatch.fast import trimming
from wholebatch.losses.tiles import cosine_loss, cross_entropy
from wholebatch.losses.towers import (
    Learned,
    Matching,
    by_row,
    image_features,
    logit_scale,
    places,
    reader,
    require,
    text_features,
    unit,
)
from wholebatch.objectives import Callback, Mean, ModelContext, Objective

_IMAGES = ("image_0", "image_1")


def preference(
    encode_caption: Callback = text_features,
    encode_image: Callback = image_features,
    *,
    scale: Learned = logit_scale,
    in_batch_negatives: bool = False,
) -> Objective:
    """Equals `sum(weight * KL(label, softmax(scores))) / sum(weight)` on the global batch.

    A row's scores are `scale * cosine(caption, image)` for its two images. The streams are `caption`, `image_0`,
    `image_1`, `label` of shape [rows, 2] whose rows sum to 1, and optionally `weight`.

    To encode a repeat once, pass each caption once in `caption` and each image once in `image`, name them by
    integers in `caption_id` and `image_id`, and give each row's three ids in `row_ids`. A repeat still counts once
    for each row that has it, and shares its dropout draws. Without in-batch negatives, do this in the `collate` of
    a `Rows`, since the loss is then a `Mean` and each pass stands alone.

    >>> batch = {"caption": torch.eye(2), "image_0": torch.eye(2), "image_1": 1 - torch.eye(2)}
    >>> step = wb.Step(torch.nn.Linear(1, 1), wb.losses.preference(lambda model, x: x, lambda model, x: x, scale=1.0))
    >>> round(step.evaluate(batch | {"label": torch.tensor([[1.0, 0.0]] * 2)}).loss, 4)  # log(1 + 1/e)
    0.3133

    Args:
        encode_caption: `encode(model, micro)`, which returns one vector per row. It need not normalise them.
        encode_image: The same for images. The defaults suit transformers' CLIP and SigLIP models.
        scale: A number, or a function of the model. Default: `model.logit_scale.exp()`.
        in_batch_negatives: The softmax runs over all 2N images, and a row's loss is the mean of that KL and of its
            images' cross-entropies over all N captions, each multiplied by the image's label.
    """
    factor = reader("scale", scale)
    if not in_batch_negatives:
        return _Pairwise(encode_caption, encode_image, factor)

    def part(model: Any, batch: Mapping[str, Any], own: Mapping[str, slice]) -> Tensor:
        captions, images = by_row(batch, _IMAGES)
        label, weight = _judgements(batch, len(captions))
        return in_batch_total(captions, images, label, weight, factor(model), own["label"]) / weight.sum()

    return Matching(encode_caption, encode_image, _IMAGES, part, lambda batch: _judgements(batch)[1].sum())


class _Pairwise(Objective):
    def __init__(self, encode_caption: Callback, encode_image: Callback, scale: Callable[[Any], Any]) -> None:
        self._encode_caption, self._encode_image, self._scale = encode_caption, encode_image, scale

    def bind(self, context: ModelContext) -> Mean:
        captions = InputSpec()
        if (sample := context.sample("")) is not None:
            require(sample, ["caption"])
            captions = trimming.spec(replace(context, sample=sample.get), "caption", self._encode_caption)
        return Mean(
            self._total,
            lambda micro: micro["weight"].double().sum(),
            spec=InputSpec(
                prepare=partial(_prepare, captions.prepare),
                reads_padding=lambda micro: captions.reads_padding(micro["caption"]),
                mixes_rows=captions.mixes_rows,
            ),
            finite=True,
            optimizations=trimming.optimizations(context, captions),
        )

    def _total(self, model: Any, micro: Mapping[str, Any]) -> Tensor:
        captions = unit(self._encode_caption(model, micro["caption"]))[micro["caption_at"]]
        images = unit(self._encode_image(model, micro["image"]))[micro["image_at"]]
        return pairwise_total(pair_scores(captions, images, self._scale(model)), micro["label"], micro["weight"])


def _prepare(trim: Callable[[Any], Any], micro: Any) -> dict[str, Any]:
    """Either form of a micro-batch as one input for each tower, and where each row's parts are in those."""
    if "row_ids" in micro:
        (caption_at, image_at), images = places(micro, 2), micro["image"]
    else:
        require(micro, ["caption", *_IMAGES])
        images, rows = concat([Columns.of(micro[name]) for name in _IMAGES]).tree, len(_judgements(micro)[0])
        caption_at, image_at = torch.arange(rows), torch.arange(2 * rows).view(2, rows).T
    label, weight = _judgements(micro, len(caption_at))
    inputs = {"caption": trim(micro["caption"]), "image": images}
    return inputs | {"caption_at": caption_at, "image_at": image_at, "label": label, "weight": weight}


def _judgements(batch: Mapping[str, Any], rows: int | None = None) -> tuple[Tensor, Tensor]:
    require(batch, ["label"])
    label = torch.as_tensor(batch["label"])
    rows = len(label) if rows is None else rows
    weight = torch.as_tensor(batch["weight"]) if "weight" in batch else label.new_ones(rows, dtype=torch.float32)
    if label.shape != (rows, 2) or weight.shape != (rows,):
        raise ValueError(
            f"For {rows} rows, label must have shape [{rows}, 2] and weight [{rows}], "
            f"not {list(label.shape)} and {list(weight.shape)}."
        )
    return label, weight


def pair_scores(captions: Tensor, images: Tensor, scale: Tensor | float) -> Tensor:
    """Each row's scores for its own images, from unit vectors. No matrix product, which autocast would round."""
    return scale * (captions[:, None] * images).sum(2)


def pairwise_total(scores: Tensor, label: Tensor, weight: Tensor) -> Tensor:
    label = label.to(scores)
    return (weight.to(scores)[:, None] * (label.xlogy(label) - label * scores.log_softmax(1))).sum()


def in_batch_total(
    captions: Tensor, images: Tensor, label: Tensor, weight: Tensor, scale: Tensor | float, mine: slice = slice(None)
) -> Tensor:
    """The weighted sum of the losses of the rows `mine`, from the unit vectors of all rows."""
    label, weight = (pytree.moved(x, captions.device).to(captions.dtype) for x in (label[mine], weight[mine, None]))
    rows = torch.arange(len(captions), device=captions.device)[mine, None]
    own_images = torch.cat([2 * rows, 2 * rows + 1], 1)
    mass = weight * label
    of_captions = cosine_loss(captions[mine], images.flatten(0, 1), cross_entropy(own_images, mass), scale)
    own_caption = cross_entropy(rows.repeat_interleave(2, 0), mass.reshape(-1, 1))
    of_images = cosine_loss(images[mine].flatten(0, 1), captions, own_caption, scale)
    return ((weight * label.xlogy(label)).sum() + of_captions + of_images) / 2
