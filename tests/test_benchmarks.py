"""The benchmarks and the GPU check at toy size, and the arithmetic of their tables. Nothing here depends on a speed."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import environments
import pytest
import torch

from benchmarks.gpu_check import exactness, measure, plan, schedule
from benchmarks.gpu_check import report as gpu_report
from benchmarks.gpu_check.worker import Process, Worker
from benchmarks.speed import report, shapes

ABSENT = ["datasets", "bitsandbytes", "deepspeed", "trl", "tyro", "wholebatch"]


def run(python, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH" or python == sys.executable}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    root = Path(__file__).parents[1]
    done = subprocess.run([python, "-m", *arguments], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_gpu_check_passes_at_toy_size_without_the_packages_that_it_may_not_need(tmp_path):
    python, out = environments.without(tmp_path / "venv", *ABSENT), tmp_path / "out"
    printed = run(python, "benchmarks.gpu_check", "--toy", "--only", "0.6b", "embed", "--out", out)
    results = [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]
    assert [result["part"] for result in results] == ["setup", *["speed"] * 4, *["sweep"] * 2, *["profile"] * 2]
    assert {result["status"] for result in results} == {"done"}
    assert [result["steps"][-1]["passes"] for result in (results[1], results[5])] == [1, 2]
    assert (text := (out / "report.md").read_text()) in printed
    assert all(
        words in text for words in ["× Trainer; target", "× sentence-transformers; target", "idle", " lora,", ", trim"]
    )


def hang(tell):
    time.sleep(1000)


def crash(tell):
    tell({"before": 1})
    os._exit(3)


def overflow(tell):
    raise torch.OutOfMemoryError


def fail(tell):
    raise ValueError("wrong")


def succeed(tell):
    tell({"pid": os.getpid()})


def scheduled(tmp_path, trials):
    end = time.monotonic() + sum(trial.seconds for trial in trials)
    start = partial(Worker, multiprocessing.get_context("fork"), tmp_path / "log.txt", end)
    return list(schedule.run(trials, start, end, grace=0))


def trial(function, process="one", seconds=100, **options):
    return schedule.Trial({"part": "any", "name": repr(function)}, Process(process), function, seconds, **options)


def test_gpu_check_goes_on_past_a_trial_that_fails_crashes_or_hangs(tmp_path):
    trials = [trial(succeed), trial(fail), trial(succeed), trial(crash), trial(hang, seconds=0.2), trial(succeed)]
    results = scheduled(tmp_path, trials)
    assert [result["status"] for result in results] == ["done", "failed", "done", "failed", "cut short", "done"]
    assert results[0]["pid"] == results[2]["pid"] != results[5]["pid"]
    assert results[1]["error"] == "ValueError: wrong" and results[3]["before"] and "code 3" in results[3]["error"]
    assert len(gpu_report.faults(results)) == 3 and not multiprocessing.active_children()


def test_a_fallback_runs_only_where_nothing_fitted(tmp_path):
    trials = [trial(overflow), trial(succeed), trial(fail, fallback=True)]
    trials += [trial(overflow, "two"), trial(succeed, "two", fallback=True)]
    assert [result["status"] for result in scheduled(tmp_path, trials)] == ["out of memory", "done"] * 2


@pytest.mark.parametrize("slowness", [1, 1.5, 3, 1000])
def test_the_real_plan_keeps_its_limit_and_gives_up_the_sweep_first(tmp_path, slowness):
    trials = [trial for trial in plan.trials([], tmp_path, toy=False)[1:] if not trial.fallback]
    left, warm, lost = 520, set(), set()
    for place, trial in enumerate(trials):
        given = schedule.allowance(trial, trials[place + 1 :], warm, left, 1, 30)
        takes = slowness * schedule.cost([trial], warm)
        left -= min(given, takes)
        if takes <= given:
            warm.add(trial.process.name)
        else:
            lost.add(trial.label["part"])
            warm -= {trial.process.name} if given else set()
    assert left >= 0 and bool(lost) == (slowness > 1) == ("sweep" in lost)
    assert "tests" not in lost or slowness > 2


def test_the_outcomes_of_tests_are_told_as_they_come(tmp_path):
    lines = ["import os, pytest", "def test_a(): assert 1 == 2", "def test_b(): pass", "def test_c(): pytest.skip()"]
    (tmp_path / "test_some.py").write_text("\n".join([*lines, "def test_d(): os._exit(1)"]))
    (tmp_path / "test_broken.py").write_text("import nothing_of_this_name")
    [found] = scheduled(tmp_path, [trial(partial(exactness.run, tmp_path, 0))])
    assert (found["total"], found["passed"], found["skipped"], len(found["running"])) == (4, 1, 1, 1)
    assert [why.split()[0] for why in found["failures"].values()] == ["ModuleNotFoundError:", "assert"]


def test_kernels_that_overlap_count_once_in_the_busy_time():
    spans = [("a", 0, 4), ("b", 1, 1), ("b", 3, 2), ("a", 8, 2)]
    events = [{"cat": "kernel", "name": name, "ts": at * 1e6, "dur": length * 1e6} for name, at, length in spans]
    found = measure.kernels([{"cat": "cuda_runtime", "name": "launch", "ts": 0, "dur": 9e9}, *events], {"kernel"})
    assert found == {"busy_seconds": 7, "launches": 4, "kernels": [("a", 6, 2), ("b", 3, 2)]}


def timing(contender, seconds, part="speed", **changes):
    step = {"tokens": 60, "flops": 60, "loss": 9.0, "norm": 1.0} | changes
    label = {"part": part, "name": contender, "case": "work", "contender": contender, "setting": "any"}
    return label | {"target": {"ratio": 2}, "status": "done", "steps": [step | {"seconds": x} for x in [9, 9, seconds]]}


def test_a_target_is_for_the_default_pass_against_the_best_peer():
    results = [timing("wholebatch", 2), timing("peer", 6), timing("peer", 3), timing("wholebatch", 1, "sweep")]
    verdicts = [line.split("|")[-2].strip() for line in gpu_report.table([{"part": "setup", "rate": 1}, *results])[2:]]
    assert verdicts == ["1.50× peer; target 2× MISSED", "its best", "", "its best"]


@pytest.mark.parametrize("change", [{"loss": 9.1}, {"norm": 1.1}, {"norm": float("inf")}])
def test_another_first_loss_or_gradient_is_a_fault(change):
    assert not gpu_report.faults([timing("wholebatch", 1, loss=9.001), timing("peer", 1)])
    [fault] = gpu_report.faults([timing("wholebatch", 1, **change), timing("peer", 1)])
    assert fault == "wholebatch disagrees with the others."


def test_the_shapes_have_the_parameters_of_qwen3():
    counts = [shapes.model(name, "meta").num_parameters() for name in ("Qwen3-8B", "Qwen3-0.6B")]
    assert counts == [8_190_735_360, 596_049_920]


def test_the_speed_suite_runs_at_toy_size(tmp_path):
    names = ["embed", "sft-transcript", "embed-two", "large-loss"]
    printed = run(sys.executable, "benchmarks.speed", "--scale", "toy", "--out", tmp_path, "--only", *names)
    cases = json.loads((tmp_path / "speed.json").read_text())["cases"]
    assert list(cases) == names and all(case["title"] in printed for case in cases.values())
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
