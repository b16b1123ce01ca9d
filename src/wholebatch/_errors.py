"""What wholebatch tells its user: errors in their input, and notices."""

import warnings

_said: set[str] = set()


class InputError(Exception):
    """A fault in the user's files or flags. The command line prints it without a traceback and exits with 2."""


class Notice(UserWarning):
    """Something the user should know, such as a fast path that their model does not allow."""


def notice(message: str, *, once: bool = False) -> None:
    """Warn with a `Notice`. Libraries reset Python's own record of shown warnings, so `once` keeps another."""
    if once and message in _said:
        return
    _said.add(message)
    warnings.warn(message, Notice, stacklevel=2)
