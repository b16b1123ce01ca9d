"""The training loop that the commands share, and all that a run keeps. A recipe of your own needs these names."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wholebatch.training.command import main
    from wholebatch.training.recipe import Recipe
    from wholebatch.training.settings import Settings

__all__ = ["Recipe", "Settings", "main"]
_HOMES = {"Recipe": "recipe", "Settings": "settings", "main": "command"}


def __getattr__(name: str) -> Any:
    """Names load on first use, so that the command line can answer without importing torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
