"""The flags of `wholebatch embed`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from wholebatch.recipes.vision.settings import VisionSettings
from wholebatch.training.settings import setting


@dataclass(kw_only=True)
class EmbedSettings(VisionSettings):
    """Train an embedding model, with every other candidate of the global batch as a negative.

    A CLIP or SigLIP model trains on pairs of a caption and an image, with its own loss.
    """

    command: ClassVar[str] = "embed"

    batch_size: int = setting(128, least=1)
    """Rows in the global batch."""
    scale: float = setting(20.0, least=1e-9)
    """What cosines are multiplied by."""
    learn_scale: bool = False
    """Train the scale too, starting from --scale."""
    symmetric: bool = False
    """Also let each positive pick its query."""
    dims: tuple[int, ...] = ()
    """Matryoshka dimensions, as in --dims 384 128 64."""
    negatives: int | None = setting(None, least=0)
    """Most hard negatives per row and epoch. Default: all."""
    pooling: Literal["mean", "cls", "last"] | None = None
    """Default: the model's own."""
    query_prompt: str | None = None
    """Text before each query. Default: the model's own."""
    document_prompt: str | None = None
    """Text before each positive and negative. Default: the model's own."""

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if min(self.dims, default=1) < 1 or len(set(self.dims)) < len(self.dims):
            yield f"--dims must be distinct positive numbers, not {' '.join(map(str, self.dims))}."
