"""From a training command's arguments to its run."""

import dataclasses
import difflib
import tomllib
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import tyro
import yaml

from wholebatch._errors import InputError
from wholebatch.recipes import processes
from wholebatch.recipes.embed.settings import EmbedSettings
from wholebatch.recipes.prefer.settings import PreferSettings
from wholebatch.recipes.settings import Settings, flag
from wholebatch.recipes.sft.settings import SftSettings

S = TypeVar("S", bound=Settings)


def embed(argv: list[str]) -> int:
    return _train(EmbedSettings, argv)


def sft(argv: list[str]) -> int:
    return _train(SftSettings, ["--out=.", *argv] if "--dry-run" in argv else argv)  # A dry run writes nothing.


def prefer(argv: list[str]) -> int:
    return _train(PreferSettings, argv)


def _train(kind: type[Settings], argv: list[str]) -> int:
    settings = parse(kind, argv)
    if (count := processes.to_start(settings.nproc)) > 1 and not getattr(settings, "dry_run", False):
        return processes.launch(count, [settings.command, *argv])
    with processes.worker():
        from wholebatch.recipes.loop import train

        return train(settings, import_module(f"wholebatch.recipes.{settings.command}.recipe").choose)


def parse(kind: type[S], argv: list[str]) -> S:
    """The settings that the flags give, after those in any `--config` file."""
    file = None
    for index, argument in enumerate(argv):
        if argument == "--config" and index + 1 < len(argv):
            file = argv[index + 1]
        elif argument.startswith("--config="):
            file = argument.removeprefix("--config=")
    stored = _read_config(Path(file), kind) if file else {}
    if any(argument.split("=")[0] in ("--steps", "--epochs") for argument in argv):
        stored = {name: value for name, value in stored.items() if name not in ("steps", "epochs")}
    arguments = [word for name, value in stored.items() for word in _words(name, value)]
    return tyro.cli(kind, args=[*arguments, *argv], prog=f"wholebatch {kind.command}", description=kind.__doc__)


def _read_config(path: Path, kind: type[Settings]) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
        # JSON is YAML, once its tabs are gone. The base loader leaves every value the text that a flag would be.
        text = text.replace("\t", " ") if path.suffix.lower() == ".json" else text
        content = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.load(text, yaml.BaseLoader)
    except OSError as error:
        raise InputError(f"--config {path} cannot be read: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise InputError(f"--config {path} is malformed: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"--config {path} must map flags to values, as in `batch-size: 256`.")
    types = {item.name: item.type for item in dataclasses.fields(kind) if item.name != "config"}
    stored: dict[str, Any] = {}
    for key, value in content.items():
        name = key.strip().lstrip("-").replace("-", "_").lower()
        negated = types.get(name.removeprefix("no_")) is bool and name.startswith("no_")
        name = name.removeprefix("no_") if negated else name
        if name not in types:
            close = difflib.get_close_matches(name, types, n=1)
            hint = f" Did you mean {flag(close[0])[2:]!r}?" if close else ""
            raise InputError(f"--config {path} has {key!r}, which is not a flag of `{kind.command}`.{hint}")
        if types[name] is bool:
            if str(value).lower() not in ("true", "yes", "on", "false", "no", "off"):
                raise InputError(f"--config {path}: {key} must be true or false, not {value!r}.")
            value = (str(value).lower() in ("true", "yes", "on")) != negated
        elif isinstance(value, bool):
            value = str(value).lower()
        if value not in ("", "null", "~"):
            stored[name] = value
    return stored


def _words(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, dict):
        value = ",".join(f"{role}={column}" for role, column in value.items())
    return [flag(name), *map(str, value)] if isinstance(value, list) else [f"{flag(name)}={value}"]
