"""CLIP's loss (Radford et al., 2021) and SigLIP's (Zhai et al., 2023), on pairs of a caption and an image."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from wholebatch.losses.tiles import cosine_loss, cross_entropy, sigmoid
from wholebatch.losses.towers import (
    Learned,
    Matching,
    by_row,
    image_features,
    logit_bias,
    logit_scale,
    reader,
    text_features,
)
from wholebatch.objectives import Callback, Objective


def clip(
    encode_caption: Callback = text_features, encode_image: Callback = image_features, *, scale: Learned = logit_scale
) -> Objective:
    """Equals the mean of `cross_entropy(scores, arange(N))` and of that on `scores.T`, on the global batch.

    `scores` is `scale * cosine(captions, images)`. The streams are `caption` and `image`, with one row per pair.

    To encode a repeat once, pass each caption and image once, name them by integers in the streams `caption_id` and
    `image_id`, and give each pair's two ids in `row_ids`. A repeat still counts once for each pair that has it, and
    shares its dropout draws.

    >>> clip = wb.losses.clip(lambda model, x: x, lambda model, x: x, scale=1.0)
    >>> step = wb.Step(torch.nn.Linear(1, 1), clip, micro_rows=1)
    >>> round(step.evaluate({"caption": torch.eye(4), "image": torch.eye(4)}).loss, 4)  # log(e + 3) - 1
    0.7437

    Args:
        encode_caption: `encode(model, micro)`, which returns one vector per row. It need not normalise them.
        encode_image: The same for images. The defaults suit transformers' CLIP and SigLIP models.
        scale: A number, or a function of the model. Default: `model.logit_scale.exp()`.
    """
    factor = reader("scale", scale)

    def part(model: Any, batch: Mapping[str, Any], own: Mapping[str, slice]) -> Tensor:
        captions, images = by_row(batch, ["image"])
        return clip_total(captions, images[:, 0], factor(model), own[_pairs(batch)]) / len(captions)

    return Matching(encode_caption, encode_image, ["image"], part, _count)


def siglip(
    encode_caption: Callback = text_features,
    encode_image: Callback = image_features,
    *,
    scale: Learned = logit_scale,
    bias: Learned = logit_bias,
) -> Objective:
    """Equals `-logsigmoid((2 * eye(N) - 1) * (scale * cosine(captions, images) + bias)).sum() / N` on the global batch.

    Streams and arguments are those of `clip`. `bias` defaults to `model.logit_bias`.

    >>> siglip = wb.losses.siglip(lambda model, x: x, lambda model, x: x, scale=1.0, bias=0.0)
    >>> step = wb.Step(torch.nn.Linear(1, 1), siglip, micro_rows=1)
    >>> round(step.evaluate({"caption": torch.eye(4), "image": torch.eye(4)}).loss, 4)  # log(1 + 1/e) + 3 log 2
    2.3927
    """
    factor, shift = reader("scale", scale), reader("bias", bias)

    def part(model: Any, batch: Mapping[str, Any], own: Mapping[str, slice]) -> Tensor:
        captions, images = by_row(batch, ["image"])
        return siglip_total(captions, images[:, 0], factor(model), shift(model), own[_pairs(batch)]) / len(captions)

    return Matching(encode_caption, encode_image, ["image"], part, _count)


def _pairs(batch: Mapping[str, Any]) -> str:
    """The stream that has one row per pair."""
    return "row_ids" if "row_ids" in batch else "caption"


def _count(batch: Mapping[str, Any]) -> int:
    return len(batch[_pairs(batch)])


def clip_total(captions: Tensor, images: Tensor, scale: Tensor | float, mine: slice = slice(None)) -> Tensor:
    """The summed loss of the pairs `mine`, from the unit vectors of all pairs."""
    rule = cross_entropy(torch.arange(len(captions), device=captions.device)[mine, None])
    return (cosine_loss(captions[mine], images, rule, scale) + cosine_loss(images[mine], captions, rule, scale)) / 2


def siglip_total(
    captions: Tensor, images: Tensor, scale: Tensor | float, bias: Tensor | float, mine: slice = slice(None)
) -> Tensor:
    """The summed loss of the captions `mine` with every image, from the unit vectors of all pairs."""
    return cosine_loss(captions[mine], images, sigmoid(mine.start or 0), scale, bias)
