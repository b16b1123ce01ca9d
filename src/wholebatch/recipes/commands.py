"""From a command's arguments to its settings, and from those to its run."""

import os
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeVar

import tyro

from wholebatch._errors import InputError, require_text
from wholebatch.training import config_files
from wholebatch.training.settings import Settings, flag

T = TypeVar("T")


def run(kind: str, recipe: str, argv: list[str]) -> int:
    """`kind` names a class of settings, and `recipe` what builds their recipe, as `module:name`."""
    return _train(parse(resolve_name(kind), argv), recipe, argv)


def _train(settings: Settings, recipe: str, argv: list[str]) -> int:
    from wholebatch.training import processes

    return processes.run(settings, argv, partial(_work, settings, recipe))


def _work(settings: Settings, recipe: str) -> int:
    from wholebatch.batching.heap import keep_freed_memory
    from wholebatch.training.loop import train

    keep_freed_memory()
    return train(settings, resolve_name(recipe))


def parse(kind: type[T], argv: list[str]) -> T:
    """The dataclass that the flags fill. The values in a `--config` file are its defaults."""
    given = {word.split("=")[0].replace("_", "-") for word in argv}
    defaults: Any = object.__new__(kind)  # It is neither complete nor checked until the flags are in.
    if issubclass(kind, Settings):
        file, _ = tyro.cli(_config, args=argv, return_unknown_args=True, add_help=False, prog="wholebatch")
        stored = config_files.read(Path(os.path.expanduser(file)), kind) if file else {}
        if given & {"--steps", "--epochs"}:
            stored |= {"steps": None, "epochs": None}
        if "--dry-run" in given or stored.get("dry_run"):  # A dry run writes nothing.
            stored.setdefault("out", Path())
        vars(defaults).update(stored)
        given |= {flag(f"no_{name}" if value is False else name) for name, value in stored.items()}
    found = tyro.cli(kind, args=argv, default=defaults, prog=f"wholebatch {defaults.command}", description=kind.__doc__)
    require_text(*(str(value) for value in vars(found).values() if isinstance(value, str | Path)))
    for name, needs in found.unused().items() if isinstance(found, Settings) else ():
        for spelled in given & {flag(name), flag(f"no_{name}")}:
            raise InputError(f"{spelled} does nothing without {needs}. Add that, or leave {spelled} out.")
    return found


def _config(config: Path | None = None) -> Path | None:
    return config
