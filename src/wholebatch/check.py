"""`Step.check`: the gradient of the planned cut against that of one plain pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from wholebatch._state import eval_and_restore, mixes_rows
from wholebatch.batching import shares
from wholebatch.batching.microbatches import MicroBatcher
from wholebatch.batching.shares import Rows, Window
from wholebatch.distributed.engine import Engine
from wholebatch.objectives import Bound, Coupled, Mean

# float64 models often compute their norms or their loss in fp32.
_TOLERANCES = {torch.float64: 1e-5, torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_FLOOR = 1e-3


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
    run: Callable[[Bound, Any, bool], Any],
    objective: Bound,
    plain: Bound,
    batch: Any,
    engine: Engine,
    batcher: MicroBatcher,
) -> Report:
    comm, gradients = engine.comm, []
    with eval_and_restore(engine.module, engine.devices), batcher.budget.unchanged():
        with comm.propagate_errors():
            subset, rows = _fitting(batch, plain, batcher)
            sizes = comm.all_gather_or_raise(rows)
        if max(sizes) < 2:
            raise ValueError("check needs a process with at least two rows, or there is nothing to cut.")
        for batcher.forced, form in ((1, plain), (2, objective)):
            try:
                with engine.trial() as found:
                    run(form, subset, True)
            finally:
                batcher.forced = None
            gradients.append(found)
    reference, cut = gradients
    if not reference and not cut:
        raise ValueError("This batch gives no parameter a gradient, so there is nothing to check.")
    norms = {name: _norm(grad) for name, grad in reference.items()}
    total = math.hypot(*norms.values())
    errors = {}
    for name in {**reference, **cut}:
        difference = _norm(cut[name] - reference[name]) if name in cut and name in reference else None
        difference = _norm(cut.get(name, reference.get(name))) if difference is None else difference
        error = difference / max(norms.get(name, 0.0), _FLOOR * total, 1e-300)
        errors[name] = math.inf if math.isnan(error) else error
    worst = max(errors, key=errors.__getitem__)
    ratio = math.hypot(*map(_norm, cut.values())) / max(total, 1e-300)
    return Report(errors[worst], _tolerance(engine), worst, sum(sizes), _hint(objective, engine, ratio))


def _norm(tensor: Any) -> float:
    whole: Tensor = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.to_dense()
    return whole.to(torch.promote_types(whole.dtype, torch.float32)).norm().item()


def _tolerance(engine: Engine) -> float:
    return max((_TOLERANCES[dtype] for dtype in engine.dtypes if dtype in _TOLERANCES), default=1e-3)


def _hint(objective: Bound, engine: Engine, ratio: float) -> str:
    if not math.isfinite(ratio):
        return "The gradient is not finite."
    if any(map(mixes_rows, engine.module.modules())):
        return "BatchNorm in training mode lets the rows of a pass change each other."
    if isinstance(objective, Mean) and ratio > 1.2:
        return f"It is {ratio:.2f} times as large: does `total` return a mean? It must return the sum over its rows."
    return "A row's result must not depend on the other rows of its pass, or on how far it is padded."


def _fitting(batch: Any, objective: Bound, batcher: MicroBatcher) -> tuple[Any, int]:
    """The longest run of first rows that fits in one pass, and its length."""
    if not isinstance(objective, Coupled) or isinstance(batch, Rows):
        name = next(iter(objective.specs))
        streams, encoded, lone = {name: batch}, [name], True
    else:
        streams, lone = batcher.streams(batch, {}), False
        encoded = [name for name in objective.encoders if name in streams]
    streams = {
        name: getattr(shares.collated(s), "tree", None) if isinstance(s, Window) else s for name, s in streams.items()
    }
    parts = {name: found[0] for name, share in streams.items() if (found := shares.parts(share))}
    load = sum(
        part.size * max(part.lengths("kept") or [part.guess()]) / batcher.budget.fitting(name)
        for name, part in parts.items()
        if name in encoded
    )
    # Streams stay linked only if they are cut in proportion: with 3 documents to a query, 3 go with each.
    rows = min((part.size for part in parts.values()), default=0)
    ratios = {name: part.size / rows for name, part in parts.items()}
    alike = all(theirs == ratios for theirs in batcher.comm.all_gather_or_raise(ratios) if theirs)
    if load > 1 and alike and all(ratio.is_integer() for ratio in ratios.values()):
        kept = min(rows, max(2, int(rows / load)))
        streams |= {name: _first(streams[name], part, part.size // rows * kept) for name, part in parts.items()}
        rows = kept
    elif parts:
        rows = max(parts[name].size for name in parts if name in encoded or not parts.keys() & encoded)
    return (next(iter(streams.values())) if lone else streams), rows


def _first(share: Any, part: shares.Part, rows: int) -> Any:
    if isinstance(share, Rows):
        return Rows(share.examples[:rows], share.collate, length=share.length)
    return part.take(range(rows))
