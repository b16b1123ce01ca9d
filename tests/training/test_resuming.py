"""A resume goes on with the same model and the same tokens, or is refused by name."""

import json
import random
import shutil
import signal
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import chats
import huggingface_hub
import pytest
import tiny
import tiny_towers
import transformers
from runs import contents, signal_at
from safetensors.torch import load_file, save_file

from wholebatch.training import origin


def edit(path, change):
    content = json.loads(path.read_text())
    path.write_text(json.dumps(change(content) or content))


def one_weight(base):
    weights = load_file(base / "model.safetensors")
    weights[max(weights, key=lambda name: weights[name].numel())].view(-1)[7] += 1e-3
    save_file(weights, base / "model.safetensors", {"format": "pt"})


def two_words(base):
    def swap(content):
        vocabulary = content["model"]["vocab"]
        vocabulary["w1"], vocabulary["w2"] = vocabulary["w2"], vocabulary["w1"]

    edit(base / "tokenizer.json", swap)


def template(base):
    (file := base / "chat_template.jinja").write_text("w1 " + file.read_text())


def option(file, **values):
    return lambda base: edit(base / file, lambda content: content | values)


def image_mean(base):
    edit(base / "processor_config.json", lambda content: content["image_processor"].update(image_mean=[0, 0, 0]))


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Runs one step of two of a command, on the model in `base`, and returns the way to go on."""

    def start(command, *more):
        base, generator = tmp_path / "base", random.Random(0)
        if command == "prefer":
            tiny_towers.saved(base, "clip")
            data = tiny_towers.parquet(tmp_path / "rows.parquet", tiny_towers.choices(5))
        else:
            (chats.model if command == "sft" else tiny.model)(base)
            rows = [{"question": tiny.text(generator), "answer": tiny.text(generator)} for _ in range(5)]
            data = tiny.write(tmp_path / "rows.jsonl", rows)
        flags = [command, "--model", base, "--data", data, "--out", tmp_path / "out", "--steps", 2, *more]
        signal_at(monkeypatch, 1, signal.SIGTERM)
        assert tiny.command(*flags) == 143
        return lambda *more, world=1: tiny.command(*flags, *more, world=world)

    return start


@pytest.mark.parametrize(
    ("command", "change", "named"),
    [
        ("sft", one_weight, "a change in the weights of --model"),
        ("sft", template, "a change in the tokens that the tokenizer and template make of --data"),
        ("sft", option("config.json", rms_norm_eps=0.5), "rms_norm_eps of --model was 1e-06 and is now 0.5"),
        ("sft", option("config.json", sliding_window=4), "sliding_window of --model was None and is now 4"),
        ("embed", one_weight, "a change in the weights of --model"),
        ("embed", two_words, "a change in the tokenizer's vocabulary"),
        ("embed", option("tokenizer_config.json", model_max_length=40), "the length of a text was 64 and is now 40"),
        ("prefer", one_weight, "a change in the weights of --model"),
        ("prefer", image_mean, "image_mean of the image processor"),
    ],
)
def test_a_change_at_the_same_path_is_refused_by_name(start, tmp_path, command, change, named, capsys):
    resume = start(command)
    change(tmp_path / "base")
    before = contents(tmp_path / "out")
    assert resume() == 2 and named in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("flags", [["--lora-rank", 2], ["--lora-rank", 2, "--bits", 4]])
def test_the_same_model_resumes_from_another_folder_in_other_files_and_on_another_engine(start, tmp_path, flags, capfd):
    resume, other = start("sft", *flags), shutil.copytree(tmp_path / "base", tmp_path / "other")
    (other / "model.safetensors").unlink()
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base").save_pretrained(other, max_shard_size=9000)
    shutil.rmtree(tmp_path / "base")
    assert len(list(other.glob("*.safetensors"))) > 1
    assert resume("--model", other, "--engine", "fsdp", world=2) == 0
    assert "Resuming after step 1" in capfd.readouterr().out


@pytest.mark.parametrize("command", ["sft", "embed", "prefer"])
def test_a_hub_model_keeps_to_the_commit_with_which_the_run_began(start, tmp_path, command, monkeypatch, capsys):
    start(command)
    repository, commits = tmp_path / "hub/models--owner--name", ["a" * 40, "b" * 40]
    for commit in commits:
        shutil.copytree(tmp_path / "base", repository / "snapshots" / commit)
    one_weight(repository / "snapshots" / commits[1])
    (repository / "refs").mkdir()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    flags = [command, "--model", "owner/name", "--data", next(tmp_path.glob("rows.*")), "--steps", 2]
    flags += ["--out", tmp_path / "from-hub"]
    (repository / "refs/main").write_text(commits[0])
    assert tiny.command(*flags) == 143
    (repository / "refs/main").write_text(commits[1])
    assert tiny.command(*flags, "--revision", commits[1]) == 2 and "the weights of --model" in capsys.readouterr().err
    assert tiny.command(*flags) == 0
    assert f"revision: {commits[0]}" in Path(tmp_path, "from-hub/model/README.md").read_text()


def test_a_template_that_writes_the_date_keeps_that_of_the_first_day(start, tmp_path, monkeypatch):
    def dated(folder, own=chats.model):
        own(folder)
        file = folder / "chat_template.jinja"
        file.write_text("{{ 'w' ~ strftime_now('%d') | int }} " + file.read_text())

    def on_day(day):
        monkeypatch.setattr(origin, "date", SimpleNamespace(today=lambda: date(2030, 1, day)))

    monkeypatch.setattr(chats, "model", dated)
    on_day(11)
    resume = start("sft")
    on_day(12)
    assert resume() == 0 and resume("--out", tmp_path / "later") == 143
    first, later = (tiny.lines(tmp_path / out / "metrics.jsonl")[0]["loss"] for out in ("out", "later"))
    assert first != later
