"""Training mode without its random draws, so that two ways of running a model can be compared in that mode."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from wholebatch.state import eval_and_restore
from wholebatch.swaps import swapped


@contextmanager
def only_training(model: nn.Module, devices: Sequence[torch.device], modules: Collection[nn.Module]) -> Iterator[None]:
    """`eval_and_restore`, but with `modules` in training mode."""
    with eval_and_restore(model, devices), swapped((module, "training", True) for module in modules):
        yield


def without_draws(
    model: nn.Module, devices: Sequence[torch.device], modules: set[nn.Module], run: Callable[[], Any]
) -> Any:
    """`run()` with `modules` in training mode. Each that draws is taken out of the set, and it runs again."""
    modules -= {x for x in modules if isinstance(x, nn.Dropout) or "neftune_noise_alpha" in vars(x)}  # Saves a run.
    while True:
        with only_training(model, devices, modules):
            torch.default_generator.manual_seed(0)  # Every process then skips the same layers.
            with _drawing(model, devices) as drew:
                result = run()
        if not (drew and modules):
            return result
        modules -= (drew & modules) or set(modules)


@contextmanager
def _drawing(model: nn.Module, devices: Sequence[torch.device]) -> Iterator[set[nn.Module]]:
    """Collects the modules in whose own code a generator moves."""
    others = [device for device in devices if device.type not in ("cpu", "meta")]

    def state() -> torch.Tensor:
        return torch.cat([torch.get_rng_state(), *(torch.get_device_module(x).get_rng_state(x) for x in others)])

    found: set[nn.Module] = set()
    running, last = [model], [state()]

    def look() -> None:
        if not torch.equal(now := state(), last[0]):
            found.add(running[-1])
        last[0] = now

    def enter(module: nn.Module, args: Any) -> None:
        look()
        running.append(module)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        look()
        running.pop()

    with ExitStack() as hooks:
        if "torch._dynamo" in sys.modules:
            hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                hooks.enter_context(module.register_forward_hook(leave))
        yield found
    look()
