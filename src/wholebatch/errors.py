"""What wholebatch tells its user: errors in their input, and notices."""

import dis
import io
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

_said: set[str] = set()


class InputError(Exception):
    """A fault in the user's files or flags. The command line prints it without a traceback and exits with 2."""


class LaunchError(InputError, RuntimeError):
    """The processes were started in a way that cannot work."""


class Refusal(InputError):
    """What the library refuses with a `ValueError`, as a command reports it."""


class RunError(Exception):
    """A run cannot go on, for a reason that the message explains. The command line exits with 1."""


class Notice(UserWarning):
    """Something the user should know, such as a fast path that their model does not allow."""


def notice(message: str, *, once: bool = False) -> None:
    """Warn with a `Notice`. Libraries reset Python's own record of shown warnings, so `once` keeps another."""
    if once and message in _said:
        return
    _said.add(message)
    warnings.warn(message, Notice, stacklevel=2)


@contextmanager
def refusals_as_messages() -> Iterator[None]:
    """A `ValueError` from a `raise` of wholebatch's own names a cause and a fix. Any other needs its traceback."""
    try:
        yield
    except ValueError as error:
        last: Any = error.__traceback__
        while last.tb_next:
            last = last.tb_next
        is_raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        if is_raised and last.tb_frame.f_globals.get("__name__", "").startswith("wholebatch."):
            raise Refusal(str(error)) from None
        raise


def require_text(*arguments: str) -> None:
    """Bytes of a command line that its locale cannot decode arrive as surrogates, which tokenizers and files refuse."""
    for argument in arguments:
        if any("\ud800" <= char <= "\udfff" for char in argument):
            raise InputError(f"{argument!a} is not valid text. Give it in UTF-8; if it is, set PYTHONUTF8=1.")


def printable(text: str) -> str:
    """Messages quote the user's files, whose control characters must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    """Exit with the command's code: 2 for bad input, and 1 for a run that could not go on."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # As on stderr, where the encoding lacks a character.
    try:
        code = command()
    except (InputError, RunError) as error:
        code = 2 if isinstance(error, InputError) else 1
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(10)  # If the first process has this error too, it says so and the launcher ends this one.
        print(f"error: {printable(str(error))}", file=sys.stderr)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)
