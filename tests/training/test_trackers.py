"""`--log-to`. Weights & Biases runs offline, with its error reports and its probes of the machine off."""

import os
import random
import shutil
from importlib import import_module

import pytest
import ranks
import tiny
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    values = {"MODE": "offline", "ERROR_REPORTING": "false", "X_DISABLE_META": "true", "X_DISABLE_STATS": "true"}
    values |= {"X_DISABLE_MACHINE_INFO": "true", "DISABLE_GIT": "true"}
    values |= dict.fromkeys(["CONFIG_DIR", "CACHE_DIR", "DATA_DIR"], str(tmp_path / "home"))
    for name, value in values.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    return import_module("wandb")  # It reads some of those as it is imported.


@pytest.fixture
def embed(tmp_path):
    generator = random.Random(0)
    rows = [{"query": tiny.text(generator), "positive": tiny.text(generator)} for _ in range(9)]
    data = tiny.write(tmp_path / "rows.jsonl", rows)
    usual = ["--model", tiny.model(tmp_path / "bert"), "--data", data, "--eval-data", data, "--out", tmp_path / "out"]
    usual += ["--batch-size", 4, "--schedule", "constant", "--save-every", 2]
    return lambda *flags, world=1: tiny.command("embed", *usual, *flags, world=world)


def logged(out):
    """Every number of the run's own logs, by its name and step."""
    lines = [("train", x) for x in tiny.lines(out / "metrics.jsonl")] + [
        ("eval", x) for x in tiny.lines(out / "eval.jsonl")
    ]
    return {(f"{group}/{name}", x["step"]): x[name] for group, x in lines for name in x if name != "step"}


def test_tensorboard_shows_each_step_once_after_a_resume(embed, tmp_path):
    out = tmp_path / "out"
    assert embed("--log-to", "tensorboard", "--steps", 3) == 0
    shutil.rmtree(out / "checkpoints/step-3")
    [first] = (out / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # Files are read by name, which counts whole seconds.
    assert embed("--log-to", "tensorboard", "--steps", 5, world=2) == 0
    assert len(list((out / "tensorboard").iterdir())) == 2
    events = EventAccumulator(str(out / "tensorboard"), size_guidance={"tensors": 0})
    events.Reload()
    shown = [
        ((tag, x.step), x.tensor_proto.float_val[0]) for tag in events.Tags()["tensors"] for x in events.Tensors(tag)
    ]
    assert len(shown) == len(logged(out)) and dict(shown) == pytest.approx(logged(out), rel=1e-6)
    assert embed("--steps", 6) == 0


def test_wandb_gets_one_run_from_the_first_process(embed, wandb, tmp_path, monkeypatch):
    out, sent, log = tmp_path / "out", {}, wandb.Run.log

    def note(run, numbers, step):
        sent.update({(name, step): value for name, value in numbers.items()})
        log(run, numbers, step=step)

    def train(steps):
        assert embed("--log-to", "wandb", "--steps", steps) == 0
        wandb.teardown()
        return sent

    monkeypatch.setattr(wandb.Run, "log", note)
    (first, others), (second,) = ranks.run(2, train, 2), ranks.run(1, train, 4)
    assert first | second == logged(out) and not first.keys() & second.keys() and not others
    assert {file.name for file in out.glob("wandb/offline-run-*/*.wandb")} == {
        f"run-{(out / 'wandb/id').read_text()}.wandb"
    }


def test_a_wandb_that_cannot_start_is_explained(embed, wandb, monkeypatch, capsys):
    def refuse(**_):
        raise wandb.errors.UsageError("No API key configured.")

    monkeypatch.setattr(wandb, "init", refuse)
    assert embed("--log-to", "wandb") == 2
    assert "No API key configured. Run `wandb login`" in capsys.readouterr().err
