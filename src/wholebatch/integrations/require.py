"""Naming the framework that a drop-in lacks."""

from importlib.util import find_spec


def require(extra: str, *modules: str) -> None:
    """Raise unless one of `modules` is installed."""
    if not any(find_spec(module) for module in modules):
        raise ModuleNotFoundError(
            f"This drop-in needs the package {modules[0]}. Install it with: pip install 'wholebatch[{extra}]'",
            name=modules[0],
        )
