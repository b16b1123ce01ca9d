"""Using a preference model. Only torch is imported until one is loaded."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from wholebatch.distributed.communicator import ALONE
from wholebatch.errors import InputError, notice
from wholebatch.losses import preference
from wholebatch.losses.towers import logit_scale, unit
from wholebatch.metrics import margin
from wholebatch.models.config import ModelConfig
from wholebatch.step import Step

if TYPE_CHECKING:
    from PIL.Image import Image

    Source = str | os.PathLike[str] | bytes | Image

_IMAGES_PER_PASS = 16


class _BadValue(InputError, ValueError):
    """Python callers catch `ValueError`, and the command line shows an `InputError`."""


@dataclass(frozen=True)
class Scores:
    """Of some images, in the order in which they were given."""

    scores: list[float]
    """`exp(logit_scale) * cosine(caption, image)`."""
    probabilities: list[float]
    """The softmax of the scores."""
    preferred: int | None
    """The index of the best image, or None if it ties with the second best when those two are compared."""
    tie_threshold: float
    """The one that was saved with the model, or else 0."""


class Scorer:
    """A CLIP or SigLIP model, by folder or hub name, loaded once. Calling it equals `score` with that model.

    A model, caption or image that cannot be used raises `ValueError`. The other options mean what their flags do.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        ignore_remote_code: bool = False,
    ) -> None:
        from wholebatch.models.towers import Towers

        try:
            self._towers = Towers(ModelConfig(os.fspath(model), revision, trust_remote_code, ignore_remote_code))
        except InputError as error:
            raise _BadValue(str(error)) from None
        self._model = self._towers.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        self._step = Step(self._model, preference(), micro_rows=_IMAGES_PER_PASS, group=ALONE)

    def __call__(self, caption: str, images: "Sequence[Source]") -> Scores:
        _check_arguments(caption, images)
        towers = self._towers
        if towers.count_cut([caption]):
            notice(f"The caption is longer than {towers.max_length} tokens, and is cut.")

        def score_images(model: torch.nn.Module, indices: list[int]) -> torch.Tensor:
            pixels = towers.blank(len(indices))  # Decoded here, so that only one pass's images are in memory.
            for row, index in enumerate(indices):
                pixels.numpy()[row] = towers.pixels(_picture(images, index))
            return logit_scale(model) * (unit(towers.encode_image(model, pixels.to(text.device))) * text).sum(1)

        text = unit(self._step.map(towers.encode_caption, {"tokens": towers.tokenise([caption])[0]}))
        text = text.to(self._step.device)
        scores = self._step.map(score_images, list(range(len(images)))).double()
        threshold = getattr(self._model.config, "tie_threshold", None) or 0.0
        tie = len(scores) > 1 and bool(margin(scores.topk(2).values[None]) <= threshold)
        return Scores(scores.tolist(), scores.softmax(0).tolist(), None if tie else int(scores.argmax()), threshold)


def score(
    model: str | os.PathLike[str],
    caption: str,
    images: "Sequence[Source]",
    *,
    device: str | torch.device | None = None,
    **options: Any,
) -> Scores:
    """How well each image suits the caption. Images are paths, the contents of files, or Pillow images.

    This loads the model, with the options of `Scorer`. To score many captions, make one `Scorer`.
    """
    _check_arguments(caption, images)
    for index in range(len(images)):
        _picture(images, index, least=1)
    return Scorer(model, device=device, **options)(caption, images)


def _check_arguments(caption: str, images: "Sequence[Source]") -> None:
    if not isinstance(caption, str) or isinstance(images, str | bytes) or not isinstance(images, Sequence):
        raise TypeError("Scoring takes one caption and a list of images.")
    if not caption.strip() or not images:
        raise _BadValue("There is no image to score." if caption.strip() else "The caption is empty.")
    if any("\ud800" <= character <= "\udfff" for character in caption):
        raise _BadValue("The caption is not valid Unicode text.")


def _picture(sources: "Sequence[Source]", index: int, least: int | None = None) -> "Image":
    from PIL.Image import Image

    from wholebatch.data import images

    source = sources[index]
    try:
        if isinstance(source, Image):
            return images.upright_rgb(source)
        return images.decode(images.read(source, Path()), least)
    except images.BadImage as why:
        name = source if isinstance(source, str | os.PathLike) and str(source).strip() else f"Image {index}"
        raise _BadValue(f"{name} {why}.") from None
