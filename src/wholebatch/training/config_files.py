"""`--config`: a YAML, JSON or TOML file, as the flags that it stands for."""

import dataclasses
import difflib
import json
import re
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_origin

import yaml

from wholebatch._errors import InputError
from wholebatch.training.settings import Settings, flag


class _Loader(yaml.BaseLoader):
    """Leaves every value the text that a flag would be, except for an unquoted null."""

    def construct_scalar(self, node: Any) -> Any:
        return None if node.style is None and node.value.lower() in ("", "null", "~") else node.value


def read(path: Path, kind: type[Settings]) -> dict[str, list[str]]:
    """The words on a command line for each setting in the file."""
    types = {item.name: item.type for item in dataclasses.fields(kind) if item.name != "config"}
    stored: dict[str, list[str]] = {}
    for key, value in _load(path).items():
        name = re.sub(r"[-\s]", "_", str(key).strip().lstrip("-").lower())
        negated = types.get(name.removeprefix("no_")) is bool and name.startswith("no_")
        name = name.removeprefix("no_") if negated else name
        if name not in types:
            close = difflib.get_close_matches(name, types, n=1)
            hint = f" Did you mean {flag(close[0])[2:]!r}?" if close else ""
            raise InputError(f"--config {path} has {key!r}, which is not a flag of `{kind.command}`.{hint}")
        if name in stored:
            raise InputError(f"--config {path} sets {flag(name)} twice. Keep one.")
        if value is None or (value == "" and not name.endswith("_prompt")):  # An empty prompt replaces the model's.
            continue
        if types[name] is bool:
            if str(value).lower() not in ("true", "yes", "on", "false", "no", "off"):
                raise InputError(f"--config {path}: {key} must be true or false, not {value!r}.")
            stored[name] = [flag(name if (str(value).lower() in ("true", "yes", "on")) != negated else f"no_{name}")]
        elif get_origin(types[name]) is tuple:
            stored[name] = [flag(name), *map(str, value if isinstance(value, list) else str(value).split())]
        elif isinstance(value, dict) and name == "columns":
            stored[name] = [f"{flag(name)}={','.join(f'{role}={column}' for role, column in value.items())}"]
        elif isinstance(value, list) and name.endswith("data"):
            stored[name] = [f"{flag(name)}={','.join(map(str, value))}"]
        elif isinstance(value, dict | list):
            raise InputError(f"--config {path}: {key} takes one value. If that is a text, put it in quotes.")
        else:
            stored[name] = [f"{flag(name)}={str(value).lower() if isinstance(value, bool) else value}"]
    return stored


def _load(path: Path) -> dict[Any, Any]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        parsers: dict[str, Callable[[str], Any]] = {
            ".json": partial(json.loads, parse_float=str),
            ".toml": tomllib.loads,
        }
        content = parsers.get(path.suffix.lower(), partial(yaml.load, Loader=_Loader))(text)
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--config {path} is malformed: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {path} must map flags to values, as in `batch-size: 256`.")
    return content
