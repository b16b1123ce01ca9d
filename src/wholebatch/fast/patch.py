"""Changes to a model that last for one call, and for that call's recomputation under gradient checkpointing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from wholebatch import _tree

Swap = tuple[Any, str, Any]
"""`(owner, attribute, value)`."""

_ABSENT = object()
# Where transformers' layers and torch's CheckpointWrapper keep their `checkpoint(function, *args)`.
_CHECKPOINTS = ("_gradient_checkpointing_func", "checkpoint_fn")


class Unsupported(Exception):
    """A rewrite would change what this model computes. The message says why."""


@contextmanager
def swapped(swaps: Sequence[Swap]) -> Iterator[None]:
    """Set instance attributes for the length of a block."""
    before = [(owner.__dict__, name, owner.__dict__.get(name, _ABSENT)) for owner, name, _ in swaps]
    try:
        for owner, name, value in swaps:
            owner.__dict__[name] = value
        yield
    finally:
        for attributes, name, value in before:
            if value is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = value


@contextmanager
def rewritten(model: nn.Module, swaps: Sequence[Swap], *, keep_graph: bool = False) -> Iterator[None]:
    """`swapped`, and again whenever backward recomputes a layer that was checkpointed inside the block.

    Re-entrant checkpointing runs a layer without a graph, so what hooks collect there has no gradient.
    `keep_graph` uses the other kind instead.
    """

    def checkpoint_with_swaps(checkpoint: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            with swapped(swaps):
                return layer(*args, **kwargs)

        if keep_graph and isinstance(checkpoint, partial) and checkpoint.keywords.get("use_reentrant"):
            kwargs["use_reentrant"] = False
        return checkpoint(run, *args, **kwargs)

    checkpoints = [
        (module, name, partial(checkpoint_with_swaps, vars(module)[name]))
        for module in _tree.modules(model)
        for name in _CHECKPOINTS
        if name in vars(module)
    ]
    with swapped([*swaps, *checkpoints]):
        yield
