"""Runs that were stopped in their second epoch, under torch 2.11, still resume. Never write `format_1/` again."""

import shutil
from pathlib import Path

import pytest
import tiny

SHARED = "--batch-size 4 --steps 8 --warmup 2 --lr 0.01 --weight-decay 0.1 --dropout 0 --precision fp32"
RUNS = {
    "embed": ("--model bert --data pairs.jsonl --eval-data pairs.jsonl", [1.290399, 1.020547, 1.258619, 1.223071]),
    "sft": ("--model llama --data chats.jsonl --lora-rank 2 --samples 0", [4.211077, 4.212552, 4.271344, 3.994403]),
}


@pytest.mark.parametrize(
    ("command", "world", "engine"), [("embed", 1, "ddp"), ("sft", 1, "ddp"), ("embed", 2, "ddp"), ("sft", 2, "fsdp")]
)
def test_the_later_losses_are_those_of_the_unbroken_run(command, world, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    (flags, losses), log = RUNS[command], Path(command, "metrics.jsonl")
    before = tiny.lines(log)
    assert (
        tiny.command(command, *flags.split(), *SHARED.split(), "--out", command, "--engine", engine, world=world) == 0
    )
    assert tiny.lines(log)[:4] == before
    assert [line["loss"] for line in tiny.lines(log)[4:]] == pytest.approx(losses, rel=1e-5)
