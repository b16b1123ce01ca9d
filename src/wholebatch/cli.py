"""The command line. It imports nothing heavy until the flags are known to be good."""

import difflib
import os
import sys
import time
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec

from wholebatch._errors import InputError, RunError, printable

_DIAGNOSIS_NEEDS = ["rich", "jinja2", "psutil"]
_TRAINING_NEEDS = ["tyro", "rich", "jinja2", "yaml", "safetensors", "datasets", "transformers"]

# The module and function of each command, what it does, and the packages that it needs besides torch.
_COMMANDS = {
    "sft": ("recipes.commands:sft", "Fine-tune a language model", _TRAINING_NEEDS),
    "embed": ("recipes.commands:embed", "Train an embedding model", [*_TRAINING_NEEDS, "sentence_transformers"]),
    "prefer": ("recipes.commands:prefer", "Train a model of which image people prefer", [*_TRAINING_NEEDS, "PIL"]),
    "score": ("recipes.prefer.command:score", "Score images for a caption", ["tyro", "transformers", "PIL"]),
    "doctor": ("diagnose.commands:doctor", "Find out why a training script is slow or wrong", _DIAGNOSIS_NEEDS),
    "compare": ("diagnose.commands:compare", "Compare the gradients of two layouts of a script", _DIAGNOSIS_NEEDS),
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 2 for bad input, and with 1 for a run that could not go on."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        code = _command(arguments[0])(arguments[1:]) if arguments else _usage(2)
    except (InputError, RunError) as error:
        code = 2 if isinstance(error, InputError) else 1
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # If the first process has this error too, it says so and the launcher ends this one.
        print(f"error: {printable(str(error))}", file=sys.stderr)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)


def _command(name: str) -> Callable[[list[str]], int]:
    if name in ("-h", "--help", "help"):
        return lambda _: _usage(0)
    if name == "--version":
        return _version
    if name not in _COMMANDS:
        close = difflib.get_close_matches(name, _COMMANDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The commands are {', '.join(_COMMANDS)}."
        raise InputError(f"There is no command {name!r}. {hint}")
    place, _, needs = _COMMANDS[name]
    if missing := [package for package in needs if find_spec(package) is None]:
        raise InputError(f"`wholebatch {name}` needs {', '.join(missing)}. Install the extra: wholebatch[all].")
    module, function = place.split(":")
    return getattr(import_module(f"wholebatch.{module}"), function)


def _version(_: list[str]) -> int:
    print(version("wholebatch"))
    return 0


def _usage(code: int) -> int:
    commands = "\n".join(f"  {name:9}{purpose}" for name, (_, purpose, _) in _COMMANDS.items())
    print(
        "usage: wholebatch COMMAND [FLAGS]\n\n"
        "Training with the exact gradient of the whole batch, on any layout.\n\n"
        f"{commands}\n\n"
        "`wholebatch COMMAND --help` lists a command's flags.",
        file=sys.stderr if code else sys.stdout,
    )
    return code
