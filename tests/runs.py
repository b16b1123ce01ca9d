"""A small run of `wholebatch embed`, which stands for all commands in the tests of what they share."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file

from wholebatch.distributed.communicator import Communicator
from wholebatch.training.learner import Learner
from wholebatch.training.settings import Settings
from wholebatch.training.strategies import strategy_for


@dataclass
class Job:
    model: str
    data: str
    out: Path

    def flags(self, *more):
        fixed = ["--model", self.model, "--data", self.data, "--out", self.out, "--batch-size", 4, "--lr", 1e-3]
        return tiny.overridden("embed", *fixed, "--steps", 8, "--dropout", 0, "--save-every", 2, *more)

    def run(self, *more, world=1):
        return tiny.command(*self.flags(*more), world=world)

    def metrics(self):
        return tiny.lines(self.out / "metrics.jsonl")

    def checkpoints(self):
        return sorted(path.name for path in (self.out / "checkpoints").iterdir())

    def assert_equals(self, other):
        assert [line["step"] for line in self.metrics()] == [line["step"] for line in other.metrics()]
        for key in ("loss", "grad_norm", "lr", "rows", "tokens"):
            assert [x[key] for x in self.metrics()] == pytest.approx([x[key] for x in other.metrics()], rel=1e-3)
        # Adam turns the rounding in a gradient of zero, as a key's bias has, into steps of full size.
        ours, theirs = (load_file(job.out / "model/model.safetensors") for job in (self, other))
        for name in (name for name in theirs if "key.bias" not in name):
            torch.testing.assert_close(ours[name], theirs[name], atol=1e-4, rtol=0)


def signal_at(monkeypatch, step, number, rank=0):
    """Make a rank send itself a signal while that step runs."""
    own = Learner.train_on

    def signalled(learner, batch):
        if (learner.steps_done + 1, learner.recipe.comm.rank) == (step, rank):
            os.kill(os.getpid(), number)
        return own(learner, batch)

    monkeypatch.setattr(Learner, "train_on", signalled)


def strategy_of(model, **flags):
    """The model on the host, as a command with these flags would hold it."""
    settings = Settings(model="model", data="data", out=Path("out"), **flags)
    return strategy_for(model, settings, torch.device("cpu"), Communicator())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "lock"}
