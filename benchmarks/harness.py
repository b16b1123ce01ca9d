"""What the benchmarks share: each contender runs in a process of its own, in turns, and one table compares them.

A contender is a function of the parsed options that yields the loss of each step, as soon as the step has ended.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path


def parser(description, contenders, default=None, steps=2):
    """The first contender that runs is the one that the others are compared with."""
    made = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("data", type=Path)
    made.add_argument("--contenders", nargs="+", choices=contenders, default=default or list(contenders))
    made.add_argument("--steps", type=int, default=steps, help="per run; the first warms up and is not timed")
    made.add_argument("--rounds", type=int, default=1, help="how often each contender runs")
    made.add_argument("--json", type=Path, help="also write the measurements here")
    made.add_argument("--child", help=argparse.SUPPRESS)
    return made


def run(options, contenders):
    if options.steps < 2:
        sys.exit("--steps must be at least 2")
    if options.child:
        ends, losses = zip(*((time.perf_counter(), loss) for loss in contenders[options.child](options)), strict=True)
        seconds = [after - before for before, after in pairwise(ends)]
        print("\n" + json.dumps({"seconds": seconds, "losses": losses, "peak_bytes": peak_bytes()}))
        return
    results = {name: [] for name in options.contenders}
    for _ in range(options.rounds):
        for name, runs in results.items():
            child = subprocess.run([sys.executable, *sys.argv, "--child", name], capture_output=True, text=True)
            if child.returncode:
                sys.exit(f"{name} failed:\n{child.stderr}")
            runs.append(json.loads(child.stdout.splitlines()[-1]))
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))
    print(table(results))


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def table(results):
    medians = {name: [statistics.median(run["seconds"]) for run in runs] for name, runs in results.items()}
    peer = next(iter(medians.values()))
    lines = ["| Contender | Seconds per step | Speed | Peak memory | Losses |", "| --- | --- | --- | --- | --- |"]
    for name, runs in results.items():
        ratios = [theirs / ours for theirs, ours in zip(peer, medians[name], strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if max(ratios) > min(ratios) else ""
        losses = ", ".join(f"{loss:.5f}" for loss in runs[0]["losses"][:3])
        peak = max(run["peak_bytes"] for run in runs) / 1e9
        seconds, ratio = statistics.median(medians[name]), statistics.median(ratios)
        lines.append(f"| {name} | {seconds:.2f} | {ratio:.2f}×{spread} | {peak:.2f} GB | {losses} |")
    return "\n".join(lines)
