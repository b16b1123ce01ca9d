"""The life of a run's processes: starting them, asking them to stop, and ending them together."""

import ctypes
import logging
import os
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from wholebatch._errors import InputError, RunError

_PR_SET_PDEATHSIG = 1
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exited")


def to_start(nproc: int | None) -> int:
    """How many processes this one must start. 1 means that it does the work itself."""
    if "WORLD_SIZE" in os.environ:
        return 1
    import torch

    gpus = torch.cuda.device_count()
    if nproc and 0 < gpus < nproc:
        raise InputError(f"--nproc {nproc} needs that many GPUs, but there are {gpus}.")
    return nproc or max(1, gpus)


def launch(count: int, arguments: list[str]) -> int:
    """Run `wholebatch ARGUMENTS` on `count` processes, and return the exit code of the first that fails."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // count)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "1800")  # Time to finish a step and save, after a signal.
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)  # The workers explain themselves.
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=count,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,
    )
    try:
        elastic_launch(config, sys.executable)("-m", "wholebatch", *arguments)
    except SignalException as stopped:
        return 128 + stopped.sigval
    except ChildFailedError as failed:
        for rank, failure in failed.failures.items():
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
                hint = " That is how the system ends a process when memory runs out: try --memory."
                name = signal.Signals(-failure.exitcode).name
                raise RunError(f"Rank {rank} died of {name}.{hint if name == 'SIGKILL' else ''}") from None
        return max(1, *(failure.exitcode for failure in failed.failures.values()))
    return 0


@contextmanager
def worker() -> Iterator[None]:
    """Surrounds the work of one process, so that only the one where a fault began shows a traceback."""
    if sys.platform == "linux" and "TORCHELASTIC_RUN_ID" in os.environ:
        # A killed launcher would otherwise leave its workers training, and holding the lock on --out.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    from wholebatch.parallel.peers import PeerError

    try:
        yield
    except PeerError as error:
        raise RunError(str(error)) from None
    except RuntimeError as error:
        if any(words in str(error) for words in _LOST_PEER):
            raise RunError(f"Rank {os.environ.get('RANK')} stops, because another process has ended.") from None
        raise


class Interruption:
    """Inside, the first SIGTERM or Ctrl-C only sets `number`. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.number = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        if not self.number and number == signal.SIGINT and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nFinishing this step, then saving. Press Ctrl-C again to stop at once.\n")
        self.number = self.number or number
