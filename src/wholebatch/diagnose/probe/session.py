"""How the probe in one process reports, and how it ends."""

import contextlib
import os
import sys
import time
from typing import Any, NoReturn

VARIABLE = "WHOLEBATCH_PROBE"
"""Holds the settings as JSON: `mode`, `folder`, `supervisor`, `allow_writes` and the mode's own."""

WARM_UP = 3
"""Steps that are not timed. The first builds state, and DDP rebuilds its buckets in the second, which is profiled."""


class Session:
    """This process's side of one watched command. It reports through files named after its process id."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def path(self, suffix: str) -> str:
        return os.path.join(self.settings["folder"], f"{os.getpid()}.{suffix}")

    def touch(self, suffix: str, text: str = "") -> None:
        with contextlib.suppress(FileNotFoundError), open(self.path(suffix), "a", encoding="utf-8") as file:
            file.write(text)

    def record_failure(self) -> None:
        """Report the exception being handled as the probe's own, so that the script never sees it.

        Its message may quote the data, so that goes to the terminal, and only its type and place into the report.
        """
        import traceback

        traceback.print_exc()
        kind, _, stack = sys.exc_info()
        frame = [frame for frame in traceback.extract_tb(stack) if os.path.dirname(__file__) in frame.filename][-1]
        self.touch("error", f"{kind and kind.__name__} at {os.path.basename(frame.filename)}:{frame.lineno}.\n")

    def place(self) -> dict[str, int]:
        """This process's rank, and how many processes the job has."""
        import torch.distributed as dist

        if dist.is_available() and dist.is_initialized():
            return {"rank": dist.get_rank(), "world": dist.get_world_size()}
        return {"rank": int(os.environ.get("RANK") or 0), "world": int(os.environ.get("WORLD_SIZE") or 1)}

    def wait_to_be_stopped(self) -> NoReturn:
        """Exiting would fail the other ranks."""
        import signal

        with contextlib.suppress(ValueError, OSError):
            sys.stdout.flush()
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # trainers answer SIGTERM by saving a checkpoint
        self.touch("done", os.environ.get("LOCAL_WORLD_SIZE") or str(self.place()["world"]))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while os.path.isdir(self.settings["folder"]):
                os.kill(self.settings["supervisor"], 0)
                time.sleep(0.5)
        os._exit(1)
