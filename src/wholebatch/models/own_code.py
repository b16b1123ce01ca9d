"""The Python code that comes with a model: whether it may run, and keeping a saved folder true to what ran."""

import json
from pathlib import Path
from typing import Any

from torch.utils._pytree import tree_leaves
from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_relative_imports

from wholebatch.errors import InputError
from wholebatch.models import hub
from wholebatch.models.config import ModelConfig

_WITH_AUTO_MAP = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")


def require_choice(config: ModelConfig) -> None:
    """Left to itself, transformers would run its own class of that type, which may compute something else."""
    if config.trust_remote_code:
        return
    modules = [name for place in config.places for name in _modules(*place)]
    classes = [] if config.ignore_remote_code else [name for place in config.places for name in _classes(*place)]
    if not (modules or classes):
        return
    message = (
        f"{config.model} comes with code of its own: {', '.join(list(dict.fromkeys(modules + classes))[:3])}. "
        "Read that, and pass --trust-remote-code to run it."
    )
    kind = hub.read_json(config.model, config.revision, "config.json").get("model_type")
    if kind in CONFIG_MAPPING and not modules:
        message += (
            f" Or pass --ignore-remote-code to run transformers' own {kind}. That is right where the code is an older "
            "copy of it, as for Phi-3, Falcon and DeepSeek, and wrong where the code changes it, as for gte-Qwen2."
        )
    raise InputError(message)


def files(name: str, revision: str | None) -> dict[str, Path]:
    """The code of every class that the model names, whether or not the run uses it, and what that imports."""
    wanted = {x.rpartition(".")[0] for x in _classes(name, revision) + _modules(name, revision) if "--" not in x}
    found: dict[str, Path] = {}
    while wanted:
        file = wanted.pop().replace(".", "/").lstrip("/") + ".py"
        if file not in found and (path := hub.find(name, revision, file)):
            found[file] = path
            wanted |= {(Path(file).parent / module).as_posix() for module in get_relative_imports(path)}
    return found


def forget(folder: Path) -> None:
    """Take the names of code that did not run out of a saved model."""

    def without(values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key != "auto_map"}

    for path in (folder / file for file in _WITH_AUTO_MAP):
        if path.is_file() and b'"auto_map"' in (content := path.read_bytes()):
            path.write_text(json.dumps(json.loads(content, object_hook=without), indent=2) + "\n")


def _classes(name: str, revision: str | None) -> list[str]:
    maps = [hub.read_json(name, revision, file).get("auto_map") for file in _WITH_AUTO_MAP]
    return list(filter(None, tree_leaves(maps)))


def _modules(name: str, revision: str | None) -> list[str]:
    kinds = [module["type"] for module in hub.read_json(name, revision, "modules.json")]
    return [kind for kind in kinds if not kind.startswith("sentence_transformers.")]
