"""A run that is killed again and again ends as an unbroken one does. Set KILLS=20 for the long version."""

import multiprocessing
import os
import random
import subprocess
import sys
import time

import pytest
import tiny
import torch
import torch.distributed as dist
from safetensors.torch import load_file

KILLS = int(os.environ.get("KILLS", "4"))
LAYOUTS = [(1, "ddp"), (2, "ddp"), (3, "ddp"), (2, "fsdp"), (3, "fsdp")]


def rank_main(rank, world, store, flags):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)
    os._exit(tiny.command(*flags))


def start(generator, store, flags):
    world, engine = generator.choice(LAYOUTS)
    flags = [*flags, "--engine", engine, "--micro-tokens", generator.choice([20, 50, 1000])]
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=rank_main, args=(rank, world, store, flags), daemon=True) for rank in range(world)]
    for process in processes:
        process.start()
    return processes


@pytest.mark.timeout(60 * KILLS)
def test_kills_at_random_moments_each_resumed_on_a_random_layout(tmp_path):
    generator, steps = random.Random(0), 4 * KILLS + 12
    rows = [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(23)]
    flags = ["embed", "--model", tiny.model(tmp_path / "bert"), "--data", tiny.write(tmp_path / "rows.jsonl", rows)]
    flags += ["--batch-size", 6, "--steps", steps, "--lr", 1e-4, "--dropout", 0, "--save-every", 2, "--out"]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert tiny.command(*flags, whole) == 0

    def logged():
        return (broken / "metrics.jsonl").read_bytes().count(b"\n") if (broken / "metrics.jsonl").exists() else 0

    def saving():
        return any((broken / "checkpoints").glob("*.partial"))

    in_saves = 0
    for kill in range(KILLS):
        target = logged() + generator.randint(1, 2)
        processes = start(generator, tmp_path / f"store-{kill}", [*flags, broken])
        while logged() < target or (kill % 2 and not saving()):
            assert all(process.is_alive() for process in processes)
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.005 if kill % 2 else 0.05))
        for process in generator.sample(processes, len(processes)):
            process.kill()
        for process in processes:
            process.join()
        in_saves += saving()
    for process in start(generator, tmp_path / "store", [*flags, broken]):
        process.join()
        assert process.exitcode == 0

    found, expected = (tiny.lines(out / "metrics.jsonl") for out in (broken, whole))
    assert [line["step"] for line in found] == list(range(1, steps + 1))
    assert [line["loss"] for line in found] == pytest.approx([line["loss"] for line in expected], rel=1e-3)
    ours, theirs = (load_file(out / "model/model.safetensors") for out in (broken, whole))
    # Adam turns the rounding in a gradient of zero, as a key's bias has, into steps of full size.
    names = [name for name in theirs if "key.bias" not in name]
    torch.testing.assert_close([ours[name] for name in names], [theirs[name] for name in names], atol=2e-5, rtol=0)
    assert sorted(path.name for path in (broken / "checkpoints").iterdir()) == [f"step-{steps - 2}", f"step-{steps}"]
    drift = max(abs(x["loss"] - y["loss"]) for x, y in zip(found, expected, strict=True))
    moved = max((ours[name] - theirs[name]).abs().max().item() for name in names)
    print(f"{KILLS} kills, {in_saves} inside a save; losses within {drift:.1e}, weights within {moved:.1e}")


RESTARTED = """
import os, signal, sys
from wholebatch import cli
from wholebatch.training.learner import Learner

def train_on(learner, batch, own=Learner.train_on):
    if (os.environ["TORCHELASTIC_RESTART_COUNT"], learner.steps_done, os.environ["RANK"]) == ("0", 3, "1"):
        os.kill(os.getpid(), signal.SIGKILL)
    return own(learner, batch)

Learner.train_on = train_on
cli.main()
"""


def test_torchrun_restarts_a_job_from_its_checkpoint(tmp_path):
    generator, out = random.Random(0), tmp_path / "out"
    rows = [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(9)]
    (script := tmp_path / "train.py").write_text(RESTARTED)
    launcher = "-m torch.distributed.run --standalone --local-addr localhost --nproc-per-node 2 --max-restarts 1"
    flags = ["--model", tiny.model(tmp_path / "bert"), "--data", tiny.write(tmp_path / "rows.jsonl", rows)]
    flags += ["--out", out, "--batch-size", "4", "--steps", "5", "--save-every", "2"]
    words = [sys.executable, *launcher.split(), script, "embed", *flags]
    done = subprocess.run(words, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0 and "Resuming after step 2" in done.stdout, done.stderr
    assert [line["step"] for line in tiny.lines(out / "metrics.jsonl")] == [1, 2, 3, 4, 5]
