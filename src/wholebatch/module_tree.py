"""Walks over a module tree, for the work that each step repeats. torch's own are slower, as they build every name."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

_walked: dict[int, list[nn.Module]] = {}


def modules(model: nn.Module) -> list[nn.Module]:
    """Equals `list(model.modules())`."""
    if id(model) in _walked:
        return _walked[id(model)]
    found: dict[int, nn.Module] = {}
    pending: list[nn.Module | None] = [model]
    while pending:
        if (module := pending.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            pending += reversed(module._modules.values()) if module._modules else ()
    return list(found.values())


def parameters(model: nn.Module) -> list[nn.Parameter]:
    """Equals `list(model.parameters())`."""
    tables = [module._parameters for module in modules(model) if module._parameters]
    return list({id(p): p for table in tables for p in table.values() if p is not None}.values())


@contextmanager
def walked_once(model: nn.Module) -> Iterator[None]:
    """For a block that adds no module to the model, or calls `forget` when it may have."""
    _walked[id(model)] = modules(model)
    try:
        yield
    finally:
        forget(model)


def forget(model: nn.Module) -> None:
    _walked.pop(id(model), None)
