"""Running trials one at a time, so that the last ends by a given moment whatever they do."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.gpu_check.worker import Process

_PATIENCE = 2  # A trial may take this many times its part of the whole time, and the grace.


@dataclass(frozen=True)
class Trial:
    label: dict
    """What its result begins with, including a `name`."""
    process: Process
    run: Callable
    """`run(tell)`, in that process. Each dict that it tells is merged into its result at once."""
    seconds: float
    needed: bool = True
    """Earlier trials leave time for it. The others run only with time to spare."""
    fallback: bool = False
    """It runs only if all earlier trials of its process ran out of memory."""


def cost(trials, warm=()):
    """The seconds that trials are expected to take, with the start of each process that is not `warm`."""
    startups = {trial.process.name: trial.process.startup for trial in trials if trial.process.name not in warm}
    return sum(startups.values()) + sum(trial.seconds for trial in trials)


def allowance(trial, later, warm, left, stretch, grace):
    """How many of the `left` seconds a trial gets. With 0 it is skipped."""
    own = cost([trial], warm)
    reserved = cost([other for other in later if other.needed], {*warm, trial.process.name})
    spare = left - reserved
    if trial.needed or trial.fallback:
        spare = max(spare, left * own / (own + reserved), min(left, own))
    elif spare < _PATIENCE * own:
        return 0
    return max(0, min(spare, _PATIENCE * stretch * own + grace))


def run(trials, start, end, grace=30):
    """Yields each trial's result. `start(process)` makes a `Worker`, and `end` is a reading of `time.monotonic`.

    All workers start at once, so that they import while the first trial runs.
    """
    stretch = max(1, (end - time.monotonic()) / max(1, cost([trial for trial in trials if not trial.fallback])))
    workers, statuses = {}, {trial.process.name: set() for trial in trials}
    try:
        for name, process in {trial.process.name: trial.process for trial in trials}.items():
            workers[name] = start(process)
        for place, trial in enumerate(trials):
            name, later, result = trial.process.name, trials[place + 1 :], None
            if not trial.fallback or statuses[name] == {"out of memory"}:
                warm = {name for name, worker in workers.items() if worker.warm}
                seconds = allowance(trial, later, warm, end - time.monotonic(), stretch, grace)
                result = (
                    workers[name].run(trial.label["name"], trial.run, seconds) if seconds else {"status": "no time"}
                )
                statuses[name].add(result["status"])
            if not any(other.process.name == name for other in later):
                workers.pop(name).close()
            elif workers[name].closed and time.monotonic() < end:
                workers[name] = start(trial.process)
            if result:
                yield trial.label | {"needed": trial.needed} | result
    finally:
        for worker in workers.values():
            worker.close()
