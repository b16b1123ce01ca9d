"""A run deletes or overwrites only what it wrote, unchanged. Set SEEDS=200 for the long version of the first test."""

import io
import os
import random
import shutil
import signal
import sys
from pathlib import Path

import chats
import pytest
import tiny
from runs import contents, signal_at
from safetensors.torch import load_file

from wholebatch.training import files
from wholebatch.training.learner import Learner
from wholebatch.training.run import Run

FOLDERS = ["", "..", "model", "model/.git", "merged", "best", "checkpoints", "checkpoints/step-1", "checkpoints/step-3"]
FOLDERS += ["checkpoints/.step-2.partial", ".model.partial", "failed-1", "kept-1"]
NAMES = [
    "README.md",
    "notes.txt",
    "q4.gguf",
    ".lock",
    "._adapter_model.safetensors",
    "model.safetensors",
    "config.json",
]
NAMES += ["run.json", "eval.jsonl", "metrics.jsonl", "report.html", "tokenizer.json"]


@pytest.fixture(scope="module")
def sft(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("own"), random.Random(0)
    rows = [{"question": tiny.text(generator), "answer": tiny.text(generator)} for _ in range(5)]
    chats.model(folder / "base")
    flags = ["--model", folder / "base", "--data", tiny.write(folder / "rows.jsonl", rows), "--lora-rank", 2]
    flags += ["--batch-size", 2, "--schedule", "constant", "--save-every", 1, "--keep-checkpoints", 1, "--no-fast"]
    return lambda out, *more: tiny.command("sft", *flags, "--out", out, *more)


def as_released(out):
    """The release kept no journal."""
    shutil.rmtree(out / files.PRIVATE, ignore_errors=True)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "10"))))
def test_no_sequence_of_runs_harms_a_file_of_the_users(sft, seed, tmp_path, monkeypatch, capsys):
    generator, out, steps = random.Random(seed), tmp_path / "around/out", 2
    theirs, moved = {}, []

    def add_or_edit():
        present = [file for file in contents(out) if files.PRIVATE not in file.parts]
        path = out / generator.choice(FOLDERS) / generator.choice(NAMES)
        path = (generator.choice(present) if present and generator.random() < 0.3 else path).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(generator.choice(["ab", "wb"])) as file:
            file.write(b"mine " + generator.randbytes(8).hex().encode() + b"\n")
        theirs[path] = path.read_bytes()

    def train(*flags):
        """Follows the advice of each refusal, and so must get through."""
        while (code := sft(out, "--steps", steps, *flags)) == 2:
            said = capsys.readouterr().err.rpartition("error: ")[2]
            assert "emove" not in said and "elete" not in said
            if " is in the way" not in said:
                return
            path = Path(said.partition(" is in the way")[0]).resolve()
            assert path.read_bytes() == theirs[path]
            moved.append(theirs.pop(path))
            path.unlink()
        assert code in (0, 128 + signal.SIGTERM)

    for _ in range(5):
        for _ in range(generator.randint(0, 3)):
            add_or_edit()
        action = generator.choice(["train", "interrupt", "extend", "merge"])
        steps += action in ("extend", "interrupt")
        with monkeypatch.context() as patch:
            if action == "interrupt":
                signal_at(patch, generator.randint(1, steps), signal.SIGTERM)
            train(*["--merge"] * (action == "merge"))
        found = contents(tmp_path)
        for path, content in theirs.items():
            # A damaged checkpoint or record cannot stop a run, so that alone is moved aside.
            may_move = "checkpoints" in path.parts or path.name == "run.json"
            assert found.get(path) == content or (may_move and content in found.values()), path
        theirs = {next(p for p, x in found.items() if x == content): content for content in theirs.values()}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("flags", [["--merge"], ["--steps", 3]])
def test_what_the_user_put_in_model_stays_where_it_is(sft, tmp_path, flags, released):
    assert sft(tmp_path, "--steps", 2) == 0
    before = load_file(tmp_path / "model/adapter_model.safetensors")
    theirs = {tmp_path / "model" / name: name.encode() for name in ("README.md", ".git/HEAD", "q4.gguf")}
    for path, content in theirs.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
    if released:
        as_released(tmp_path)
    report = (tmp_path / "report.html").read_bytes()
    assert sft(tmp_path, "--steps", 2, *flags) == 0
    assert theirs.items() <= contents(tmp_path).items()
    after, merges = load_file(tmp_path / "model/adapter_model.safetensors"), flags == ["--merge"]
    assert all(after[name].equal(before[name]) for name in before) == merges == (tmp_path / "merged").exists()
    assert ((tmp_path / "report.html").read_bytes() == report) == merges


def test_a_released_model_is_moved_aside_once_because_it_may_have_been_changed(sft, tmp_path):
    assert sft(tmp_path, "--steps", 2) == 0
    as_released(tmp_path)
    old = {path.name: content for path, content in contents(tmp_path / "model").items()}
    assert [sft(tmp_path, "--steps", steps) for steps in (3, 4)] == [0, 0]
    assert {path.name: content for path, content in contents(tmp_path / "kept-1/model").items()} == old
    assert "for 4 steps" in (tmp_path / "model/README.md").read_text() and not (tmp_path / "kept-2").exists()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-4"]


def test_a_copy_of_a_run_is_still_its_own(sft, tmp_path):
    assert sft(tmp_path / "first", "--steps", 2) == 0
    out = shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copy)
    assert sft(out, "--steps", 3) == 0
    assert not list(out.glob("kept-*")) and [path.name for path in (out / "checkpoints").iterdir()] == ["step-3"]


def test_a_file_that_appears_during_training_is_moved_aside(sft, tmp_path, monkeypatch):
    def export(run, name, own=Run.export):
        (tmp_path / "model").mkdir()
        (tmp_path / "model/adapter_config.json").write_text("mine")
        own(run, name)

    monkeypatch.setattr(Run, "export", export)
    assert sft(tmp_path, "--steps", 1) == 0
    assert (tmp_path / "kept-1/model/adapter_config.json").read_text() == "mine"
    assert "LORA" in (tmp_path / "model/adapter_config.json").read_text()


@pytest.mark.parametrize(("flag", "name"), [("--config", "run.json"), ("--eval-data", "eval.jsonl")])
def test_an_input_with_the_name_of_an_output_is_refused(job, flag, name, capsys):
    job.out.mkdir()
    (job.out / name).write_text('{"seed": 1}' if flag == "--config" else Path(job.data).read_text())
    before = list(job.out.iterdir()), contents(job.out)
    assert job.run(flag, job.out / name) == 2
    assert f"{name} is in the way: it was not written by wholebatch" in capsys.readouterr().err
    assert (list(job.out.iterdir()), contents(job.out)) == before


def test_a_checkpoint_with_the_twins_of_macos_resumes(job, unbroken):
    shutil.copytree(unbroken.out, job.out, ignore=shutil.ignore_patterns("model", "step-6"))
    for file in list((job.out / "checkpoints/step-8").iterdir()):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
    assert job.run() == 0
    job.assert_equals(unbroken)


def test_a_checkpoint_that_cannot_be_deleted_gets_a_notice(job, unbroken, monkeypatch, capsys):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(files.shutil, "rmtree", refuse)
        assert job.run() == 0
    assert capsys.readouterr().err.count("cannot be deleted: Permission denied") == 2
    job.assert_equals(unbroken)


def test_checkpoints_may_be_a_link_to_another_disk(job, unbroken, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    job.out.mkdir()
    (job.out / "checkpoints").symlink_to(elsewhere)
    assert job.run() == 0 and sorted(path.name for path in elsewhere.iterdir()) == ["step-6", "step-8"]


def test_an_out_that_the_system_refuses_gives_the_cause(job, tmp_path, capsys):
    assert job.run("--out", tmp_path / ("x" * 300)) == 2
    assert "File name too long" in capsys.readouterr().err


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("name", ["checkpoints/step-1", "checkpoints", "model"])
def test_nothing_is_deleted_through_a_link_to_another_run(sft, tmp_path, name, released):
    first = tmp_path / "first"
    assert sft(first, "--steps", 1) == 0
    out, before = shutil.copytree(first, tmp_path / "copy"), contents(first)
    shutil.rmtree(out / name)
    (out / name).symlink_to(first / name)
    if released:
        as_released(out)
    assert sft(out, "--steps", 2) == 0
    assert before.items() <= contents(first).items()
    assert (out / name).is_symlink() == (name == "checkpoints")


@pytest.mark.parametrize(("flags", "named"), [(["--seed", 1], "--seed was 1"), (["--steps", 9], "its schedule had 9")])
def test_a_checkpoint_of_another_run_is_refused(job, unbroken, tmp_path, flags, named, capsys):
    assert job.run("--out", tmp_path / "other", *flags) == 0
    shutil.copytree(unbroken.out, job.out, ignore=shutil.ignore_patterns("model", "step-8"))
    shutil.copytree(tmp_path / "other/checkpoints/step-8", job.out / "checkpoints/step-8")
    assert job.run() == 2 and f"step-8 is from another run: {named}" in capsys.readouterr().err


@pytest.mark.parametrize(("data", "out"), [("", "run"), ("", ""), ("**/*.json*", "run")])
def test_a_runs_files_are_not_its_data(job, unbroken, tmp_path, monkeypatch, data, out):
    job.data, job.out = tmp_path / data, tmp_path / out
    signal_at(monkeypatch, 3, signal.SIGTERM)
    assert [job.run(), job.run()] == [143, 0]
    job.assert_equals(unbroken)


@pytest.mark.parametrize("released", [False, True])
def test_a_model_that_is_missing_or_incomplete_is_exported(sft, tmp_path, released, capsys):
    assert sft(tmp_path, "--steps", 1) == 0
    weights = (file := tmp_path / "model/adapter_model.safetensors").read_bytes()
    file.unlink()
    (tmp_path / "merged").mkdir()
    (tmp_path / "merged/notes.txt").write_text("mine")
    if released:
        as_released(tmp_path)
    assert sft(tmp_path, "--steps", 1, "--merge") == 0
    assert file.read_bytes() == weights and (tmp_path / "merged/model.safetensors").exists()
    assert (tmp_path / "merged/notes.txt").read_text() == "mine"
    assert sft(tmp_path, "--steps", 1, "--merge") == 0 and "already finished" in capsys.readouterr().out


def test_what_the_user_made_read_only_stays(sft, tmp_path, capsys):
    assert sft(tmp_path, "--steps", 1) == 0
    for name in ("model", "checkpoints/step-1"):
        (tmp_path / name).chmod(0o555)
    assert sft(tmp_path, "--steps", 2) == 2 and "it is read-only" in capsys.readouterr().err
    (tmp_path / "model").chmod(0o755)
    before = contents(tmp_path / "checkpoints")
    assert sft(tmp_path, "--steps", 2) == 0 and before.items() < contents(tmp_path / "checkpoints").items()


@pytest.mark.parametrize("name", ["renamed", "away/moved"])
def test_a_run_follows_its_renamed_folder_or_says_that_it_has_gone(job, unbroken, tmp_path, monkeypatch, name, capsys):
    def train_on(learner, batch, own=Learner.train_on):
        if learner.steps_done == 3:
            os.renames(job.out, tmp_path / name)
        return own(learner, batch)

    monkeypatch.setattr(Learner, "train_on", train_on)
    if name != "renamed":
        assert job.run() == 1 and "was moved or deleted during the run" in capsys.readouterr().err
        return
    assert job.run() == 0 and not job.out.exists()
    job.out = tmp_path / name
    job.assert_equals(unbroken)
    assert job.checkpoints() == ["step-6", "step-8"]


def test_a_name_that_the_terminal_cannot_show_is_escaped(sft, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert sft(tmp_path / "é", "--steps", 1) == 0 and rb"\xe9" in stream.buffer.getvalue()
