"""The exactness tests, speeds beside the peers, a sweep of the pass size and profiles, on a GPU and offline.

    python -m benchmarks.gpu_check [--only tests speed sweep profile 8b 0.6b embed] [--seconds N] [--out FOLDER]

It writes report.md, results.jsonl and log.txt as it goes. The exit code is 1 if anything failed or was cut short,
or if contenders disagree. A missed target, or a setting that does not fit in memory, is only shown.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from benchmarks.gpu_check import ROOT, STARTED, plan, report
from benchmarks.gpu_check.schedule import run
from benchmarks.gpu_check.worker import Worker


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    names = [*plan.PARTS, *plan.CASES]
    parser.add_argument("--only", nargs="+", choices=names, default=[], help="parts, cases, or some of each")
    parser.add_argument("--seconds", type=float, default=550, help="when to stop; ending takes up to 10 more")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    parser.add_argument("--toy", action="store_true", help="a rehearsal at a size that needs no GPU")
    return parser.parse_args()


def main():
    options, results = parse(), []
    folders = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ.update(PYTHONPATH=os.pathsep.join(folders), HF_HUB_OFFLINE="1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")  # It clears up after killed workers, aloud.
    # CUDA does not survive a fork, and any import may start it.
    context = multiprocessing.get_context("spawn" if torch.backends.cuda.is_built() else "forkserver")
    if context.get_start_method() == "forkserver":
        context.set_forkserver_preload(plan.IMPORTS)
    options.out.mkdir(parents=True, exist_ok=True)
    log, end = options.out.resolve() / "log.txt", STARTED + options.seconds
    log.write_text("")
    with tempfile.TemporaryDirectory() as folder, (options.out / "results.jsonl").open("w", buffering=1) as lines:
        setup, *trials = plan.trials(options.only, Path(folder), options.toy)
        start = partial(Worker, context, log, end)
        with closing(run([setup], start, end)) as first, closing(run(trials, start, end)) as others:
            try:
                for result in chain(first, others):
                    results.append(result)
                    print(json.dumps(result), file=lines)
                    (options.out / "report.md").write_text(report.text(results), encoding="utf-8")
                    print(f"{time.monotonic() - STARTED:3.0f} s  {report.progress(result)}", flush=True)
                    if results[0]["status"] != "done":
                        break
            except KeyboardInterrupt:
                print(f"Interrupted, with {1 + len(trials) - len(results)} trials to go.")
                results.append({"part": "interruption", "name": "The check", "status": "interrupted"})
    print(f"\n{report.text(results)}\nAfter {time.monotonic() - STARTED:.0f} s. All of it is in {options.out}.")
    return int(bool(report.faults(results)))


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # A plain exit would wait for any killed worker that is stuck in the driver.
