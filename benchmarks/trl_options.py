"""The drop-ins for TRL against its trainers on the whole batch, for every option and on each engine.

    python benchmarks/trl_options.py

Tiny models take three steps. It prints the largest error of a gradient, and compares all logged metrics too. Under
FSDP2 and ZeRO 3 the gradient is read from the change of the weights, which adds rounding.
"""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports every trainer that it builds.
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torch
from integrations import against_trl
from integrations import trl_unpaired_cases as unpaired
from integrations.trl_cases import FEW, LOSS_ONLY, MORE, REST

RUNS = [
    (MORE, 1, None),
    (REST, 2, None),
    (LOSS_ONLY, 2, None),
    (FEW | MORE, 2, "fsdp"),
    (MORE, 2, "zero2"),
    (FEW | MORE, 2, "zero3"),
    (LOSS_ONLY, 2, "zero3"),
    (unpaired.MORE | unpaired.OWN_HEAD | unpaired.ONE_PROCESS, 1, None),
    (unpaired.REST, 2, None),
    (unpaired.FEW | unpaired.MORE | unpaired.OWN_HEAD, 2, "fsdp"),
    (unpaired.FEW | unpaired.MORE, 2, "zero3"),
]

if __name__ == "__main__":
    torch.set_num_threads(1)  # A fork hangs in any OpenMP pool that its parent has started.
    lines = []
    for cases, world, engine in RUNS:
        errors = against_trl.assert_equal(cases, world, engine, metrics=cases is not LOSS_ONLY)
        lines += [f"| {name} | {world} | {engine or 'ddp'} | {error:.0e} |" for name, error in errors.items()]
    print("| Case | Processes | Engine | Error |", "| --- " * 4 + "|", *lines, sep="\n")
