"""Processes as a launcher starts them: with variables and no process group, and with Python's own way to end."""

import atexit
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

LAUNCHERS = ("SLURM_", "OMPI_", "PMI", "MPI_", "PET_", "MASTER_", "TORCHELASTIC_", "LOCAL_", "RANK", "WORLD_SIZE")


@dataclass
class Ended:
    code: int | None
    """None is a hang."""
    output: str


def meeting():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1]}


def by_hand(size, **more):
    shared = meeting() | more
    return [shared | {"RANK": rank, "WORLD_SIZE": size} for rank in range(size)]


def srun(rank, size):
    """What Slurm 22.05 sets."""
    return {"SLURM_PROCID": rank, "SLURM_NTASKS": size, "SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_ID": 0}


def run(environments, script, timeout=90):
    """Call `script(index)` in a forked process for each environment. Nothing ends one when another fails."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, str(index)) for index in range(len(environments))]
        processes = [
            fork.Process(target=_process, args=(script, index, variables, files[index]))
            for index, variables in enumerate(environments)
        ]
        for process in processes:
            process.start()
        deadline, codes = time.monotonic() + timeout, []
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            codes.append(process.exitcode)
        for process in processes:
            process.kill()
            process.join()
        return [Ended(code, file.read_text()) for code, file in zip(codes, files, strict=True)]


def _process(script, index, variables, file):
    for name in [name for name in os.environ if name.startswith(LAUNCHERS)]:
        del os.environ[name]
    os.environ.update({name: str(value) for name, value in variables.items()})
    sys.stdout = sys.stderr = file.open("a", buffering=1)
    os.dup2(sys.stdout.fileno(), 1)
    os.dup2(sys.stdout.fileno(), 2)
    atexit._clear()
    sys.excepthook, code = sys.__excepthook__, 0
    try:
        script(index)
    except SystemExit as stop:
        code = stop.code
    except BaseException:
        code = 1
        sys.excepthook(*sys.exc_info())
    atexit._run_exitfuncs()
    os._exit(code)
