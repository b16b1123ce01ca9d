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
WEIGHTS, CODE = "the weights of --model", "the code of --model"
_HASHES = "base_hashes.json"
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


def record_base(folder: Path, config: ModelConfig, description: dict[str, Any], *, stored_quantised: bool) -> None:
    """Note beside an adapter what PEFT has no field for, and beside a whole model that its base was quantised."""
    records: dict[str, Any] = {}
    quantisation = {name: getattr(config, name) for name in _QUANTISATION}
    if (folder / CONFIG).exists():
        records = {_RECORD: quantisation, _HASHES: _hashes(description)}
    elif config.bits or stored_quantised:
        records = {_RECORD: quantisation | {"stored_quantised": stored_quantised}}
    for name, record in records.items():
        (folder / name).write_text(json.dumps(record, indent=2) + "\n")


def require_same_base(config: ModelConfig, description: dict[str, Any]) -> None:
    """`description` is that of the base as it has been loaded."""
    before, now = hub.read_json(config.adapter, None, _HASHES) if config.adapter else {}, _hashes(description)
    if not before or before == now:
        return
    if (CODE in before) != (CODE in now):
        flag = "--trust-remote-code" if CODE in before else "--ignore-remote-code"
        fault = f"{'with' if CODE in before else 'without'} the own code of {config.model}. Go on with {flag}"
    else:
        what = "code" if before.get(CODE) != now.get(CODE) else "weights"
        fault = (
            f"on other {what} than {config.model} has. Put the first base's folder under base_model_name_or_path in "
            f"its {CONFIG}"
        )
    raise InputError(
        f"The adapter in {config.adapter} was trained {fault}. To move it to this base on purpose, delete {_HASHES} "
        "from a copy of its folder."
    )


def _hashes(description: dict[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in description.items() if name.startswith((WEIGHTS, CODE))}


def refuse_requantising(name: str, revision: str | None, command: str) -> None:
    """A model that was merged on a quantised base is so near that base that rounding gives the base again."""
    if not (
        _quantisation(name, revision).get("bits") or hub.read_json(name, revision, _RECORD).get("stored_quantised")
    ):
        return
    run = Path(name).resolve().parent
    is_same = hub.read_json(str(run), None, "run.json").get("identity", {}).get("command") == command
    beside = [run / x for x in ("model", "adapter") if is_same and (run / x / CONFIG).exists()]
    fix = (
        f"Go on from --model {beside[0]}, or leave out --bits." if beside else "Leave out --bits, or name that adapter."
    )
    raise InputError(
        f"{name} holds an adapter merged into a quantised base, and --bits would round most of it away. {fix}"
    )


def _quantisation(name: str, revision: str | None) -> dict[str, Any]:
    """From the folder's record, or else from the settings in its card, or in the folder of the run that wrote it."""
    found = hub.read_json(name, revision, _RECORD)
    with suppress(OSError, ValueError, yaml.YAMLError):
        card = None if found else hub.find(name, revision, "README.md")
        if card and (match := _CARD_SETTINGS.search(card.read_text(encoding="utf-8"))):
            found = yaml.safe_load(match[1].replace("-type:", "_type:").replace("-quant:", "_quant:"))
    if not found and (folder := Path(name).resolve()).is_dir() and folder.name in ("model", "merged"):
        found = hub.read_json(str(folder.parent), None, "run.json").get("identity")
    return {key: found.get(key, default) for key, default in _QUANTISATION.items()} if found else {}
