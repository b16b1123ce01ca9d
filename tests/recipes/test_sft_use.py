"""`wholebatch sft` as its user meets it: the dry run, multiple choice, the report and the messages."""

import csv
import html
import json
import random
import re
import runpy
from pathlib import Path

import chats
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROWS = chats.conversations(random.Random(0), 11)


@pytest.fixture
def sft(tmp_path):
    """Runs the command on a tiny model, `ROWS` and `tmp_path / "out"`, unless its flags name others."""
    usual = ["--model", chats.model(tmp_path / "base"), "--data", tiny.write(tmp_path / "rows.jsonl", ROWS)]
    usual += ["--out", tmp_path / "out", "--samples", 0, "--save-every", 0]
    return lambda *flags, world=1: tiny.command("sft", *usual, *flags, world=world)


def test_a_dry_run_needs_neither_weights_nor_an_output_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": "w1 w2", "completion": "w3"}] * 9 + [{"prompt": "w1 " * 20, "completion": "w3"}]
    command = ["sft", "--model", chats.model(tmp_path / "base"), "--data", tiny.write(tmp_path / "rows.jsonl", rows)]
    command += ["--dry-run", "--max-length", 14, "--batch-size", 4, "--epochs", 2, "--nproc", 2, "--micro-tokens", 7]
    (tmp_path / "base/model.safetensors").unlink()
    files = sorted(tmp_path.rglob("*"))
    assert tiny.command(*command, "--lora-rank", 1) == 0
    shown, notices = capsys.readouterr()
    assert shown.count("<user> w1 w2 <end> <assistant>⟦ w3 <end>⟧") == 3
    assert "10, of them 1 without a target" in shown and "77, with 18 targets" in shown
    assert "median 7, 95th percentile 14, longest 14" in shown and "1 of the rows, at 14 tokens" in shown
    assert f"{2 * (2 * 64 + 2 * 48 + 3 * 80):,} of" in shown and "6, of 4 rows" in shown
    assert "has 28 tokens and runs about 14, on 2 processes" in shown and "about 1 per process" in shown
    assert "1 of 10 rows" in notices and "line 10" in notices
    assert tiny.command(*command, "--train-on-prompt", "--out", "out") == 0
    assert "<user>⟦ w1 w2 <end> <assistant> w3 <end>⟧" in capsys.readouterr().out
    assert sorted(tmp_path.rglob("*")) == files


def questions(folder, count=24):
    """Questions of which the model, asked one at a time, gets exactly the first two thirds right."""
    model, generator, rows = AutoModelForCausalLM.from_pretrained(folder), random.Random(1), []
    for number in range(count):
        question, choices = tiny.text(generator), [tiny.text(generator, 3) for _ in range(4)]
        words = " ".join([question, *(f"{x}. {choice}" for x, choice in zip("ABCD", choices, strict=True)), "Answer:"])
        scores = model(torch.tensor([[chats.IDS[word] for word in words.split()]])).logits[0, -1]
        scores = scores[[chats.IDS[letter] for letter in "ABCD"]]
        answer = scores.argmax() if number < count * 2 / 3 else scores.argmin()
        rows.append({"question": question, "choices": choices, "answer": int(answer)})
    assert len({row["answer"] for row in rows[:16]}) > 1
    return rows


def write_csv(path, rows, header=()):
    path.parent.mkdir(parents=True, exist_ok=True)
    cells = [[row["question"].replace(" ", "\n", 1), *row["choices"], "ABCD"[row["answer"]]] for row in rows]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *cells] if header else cells)
    return path


@pytest.mark.parametrize("layout", ["columns", "headerless", "lettered", "folder"])
def test_multiple_choice_accuracy_needs_no_evaluation_data(layout, sft, tmp_path):
    rows = questions(tmp_path / "base")
    if layout == "columns":
        source = tiny.write(tmp_path / "mmlu.jsonl", rows)
    elif layout == "folder":
        source = tmp_path / "mmlu"
        write_csv(source / "val/algebra_val.csv", rows[:1])
        write_csv(source / "val/virology_val.csv", rows[1:])
        write_csv(source / "dev/algebra_dev.csv", rows[-5:])
    else:
        source = write_csv(tmp_path / "mmlu.csv", rows, ["Question", *"ABCD", "Answer"] * (layout == "lettered"))
    engine = "fsdp" if layout == "lettered" else "ddp"
    assert (
        sft("--choice-data", source, "--lr", 0, "--engine", engine, world=1 + (layout in ("lettered", "folder"))) == 0
    )
    assert tiny.lines(tmp_path / "out/eval.jsonl") == [{"step": step, "accuracy": 2 / 3} for step in (0, 1)]


def test_other_questions_make_another_run(sft, tmp_path, capsys):
    rows = [{"question": "w1 " * 50, "choices": ["w2", "w3", "w4"][:n], "answer": "b"} for n in (2, 3)]
    assert sft("--choice-data", tiny.write(tmp_path / "mmlu.jsonl", rows)) == 0
    assert "2 of 2 questions" in capsys.readouterr().err
    assert sft("--choice-data", tiny.write(tmp_path / "mmlu.jsonl", rows[:1])) == 2
    assert "the content of --choice-data has changed" in capsys.readouterr().err


def test_a_merge_without_the_last_checkpoint_does_not_train_again(sft, tmp_path, capsys):
    assert sft("--lora-rank", 2) == 0
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}
    assert sft("--lora-rank", 2, "--merge") == 2 and "without a checkpoint" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}


def answers(folder, count):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in ROWS[:count]:
        asked = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
        yield tokenizer.decode(model.generate(**asked, max_new_tokens=10)[0, asked["input_ids"].shape[1] :])


def test_the_report_shows_answers_before_and_after_a_run_that_resumed(sft, tmp_path):
    flags = ["--samples", 2, "--sample-tokens", 10, "--lr", 0.02, "--schedule", "constant", "--save-every", 50]
    assert sft(*flags, "--train-on-prompt", "--steps", 1) == 0
    assert sft(*flags, "--train-on-prompt", "--steps", 40, world=2) == 0
    page = (tmp_path / "out/report.html").read_text()
    assert "<user>" not in page
    shown = [html.unescape(text).removesuffix(" …") for text in re.findall(r"<pre[^>]*>(.*?)</pre>", page, re.S)]
    asked, said = ([row["messages"][turn]["content"] for row in ROWS[:2]] for turn in (0, 1))
    assert shown[0::4] == [f"<user> {words} <end> <assistant>" for words in asked]
    assert shown[1::4] == ["".join(text.partition("<end>")[:2]) for text in answers(tmp_path / "base", 2)]
    assert shown[2::4] == list(answers(tmp_path / "out/model", 2))  # So the saved model stops at <end> by itself.
    assert shown[2::4] == shown[3::4] == [f"{words} <end>" for words in said]


def test_a_model_without_a_template_is_saved_with_the_one_that_it_learnt(sft, tmp_path, capsys):
    folder = chats.model(tmp_path / "bare", template=None, max_position_embeddings=64)
    settings = Path(folder, "generation_config.json")
    settings.write_text(json.dumps({"do_sample": False, "temperature": 0.5}))  # transformers refuses to save these.
    assert sft("--model", folder, "--samples", 1, "--sample-tokens", 2) == 0
    assert "no chat template" in capsys.readouterr().err
    saved = AutoTokenizer.from_pretrained(tmp_path / "out/model")
    turns = [{"role": "user", "content": "w1"}]
    assert saved.apply_chat_template(turns, tokenize=False, add_generation_prompt=True) == "User: w1\nAssistant:"


def test_a_model_that_cannot_generate_still_trains(sft, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.LlamaForCausalLM.generate", None)
    assert sft("--samples", 1) == 0
    assert "lacks sample answers" in capsys.readouterr().err
    assert "Sample answers" not in (tmp_path / "out/report.html").read_text()


def test_bad_input_is_named_before_any_weights_are_read(sft, tmp_path, capsys):
    def file(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    def weightless(name, *kind, **changes):
        Path(chats.model(tmp_path / name, *kind, **changes), "model.safetensors").unlink()
        return tmp_path / name

    weightless("base")
    (weightless("adapter") / "adapter_config.json").write_text("{}")
    for path in weightless("wordless", "gpt2").glob("tokenizer*"):
        path.unlink()
    cases = {
        "--merge needs --lora-rank": ["--merge"],
        "--samples must be at least 0": ["--samples=-1"],
        "no known format": ["--eval-data", file("odd.jsonl", '{"a": 1}')],
        "--max-length 2 cuts them before the answer": ["--max-length", 2],
        "needs the columns question, choices": ["--choice-data", tmp_path / "rows.jsonl"],
        "late.csv, line 2: the answer 'C' is not": ["--choice-data", file("late.csv", "q,x,y,A\nq,x,y,C")],
        "wide.csv, line 2: it has 5 cells": ["--choice-data", file("wide.csv", "q,x,y,A\nq,r,x,y,B")],
        "the answer '2' is not": ["--choice-data", file("one.csv", "question,A,B,answer\nq,x,y,2")],
        "tells the letters of the choices apart": ["--choice-data", file("six.csv", "q,1,2,3,4,5,6,A")],
        "bert, which is not a causal language model": ["--model", weightless("bert", "bert")],
        "is an adapter": ["--model", tmp_path / "adapter"],
        "has no tokenizer": ["--model", tmp_path / "wordless"],
        "Set --max-length 8 or less": ["--model", weightless("short", "gpt2", n_positions=8), "--max-length", 99],
        "the model has 20 embeddings": ["--model", weightless("narrow", vocab_size=20)],
        "base cannot be loaded": [],
    }
    for message, flags in cases.items():
        assert sft(*flags) == 2, message
        assert message in capsys.readouterr().err


def test_the_example_shows_that_layouts_coincide_and_the_mean_of_means_does_not(tmp_path, monkeypatch):
    # Forked ranks, since new processes would spend most of the test on imports.
    monkeypatch.setattr(
        "wholebatch.training.processes.launch", lambda count, words, _: tiny.command(*words[2:], world=count)
    )
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/layouts.py"))
    *layouts, naive = example["main"](tmp_path / "layouts.png").values()
    assert len(layouts) == 3 and len(naive) >= 30
    for losses in layouts[1:]:
        assert losses == pytest.approx(layouts[0], rel=1e-4)
    assert naive != pytest.approx(layouts[0], rel=0.1)
    assert (tmp_path / "layouts.png").read_bytes().startswith(b"\x89PNG")
