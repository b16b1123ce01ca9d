"""What a stored LoRA adapter says about its base."""

import json
from pathlib import Path

from wholebatch.models.config import ModelConfig

_RECORD = "base_quantization_config.json"
_QUANTISATION = ("bits", "quant_type", "double_quant")


def record_quantisation(folder: Path, config: ModelConfig) -> None:
    """Note beside an adapter how its base was quantised, for which PEFT has no field."""
    (folder / _RECORD).write_text(json.dumps({name: getattr(config, name) for name in _QUANTISATION}, indent=2) + "\n")
