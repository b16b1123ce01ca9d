"""What wholebatch tells its user: errors in their input, and notices."""

import warnings

_said: set[str] = set()


class InputError(Exception):
    """A fault in the user's files or flags. The command line prints it without a traceback and exits with 2."""


class LaunchError(InputError, RuntimeError):
    """The processes were started in a way that cannot work."""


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


def require_text(*arguments: str) -> None:
    """Bytes of a command line that its locale cannot decode arrive as surrogates, which tokenizers and files refuse."""
    for argument in arguments:
        if any("\ud800" <= char <= "\udfff" for char in argument):
            raise InputError(f"{argument!a} is not valid text. Give it in UTF-8; if it is, set PYTHONUTF8=1.")


def printable(text: str) -> str:
    """Messages quote the user's files, whose control characters must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
