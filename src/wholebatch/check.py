"""`Step.check`: the step's gradient against plain autograd, and the one table of tolerances.

The reference runs none of the step's planning, counting, replaying or reducing. Every process gets all the rows, calls
the loss on them in one graph without checkpoints, and takes each gradient as autograd delivers it, before any engine
has summed it. On both sides, the modules that draw random numbers are in evaluation mode.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from wholebatch.batching import pytree, shares
from wholebatch.batching.columns import Columns, concat
from wholebatch.batching.input_spec import InputSpec
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.batching.shares import Collated, Rows, Window
from wholebatch.distributed.engine import Engine
from wholebatch.invariance import CHECKPOINTS, Hazards
from wholebatch.modes import only_training, without_draws
from wholebatch.objectives import Bound, Callback, Coupled, Mean, Objective, Summed, model_context
from wholebatch.state import Snapshot, eval_and_restore, uses_batch_statistics, with_buffers
from wholebatch.swaps import swapped


class Tolerance(NamedTuple):
    """The relative errors that rounding can explain."""

    gradient: float
    """Of a parameter's gradient. float64 models often compute their norms or their loss in fp32."""
    output: float
    """Of a model's outputs, computed in another way."""
    padding: float
    """Of an encoder's outputs, computed in the same way on other shapes."""
    kernel: float
    """Of a few operations."""
    replay: float
    """Of a pass that is run again, perhaps by other kernels. One that drew other numbers is far beyond it."""


_TOLERANCES = {
    torch.float64: Tolerance(1e-5, 1e-5, 1e-5, 1e-4, 1e-5),
    torch.float32: Tolerance(1e-3, 3.5e-4, 1e-5, 1e-4, 1e-3),
    torch.float16: Tolerance(2e-2, 3e-2, 3e-2, 2e-3, 5e-2),
    torch.bfloat16: Tolerance(1e-1, 9e-2, 3e-2, 1.6e-2, 5e-2),
}
_FLOOR = 1e-3
_HOST = torch.device("cpu")


def tolerance(dtypes: Iterable[torch.dtype]) -> Tolerance:
    """That of the coarsest of the types."""
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=_TOLERANCES[torch.float32])


@dataclass(frozen=True)
class Report:
    """`error` is the largest ‖g − ref‖ / max(‖ref‖, 0.001 × the total norm of ref) of any parameter."""

    error: float
    tolerance: float
    parameter: str
    rows: int
    _hint: str

    @property
    def ok(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        verdict = "matches" if self.ok else "DIFFERS from"
        return (
            f"The gradient of the cut batch {verdict} that of one pass over {self.rows} rows: the largest error is "
            f"{self.error:.2g}, in {self.parameter}, and the tolerance is {self.tolerance:g}."
            + ("" if self.ok else f" {self._hint}")
        )


def check(
    backward: Callable[[Any], Any], objective: Objective, batch: Any, engine: Engine, batcher: MicroBatcher
) -> Report:
    """`backward(batch)` is the step under test."""
    comm = engine.comm
    batcher.budget.begin(engine.devices)
    plain = objective.bind(model_context(engine, batcher, batch, fast=False))
    model, devices = engine.module, engine.devices
    training = {module for module in model.modules() if module.training}
    with batcher.budget.unchanged():
        with eval_and_restore(model, devices), comm.propagate_errors():
            batch, rows = _fitting(batch, plain, batcher)
            sizes, everyone = zip(*comm.all_gather_or_raise((rows, _streams(batch, plain))), strict=True)
        if max(sizes) < 2:
            raise ValueError("check needs a process with at least two rows, or there is nothing to cut.")
        with swapped((x, name, _at_once) for x in model.modules() for name in CHECKPOINTS if name in vars(x)):
            loss = partial(_loss, objective, plain, devices[0])
            reference = without_draws(model, devices, training, partial(_autograd, loss, everyone, engine))
        turns = cycle([False, True])  # Passes are replayed too, as those of a larger batch would be.
        harder = [
            (batcher, "fewest", 2),
            (batcher.budget, "keeps", lambda x, own=batcher.budget.keeps: next(turns) and own(x)),
        ]
        with only_training(model, devices, training), swapped(harder), engine.trial() as found:
            backward(batch)

    squares: dict[tuple[str, str], float] = {}
    for name in sorted({*reference, *found}):
        ours, theirs = _own_part(found.pop(name), engine) if name in found else 0, reference.pop(name, 0)
        for kind, grad in {"reference": theirs, "step": ours, "error": ours - theirs}.items():
            squares[kind, name] = float(grad.norm()) ** 2 if isinstance(grad, Tensor) else 0
    return _report(comm.all_gather_or_raise(squares), plain, engine, sum(sizes))


def _at_once(layer: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """In place of `checkpoint`."""
    return layer(*args, **kwargs)


def _report(everyone: list[dict[tuple[str, str], float]], plain: Bound, engine: Engine, rows: int) -> Report:
    names = sorted({name for squares in everyone for _, name in squares})
    if not names:
        raise ValueError("This batch gives no parameter a gradient, so there is nothing to check.")

    def norm(kind: str, *names: str) -> float:
        return math.sqrt(sum(squares.get((kind, name), 0) for squares in everyone for name in names))

    total = max(norm("reference", *names), 1e-300)
    errors = {name: norm("error", name) / max(norm("reference", name), _FLOOR * total) for name in names}
    errors = {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
    worst, ratio = max(errors, key=errors.__getitem__), norm("step", *names) / total
    if not math.isfinite(ratio):
        hint = "The gradient is not finite."
    elif any(map(uses_batch_statistics, engine.module.modules())):
        hint = "BatchNorm in training mode lets the rows of a pass change each other."
    elif isinstance(plain, Mean) and ratio > 1.2:
        hint = f"It is {ratio:.2f} times as large: does `total` return a mean? It must return the sum over its rows."
    else:
        hint = "A row's result must not depend on the other rows of its pass, or on how far it is padded."
    return Report(errors[worst], tolerance(engine.dtypes).gradient, worst, rows, hint)


def _autograd(loss: Callable[[Any, Any], Any], batch: Any, engine: Engine) -> dict[str, Tensor]:
    """The gradient of `loss(model, batch)`. A sharded engine still gathers the weights, but its sums are not used."""
    torch.clear_autocast_cache()
    with _arrivals(engine) as (watch, found), engine.trial(), engine.step(lambda: False, True):
        value = engine.call(lambda model, batch: watch(model) or loss(model, batch), batch)
        if isinstance(value, Tensor) and value.requires_grad:
            (value := value.clone()).register_hook(torch.ones_like)  # Whatever an engine multiplies it by.
            with torch.autocast(value.device.type, enabled=False):
                (engine.backward if engine.lockstep else Tensor.backward)(value)
        engine.comm.all_gather_or_raise(None)
    torch.clear_autocast_cache()
    return found


@contextmanager
def _arrivals(engine: Engine) -> Iterator[tuple[Callable[..., None], dict[str, Tensor]]]:
    """Adds up what autograd sends to each parameter. FSDP2 puts the real ones in place only for their module's call."""
    canonical = {parameter: name for name, parameter in engine.module.named_parameters()}
    modules = list(engine.module.modules())
    names = {(m, key): canonical[p] for m in modules for key, p in m._parameters.items() if p is not None}
    found: dict[str, Tensor] = {}
    watched: set[Tensor] = set()

    def add(name: str, grad: Tensor | None) -> None:
        if grad is not None:
            found[name] = _own_part(grad, engine) + found.get(name, 0)

    def watch(module: nn.Module, args: Any = None) -> None:
        for place, p in (((m, key), p) for m in module.modules() for key, p in m._parameters.items()):
            if p is not None and p.requires_grad and p not in watched and not hasattr(p, "to_local"):
                watched.add(p)
                hooks.enter_context(p.register_hook(partial(add, names[place])))

    with ExitStack() as hooks:
        for module in modules if engine.lockstep else ():
            hooks.enter_context(module.register_forward_pre_hook(torch.compiler.disable(watch)))
        yield watch, found


def _own_part(grad: Any, engine: Engine) -> Tensor:
    """In at least fp32. Of a sharded model's gradient, each process holds and compares one slice."""
    whole = (grad.full_tensor() if hasattr(grad, "full_tensor") else grad.to_dense()).flatten()
    part = whole.tensor_split(engine.comm.size)[engine.comm.rank] if engine.lockstep else whole
    return part.to(
        engine.devices[0] if engine.lockstep else part.device, torch.promote_types(part.dtype, torch.float32)
    )


def _loss(objective: Objective, plain: Bound, device: torch.device, model: Any, everyone: list[Any]) -> Any:
    """The loss of the global batch, as the objective's kind defines it."""

    def batches(stream: str) -> list[Any]:
        found = [batch for theirs in everyone for batch in theirs.get(stream, [])]
        return _joined(_equally_wide(found) if Hazards.of(model).rotary else found)

    def each(callback: Callback, micros: list[Any]) -> list[Any]:
        """As parts of one call, which all start from the same buffers."""
        start, results = Snapshot([], with_buffers(model)), []
        for micro in micros:
            start.restore()
            results.append(callback(model, micro))
        return results

    def prepared(stream: str) -> list[Any]:
        return [pytree.fresh(plain.specs[stream].prepare(batch), device) for batch in batches(stream)]

    if objective.reference:
        return objective.reference(model, pytree.fresh(batches(""), device))
    if isinstance(plain, Mean):
        micros = [plain.specs[""].prepare(batch) for batch in batches("")]
        counts = [plain.count(micro) for micro in micros]
        totals = list(map(_named, each(plain.total, [pytree.fresh(micro, device) for micro in micros])))
        values = []
        for name in dict.fromkeys(name for total in totals for name in total):
            ns = [float(count.get(name, 0) if isinstance(count, Mapping) else count) for count in counts]
            # A mean over no targets is NaN, and stays so when it is multiplied by its count.
            counted = (t[name] for t, n in zip(totals, ns, strict=True) if name in t and (n or t[name] == t[name]))
            values += [{name: total / sum(ns)} for total in counted if sum(ns)]
    elif isinstance(plain, Summed):
        totals = each(plain.total, prepared(""))
        sums = {name: sum(total[name] for total in totals) for name in totals[0]}
        values = [plain.loss(model, sums)] if any(_named(plain.count(sums)).values()) else []
    else:
        assert isinstance(plain, Coupled)
        whole: dict[str, Any] = {}
        for name in dict.fromkeys(name for theirs in everyone for name in theirs):
            if encode := plain.encoders.get(name):
                outputs = list(map(Columns.of, each(encode, prepared(name))))
                whole[name] = concat(outputs).tree if outputs else torch.empty(0, device=device)
            else:
                given = shares.collated(Window(batch for theirs in everyone for batch in theirs.get(name, [])), name)
                whole[name] = pytree.fresh(given and given.tree, _HOST if name in plain.on_host else device)
        parts = [partial(plain.loss, model, whole, own) for own in _slices(everyone, whole)]
        values = [part() for part in parts] if plain.split else [plain.loss(model, whole)]
    terms = [(plain.weights.get(name, 1), term) for value in values for name, term in _named(value).items()]
    return sum(weight * (x.reshape(()).to(device) if torch.is_tensor(x) else x) for weight, x in terms if weight)


def _named(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {"loss": value}


def _slices(everyone: list[Any], names: Iterable[str]) -> Iterator[dict[str, slice]]:
    """Each process's rows of each stream."""
    own = dict.fromkeys(names, slice(0, 0))
    for theirs in everyone:
        rows = {name: sum(Columns.of(batch).size for batch in theirs.get(name, [])) for name in own}
        yield (own := {name: slice(last.stop, last.stop + rows[name]) for name, last in own.items()})


def _equally_wide(batches: list[Any]) -> list[Any]:
    """Batches of masked tokens, padded on the right to the widest."""
    if not all(isinstance(batch, Mapping) and "attention_mask" in batch for batch in batches):
        return batches
    width = max((batch["attention_mask"].shape[-1] for batch in batches), default=0)

    def padded(batch: Any) -> Any:
        shape = batch["attention_mask"].shape
        fills = {path: -100 * str(path[-1]).endswith("labels") for path in pytree.tensors(batch)}
        found = {path: x for path, x in pytree.tensors(batch).items() if x.shape == shape}
        return pytree.fill(
            batch, {path: F.pad(x, (0, width - shape[-1]), value=fills[path]) for path, x in found.items()}
        )

    return list(map(padded, batches))


def _joined(batches: list[Any]) -> list[Any]:
    """Those that have rows, as one batch if they can be joined without padding any or choosing between constants."""
    parts = [part for part in map(Columns.of, batches) if part.size]
    forms = [
        {path: x.shape[1:] if path in part.per_row and torch.is_tensor(x) else id(part) for path, x in leaves.items()}
        for part, leaves in ((part, pytree.leaves(part.tree)) for part in parts)
    ]
    alike = len(parts) > 1 and all(part.aligned and form == forms[0] for part, form in zip(parts, forms, strict=True))
    return [concat(parts).tree] if alike else [part.tree for part in parts]


def _streams(batch: Any, plain: Bound) -> dict[str, list[Any]]:
    """This process's collated batches for each stream, on the host."""

    def collated(share: Any, spec: InputSpec | None = None) -> list[Any]:
        if isinstance(share, Window):
            return [batch for item in share for batch in collated(item, spec)]
        if isinstance(share, Rows):
            return [(spec or InputSpec()).after_collate(share.collate(share.examples))] if share else []
        return [] if share is None else [share.columns.tree if isinstance(share, Collated) else share]

    found: dict[str, list[Any]] = {}
    for streams in filter(None, collated(batch)) if isinstance(plain, Coupled) else [{"": batch}]:
        for name, share in streams.items():
            found.setdefault(name, []).extend(
                pytree.fresh(batch, _HOST) for batch in collated(share, plain.specs.get(name))
            )
    return found


def _fitting(batch: Any, plain: Bound, batcher: MicroBatcher) -> tuple[Any, int]:
    """As many of this process's first rows as leave room for all processes' in one pass, and their number."""
    batch = pytree.rebuild(batch, lambda _, leaf: leaf.detach() if isinstance(leaf, Tensor) else leaf)
    lone = not isinstance(plain, Coupled) or isinstance(batch, Rows)
    streams = {next(iter(plain.specs)): batch} if lone else batcher.streams(batch, {})
    parts = {name: found for name, share in streams.items() if (found := shares.parts(share))}
    sizes = {name: sum(part.size for part in found) for name, found in parts.items()}
    encoded = sizes.keys() & plain.specs
    load = batcher.comm.size * sum(
        part.size * max(part.lengths("kept") or [part.guess()]) / batcher.budget.fitting(name)
        for name in encoded
        for part in parts[name]
    )
    # Streams stay linked only if they are cut in proportion: with 3 documents to a query, 3 go with each.
    rows = min(sizes.values(), default=0)
    ratios = {name: size / rows for name, size in sizes.items()}
    alike = all(theirs == ratios for theirs in batcher.comm.all_gather_or_raise(ratios) if theirs)
    if load > 1 and alike and all(ratio.is_integer() for ratio in ratios.values()):
        groups = (part.group_size for found in parts.values() for part in found if part.cuttable)
        group = math.lcm(*groups, *(spec.group_size for spec in plain.specs.values()))
        rows = min(rows, group * max(2, int(rows / load / group)))
        streams |= {name: _first(streams[name], int(ratio) * rows) for name, ratio in ratios.items()}
    elif sizes:
        rows = max(sizes[name] for name in encoded or sizes)
    return (next(iter(streams.values())) if lone else streams), rows


def _first(share: Any, rows: int) -> Any:
    if isinstance(share, Rows):
        return Rows(share.examples[:rows], share.collate, length=share.length, group_size=share.group_size)
    if not isinstance(share, Window):
        [part] = shares.parts(share)
        return part.take(range(min(rows, part.size))) if part.cuttable else share
    kept = Window()
    for item in share:
        if rows > 0 and (size := sum(part.size for part in shares.parts(item))):
            kept.append(_first(item, rows))
            rows -= size
    return kept
