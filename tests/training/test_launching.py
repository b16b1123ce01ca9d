"""The commands under launchers and signals, and what they say of their device."""

import os
import random
import signal
import sys
import threading
import time
from datetime import timedelta

import jobs
import pytest
import tiny
import torch

from wholebatch import cli
from wholebatch.distributed import alarm, watchdog
from wholebatch.training import devices
from wholebatch.training.strategies.base import Strategy


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("launching"), random.Random(0)
    rows = [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(8)]
    words = ["embed", "--model", tiny.model(folder / "bert"), "--data", tiny.write(folder / "rows.jsonl", rows)]
    return [*words, "--batch-size", "4", "--dropout", "0", "--schedule", "constant", "--steps", "2"]


def losses(out):
    return [line["loss"] for line in tiny.lines(out / "metrics.jsonl")]


def test_srun_gives_the_curve_of_one_process_and_the_timeout_may_change(flags, tmp_path):
    assert tiny.command(*flags, "--out", tmp_path / "alone") == 0
    for more in (["--steps", "1", "--timeout", "80"], []):
        words, meeting = tiny.overridden(*flags, "--out", tmp_path / "out", *more), jobs.meeting()
        ended = jobs.run([meeting | jobs.srun(rank, 2) for rank in range(2)], lambda _, words=words: cli.main(words))
        assert [process.code for process in ended] == [0, 0]
    assert "in each of 2 processes" in ended[0].output and "Resuming after step 1" in ended[0].output
    assert losses(tmp_path / "out") == pytest.approx(losses(tmp_path / "alone"), rel=1e-4)


def test_tasks_that_cannot_meet_or_have_different_flags_are_refused(flags, tmp_path):
    def script(rank):
        cli.main([*flags, "--out", str(tmp_path / "out"), "--seed", str(rank)])

    for meeting, message in [({}, "export MASTER_ADDR=$(scontrol"), (jobs.meeting(), "--seed is 0 on rank 0 and 1")]:
        ended = jobs.run([meeting | jobs.srun(rank, 2) for rank in range(2)], script)
        assert all(process.code == 2 and message in process.output for process in ended)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_an_optimizer_that_fails_on_one_rank_ends_both(flags, tmp_path, monkeypatch, fault):
    def script(rank):
        if rank:
            Strategy.update = lambda *_: {}["spam"] if fault == "raises" else threading.Event().wait()
            watchdog.STOP_SECONDS = 1
        Strategy.gradient_norm = lambda *_: torch.distributed.group.WORLD.set_timeout(patience) or 1.0
        cli.main([*flags, "--out", str(tmp_path), "--timeout", "60"])

    patience = timedelta(seconds=60 if fault == "raises" else 1)  # Only now, since loading may take longer.
    first, second = jobs.run(jobs.by_hand(2), script)
    message = "Rank 1 failed: KeyError: 'spam'" if fault == "raises" else "raise --timeout"
    assert first.code == second.code == 1 and message in first.output and "Traceback" not in first.output
    assert ("Traceback" if fault == "raises" else message) in second.output


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """Makes `--nproc` start a shell script in place of Python, whose start takes seconds."""

    def write(script):
        (program := tmp_path / "worker").write_text(f"#!/bin/sh\ncd {tmp_path}\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(program))

    monkeypatch.setattr(watchdog, "STOP_SECONDS", 0.2)
    monkeypatch.setattr(alarm, "GRACE_SECONDS", 0.2)
    return write


def test_nproc_multiplies_the_machines_of_a_platform(flags, tmp_path, workers):
    workers("echo place $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE")
    ended = jobs.run(jobs.by_hand(2), lambda task: cli.main([*flags, "--out", "o", "--nproc", str(2 + task)]))
    found = [sorted(line for line in task.output.splitlines() if "place" in line) for task in ended]
    assert found == [[f"place {rank} 5 {rank} 5" for rank in ranks] for ranks in ([0, 1], [2, 3, 4])]


def test_a_killed_worker_ends_the_other_machines_too(flags, workers):
    workers("[ $RANK = 3 ] && kill -9 $$; while kill -0 $PPID; do sleep 0.1; done")
    ended = jobs.run(jobs.by_hand(2), lambda task: cli.main([*flags, "--out", "o", "--nproc", "2"]))
    assert all(task.code == 1 and "Rank 3 died of SIGKILL" in task.output for task in ended)


def test_after_a_signal_a_save_may_take_longer_than_a_failure_would_get(flags, tmp_path, workers):
    workers(
        "trap 'sleep $((1 - RANK)); touch saved-$RANK; exit 143' TERM; touch ready-$RANK\n"
        "while kill -0 $PPID; do sleep 0.1; done"
    )

    def stop():
        while len(list(tmp_path.glob("ready-*"))) < 2:
            time.sleep(0.05)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGTERM)

    def script(_):
        threading.Thread(target=stop).start()
        cli.main([*flags, "--out", "o", "--nproc", "2"])

    assert jobs.run([{}], script)[0].code == 143 and len(list(tmp_path.glob("saved-*"))) == 2


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({}, "Device: CPU."),
        ({"mps": True}, "has an MPS device, but the commands run only on CUDA GPUs and CPUs."),
        ({"other": torch.device("xpu")}, "has an XPU device, but the commands run only on CUDA GPUs and CPUs."),
        ({"driver": "NVIDIA"}, "was built without CUDA. Install a CUDA build of torch."),
        ({"driver": "AMD", "cuda": "13.0"}, "was built without ROCm. Install a ROCm build of torch."),
        ({"driver": "NVIDIA", "cuda": "13.0"}, "the driver supports CUDA 13.0."),
        (
            {"driver": "NVIDIA", "cuda": "13.0", "variables": {"CUDA_VISIBLE_DEVICES": ""}},
            "hides every GPU.",
        ),
    ],
)
def test_the_cpu_is_announced_with_the_reason(monkeypatch, machine, words):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: "mps" in machine)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: machine.get("other"))
    monkeypatch.setattr(torch.version, "cuda", machine.get("cuda"))
    monkeypatch.setattr(devices, "_DRIVER_FILES", {machine["driver"]: [__file__]} if "driver" in machine else {})
    monkeypatch.setattr(os, "environ", {"PATH": ""} | machine.get("variables", {}))
    assert devices.describe(torch.device("cpu"), 1).endswith(words)


@pytest.mark.parametrize("words", [["doctor", "--", "true"], ["compare", "true", "true"]])
def test_diagnosis_is_refused_without_posix_signals(monkeypatch, capsys, words):
    monkeypatch.delattr(signal, "SIGHUP")
    monkeypatch.delattr(os, "killpg")
    assert tiny.command(*words) == 2 and "Windows lacks" in capsys.readouterr().err
