"""Whole programs on the CPU, from the start of their process to its exit. Each tokenises its data afresh."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS = 3


def wholebatch(work):
    def losses(out):
        return [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]

    return _runs(work, ["-m", "wholebatch", "sft", "--no-shuffle"], losses)


def trainer(work, micro_rows):
    def losses(out):
        return [line["loss"] for line in json.loads((out / "trainer_state.json").read_text())["log_history"][:STEPS]]

    return _runs(work, [Path(__file__).with_name("trainer_script.py"), f"--micro-batch={micro_rows}"], losses)


def _runs(work, program, read_losses):
    while True:
        with tempfile.TemporaryDirectory() as folder:
            out = Path(folder, "out")
            flags = {"model": work.model, "data": work.data, "out": out}
            flags |= {"batch-size": work.rows, "steps": STEPS, "lora-rank": 16}
            command = [sys.executable, "-P", *program, *(f"--{flag}={value}" for flag, value in flags.items())]
            environment = os.environ | {"HF_DATASETS_CACHE": f"{folder}/cache", "CUDA_VISIBLE_DEVICES": ""}
            _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, environment), 0)
            if status:
                raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), command)
            losses = read_losses(out)
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        yield {"losses": losses, "rows": STEPS * work.rows, "peak_bytes": peak}
