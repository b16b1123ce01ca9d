"""The process between us and the command. It starts the command in a sandbox, stops it, and discards its writes.

It has a session of its own, so it does all that even when its parent is killed.
"""

import contextlib
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from wholebatch.diagnose.probe.session import VARIABLE
from wholebatch.diagnose.sandbox import overlay, seccomp
from wholebatch.diagnose.sandbox.guard import Guard
from wholebatch.diagnose.sandbox.system import libc, unprotected_folders
from wholebatch.errors import InputError

_PR_SET_CHILD_SUBREAPER = 36


def supervise(command: list[str], variables: dict[str, str], settings: dict[str, Any], pipe: int) -> None:
    """Run `command` until it ends, or `pipe` gets a byte or loses its writer.

    The settings' folder then has a file `failure` if the command failed, or `not-started` with the reason.
    """
    folder, signalled = Path(settings["folder"]), threading.Event()
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda *_: signalled.set())
    environment = {**os.environ, **variables, VARIABLE: json.dumps({**settings, "supervisor": os.getpid()})}
    start = partial(psutil.Popen, command, env=environment, start_new_session=True)
    with tempfile.TemporaryDirectory(prefix="wholebatch-writes-") as scratch:
        try:
            unprotected = [*unprotected_folders(environment), str(folder.resolve())]
            process, guard = (
                (start(), None) if settings["allow_writes"] else _sandboxed(start, Path(scratch).resolve(), unprotected)
            )
        except (OSError, InputError) as error:
            cause = f"Cannot run {shlex.quote(command[0])}: {error.strerror}." if isinstance(error, OSError) else error
            (folder / "not-started").write_bytes(os.fsencode(str(cause)))
            return
        server = threading.Thread(target=guard.serve if guard else None, daemon=True)
        server.start()
        family = {process}
        try:
            while process.poll() is None and not (signalled.is_set() or (guard and guard.refused)):
                # Launchers put ranks in sessions of their own, and only Linux hands us those that lose their parent.
                family.update(psutil.Process().children(recursive=True))
                if select.select([pipe], [], [], 0.2)[0]:
                    break
            code = process.poll()
        finally:
            _stop(process, family)
            if guard:
                server.join(3)
                guard.clean_up()
    if guard and guard.refused:
        failure = (
            f"was stopped when it was about to write to the database {guard.refused}. Have it open that read-only or "
            "make a new one, or run it on a copy of its folder with --allow-writes"
        )
        (folder / "failure").write_bytes(os.fsencode(failure))
    elif code:
        (folder / "failure").write_text(f"was killed by signal {-code}" if code < 0 else f"exited with code {code}")
    if select.select([pipe], [], [], 0)[0] and not os.read(pipe, 1):
        shutil.rmtree(folder, ignore_errors=True)  # Our parent is gone.


def _sandboxed(start: Callable[..., Any], scratch: Path, unprotected: list[str]) -> tuple[Any, Guard | None]:
    """An exception in `preexec_fn` arrives as a `SubprocessError`, before the command has run."""
    if sys.platform == "linux":
        libc("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with contextlib.suppress(subprocess.SubprocessError):
            return start(preexec_fn=partial(overlay.enter, scratch, unprotected)), None
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(subprocess.SubprocessError):
            process = start(preexec_fn=lambda: socket.send_fds(theirs, [b"."], [seccomp.install()]))
            return process, Guard(socket.recv_fds(ours, 1, 1)[1][0], scratch, unprotected)
    raise InputError(
        "The command was not run, because it could overwrite or delete your files: keeping it from that needs Linux "
        "5.9 or newer, with seccomp. Give it an output folder that you can throw away, and pass --allow-writes."
    )


def _stop(process: Any, family: set[Any]) -> None:
    """SIGTERM first, which lets a launcher pass it on. psutil never signals a recycled process id."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        family.update(psutil.Process().children(recursive=True))
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
        for member in family:
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)
        psutil.wait_procs(family, timeout=3)


if __name__ == "__main__":
    supervise(**json.loads(sys.argv[1]))
