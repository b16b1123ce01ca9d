"""From a training command's arguments to its run."""

from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar

import tyro

from wholebatch._errors import InputError, require_text
from wholebatch.recipes.embed.settings import EmbedSettings
from wholebatch.recipes.prefer.settings import PreferSettings
from wholebatch.recipes.sft.settings import SftSettings
from wholebatch.training import config_files
from wholebatch.training.settings import Settings, flag

S = TypeVar("S", bound=Settings)


def embed(argv: list[str]) -> int:
    return _train(EmbedSettings, argv)


def sft(argv: list[str]) -> int:
    return _train(SftSettings, ["--out=.", *argv] if "--dry-run" in argv else argv)  # A dry run writes nothing.


def prefer(argv: list[str]) -> int:
    return _train(PreferSettings, argv)


def _train(kind: type[Settings], argv: list[str]) -> int:
    settings = parse(kind, argv)
    from wholebatch.training import processes

    return processes.run(settings, argv, partial(_work, settings))


def _work(settings: Settings) -> int:
    from wholebatch.batching.heap import keep_freed_memory
    from wholebatch.training.loop import train

    keep_freed_memory()
    return train(settings, import_module(f"wholebatch.recipes.{settings.command}.recipe").choose)


def parse(kind: type[S], argv: list[str]) -> S:
    """The settings that the flags give, after those in any `--config` file."""
    file = None
    for index, argument in enumerate(argv):
        if argument == "--config" and index + 1 < len(argv):
            file = argv[index + 1]
        elif argument.startswith("--config="):
            file = argument.removeprefix("--config=")
    stored = config_files.read(Path(file).expanduser(), kind) if file else {}
    if any(argument.split("=")[0] in ("--steps", "--epochs") for argument in argv):
        stored = {name: words for name, words in stored.items() if name not in ("steps", "epochs")}
    arguments = [*(word for words in stored.values() for word in words), *argv]
    require_text(*arguments)
    settings = tyro.cli(kind, args=arguments, prog=f"wholebatch {kind.command}", description=kind.__doc__)
    given = [argument.split("=")[0].replace("_", "-") for argument in arguments]
    for name, needs in settings.unused().items():
        if spelled := next((word for word in given if word in (flag(name), flag(f"no_{name}"))), None):
            raise InputError(f"{spelled} does nothing without {needs}. Add that, or leave {spelled} out.")
    return settings
