"""Whether a model draws random numbers in its forward. Rows that share tokens would then share their draws."""

from collections.abc import Callable

from torch import nn

_WORDS = ("drop", "jitter", "noise")


def watch(model: nn.Module) -> Callable[[], bool]:
    """A cheap test of whether any dropout, router jitter or embedding noise is active at the time."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float)
        and any(word in (type(module).__name__.lower() if name == "p" else name) for word in _WORDS)
    ]
    return lambda: any(module.training and getattr(module, name, 0) for module, name in rates)
