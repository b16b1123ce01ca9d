"""Small files of a model, in a folder or on the hub. Nothing here imports torch."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def find(name: str, revision: str | None, file: str) -> Path | None:
    """None if the model has no such file, or cannot be reached. Loading it then says what is wrong."""
    if os.path.isdir(folder := os.path.expanduser(name)):
        return path if (path := Path(folder, file)).is_file() else None
    from huggingface_hub import hf_hub_download

    with suppress(Exception):  # The hub and its HTTP client each have their own kinds.
        return Path(hf_hub_download(name, file, revision=revision))
    return None


def read_json(name: str, revision: str | None, file: str) -> Any:
    """Empty if it cannot be read."""
    with suppress(OSError, ValueError):
        if path := find(name, revision, file):
            return json.loads(path.read_bytes())
    return {}


def pin(name: str, revision: str | None, owner: str | None = None) -> tuple[str, str | None]:
    """A hub model's id, with `owner` where it needs one, and the commit that the revision has or had when last read."""
    if not os.path.isdir(name):
        for full in [name, f"{owner}/{name}"] if owner and "/" not in name else [name]:
            for file in ("config.json", "modules.json", "adapter_config.json"):
                if path := find(full, revision, file):
                    return full, path.parent.name
    return name, revision
