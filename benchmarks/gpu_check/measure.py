"""Timing and profiling a contender's steps. A `loop(report)` trains, and calls `report(record)` after each step."""

import json
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from importlib import metadata
from itertools import islice
from pathlib import Path

import torch

from benchmarks.speed import core

WARM_UP, TIMED = 2, 3  # The first step verifies and compiles, and the second is the first with an optimizer's state.
_PACKAGES = ("torch", "triton", "transformers", "peft", "sentence-transformers", "liger-kernel")


class _Enough(Exception):
    pass


def machine(toy):
    """The card, the versions, and the FLOP/s of a large matrix product."""
    if not (toy or torch.cuda.is_available()):
        raise RuntimeError("torch sees no GPU. --toy rehearses without one.")
    card, versions = "A CPU", {}
    if torch.cuda.is_available():
        card = f"{torch.cuda.get_device_name()}, {torch.cuda.mem_get_info()[1] / 1e9:.0f} GB"
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    rate = max(record["rate"] for record in islice(core.products(64 if toy else 8192, "bf16"), 3))
    return {"card": card, "versions": versions, "rate": rate}


def each(steps, report):
    """The loop of a contender that is a generator."""
    for record in steps():
        report(record)


def timed(loop, tell):
    _steps(loop, tell, lambda done: done == WARM_UP + TIMED)


def profiled(loop, tell):
    """One step under the profiler. It slows the host, so the idle share is taken of the step before it."""
    kinds = torch.profiler.ProfilerActivity
    on_gpu = torch.cuda.is_available() and kinds.CUDA in torch.profiler.supported_activities()
    profiler = torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU])

    def enough(done):
        if done == WARM_UP + 1:
            profiler.start()
        return done > WARM_UP + 1

    steps = _steps(loop, tell, enough)
    profiler.stop()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(trace := f"{folder}/trace.json")
        events = json.loads(Path(trace).read_text(errors="replace"), strict=False)["traceEvents"]
    # A rehearsal has no kernels. Operators stand in for them, though one may hold others.
    found = kernels(events, {"kernel", "gpu_memcpy", "gpu_memset"} if on_gpu else {"cpu_op"})
    tell(found | {"step_seconds": steps[WARM_UP]["seconds"]})


def kernels(events, categories):
    """From a trace: the seconds in which any kernel ran, and each kernel's name, seconds and launches."""
    events = sorted((event for event in events if event.get("cat") in categories), key=lambda event: event["ts"])
    if not events:
        raise RuntimeError("The profiler recorded no kernels. The log may say why CUPTI did not start.")
    times, launches, busy, until = Counter(), Counter(), 0, events[0]["ts"]
    for event in events:
        times[event["name"]] += event["dur"] / 1e6
        launches[event["name"]] += 1
        begin, until = max(event["ts"], until), max(event["ts"] + event["dur"], until)
        busy += until - begin
    dearest = [(name, seconds, launches[name]) for name, seconds in times.most_common(100)]
    return {"busy_seconds": busy / 1e6, "launches": len(events), "kernels": dearest}


def _steps(loop, tell, enough):
    """Tells the records so far after each step, until `enough(how many)`."""
    from wholebatch import Notice

    steps, notices, began, show = [], [], time.perf_counter(), warnings.showwarning

    def report(record):
        nonlocal began
        if torch.cuda.is_available():
            torch.cuda.synchronize()
            record = record | {"peak_bytes": torch.cuda.max_memory_allocated()}
        steps.append(record | {"seconds": time.perf_counter() - began})
        tell({"steps": steps})
        if enough(len(steps)):
            raise _Enough
        began = time.perf_counter()

    def note(message, category, *place):
        if issubclass(category, Notice) and str(message) not in notices:
            notices.append(str(message))
            tell({"notices": notices})
        show(message, category, *place)

    with warnings.catch_warnings(), suppress(_Enough):
        warnings.showwarning = note
        loop(report=report)
    return steps
