"""Where the time of a step goes."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch


class PhaseTimer:
    """Charges time to the innermost open phase, and counts things. It records nothing until `start`.

    On a GPU the marks are events in the stream, read only by `take`, so that measuring stalls nothing.
    """

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._open = ["other"]
        self._marks: list[tuple[str, Any]] = []
        self._device: torch.device | None = None

    def start(self, device: torch.device) -> None:
        self._device = device
        self._marks.clear()
        self.counts.clear()
        self._mark()

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        self._open.append(phase)
        self._mark()
        try:
            yield
        finally:
            self._open.pop()
            self._mark()

    def take(self) -> tuple[dict[str, float], dict[str, int]]:
        """Seconds by phase, and the counts, since `start` or the last `take`."""
        assert self._device is not None
        self._mark()
        on_host = self._device.type != "cuda"
        if not on_host:
            self._marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (phase, begin), (_, end) in pairwise(self._marks):
            seconds[phase] += end - begin if on_host else begin.elapsed_time(end) / 1000
        counts = dict(self.counts)
        self.start(self._device)
        return dict(seconds), counts

    def _mark(self) -> None:
        if self._device is None:
            return
        if self._device.type == "cuda":
            now: Any = torch.cuda.Event(enable_timing=True)
            now.record(torch.cuda.current_stream(self._device))
        else:
            now = time.perf_counter()
        self._marks.append((self._open[-1], now))
