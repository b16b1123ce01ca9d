"""The flags of `wholebatch prefer`."""

from dataclasses import dataclass
from typing import ClassVar

from wholebatch.recipes.vision.settings import VisionSettings
from wholebatch.training.settings import setting


@dataclass(kw_only=True)
class PreferSettings(VisionSettings):
    """Train a CLIP or SigLIP model to predict which of two images people prefer for a caption."""

    command: ClassVar[str] = "prefer"
    full_lr: ClassVar[float] = 3e-6
    lora_lr: ClassVar[float] = 1e-4

    batch_size: int = setting(128, least=1)
    """Rows in the global batch."""
    in_batch_negatives: bool = False
    """Also set each caption against the other rows' images, and each image against their captions."""
    samples: int = setting(0, least=0, free=True)
    """Pairs of the data that the report shows, with their captions, images and scores."""
