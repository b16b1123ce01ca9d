"""The GPU check at toy size, and the arithmetic of its table. Nothing here depends on a time."""

import json
import os
import subprocess
from pathlib import Path

import environments
import pytest

from benchmarks.speed import report

ABSENT = ["datasets", "bitsandbytes", "deepspeed", "trl", "tyro", "wholebatch"]


@pytest.mark.timeout(600)
def test_gpu_check_passes_at_toy_size_without_the_packages_that_it_may_not_need(tmp_path):
    python = environments.without(tmp_path / "venv", *ABSENT)
    done = subprocess.run(
        [python, "-m", "benchmarks.gpu_check", "--toy", "--out", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    cases = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert {"embed", "sft-system", "sft-two", "large-loss", "sft-bf16", "sft-levers"} <= cases.keys()
    assert list(cases["sft"]["records"]) == ["Trainer", "wholebatch"]
    assert all(case["title"] in (tmp_path / "speed.md").read_text() for case in cases.values())
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


def case(losses):
    def records(seconds, losses):
        facts = {"rows": 8, "flops": 50, "peak_bytes": 2e9}
        return [facts | {"seconds": time, "loss": loss} for time, loss in zip(seconds, losses, strict=True)]

    both = {"peer": records([99, 4, 6, 3], [4, 3, 2, 1]), "ours": records([1, 2, 2, 2], losses)}
    facts = {"title": "work", "precision": "fp32", "targets": {"peer": 2.1}, "together": False, "same_rows": True}
    return facts | {"machine": "any", "rate": 100, "processes": {"peer": 1, "ours": 1}, "records": both}


def test_the_table_pairs_rounds_leaves_out_the_warm_up_and_shows_a_miss():
    last = report.table({"cases": {"work": case([4, 3, 2, 1])}}).splitlines()[-1]
    assert last == "|  | ours | 2 | 2.00× (1.50 to 3.00) | 2.1×, missed | 2.00 GB | 25% | 1.00000 |"


def test_a_loss_that_differs_at_any_step_is_reported():
    assert not report.disagreements(case([4, 3, 2, 1.0001]))
    assert "ours has the losses" in report.disagreements(case([4, 3, 2.01, 1]))[0]
