"""Runs that earlier versions stopped in their second epoch still resume. Never write `format_1/` again."""

import json
import shutil
from pathlib import Path

import pytest
import tiny

SHARED = "--batch-size 4 --steps 8 --warmup 2 --lr 0.01 --weight-decay 0.1 --dropout 0 --precision fp32"
SFT, EMBED = "sft --model llama --samples 0", "embed --model bert"
RUNS = {  # each folder's command, and the last four losses of that command without a break
    "embed": (f"{EMBED} --data pairs.jsonl --eval-data pairs.jsonl", [1.290399, 1.020547, 1.258619, 1.223071]),
    "embed-csv": (f"{EMBED} --data pairs.csv --lora-rank 1 --seed 2", [2.185197, 1.465888, 2.150627, 1.611205]),
    "sft": (f"{SFT} --data chats.jsonl --lora-rank 2", [4.211077, 4.212552, 4.271344, 3.994403]),
    "sft-json": (f"{SFT} --data chats.json --lora-rank 1 --seed 1", [4.039983, 4.443282, 4.133553, 4.190275]),
    "sft-parquet": (f"{SFT} --data chats.parquet --lora-rank 1 --seed 3", [4.354545, 4.162214, 4.259876, 4.190394]),
}


@pytest.mark.parametrize(
    ("run", "world", "engine"), [*((run, 1, "ddp") for run in RUNS), ("embed", 2, "ddp"), ("sft", 2, "fsdp")]
)
def test_the_later_losses_are_those_of_the_unbroken_run(run, world, engine, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    (command, losses), log = RUNS[run], Path(run, "metrics.jsonl")
    before = tiny.lines(log)
    assert tiny.command(*command.split(), *SHARED.split(), "--out", run, "--engine", engine, world=world) == 0
    assert tiny.lines(log)[:4] == before
    assert [line["loss"] for line in tiny.lines(log)[4:]] == pytest.approx(losses, rel=1e-5)


def stored(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "copy"))
    return [*RUNS[run][0].split(), *SHARED.split(), "--out", run]


@pytest.mark.parametrize(("change", "message"), [("tokens", "had 52 tokens in step 1"), ("rows", "content of --data")])
def test_a_run_whose_rows_are_now_other_ones_goes_on_only_when_told(change, message, tmp_path, monkeypatch, capfd):
    command, log = stored("sft", tmp_path, monkeypatch), Path("sft/metrics.jsonl")
    file = Path("llama/chat_template.jinja" if change == "tokens" else "chats.jsonl")
    file.write_text("<s>" + file.read_text() if change == "tokens" else file.read_text().partition("\n")[2])
    before = tiny.lines(log)
    assert tiny.command(*command) == 2
    said = capfd.readouterr().err
    assert message in said and "pass --new-rows, and --steps 8" in said
    assert tiny.command(*command, "--new-rows") == 0
    assert tiny.lines(log)[:4] == before
    assert [line["rows"] for line in tiny.lines(log)[4:]] == ([4, 3, 4, 4] if change == "tokens" else [4, 4, 2, 4])
    assert tiny.command(*command) == 0


def test_a_stored_run_keeps_its_default_length_and_a_new_one_takes_the_models(tmp_path, monkeypatch):
    command, config = stored("sft", tmp_path, monkeypatch), Path("llama/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 2100}))
    Path("chats.jsonl").write_text(json.dumps({"text": f"{tiny.WORDS[0]} " * 3000}))
    for out, tokens in [("sft", 2048), ("new", 2100)]:
        assert tiny.command(*command[:-1], out, "--new-rows") == 0
        assert tiny.lines(Path(out, "metrics.jsonl"))[-1]["tokens"] == tokens
        assert tiny.command(*command[:-1], out) == 0  # It would be refused if its tokens had changed.
