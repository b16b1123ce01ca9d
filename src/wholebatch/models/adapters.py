"""What a stored LoRA adapter says about itself and its base. Nothing here imports torch."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from wholebatch.errors import InputError
from wholebatch.models import hub
from wholebatch.models.config import ModelConfig

CONFIG = "adapter_config.json"
_RECORD = "base_quantization_config.json"
_QUANTISATION = {"bits": None, "quant_type": "nf4", "double_quant": True}
_CARD_SETTINGS = re.compile(r"\nTrained by `wholebatch .*\n```yaml\n(.*?)```", re.DOTALL)
_NOT_NEEDED = ["checkpoint-*", "runs/*", "model*.safetensors", "pytorch_model*", "optimizer*", "*.gguf"]


@dataclass(frozen=True)
class Adapter:
    base: str
    revision: str | None
    """The base's."""
    flags: dict[str, Any]
    """The settings that it was trained with, by name. `bits` is among them only if that is known."""


def find(name: str, revision: str | None) -> Adapter | None:
    """The adapter that `--model` names, if it names one."""
    on_hub = not os.path.isdir(name)
    if (on_hub and not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) or not hub.find(name, revision, CONFIG):
        return None
    stored = hub.read_json(name, revision, CONFIG)
    if not isinstance(stored, dict) or stored.get("peft_type") != "LORA" or not {"r", "lora_alpha"} <= stored.keys():
        raise InputError(f"--model {name} is an adapter, but not LoRA. Merge it with PEFT, and name the whole model.")
    if not on_hub and any(Path(name).glob("model*.safetensors")):
        raise InputError(f"--model {name} holds both an adapter and a whole model. Give each a folder of its own.")
    base = os.path.expanduser(stored.get("base_model_name_or_path") or "")
    if not (os.path.isdir(base) or re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base)):
        raise InputError(
            f"--model {name} is an adapter whose base {base!r} is not a folder. Put the base's folder or hub name "
            f"under base_model_name_or_path in its {CONFIG}."
        )
    flags = {"lora_rank": stored["r"], "lora_alpha": stored["lora_alpha"]}
    flags |= {"lora_dropout": stored.get("lora_dropout") or 0.0, **_quantisation(name, revision)}
    return Adapter(base, None if os.path.isdir(base) else stored.get("revision"), flags)


def fetch(name: str, revision: str | None) -> str:
    """The adapter's folder on this machine."""
    from huggingface_hub import snapshot_download

    folder = name if os.path.isdir(name) else snapshot_download(name, revision=revision, ignore_patterns=_NOT_NEEDED)
    if not any(Path(folder).glob("adapter_model.*")):
        raise InputError(f"--model {name} is an adapter without weights: it has no adapter_model.safetensors.")
    return os.path.abspath(folder)


def describe(folder: str) -> dict[str, str]:
    """A hash of the weights that the run starts from."""
    with max(Path(folder).glob("adapter_model.*"), key=lambda path: path.suffix == ".safetensors").open("rb") as file:
        return {"the adapter in --model": hashlib.file_digest(file, "sha256").hexdigest()}


def record_quantisation(folder: Path, config: ModelConfig) -> None:
    """Note beside an adapter how its base was quantised, for which PEFT has no field."""
    (folder / _RECORD).write_text(json.dumps({name: getattr(config, name) for name in _QUANTISATION}, indent=2) + "\n")


def _quantisation(name: str, revision: str | None) -> dict[str, Any]:
    """From the adapter's record, or else from the settings in its card, or in the folder of the run that wrote it."""
    found = hub.read_json(name, revision, _RECORD)
    with suppress(OSError, ValueError, yaml.YAMLError):
        card = None if found else hub.find(name, revision, "README.md")
        if card and (match := _CARD_SETTINGS.search(card.read_text(encoding="utf-8"))):
            found = yaml.safe_load(match[1].replace("-type:", "_type:").replace("-quant:", "_quant:"))
    if not found and (folder := Path(name).resolve()).is_dir() and folder.name == "model":
        found = hub.read_json(str(folder.parent), None, "run.json").get("identity")
    return {key: found.get(key, default) for key, default in _QUANTISATION.items()} if found else {}
