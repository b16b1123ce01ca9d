"""wholebatch against its peers: writes speed.md, speed.png and speed.json.

    python -m benchmarks.speed --data FOLDER

The folder has medquad/train.jsonl and gsm8k/train.jsonl, each with `question` and `answer`,
gsm8k/preferences.jsonl with `prompt`, `chosen` and `rejected`, gsm8k/rollouts.jsonl with `prompt`, `completion` and
`reward`, and tau_bench/airline.jsonl with `task`, `reward` and `messages`. `--scale toy` needs no data and no
downloads. The exit code is 1 if contenders disagree on a loss.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed import core, report, workers
from benchmarks.speed.cases import GROUPS
from benchmarks.speed.scales import SCALES, cpu

_FILES = ["medquad/train.jsonl", "tau_bench/airline.jsonl"]
_FILES += [f"gsm8k/{name}.jsonl" for name in ("train", "preferences", "rollouts")]
_PRELOADED = ["benchmarks.speed.cases", "peft", "sentence_transformers", "transformers.models.llama.modeling_llama"]


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", choices=SCALES, default="real")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    default = [group for group in GROUPS if group != "settings"]
    parser.add_argument("--only", nargs="+", default=default, help=f"cases, or groups out of {', '.join(GROUPS)}")
    parser.add_argument("--rounds", type=int, help="timed steps of each contender")
    parser.add_argument("--update", action="store_true", help="keep the other cases that are in speed.json")
    options = parser.parse_args()
    if options.scale == "real" and not (options.data and all((options.data / name).exists() for name in _FILES)):
        parser.error(f"--data must name a folder with {', '.join(_FILES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return parser, options


def machine():
    host = f"{os.cpu_count()} cores of {cpu('model name') or 'a CPU'}"
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else host
    return ", ".join(
        [device, *(f"{name} {version(name)}" for name in ("torch", "transformers", "sentence-transformers"))]
    )


@cache
def peak_rate(size, start, precision, threads):
    products = workers.Contender("products", partial(core.products, size, precision), threads=threads)
    return max(record["rate"] for record in workers.race([products], 1, start=start)["products"])


def measure(case, scale, rounds):
    rate = peak_rate(scale.product, scale.start, case.precision, case.contenders[0].threads)
    records = workers.race(
        case.contenders,
        rounds or (scale.rounds if case.rounds is None else case.rounds),
        together=case.together,
        start=scale.start,
    )
    facts = {name: getattr(case, name) for name in ("title", "precision", "targets", "together", "same_rows")}
    processes = {one.name: one.processes for one in case.contenders}
    return facts | {"machine": machine(), "rate": rate, "processes": processes, "records": records}


def main():
    parser, options = parse()
    multiprocessing.set_forkserver_preload(_PRELOADED)
    stored, results = options.out / "speed.json", {"cases": {}}
    if options.update and stored.exists():
        results["cases"] = json.loads(stored.read_text())["cases"]
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scale = SCALES[options.scale](options.data, Path(folder))
        cases = [(group, case) for group, make in GROUPS.items() for case in make(scale)]
        if unknown := set(options.only) - {*GROUPS, *(case.name for _, case in cases)}:
            parser.error(f"--only has {sorted(unknown)}. The cases are {', '.join(case.name for _, case in cases)}")
        for case in [case for group, case in cases if {group, case.name} & set(options.only)]:
            print(f"{case.title} ...", file=sys.stderr, flush=True)
            done = results["cases"] | {case.name: measure(case, scale, options.rounds)}
            results["cases"] = {known.name: done[known.name] for _, known in cases if known.name in done}
            stored.write_text(json.dumps(results, indent=1))
    (options.out / "speed.md").write_text(text := f"{report.machines(results)}\n\n{report.table(results)}\n")
    report.plot(results, options.out / "speed.png")
    print(text)
    return "\n".join(line for case in results["cases"].values() for line in report.disagreements(case)) or 0


if __name__ == "__main__":
    sys.exit(main())
