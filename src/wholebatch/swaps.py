"""Changes to objects that last for one block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Swap = tuple[Any, Any, Any]
"""`(owner, name, value)`: an attribute, or an item if the owner is a dict."""

_ABSENT = object()


@contextmanager
def swapped(swaps: Iterable[Swap]) -> Iterator[None]:
    """Make the changes, and undo them at the end. What an owner only inherited, it inherits again afterwards."""
    before: list[Swap] = []
    try:
        for owner, name, value in swaps:
            # Properties and slots need `setattr`. Elsewhere it is slow on a module, and may register the value.
            managed = any(hasattr(vars(kind).get(name), "__set__") for kind in type(owner).__mro__)
            if not (managed or isinstance(owner, dict)):
                owner = vars(owner)
            old = owner.get(name, _ABSENT) if isinstance(owner, dict) else getattr(owner, name)
            _set(owner, name, value)
            before.append((owner, name, old))
        yield
    finally:
        for swap in reversed(before):
            _set(*swap)


def _set(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, dict):
        setattr(owner, name, value)
    elif value is _ABSENT:
        owner.pop(name, None)
    else:
        owner[name] = value
