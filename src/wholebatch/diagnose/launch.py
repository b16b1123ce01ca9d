"""Running a command with the probe attached, and stopping it, and nothing else, once the probe has seen enough."""

import codecs
import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from wholebatch._errors import InputError
from wholebatch.diagnose.probe.process import VARIABLE

_BOOT = Path(__file__).parent / "probe" / "boot"
_GRACE = 60.0
"""Seconds that the other ranks get once one is done."""


@dataclass(frozen=True)
class Outcome:
    failure: str | None
    """Why the command did not get as far as it should have, as the end of a sentence about it."""
    attached: bool
    probe_errors: tuple[str, ...]

    def no_step(self) -> str:
        if self.failure:
            return self.failure
        if self.attached:
            return "ended without an optimizer step: no `torch.optim` optimizer or DeepSpeed engine made an update"
        return (
            "started no Python that imported torch with the probe attached. The probe travels in PYTHONPATH, so the "
            "command must not replace that, pass `-I`, `-E` or `-S` to Python, or enter a container"
        )


def launch(command: Sequence[str], folder: Path, *, timeout: float, **settings: Any) -> Outcome:
    """Run `command` until its ranks have written their records to `folder`. Its output goes to our stderr.

    Leading `NAME=value` words set variables, as in a shell.
    """
    if not (hasattr(os, "killpg") and hasattr(signal, "SIGHUP")):
        raise InputError(
            "`doctor` and `compare` stop a command through its process group and POSIX signals, which Windows lacks. "
            "Run them under WSL, or on Linux or macOS."
        )
    # On a busy machine, OpenMP threads that spin for a descheduled one make a step a hundred times slower at random.
    environment = {"GOMP_SPINCOUNT": "1000", **os.environ}
    while len(command) > 1 and (setting := re.fullmatch(r"(\w+)=(.*)", command[0])):
        environment[setting[1]], command = setting[2], command[1:]
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOT), environment.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        VARIABLE: json.dumps({"folder": str(folder), "parent": os.getpid(), **settings}),
    }
    with (folder / "output").open("ab") as sink, (folder / "output").open("rb") as source, _exit_on_signals():
        try:
            process = psutil.Popen(
                list(command), env=environment, stdout=sink, stderr=subprocess.STDOUT, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"Cannot run {shlex.join(command[:1])}: {error.strerror}.") from None
        family = {process}
        try:
            failure = _supervise(process, family, folder, source, timeout)
        finally:
            _stop(process, family)
    errors = {path.read_text().splitlines()[0] for path in folder.glob("*.error") if path.stat().st_size}
    return Outcome(failure, any(folder.glob("*.attached")), tuple(sorted(errors)))


def _supervise(process: Any, family: set[Any], folder: Path, output: Any, timeout: float) -> str | None:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    deadline, first_done = time.monotonic() + timeout, None
    while True:
        code = process.poll()
        done = {path.stem: int(text) for path in folder.glob("*.done") if (text := path.read_text())}
        sys.stderr.write(decoder.decode(output.read()))
        sys.stderr.flush()
        # Launchers put ranks in sessions of their own, and a rank that outlives its parent can no longer be traced.
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
        if done:
            first_done = first_done or time.monotonic()
            training = {path.stem for path in folder.glob("*.trains")}
            if (training <= done.keys() and len(done) >= max(done.values())) or time.monotonic() > first_done + _GRACE:
                return None
        if code is not None:
            return None if code == 0 else f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        if any(folder.glob("*.error")):
            return "could not be watched, because the probe itself failed"
        if time.monotonic() > deadline:
            return f"was stopped after {timeout:g} s, before it had taken enough steps (see --timeout)"
        time.sleep(0.2)


def _stop(process: Any, family: set[Any]) -> None:
    """SIGTERM first, which lets a launcher such as `srun` pass it on. psutil never signals a recycled process id."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        for member in list(family):
            with contextlib.suppress(psutil.Error):
                family.update(member.children(recursive=True))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)
        deadline = time.monotonic() + 3
        while any(map(_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
    process.poll()


def _alive(process: Any) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """The command is in its own session, so a signal that ends us must unwind the stack for it to be stopped too."""
    may_handle = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if may_handle and signal.getsignal(n) is signal.SIG_DFL]
    before = {number: signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
