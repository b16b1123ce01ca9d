"""The geometry of a line chart, which `templates/chart.html` draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 450, 10, 176
_MOST_POINTS = 800


@dataclass(frozen=True)
class Chart:
    points: list[tuple[float, float]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


def chart(series: Sequence[tuple[float, float | None]]) -> Chart:
    points = [(x, y) for x, y in series if y is not None and math.isfinite(y)]
    if len(points) > _MOST_POINTS:  # Each bucket's lowest and highest, so that spikes stay visible.
        size = math.ceil(2 * len(points) / _MOST_POINTS)
        buckets = [sorted(points[at : at + size], key=lambda point: point[1]) for at in range(0, len(points), size)]
        points = sorted({point for bucket in buckets for point in (bucket[0], bucket[-1])})
    xs, ys = zip(*points, strict=True) if points else ((0,), (0,))
    across = _ticks(min(xs), max(xs), whole=all(isinstance(x, int) for x in xs))
    up = _ticks(min(ys), max(ys), whole=False)

    def place(value: float, ticks: list[float], low: int, high: int) -> float:
        return round(low + (value - ticks[0]) / (ticks[-1] - ticks[0]) * (high - low), 1)

    return Chart(
        [(place(x, across, _LEFT, _RIGHT), place(y, up, _BOTTOM, _TOP)) for x, y in points],
        [(place(x, across, _LEFT, _RIGHT), f"{x:,g}") for x in across],
        [(place(y, up, _BOTTOM, _TOP), f"{y:,.5g}") for y in up],
    )


def _ticks(low: float, high: float, whole: bool) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= 1e-4 * abs(high):
        low, high = min(low, 0), max(2 * high, 0) or 1
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5)
    gap = max(gap, 1) if whole else gap
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
