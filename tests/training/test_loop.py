"""What all commands share: flags, the output folder, checkpoints and faults. `embed` stands for them."""

import json
import os
import resource
import shutil
import signal
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import ranks
import tiny
import torch
from runs import Job, contents, signal_at
from safetensors.torch import load_file, save_file

from wholebatch.recipes.flags import EmbedSettings
from wholebatch.training import checkpoints, run_folder
from wholebatch.training.charts import chart
from wholebatch.training.optimizers import learning_rate


@pytest.mark.parametrize(("number", "first", "second"), [(signal.SIGTERM, 2, 1), (signal.SIGINT, 1, 3)])
def test_a_signal_in_the_second_epoch_saves_and_another_layout_resumes(
    job, unbroken, monkeypatch, number, first, second
):
    signal_at(monkeypatch, 5, number, rank=first - 1)
    assert job.run(world=first) == 128 + number
    assert job.checkpoints() == ["step-4", "step-5"] and not (job.out / "model").exists()
    kept = job.metrics()
    assert job.run("--micro-tokens", 20, world=second) == 0
    job.assert_equals(unbroken)
    assert job.metrics()[:5] == kept and job.checkpoints() == ["step-6", "step-8"]


@pytest.mark.parametrize(("engine", "shared"), [("ddp", False), ("fsdp", False), ("fsdp", True)])
def test_a_checkpoint_of_several_files_resumes_with_and_without_a_shared_disk(
    job, unbroken, monkeypatch, engine, shared
):
    def run():
        rank = torch.distributed.get_rank()
        return job.run("--engine", engine, "--out", job.out if shared or not rank else job.out.with_name("elsewhere"))

    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 10_000)
    signal_at(monkeypatch, 3, signal.SIGTERM)
    assert ranks.run(2, run) == [143, 143]
    assert len(list((job.out / "checkpoints/step-3").glob("*.safetensors"))) > 4
    assert ranks.run(2, run) == [0, 0]
    job.assert_equals(unbroken)
    assert not job.out.with_name("elsewhere").exists()


def test_dropout_draws_survive_a_resume_on_the_same_layout(job, monkeypatch, tmp_path):
    whole = Job(job.model, job.data, tmp_path / "whole")
    assert whole.run("--dropout", 0.2) == 0
    signal_at(monkeypatch, 3, signal.SIGTERM)
    assert [job.run("--dropout", 0.2) for _ in range(2)] == [143, 0]
    job.assert_equals(whole)


@pytest.mark.parametrize("damage", ["flip", "cut", "manifest"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(job, unbroken, damage, capsys):
    shutil.copytree(unbroken.out, job.out, ignore=shutil.ignore_patterns("model"))
    file = next((job.out / "checkpoints/step-8").glob("*.json" if damage == "manifest" else "*.safetensors"))
    data = file.read_bytes()
    file.write_bytes(
        {"flip": data[:-1] + bytes([data[-1] ^ 1]), "cut": data[:99]}.get(damage, data.replace(b"8", b"9"))
    )
    with (job.out / "metrics.jsonl").open("a") as log:
        log.write('{"step": 9, "lo')
    assert job.run() == 0
    assert "step-8 is damaged" in capsys.readouterr().err
    job.assert_equals(unbroken)


def test_a_checkpoint_holds_nothing_that_could_run(unbroken):
    files = list((unbroken.out / "checkpoints/step-8").iterdir())
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    assert json.loads((unbroken.out / "checkpoints/step-8/checkpoint.json").read_text())["format"] == 1


def test_a_checkpoint_from_a_newer_release_is_refused(job, unbroken, capsys):
    shutil.copytree(unbroken.out, job.out, ignore=shutil.ignore_patterns("model"))
    (job.out / "checkpoints/step-8/checkpoint.json").write_text('{"format": 2}')
    assert job.run() == 2 and "newer wholebatch" in capsys.readouterr().err


def test_a_disk_that_takes_no_more_leaves_the_last_checkpoint_whole(job, unbroken, monkeypatch, capfd):
    def with_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        return job.run()

    signal_at(monkeypatch, 3, signal.SIGTERM)
    assert job.run() == 143
    assert ranks.run(2, with_small_files) == [1, 1]
    assert job.checkpoints() == ["step-2", "step-3"]
    assert job.run() == 0
    job.assert_equals(unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["--lr", 0.5], "--lr was 0.001 and is now 0.5"),
        (["--no-shuffle"], "--shuffle was True"),
        (["--steps", 12], "linear schedule"),
        (["--steps", 4], "it has 8 steps"),
        ("data", "content of --data has changed"),
        ("record", "no readable run.json"),
    ],
)
def test_a_folder_that_holds_a_different_run_is_refused_and_untouched(job, unbroken, change, message, capsys):
    shutil.copytree(unbroken.out, job.out)
    if change == "data":
        tiny.write(Path(job.data), tiny.lines(Path(job.data))[::-1])
    if change == "record":
        (job.out / "run.json").unlink()
    before = contents(job.out)
    assert job.run(*change if isinstance(change, list) else []) == 2
    assert message in capsys.readouterr().err
    assert before == contents(job.out)


def test_a_finished_run_is_left_alone_and_one_at_a_constant_rate_can_be_extended(job, tmp_path, capsys):
    whole = Job(job.model, job.data, tmp_path / "whole")
    assert [
        run.run("--schedule", "constant", "--steps", n) for run, n in [(whole, 5), (job, 3), (job, 3), (job, 5)]
    ] == [0] * 4
    assert capsys.readouterr().out.count("already finished") == 1
    job.assert_equals(whole)


def test_a_setting_that_is_newer_than_the_run_had_its_default(job, unbroken, capsys):
    shutil.copytree(unbroken.out, job.out)
    record = json.loads((job.out / "run.json").read_text())
    del record["identity"]["symmetric"], record["identity"]["dims"]
    (job.out / "run.json").write_text(json.dumps(record))
    assert job.run() == 0 and "already finished" in capsys.readouterr().out
    assert job.run("--symmetric") == 2 and "--symmetric was False and is now True" in capsys.readouterr().err


def test_other_library_versions_get_a_notice(job, unbroken, monkeypatch, capsys):
    shutil.copytree(unbroken.out, job.out, ignore=shutil.ignore_patterns("model"))
    monkeypatch.setattr(checkpoints, "versions", lambda: {"torch": "9.0"})
    assert job.run() == 0 and f"torch {version('torch')} is now 9.0." in capsys.readouterr().err


@pytest.mark.parametrize("world", [1, 2])
def test_a_lower_rate_is_accepted_after_the_message_that_asks_for_it(job, unbroken, world, capfd):
    assert job.run("--lr", 1e30, world=world) == 1 and "lower --lr" in capfd.readouterr().err
    failure = (job.out / "metrics.jsonl").read_text()
    assert job.run(world=world) == 0 and "starts again, because --lr was 1e+30" in capfd.readouterr().err
    job.assert_equals(unbroken)
    assert (job.out / "failed-1/metrics.jsonl").read_text() == failure
    assert job.run("--lr", 1e-4) == 2


def test_a_second_run_is_refused_while_the_first_lives(job, monkeypatch, capsys):
    monkeypatch.setattr(run_folder, "_LOCK_PATIENCE", 0)
    with run_folder.RunFolder(job.out).locked():
        assert job.run() == 2
    assert "Another run is using" in capsys.readouterr().err


@pytest.mark.parametrize(("bad", "code"), [([2], 0), ([2, 5, 9], 1)])
def test_steps_that_are_not_finite_are_skipped_and_name_their_rows(job, tmp_path, bad, code):
    job.model = shutil.copytree(job.model, tmp_path / "poisoned")
    weights = load_file(job.model / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][1] = torch.nan  # The token of unknown words.
    save_file(weights, job.model / "model.safetensors", {"format": "pt"})
    rows = tiny.lines(Path(job.data))
    tiny.write(Path(job.data), [row | {"query": "unknown"} if i in bad else row for i, row in enumerate(rows)])
    assert job.run("--no-shuffle", "--steps", 4, world=2) == code
    assert [line.get("skipped", False) for line in job.metrics()] == (
        [True] * 3 if code else [True, False, False, True]
    )
    assert job.metrics()[0]["loss"] is None
    assert code or f"because of {Path(job.data).name}, line 3." in (job.out / "report.html").read_text()


@pytest.mark.parametrize(("memory", "on"), [("1MB", True), ("20GB", False)])
def test_checkpointing_turns_on_only_when_a_useful_pass_does_not_fit(job, unbroken, memory, on, capsys):
    assert job.run("--memory", memory) == 0
    assert ("Gradient checkpointing is on" in capsys.readouterr().err) == on
    job.assert_equals(unbroken)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_the_same_curve(job, unbroken, precision):
    assert job.run("--precision", precision) == 0
    found, expected = ([x[key] for x in run.metrics() for key in ("loss", "grad_norm")] for run in (job, unbroken))
    assert found == pytest.approx(expected, rel=0.05) and found != expected


def test_the_launcher_gives_the_same_curve_and_ends_when_a_rank_dies(job, unbroken):
    process = tiny.start(*job.flags("--nproc", 2, "--steps", 100_000, "--schedule", "constant"))
    while process.poll() is None and not (job.out / "checkpoints/step-2").exists():
        time.sleep(0.01)
    workers = [pid for file in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in file.read_text().split()]
    os.kill(int(workers[-1]), signal.SIGKILL)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 1 and "Rank 1 died of SIGKILL" in output and "Traceback" not in output
    assert [x["loss"] for x in job.metrics()[:2]] == pytest.approx(
        [x["loss"] for x in unbroken.metrics()[:2]], rel=1e-4
    )


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "rows.jsonl"),
        ("", [], "has no rows"),
        ('{"query": "a", "positive": "b"}\n{"query": "a", \n', [], "line 2"),
        ('{"query": "a", "positive": ""}\n', [], "'positive' is empty"),
        ('{"title": "a", "body": "b"}\n', [], "--columns"),
        ('{"title": "a", "body": "b"}\n', ["--columns", "query=title,positive=bdy"], "bdy"),
        (..., ["--batch-size", 0], "--batch-size must be at least 1"),
        (..., ["--lr", "nan"], "--lr"),
        (..., ["--dropout", 1], "--dropout"),
        (..., ["--epochs", 2], "--steps and --epochs"),
        (..., ["--bits", 4], "--lora-rank"),
        (..., ["--memory", "lots"], "--memory"),
        (..., ["--batch-sise", 3], "--batch-size"),
        (..., ["--config", "absent.yaml"], "absent.yaml"),
        (..., [], "cannot be loaded"),
    ],
)
def test_bad_input_exits_with_2_before_the_model_is_loaded(job, tmp_path, content, flags, message, capsys):
    (empty := tmp_path / "no-model").mkdir()
    if content is None:
        Path(job.data).unlink()
    elif content is not ...:
        Path(job.data).write_text(content)
    assert job.run("--model", empty, *flags) == 2
    assert message in capsys.readouterr().err
    assert not job.out.exists()


@pytest.mark.parametrize(
    ("schedule", "warmup", "rates"),
    [("linear", 0, [1, 0.75, 0.5, 0.25]), ("constant", 2, [0.5, 1, 1, 1]), ("cosine", 1, [1, 1, 0.75, 0.25])],
)
def test_no_step_runs_at_rate_zero(schedule, warmup, rates):
    settings = EmbedSettings(model="m", data="d", out=Path("o"), lr=1, schedule=schedule, warmup=warmup)
    assert [learning_rate(settings, step, 4) for step in (1, 2, 3, 4)] == pytest.approx(rates)


def test_the_report_is_self_contained_and_keeps_text_as_text(job):
    assert job.run("--query-prompt", "<script>alert(1)</script>", "--steps", 1) == 0
    page = (job.out / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;alert(1)" in page and "://" not in page
    assert page.count("<polyline") == 4 and "backward" in page and "<h2>Fast paths</h2>" in page


def test_a_file_name_stays_text_in_the_terminal_and_the_report(job, tmp_path, capsys):
    job.data = tiny.write(tmp_path / "[red]<b>\x1b[2J.jsonl", [*tiny.lines(Path(job.data)), {"query": "w1"}])
    job.out = tmp_path / "[bold]\x1b[2Jout"
    assert [job.run("--steps", 1, *more) for more in ([], ["--skip-bad-rows"])] == [2, 0]
    shown, said = capsys.readouterr()
    assert said.count("[red]<b>\\x1b[2J.jsonl, line 12") == 2 and "[bold]\\x1b[2Jout" in shown
    assert "step 1/1  loss" in shown and "\x1b" not in shown + said
    assert "[red]&lt;b&gt;" in (page := (job.out / "report.html").read_text()) and "[red]<b>" not in page


def test_a_long_curve_is_thinned_but_keeps_its_spike():
    drawn = chart([(step, 9.0 if step == 31_337 else None if step == 5 else 1.0) for step in range(100_000)])
    assert len(drawn.points) <= 800 and len({y for _, y in drawn.points}) == 2


def test_a_warm_up_beyond_the_run_and_evaluating_on_the_training_rows_are_noticed(job, capsys):
    assert job.run("--steps", 1, "--warmup", 500, "--eval-data", job.data) == 0
    said = " ".join("".join(capsys.readouterr()).split())
    assert "reaches only 0.2% of --lr" in said and "rows of --eval-data are in --data too" in said
