"""Planning a batch under the objective's binding, which is renewed whenever what it rests on has changed."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from wholebatch import _tree
from wholebatch._state import autocast_state
from wholebatch.batching import pytree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.distributed.engine import Engine
from wholebatch.objectives import Bound, Callback, Coupled, Mean, Objective, Summed, model_context
from wholebatch.terms import add_up, read_counts

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SETTINGS = {bool, int, float, str, NoneType, torch.dtype, FunctionType, BuiltinFunctionType, MethodType, partial}
_TORCHS_OWN = frozenset(vars(nn.Module()))  # `training` is one: an objective must serve both modes.


class Mapped(Bound):
    """A callback as `Step.map` runs it."""

    def __init__(self, fn: Callback, spec: InputSpec) -> None:
        super().__init__({"": spec})
        self.fn = fn


@dataclass(frozen=True)
class Plan:
    """What this process will run for one batch."""

    objective: Bound
    device: torch.device
    passes: list[MicroBatch]
    encoded: list[str]
    """The streams that run in passes, of those that any process has."""
    others: dict[str, Any]
    """The streams without an encoder."""
    counts: Mapping[MicroBatch, Mapping[str, float]]
    """For a `Mean`, those of each pass that has rows of its own."""
    global_counts: Mapping[str, float]


class Binder:
    """Holds an objective's bindings: one for each form of batch, until the model changes.

    With `fn`, it binds that callback for `Step.map`, and not the loss.
    """

    def __init__(
        self, objective: Objective, engine: Engine, batcher: MicroBatcher, fast: bool, fn: Callback | None = None
    ) -> None:
        self._objective, self._engine, self._batcher, self._fast, self._fn = objective, engine, batcher, fast, fn
        self.current: Bound | None = None
        self._by_form: dict[Hashable, Bound] = {}
        self._watching = False
        self._structure: list[Any] = []
        self._settings: dict[Any, Any] = {}

    def plan(self, batch: Any, devices: Sequence[torch.device]) -> Plan:
        """Ends with an exchange, which also tells the processes whether to bind again, so that all do or none.

        Only collating shows a batch's keys. So the batch is planned under the last binding, and again if that is stale.
        """
        self._engine.comm.model_device = devices[0]
        first = self.current is None
        self.current = self.current or self._bind(batch)
        plan, keys, changed = self._plan(self.current, batch, devices[0], not first and self._model_changed())
        if not self._watching:
            return plan
        if changed:
            self._by_form.clear()
            self._batcher.budget.forget()
        if (form := (keys, autocast_state(devices))) not in self._by_form:
            self._by_form[form] = self.current if first else self._bind(batch)
        self.current = self._by_form[form]
        return (
            plan if self.current is plan.objective and not changed else self._plan(self.current, batch, devices[0])[0]
        )

    def settle(self) -> None:
        """After the model has run. The attributes that it changes by itself, such as counters, are not settings."""
        if self._watching:
            self._settings = _settings(_tree.modules(self._engine.module))

    def _bind(self, batch: Any) -> Bound:
        context = model_context(self._engine, self._batcher, batch, self._fast)
        if self._fn is not None:
            bound: Bound = Mapped(*self._objective.bind_map(self._fn, context))
            self._watching = self._watching or bound.fn is not self._fn  # type: ignore[attr-defined]
        elif isinstance(bound := self._objective.bind(context), Mean | Summed | Coupled):
            self._watching = type(self._objective).bind is not Bound.bind
        else:
            raise TypeError(f"bind must return a Mean, a Summed or a Coupled, not {bound!r}.")
        self._structure = _structure(_tree.modules(self._engine.module)) if self._watching else []
        self.settle()
        return bound

    def _model_changed(self) -> bool:
        modules = _tree.modules(self._engine.module) if self._watching else []
        return self._watching and (_structure(modules) != self._structure or _settings(modules) != self._settings)

    def _plan(
        self, objective: Bound, batch: Any, device: torch.device, changed: bool = False
    ) -> tuple[Plan, Hashable, bool]:
        """Also the keys of the global batch, and whether the model has `changed` on any process."""
        batcher, comm, specs = self._batcher, self._engine.comm, objective.specs
        with comm.propagate_errors():
            streams = batcher.streams(batch, specs)
            passes = [micro for name, spec in specs.items() for micro in batcher.passes(name, streams.get(name), spec)]
            counts = _counts(objective, passes) if isinstance(objective, Mean) else {}
            keys = frozenset().union(*(micro.keys for micro in passes)) if self._watching else frozenset()
            everyone = comm.all_gather_or_raise((set(streams), keys, changed, add_up(counts.values()), batcher.lists))
        names, all_keys, changes, all_counts, lists = zip(*everyone, strict=True)
        batcher.require_unambiguous(lists)
        present = set().union(*names)
        if isinstance(objective, Coupled) and present and (missing := specs.keys() - objective.optional - present):
            raise ValueError(f"The batch has no stream {min(missing)!r} to encode. Its streams are {sorted(present)}.")
        encoded = [name for name in specs if name in present]
        others = {name: share for name, share in streams.items() if name not in specs}
        plan = Plan(objective, device, passes, encoded, others, counts, add_up(all_counts))
        return plan, frozenset().union(*all_keys, present), any(changes)


def _counts(objective: Mean, passes: list[MicroBatch]) -> dict[MicroBatch, Mapping[str, float]]:
    found = pytree.fetched({micro: objective.count(micro.batch) for micro in passes if not micro.is_dummy})
    return {micro: read_counts(count) for micro, count in found.items()}


def _structure(modules: list[nn.Module]) -> list[Any]:
    """The modules, their hooks, and the shapes and types of their parameters."""
    tables = chain.from_iterable(map(attrgetter(*_HOOKS), modules))
    hooks = chain(*filter(None, tables), *(getattr(torch_module, f"_global{name}") for name in _HOOKS))
    parameters = [
        # Under ZeRO 3 a parameter's shape says only whether it is gathered just now.
        (vars(p).get("ds_shape") or p.shape, p.dtype, p.device, p.requires_grad)
        for module in modules
        for p in module._parameters.values()
        if p is not None
    ]
    return [modules, list(map(type, modules)), list(hooks), parameters]


def _settings(modules: list[nn.Module]) -> dict[Any, Any]:
    """The numbers, texts and functions of the modules and their `config`, such as a norm's epsilon or a soft cap."""
    configs = {id(config): config for module in modules if hasattr(config := vars(module).get("config"), "__dict__")}
    found = {
        (key, name): x for key, config in configs.items() for name, x in vars(config).items() if type(x) in _SETTINGS
    }
    for module in modules:
        own = vars(module)
        if len(own) > len(_TORCHS_OWN):
            for name in own.keys() - _TORCHS_OWN:
                if name[0] != "_" and type(own[name]) in _SETTINGS:
                    found[id(module), name] = own[name]
    return found
