"""Planning a batch under the objective's binding, which is renewed whenever what it rests on has changed."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from numbers import Number
from operator import attrgetter, is_
from types import BuiltinFunctionType, FunctionType, MethodType, NoneType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from wholebatch import invariance, module_tree
from wholebatch.batching import pytree
from wholebatch.batching.budget import MicroBatch
from wholebatch.batching.columns import ListUse, require_unambiguous
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.batching.shares import Rows, require_same_source
from wholebatch.distributed.engine import Engine
from wholebatch.errors import notice
from wholebatch.objectives import Bound, Callback, Coupled, Mean, Objective, Summed, model_context
from wholebatch.probes import Probes
from wholebatch.state import RandomState, autocast_state
from wholebatch.swaps import Swap, swapped
from wholebatch.terms import add_up, read_counts

_RESTLESS = 3
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SETTINGS = (Number, str, NoneType, torch.dtype, FunctionType, BuiltinFunctionType, MethodType, partial)
_TORCHS_OWN = frozenset(vars(nn.Module()))  # `training` is one: an objective must serve both modes.


class Mapped(Bound):
    """A callback as `Step.map` runs it."""

    def __init__(self, fn: Callback, spec: InputSpec) -> None:
        super().__init__({"": spec})
        self.fn, self.callbacks = fn, {"": fn}


@dataclass(frozen=True)
class Plan:
    """What this process will run for one batch."""

    objective: Bound
    form: Hashable
    """The keys of the global batch, and the autocast state."""
    device: torch.device
    passes: list[MicroBatch]
    encoded: list[str]
    """The streams that run in passes, of those that any process has."""
    others: dict[str, Any]
    """The streams without an encoder."""
    counts: Mapping[MicroBatch, Mapping[str, float]]
    """For a `Mean`, those of each pass that has rows of its own."""
    global_counts: Mapping[str, float]
    swaps: list[Swap]
    """Changes to the model for all passes."""
    cut_lists: set[ListUse]
    """The lists of numbers that are cut as columns for the first time."""
    own_seed: str | None
    """For this process's passes, if another process was seeded alike and would draw the same dropout masks."""
    shared_seed: str | None
    """For a loss that several processes each compute, and for which they must draw the same numbers."""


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
        self._settings = _Settings([])
        self._stale = False
        self._changes = 0  # Calls in a row that found the model changed.
        self._lists: set[ListUse] = set()

    def plan(self, batch: Any, devices: Sequence[torch.device]) -> Plan:
        """Ends with an exchange, which also tells the processes whether to bind again, so that all do or none.

        Only collating shows a batch's keys. So the batch is planned under the last binding, and again if that is stale.
        """
        self._engine.comm.model_device = devices[0]
        tentative = self._watching and self.current is not None
        plan, stale = self._plan(self.current or self._bind(batch), batch, devices, tentative)
        if stale:
            self._by_form.clear()
            self._batcher.budget.forget()
        if tentative and self._by_form.get(plan.form) is not plan.objective:
            plan, _ = self._plan(self._by_form.get(plan.form) or self._bind(batch), batch, devices, tentative=False)
        self.current = self._by_form[plan.form] = plan.objective
        lone = "" in plan.objective.specs
        if lists := {"" if lone else path[0]: path for path, _ in sorted(plan.cut_lists, key=str)}:
            Probes(plan.objective, batch, self._engine, self._batcher).require_columns(lists)
            self._lists |= plan.cut_lists
        return plan

    def unchanged(self) -> AbstractContextManager[None]:
        """The batches inside are not the user's own, so they say nothing about which lists are columns."""
        return swapped([(self, "_lists", set(self._lists))])

    def settle(self) -> None:
        """After the model has run. The attributes that it changes by itself, such as counters, are not settings."""
        self._settings.changes()

    @torch.inference_mode(False)  # A binding serves training too, and its trials need gradients.
    def _bind(self, batch: Any) -> Bound:
        context = model_context(self._engine, self._batcher, batch, self._fast)
        if self._fn is not None:
            fn, spec = self._objective.bind_map(self._fn, context)
            bound: Bound = Mapped(fn, spec)
            self._watching |= fn is not self._fn
        elif isinstance(bound := self._objective.bind(context), Mean | Summed | Coupled):
            self._watching = self._objective.is_tuned
        else:
            raise TypeError(f"bind must return a Mean, a Summed or a Coupled, not {bound!r}.")
        if self._watching:
            module_tree.forget(self._engine.module)
            modules = module_tree.modules(self._engine.module)
            self._structure, self._settings, self._stale = _structure(modules), _Settings(modules), False
        return bound

    def _model_changed(self) -> bool:
        names = self._settings.changes()
        self._stale |= bool(names) or _structure(module_tree.modules(self._engine.module)) != self._structure
        self._changes = self._changes + 1 if self._stale else 0
        if self._changes == _RESTLESS:
            notice(
                f"The model's {f'attribute `{min(names)}`' if names else 'hooks or modules'} changed before each of "
                f"the last {_RESTLESS} steps, so its fast paths are verified again every time, which is slow. Register "
                "hooks once, and keep a value that changes in a tensor or under a name that begins with an underscore."
            )
        return self._stale

    def _plan(
        self, objective: Bound, batch: Any, devices: Sequence[torch.device], tentative: bool
    ) -> tuple[Plan, bool]:
        """Also whether a `tentative` binding is stale: on some process the model has changed, or it cannot plan."""
        batcher, comm, specs = self._batcher, self._engine.comm, objective.specs
        streams, drafts, counts, hazards = {}, {}, None, invariance.Hazards.of(self._engine.module)
        hazards.refuse_outliers(devices[0])
        # A fault of the batch's own is raised when it is planned again. A process that fails goes on without rows.
        attempt = suppress(Exception) if tentative else nullcontext()
        with comm.propagate_errors():
            with attempt:
                streams = batcher.streams(batch, specs)
                drafts = {name: batcher.draft(name, streams.get(name), spec) for name, spec in specs.items()}
            ready = drafts or {name: batcher.draft(name, None, spec) for name, spec in specs.items()}
            # Dynamic frequencies remember earlier passes, so a process without rows must run one too.
            each = {name: batcher.passes(draft, lockstep=bool(hazards.rotary)) for name, draft in ready.items()}
            passes = [micro for micros in each.values() for micro in micros]
            from_rows = {name: isinstance(batch, Rows) or draft.from_rows for name, draft in ready.items()}
            collated = {name: draft.collated or each[name] for name, draft in ready.items()}
            padding = {name: invariance.Padding.of(collated[name], hazards, from_rows[name]) for name in each}
            with attempt:
                counts = _counts(objective, passes) if isinstance(objective, Mean) else {}
            stale = tentative and (self._model_changed() or not drafts or counts is None)
            keys = {key for micro in chain(*collated.values()) for key in micro.keys} if self._watching else set()
            uses = {use for micro in chain(*collated.values()) for use in micro.lists}
            counts = counts or {}
            data = {name: share.source for name, share in streams.items() if isinstance(share, Rows) and share.source}
            random = (torch.initial_seed(), RandomState(devices).digest()) if comm.size > 1 else (0, None)
            everyone = comm.all_gather_or_raise(
                (stale, add_up(counts.values()), padding, data, *random, set(streams), keys, uses)
            )
        stales, all_counts, paddings, sources, seeds, states, *sets = zip(*everyone, strict=True)
        require_same_source(sources)
        present, keys, uses = (set().union(*theirs) for theirs in sets)
        require_unambiguous(uses, self._lists)
        cut = {use for use in uses - self._lists if use[1]}
        self._lists |= uses - cut
        missing = specs.keys() - objective.optional - present if isinstance(objective, Coupled) else ()
        if missing and present and not tentative:  # A tentative binding has never seen this form, so it will go.
            raise ValueError(f"The batch has no stream {min(missing)!r} to encode. Its streams are {sorted(present)}.")
        encoded = [name for name in specs if name in present]
        others = {name: share for name, share in streams.items() if name not in specs}
        form = frozenset(keys | present), autocast_state(devices)
        if not tentative or (not any(stales) and self._by_form.get(form) is objective):
            invariance.agree(passes, hazards, paddings)
        totals, swaps = add_up(all_counts), hazards.without_reentry()
        seed = f"{states[comm.rank]} {comm.rank}" if seeds.count(seeds[comm.rank]) > 1 else None
        plan = Plan(objective, form, devices[0], passes, encoded, others, counts, totals, swaps, cut, seed, states[0])
        return plan, any(stales)


def _counts(objective: Mean, passes: list[MicroBatch]) -> dict[MicroBatch, Mapping[str, float]]:
    found = pytree.fetched({micro: objective.count(micro.batch) for micro in passes if not micro.is_dummy})
    return {micro: read_counts(count) for micro, count in found.items()}


def _structure(modules: list[nn.Module]) -> list[Any]:
    """The modules, their hooks, and the shapes and types of their parameters."""
    tables = chain.from_iterable(map(attrgetter(*_HOOKS), modules))
    hooks = chain(*filter(None, tables), *(getattr(torch_module, f"_global{name}") for name in _HOOKS))
    parameters = [
        # Under ZeRO 3 a parameter's shape says only whether it is gathered just now.
        (p.__dict__.get("ds_shape") or p.shape, p.dtype, p.device, p.requires_grad)
        for table in filter(None, map(attrgetter("_parameters"), modules))
        for p in table.values()
        if p is not None
    ]
    return [modules, list(map(type, modules)), list(hooks), parameters]


def _is_setting(value: Any) -> bool:
    return all(map(_is_setting, value)) if isinstance(value, tuple) else isinstance(value, _SETTINGS)


class _Settings:
    """The numbers, texts and functions of some modules and their `config`, such as a norm's epsilon or a soft cap."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules = modules
        self._read()

    def changes(self) -> set[str]:
        """The names of those that have changed since the last call. It runs no Python for each unless one has."""
        values = map(dict.get, self._owners, self._names)
        if all(map(is_, values, self._found.values())) and list(map(len, self._tables)) == self._sizes:
            return set()
        before = self._found
        self._read()
        return {key[1] for key in before | self._found if before.get(key) != self._found.get(key)}

    def _read(self) -> None:
        own = list(map(vars, self._modules))
        configs = {id(table["config"]): getattr(table["config"], "__dict__", {}) for table in own if "config" in table}
        found = [(table, name) for table in own for name in table.keys() - _TORCHS_OWN if name[0] != "_"]
        found += [(table, name) for table in configs.values() for name in table]
        found = [(table, name) for table, name in found if _is_setting(table[name]) or name == "config"]
        self._found = {(id(table), name): table[name] for table, name in found}
        self._owners, self._names = [table for table, _ in found], [name for _, name in found]
        self._tables = [*own, *configs.values()]
        self._sizes = list(map(len, self._tables))
