"""Where a step's time went and what to do about it, from per-rank measurements. Needs no torch."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from wholebatch.diagnose.findings import find
from wholebatch.diagnose.measures import Finding, RankProfile
from wholebatch.diagnose.units import counted, duration, number, percent, size


@dataclass(frozen=True)
class Summary:
    ranks: tuple[RankProfile, ...]
    findings: tuple[Finding, ...]
    """Worst first."""
    global_batch: float
    """Rows per optimizer step, over all ranks."""

    @property
    def step_seconds(self) -> float:
        return max((rank.seconds.total for rank in self.ranks), default=0.0)

    @property
    def headline(self) -> str:
        return (
            f"A step takes {duration(self.step_seconds)}. The global batch is {counted(self.global_batch, 'row')}, "
            f"on {counted(len(self.ranks), 'process', 'processes')}."
        )

    def counts(self) -> dict[str, list[str]]:
        """Everything but time, as text: one list per quantity, one entry per rank."""
        return {
            "passes": [number(r.passes) for r in self.ranks],
            "rows": [number(r.rows) for r in self.ranks],
            "tokens": [number(r.tokens) if r.padded_tokens else "-" for r in self.ranks],
            "tokens run": [number(r.padded_tokens) if r.padded_tokens else "-" for r in self.ranks],
            "padding": [
                percent(max(0, 1 - r.tokens / r.padded_tokens)) if r.padded_tokens else "-" for r in self.ranks
            ],
            "collectives": [number(r.collectives) for r in self.ranks],
            "bytes": [size(r.bytes) for r in self.ranks],
            "peak memory": [size(r.peak_memory) for r in self.ranks],
        }


def summarise(
    ranks: Sequence[RankProfile], *, known: Iterable[Finding] = (), global_batch: float | None = None
) -> Summary:
    """Judge the ranks' mean steps. `known` adds findings that need more than those means.

    The global batch is the sum of the ranks' rows, unless it is given.
    """
    findings = sorted([*known, *find(ranks)], key=lambda f: (f.share is not None, -(f.share or 0)))
    rows = sum(rank.rows for rank in ranks) if global_batch is None else global_batch
    return Summary(tuple(ranks), tuple(findings), rows)
