"""`report.html`: curves, evaluation before and after, where the time went, and the settings."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from jinja2 import PackageLoader

from wholebatch.batching import memory
from wholebatch.diagnose import pages
from wholebatch.diagnose.summary import Phases, RankProfile, summarise
from wholebatch.training import files
from wholebatch.training.charts import chart
from wholebatch.training.outputs import Outputs
from wholebatch.training.settings import Settings, flag


class Timings:
    """One process's mean step. The first step warms up, and counts only if it is the only one."""

    def __init__(self, device: torch.device, model: torch.nn.Module, sharded: bool) -> None:
        self._device, self._sharded = device, sharded
        self._gradient_bytes = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
        self._seconds: Counter[str] = Counter()
        self._counts: Counter[str] = Counter()
        self._steps = 0

    def add(self, seconds: Mapping[str, float], counts: Mapping[str, int], rows: int) -> None:
        self._steps += 1
        if self._steps == 2:
            self._seconds, self._counts = Counter(), Counter()
        self._seconds.update(seconds)
        self._counts.update(counts, rows=rows)

    def profile(self, rank: int) -> RankProfile | None:
        if not self._steps:
            return None
        steps = max(1, self._steps - 1)
        counts: dict[str, Any] = {name: count / steps for name, count in self._counts.items()}
        return RankProfile(
            rank,
            Phases(**{phase: seconds / steps for phase, seconds in self._seconds.items()}),
            peak_memory=memory.peak(self._device),
            device=self._device.type,
            sharded=self._sharded,
            gradient_bytes=self._gradient_bytes,
            **counts,
        )


def write(
    settings: Settings,
    outputs: Outputs,
    profiles: Sequence[RankProfile | None],
    notices: Sequence[str],
    sections: Sequence[tuple[str, dict[str, Any]]],
) -> None:
    steps, evaluations = outputs.metrics.read(), outputs.evaluations.read()
    curves = {
        "Loss": [(line["step"], line["loss"]) for line in steps],
        "Gradient norm": [(line["step"], line["grad_norm"]) for line in steps],
        "Learning rate": [(line["step"], line["lr"]) for line in steps],
        "Tokens per second": [(line["step"], line["tokens"] / line["seconds"]) for line in steps],
    }
    metrics = [name for name in evaluations[0] if name != "step"] if evaluations else []
    if len(evaluations) > 2:
        curves |= {f"Evaluation: {name}": [(x["step"], x.get(name)) for x in evaluations] for name in metrics[:2]}
    measured = [profile for profile in profiles if profile is not None]
    environment = pages.environment(PackageLoader("wholebatch.training"))
    environment.globals["chart"] = chart
    page = environment.get_template("report.html").render(
        settings=settings,
        flags={flag(name): value for name, value in dataclasses.asdict(settings).items() if value is not None},
        steps=steps,
        totals={name: sum(line[name] for line in steps) for name in ("rows", "tokens", "seconds")},
        curves=curves,
        evaluations=evaluations,
        metrics=metrics,
        breakdown=pages.fragment(summarise(measured)) if measured else "",
        notices=notices,
        sections=sections,
    )
    with files.writing(settings.out / "report.html") as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
