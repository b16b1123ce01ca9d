"""A process that runs one trial after another, and is ended if one hangs, breaks the device or leaves memory on it."""

import faulthandler
import gc
import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module

_EXIT_SECONDS = 8
_LEFT_OVER = 5e8  # Libraries' workspaces stay, but they are smaller than this, and any model in training is larger.


@dataclass(frozen=True)
class Process:
    name: str
    startup: float = 0
    """The seconds that its first trial takes more than the others: to start CUDA, and to compile."""
    imports: Sequence[str] = ()
    environment: Mapping[str, str] = field(default_factory=dict)


class Worker:
    def __init__(self, context, log, end, process):
        self.warm = self.closed = False
        self._log, self._end, (self._pipe, theirs) = log, end, context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, process))
        self._process.start()
        theirs.close()

    def run(self, name, function, seconds):
        """What `function` told in that time, with a `status`: done, out of memory, failed or cut short."""
        began, result = time.monotonic(), {}
        with open(self._log, "a") as log:
            print(f"\n==== {name}, with {seconds:.0f} s", file=log)
        try:
            self._pipe.send(function)
            while "clean" not in result and (left := began + seconds - time.monotonic()) > 0 and self._pipe.poll(left):
                result |= self._pipe.recv()
        except (EOFError, OSError):
            self._wait()
            result = {"status": "failed", "error": f"Its process ended with code {self._process.exitcode}."} | result
        if "status" not in result:
            result |= {"status": "cut short", "error": f"It had {seconds:.0f} s. The log shows where it was."}
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGUSR1)
            time.sleep(0.2)
        self.warm = result.pop("clean", False)
        if not self.warm:
            self.close()
        return result | {"seconds": time.monotonic() - began}

    def close(self):
        """With all that it has started. Waiting gives the device's memory back before the next trial."""
        if not self.closed:
            self.closed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
            self._wait()

    def _wait(self):
        """`join` can block whatever its timeout, on a process that is stuck in the driver."""
        until = min(time.monotonic(), self._end) + _EXIT_SECONDS
        while self._process.is_alive() and time.monotonic() < until:
            time.sleep(0.01)


def _serve(pipe, log, process):
    os.setpgid(0, 0)
    os.environ.update(process.environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    for module in process.imports:
        with suppress(ImportError):  # A trial that needs it will say so.
            import_module(module)
    while True:
        pipe.send(_attempt(pipe.recv(), pipe.send))
        pipe.send({"clean": _release()})


def _attempt(function, tell):
    try:
        function(tell)
    except Exception as error:
        traceback.print_exc()
        status = "out of memory" if type(error).__name__ == "OutOfMemoryError" else "failed"
        return {"status": status, "error": f"{type(error).__name__}: {error}"}
    return {"status": "done"}


def _release():
    """Whether the device is as good as unused. After an illegal access this raises, and the process ends."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return True
    while gc.collect():
        pass
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    print(f"{torch.cuda.memory_allocated():,} bytes are left on the device.")
    return torch.cuda.memory_allocated() < _LEFT_OVER
