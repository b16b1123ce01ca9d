"""Contenders in processes of their own, which stay alive and take one step each in turn.

A contender is a generator that yields a `dict` after each step, with the `loss`, the `rows`, and the `flops` of a plain
pass without padding. One that does not own its loop calls `pause` with that instead. One that runs a whole
program yields its `losses` and its `peak_bytes`.
"""

import multiprocessing
import multiprocessing.connection
import os
import resource
import socket
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Contender:
    name: str
    steps: Any
    """A function without arguments that starts the generator."""
    processes: int = 1
    threads: int | None = None


class _Link:
    pipe, resumed = None, 0.0


def pause(record):
    """Report a step, and wait for the name of the contender that takes this process's next one."""
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = _peak_resident()
    seconds = time.perf_counter() - _Link.resumed
    _Link.pipe.send({"seconds": seconds, "peak_bytes": peak} | record)
    return _resume()


def _peak_resident():
    if sys.platform == "linux":  # Its getrusage remembers the parent's peak.
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _resume():
    if (name := _Link.pipe.recv()) is None:
        sys.exit()
    _Link.resumed = time.perf_counter()
    return name


def _serve(pipe, contenders, environment, log):
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _Link.pipe = pipe
    try:
        import torch

        if contenders[0].threads:
            torch.set_num_threads(contenders[0].threads)
        running, name = {}, _resume()
        while True:
            if name not in running:
                running[name] = next(contender for contender in contenders if contender.name == name).steps()
            name = pause(next(running[name]))
    except Exception:
        pipe.send(traceback.format_exc())


@contextmanager
def _team(contenders, start):
    """The pipes to the processes that run these contenders, and the file that has their output."""
    context, size = multiprocessing.get_context(start), contenders[0].processes
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": size}
    pipes, processes = [], []
    with tempfile.NamedTemporaryFile("r") as log:
        try:
            for rank in range(size):
                place = group | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size} if size > 1 else {}
                environment = {key: str(value) for key, value in place.items()}
                ours, theirs = context.Pipe()
                processes.append(context.Process(target=_serve, args=(theirs, contenders, environment, log.name)))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            yield pipes, log
            for pipe in pipes:
                pipe.send(None)
            for process in processes:
                process.join(20)
        finally:
            for process in processes:
                process.kill()
                process.join()


def _step(name, pipes, log):
    for pipe in pipes:
        pipe.send(name)
    records = []
    while pipes:
        ready, *_ = multiprocessing.connection.wait(pipes)
        try:
            record = ready.recv()
        except EOFError:
            record = "Its process ended."
        if isinstance(record, str):
            raise RuntimeError(f"{name} failed:\n{log.read()[-4000:]}\n{record}")
        records.append(record)
        pipes = [pipe for pipe in pipes if pipe is not ready]
    return records[0] | {key: max(record[key] for record in records) for key in ("seconds", "peak_bytes")}


def race(contenders, rounds, *, together=False, start="spawn"):
    """Each contender's records: one step to warm up, and then `rounds` steps in turns.

    `together` puts all in one process, where they share its memory and its luck.
    """
    records = {contender.name: [] for contender in contenders}
    with ExitStack() as stack:
        teams = {}
        for members in [contenders] if together else [[contender] for contender in contenders]:
            teams |= dict.fromkeys([member.name for member in members], stack.enter_context(_team(members, start)))
        for turn in range(1 + rounds):
            for name in reversed(records) if turn % 2 else records:  # so that a drift in speed favours nobody
                records[name].append(_step(name, *teams[name]))
    return records
