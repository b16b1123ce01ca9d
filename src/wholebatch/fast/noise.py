"""Whether a model draws random numbers in its forward. Rows that share tokens then share their draws."""

from collections.abc import Callable

from torch import nn

ANY = ("drop", "jitter", "noise")
FOR_A_ROW = ("layerdrop", "layer_drop", "droppath", "drop_path", "stochasticdepth")
"""One draw serves all tokens of a row, so a row that ran in several passes would get another distribution."""


def watch(model: nn.Module, words: tuple[str, ...]) -> Callable[[], bool]:
    """A cheap test of whether any rate with one of these words in its name is active at the time."""
    rates = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float)
        and any(word in (type(module).__name__.lower() if name in ("p", "drop_prob") else name) for word in words)
    ]
    return lambda: any(module.training and getattr(module, name, 0) for module, name in rates)
