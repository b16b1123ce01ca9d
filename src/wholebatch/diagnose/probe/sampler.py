"""Which line of the script runs while the model does not."""

import os
import sys
import sysconfig
import threading
import time
from collections import Counter
from types import FrameType

from .timeline import Timeline

_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<")


class Sampler:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._sites: Counter[str] = Counter()

    def start(self) -> None:
        threading.Thread(target=self._sample, name="wholebatch sampler", daemon=True).start()

    def busiest(self) -> str | None:
        sites = self._sites.copy()
        return max(sites, key=sites.__getitem__, default=None)

    def _sample(self) -> None:
        timeline = self._timeline
        while not timeline.muted:
            time.sleep(0.01)
            if timeline.phase in (None, "closure", "data", "prefetch") and (
                site := _site(sys._current_frames().get(timeline.thread))
            ):
                self._sites[site] += 1


def _site(frame: FrameType | None) -> str | None:
    """The innermost frame that is the user's own."""
    while frame is not None:
        path = frame.f_code.co_filename
        if "-packages" not in path and not path.startswith(_LIBRARIES):
            return f"{os.path.basename(path)}:{frame.f_lineno} in {frame.f_code.co_name}"
        frame = frame.f_back
    return None
