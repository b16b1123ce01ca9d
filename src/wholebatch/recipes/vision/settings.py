"""The flags of the commands that train on images."""

from dataclasses import dataclass
from typing import Literal

from wholebatch.training.settings import Settings, setting


@dataclass(kw_only=True)
class VisionSettings(Settings):
    freeze: Literal["text", "image"] | None = None
    """Leave this tower of a CLIP or SigLIP model as it is."""
    workers: int | None = setting(None, least=1, free=True)
    """Threads in each process that decode images. Default: its share of the cores, up to 8."""
