"""Walks over a module tree, for the work that each step repeats. torch's own are slower, as they build every name."""

from torch import nn


def modules(model: nn.Module) -> list[nn.Module]:
    """Equals `list(model.modules())`."""
    found: dict[int, nn.Module] = {}

    def visit(module: nn.Module) -> None:
        found[id(module)] = module
        for child in module._modules.values():
            if child is not None and id(child) not in found:
                visit(child)

    visit(model)
    return list(found.values())


def parameters(model: nn.Module) -> list[nn.Parameter]:
    """Equals `list(model.parameters())`."""
    found = {id(p): p for module in modules(model) for p in module._parameters.values() if p is not None}
    return list(found.values())
