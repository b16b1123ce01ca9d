"""From a command's arguments to its settings, and from those to its run."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import tyro

from wholebatch.errors import InputError, require_text, run_and_exit
from wholebatch.models import adapters
from wholebatch.training import config_files
from wholebatch.training.settings import Settings, flag

if TYPE_CHECKING:
    from wholebatch.training.recipe import Recipe

S = TypeVar("S", bound=Settings)


def main(recipe: "type[Recipe]", settings: type[Settings] = Settings) -> NoReturn:
    """Make the running script a training command, whose flags are the fields of `settings`, and exit."""
    run_and_exit(lambda: _train(parse(settings, sys.argv[1:]), lambda: recipe, sys.orig_argv[1:]))


def run(settings: str, recipe: str, argv: list[str]) -> int:
    """One of wholebatch's own commands. Its settings and its recipe are named as `module:name`."""
    kind = resolve_name(settings)
    found = parse(kind, argv, f"wholebatch {kind.command}")
    return _train(found, partial(resolve_name, recipe), ["-m", "wholebatch", kind.command, *argv])


def _train(settings: Settings, find_recipe: Callable[[], Any], arguments: list[str]) -> int:
    """`arguments` make Python run this command again. A process that only starts others imports no recipe."""
    from wholebatch.training import processes

    def work() -> int:
        from wholebatch.batching.heap import keep_freed_memory
        from wholebatch.training.loop import train

        keep_freed_memory()
        return train(settings, find_recipe())

    return processes.run(settings, arguments, work)


def parse(kind: type[S], argv: list[str], prog: str | None = None) -> S:
    """The settings that the flags give. The values in a `--config` file, and an adapter's own, are their defaults."""
    argv = _with_sources_joined(argv)
    given = {word.split("=")[0].replace("_", "-") for word in argv}
    (file, model, revision), _ = tyro.cli(_sources, args=argv, return_unknown_args=True, add_help=False, prog=prog)
    stored = config_files.read(Path(os.path.expanduser(file)), kind) if file else {}
    if given & {"--steps", "--epochs"}:
        stored |= {"steps": None, "epochs": None}
    if "--dry-run" in given or stored.get("dry_run"):  # A dry run writes nothing.
        stored.setdefault("out", Path())
    defaults = object.__new__(kind)  # It is neither complete nor checked until the flags are in.
    adapter = adapters.find(os.path.expanduser(model or stored.get("model", "")), revision or stored.get("revision"))
    fixed = adapter.flags if adapter else {}
    vars(defaults).update(fixed | stored)
    found = tyro.cli(kind, args=argv, default=defaults, prog=prog, description=kind.__doc__)
    require_text(*(str(value) for value in vars(found).values() if isinstance(value, str | Path)))
    for name, value in fixed.items():
        if getattr(found, name) != value:
            own = "--no-double-quant" if value is False else flag(name) + f" {value}" * (value is not True)
            how = f"without {flag(name)}" if value is None else f"with {own}"
            raise InputError(
                f"--model {found.model} is an adapter that was trained {how}, and goes on so. Leave the flag out."
            )
    given |= {flag(f"no_{name}" if value is False else name) for name, value in stored.items()}
    for name, needs in found.unused().items():
        for spelled in given & {flag(name), flag(f"no_{name}")}:
            raise InputError(f"{spelled} does nothing without {needs}. Add that, or leave {spelled} out.")
    return found


def _with_sources_joined(argv: list[str]) -> list[str]:
    """`--data a --data b` as `--data=a,b`, and likewise for all data and `--columns`. tyro would keep the last."""
    others, joined, words = [], dict[str, list[str]](), list(argv)
    while words:
        name, attached, value = (word := words.pop(0)).partition("=")
        is_joined = re.fullmatch(r"--(\w+[-_])*data|--columns", name.replace("_", "-"))
        if is_joined and (attached or (words and not words[0].startswith("--"))):
            joined.setdefault(name.replace("_", "-"), []).append(value if attached else words.pop(0))
        else:
            others.append(word)
    return [*others, *(f"{name}={','.join(dict.fromkeys(values))}" for name, values in joined.items())]


def _sources(
    config: Path | None = None, model: str | None = None, revision: str | None = None
) -> tuple[Path | None, str | None, str | None]:
    return config, model, revision
