"""Which line of the script runs while the model does not."""

import os
import sys
import sysconfig
import time
import traceback
from collections import Counter

from .timeline import Timeline

_LIBRARIES = (sysconfig.get_path("stdlib"), os.path.dirname(__file__), "<")


def count_sites(timeline: Timeline, sites: Counter[str]) -> None:
    """For a thread of its own: every 10 ms, count the training thread's innermost frame that is the user's."""
    while not timeline.muted:
        time.sleep(0.01)
        if timeline.phase in (None, "closure", "data", "prefetch") and (
            top := sys._current_frames().get(timeline.thread)
        ):
            for frame, line in traceback.walk_stack(top):
                path = frame.f_code.co_filename
                if "-packages" not in path and not path.startswith(_LIBRARIES):
                    sites[f"{os.path.basename(path)}:{line} in {frame.f_code.co_name}"] += 1
                    break
